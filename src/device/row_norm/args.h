// Layer norm and RMS norm, with what a transformer block puts around them:
//
//   sum = residual + row_scale * layer_scale * (dropout(x + pre_bias) + dropout(parallel_x))
//   y   = activation(normalize(sum) * (scale + scale_offset) + bias)
//
// and a second y from a second scale and bias. Every array but x may be absent.
#pragma once

#include "device/row/arrays.h"
#include "device/row/plan.h"

namespace jax_norm::row_norm {

using row::Array;
using row::PerRow;

// The parallel output's scale and bias are at the indices of the first output's, plus 2.
enum ParameterIndex {
  kScale,
  kBias,
  kParallelScale,
  kParallelBias,
  kLayerScale,
  kPreBias,
  kParameters
};

// Backward accumulates the gradients of so many of the first parameters in registers.
constexpr int kSumsInRegisters = 2;

// The blocks of kMaxThreads that a multiprocessor has registers for. forms.cuh explains "lean".
JAX_NORM_HOST_DEVICE constexpr int resident_blocks(bool lean, bool backward) {
  return lean && !backward ? 2 : 1;
}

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

  JAX_NORM_HOST_DEVICE float offset_of(int parameter) const {
    return parameter == kScale || parameter == kParallelScale ? scale_offset : 0.0f;
  }
  bool operator==(const Common&) const = default;

 protected:
  JAX_NORM_HOST_DEVICE void clear_rare_fusions() {
    branches[1] = parameters[kLayerScale] = {};
    parameters[kParallelScale] = parameters[kParallelBias] = {};
    dropouts[1] = {};
    row_scale = {};
  }

  JAX_NORM_HOST_DEVICE void clear_fusions_before_the_norm() {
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

  // The arguments as a lean kernel sees them. The compiler drops the code for what is cleared.
  JAX_NORM_HOST_DEVICE ForwardArgs without_rare_fusions() const {
    ForwardArgs lean = *this;
    lean.clear_rare_fusions();
    lean.y[1] = {};
    return lean;
  }

  // The arguments as a bare kernel sees them: x and y of one dtype, and at most an activation.
  JAX_NORM_HOST_DEVICE ForwardArgs bare(DType dtype) const {
    ForwardArgs bare = without_rare_fusions();
    bare.clear_fusions_before_the_norm();
    bare.residual = {};
    bare.sum = {.dtype = dtype};
    bare.joins = false;
    bare.branches[0] = {branches[0].data, dtype};
    bare.y[0].dtype = dtype;
    return bare;
  }

  bool is_affine_layer_norm() const {
    return centered && parameters[kScale].data && parameters[kBias].data && y[0].data;
  }

#ifdef __CUDACC__
  __device__ void assume_affine_layer_norm() {
    centered = true;
    __builtin_assume(branches[0].data != nullptr);
    __builtin_assume(y[0].data != nullptr);
    __builtin_assume(parameters[kScale].data != nullptr);
    __builtin_assume(parameters[kBias].data != nullptr);
  }
#endif

  bool operator==(const ForwardArgs&) const = default;
};

struct BackwardArgs : Common {
  Array x;  // What forward normalized.
  Array dy[2], dsum;
  Array dbranches[2], dresidual;
  Array dparameters[kParameters];
  bool splits;  // The sum's gradient is not just x's.

  JAX_NORM_HOST_DEVICE BackwardArgs without_rare_fusions() const {
    BackwardArgs lean = *this;
    lean.clear_rare_fusions();
    lean.branches[0] = lean.dy[1] = lean.dbranches[1] = lean.dparameters[kLayerScale] = {};
    lean.dparameters[kParallelScale] = lean.dparameters[kParallelBias] = {};
    lean.parameters[kPreBias] = {};
    return lean;
  }

  JAX_NORM_HOST_DEVICE BackwardArgs bare(DType dtype) const {
    BackwardArgs bare = without_rare_fusions();
    bare.clear_fusions_before_the_norm();
    bare.dsum = bare.dresidual = bare.dparameters[kPreBias] = {};
    bare.splits = false;
    bare.x = {x.data, dtype};
    bare.dy[0].dtype = bare.dbranches[0].dtype = dtype;
    return bare;
  }

  bool is_affine_layer_norm() const {
    return centered && parameters[kScale].data && dy[0].data && dbranches[0].data &&
           dparameters[kBias].data;
  }

#ifdef __CUDACC__
  __device__ void assume_affine_layer_norm() {
    centered = true;
    __builtin_assume(x.data != nullptr);
    __builtin_assume(stats.data != nullptr);
    __builtin_assume(dy[0].data != nullptr);
    __builtin_assume(dbranches[0].data != nullptr);
    __builtin_assume(parameters[kScale].data != nullptr);
    __builtin_assume(dparameters[kBias].data != nullptr);
  }
#endif

  bool operator==(const BackwardArgs&) const = default;
};

// Whether forward needs the row's statistics, or only writes the sum.
JAX_NORM_HOST_DEVICE inline bool measures(const ForwardArgs& args) {
  return args.y[0].data || args.y[1].data || args.stats.data;
}

// Whether any result of backward needs the gradient of the sum.
JAX_NORM_HOST_DEVICE inline bool passes_sum(const BackwardArgs& args) {
  return args.dbranches[0].data || args.dbranches[1].data || args.dresidual.data ||
         args.dparameters[kLayerScale].data || args.dparameters[kPreBias].data;
}

}  // namespace jax_norm::row_norm
