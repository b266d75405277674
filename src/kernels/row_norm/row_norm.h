// Layer norm and RMS norm, with what a transformer block puts around them:
//
//   sum = residual + row_scale * layer_scale * (dropout(x + pre_bias) + dropout(parallel_x))
//   y   = activation(normalize(sum) * (scale + scale_offset) + bias)
//
// and a second y from a second scale and bias. Every array but x may be absent.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/row/launch.h"

namespace jax_norm::row_norm {

using row::Array;
using row::PerRow;

// The parallel set follows the first.
enum ParameterIndex {
  kScale,
  kBias,
  kParallelScale,
  kParallelBias,
  kLayerScale,
  kPreBias,
  kParameters
};

struct Dropout {
  uint32_t threshold = 0;  // An element stays if its 16 random bits are at least this.
  float gain = 1.0f;
  bool operator==(const Dropout&) const = default;
};

struct Common {
  row::Shape shape;
  bool centered;  // Layer norm, rather than RMS norm.
  Activation activation;
  float epsilon, scale_offset;
  Array branches[2];  // x and parallel_x. Backward reads them only for layer_scale's gradient.
  Dropout dropouts[2];
  Array parameters[kParameters];
  PerRow seeds, row_scale;
  PerRow stats;  // The inverse standard deviation and, if centered, the mean.
  row::Pass pass;

  __host__ __device__ float offset_of(int parameter) const {
    return parameter == kScale || parameter == kParallelScale ? scale_offset : 0.0f;
  }
  bool operator==(const Common&) const = default;

 protected:
  __host__ __device__ void clear_rare_fusions() {
    branches[1] = parameters[kLayerScale] = {};
    parameters[kParallelScale] = parameters[kParallelBias] = {};
    dropouts[1] = {};
    row_scale = {};
  }

  __host__ __device__ void clear_all_fusions() {
    activation = Activation::kNone;
    parameters[kPreBias] = {};
    dropouts[0] = {};
    seeds = {};
    pass = {};
  }
};

struct ForwardArgs : Common {
  Array residual;
  Array sum;  // Its dtype counts even where it is not written: y is the norm of the rounded sum.
  Array y[2];
  bool joins;  // The sum is not just x.

  // What a lean kernel sees, so that the compiler drops the rest.
  __host__ __device__ ForwardArgs without_rare_fusions() const {
    ForwardArgs lean = *this;
    lean.clear_rare_fusions();
    lean.y[1] = {};
    return lean;
  }

  // What a bare kernel sees: x and y of one dtype, and nothing fused.
  __host__ __device__ ForwardArgs bare(DType dtype) const {
    ForwardArgs bare = without_rare_fusions();
    bare.clear_all_fusions();
    bare.residual = {};
    bare.sum = {.dtype = dtype};
    bare.joins = false;
    bare.branches[0] = {branches[0].data, dtype};
    bare.y[0].dtype = dtype;
    return bare;
  }
  bool operator==(const ForwardArgs&) const = default;
};

struct BackwardArgs : Common {
  Array x;  // What forward normalized.
  Array dy[2], dsum;
  Array dbranches[2], dresidual;
  Array dparameters[kParameters];
  bool splits;  // The sum's gradient is not just x's.

  __host__ __device__ BackwardArgs without_rare_fusions() const {
    BackwardArgs lean = *this;
    lean.clear_rare_fusions();
    lean.branches[0] = lean.dy[1] = lean.dbranches[1] = lean.dparameters[kLayerScale] = {};
    lean.dparameters[kParallelScale] = lean.dparameters[kParallelBias] = {};
    lean.parameters[kPreBias] = {};
    return lean;
  }

  __host__ __device__ BackwardArgs bare(DType dtype) const {
    BackwardArgs bare = without_rare_fusions();
    bare.clear_all_fusions();
    bare.dsum = bare.dresidual = bare.dparameters[kPreBias] = {};
    bare.splits = false;
    bare.x = {x.data, dtype};
    bare.dy[0].dtype = bare.dbranches[0].dtype = dtype;
    return bare;
  }
  bool operator==(const BackwardArgs&) const = default;
};

// Leaves out the arrays that no result needs, and gives the others their slots.
row::Problem describe(ForwardArgs& args);
row::Problem describe(BackwardArgs& args);

// How many of the plan's clusters the device runs at one time.
int resident_clusters(const ForwardArgs& args, const row::Launch& launch);
int resident_clusters(const BackwardArgs& args, const row::Launch& launch);

// Makes every launch of the plan.
cudaError_t launch(ForwardArgs args, const row::Launch& launch);
cudaError_t launch(BackwardArgs args, const row::Launch& launch);

}  // namespace jax_norm::row_norm
