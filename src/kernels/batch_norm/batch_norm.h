// Batch norm's kernels: y = activation((x - mean) * scale / sqrt(var + epsilon) + bias + residual).
//
// Activation-sized arrays are (samples, outer, channels, inner), and the others (samples,
// channels). x and dx have `x_dtype`; y, the residual and their gradients have `y_dtype`.
//
// Group norm is the same for each sample, with one more step: the statistics of x + pre_bias are
// pooled over each `group` channels. A channel's `mean` is then what it subtracts from x.
//
// The gate is what add+ReLU keeps for backward: for each sample, gate_bytes() bytes, in which bit
// i % 8 of byte i / 8 is set if the ReLU let element i through.
#pragma once

#include <cstdint>

#include "kernels/slab/flatten.h"
#include "kernels/slab/launch.h"
#include "kernels/types.h"

namespace jax_norm::batch_norm {

// What both directions have. Optional arrays are null when absent.
struct Common {
  slab::Shape shape;
  slab::Flattening flat;  // What `shape` was made from, if anything.
  DType x_dtype, y_dtype;
  Activation activation;
  float epsilon;
  int group = 1;
  float inverse_count;  // Of the values behind a channel's statistics, on all devices.
  const void* x;
  Parameter scale, bias;
  const void* residual;
  float* mean;  // Forward writes these two, unless it only applies.
  float* var;
  uint8_t* gate;
  int64_t gate_bytes;
};

struct ForwardArgs : Common {
  Parameter pre_bias;
  float* excess;  // Of x's mean in a channel over `mean`. It serves pre_bias's gradient.
  void* y;
};

struct BackwardArgs : Common {
  const void* dy;
  const void* dtwin;   // A second gradient of y, to add to dy. Only a launch that settles takes it.
  const float* dmean;  // The gradients of the returned moments.
  const float* dvar;
  bool frozen;  // The statistics do not depend on x. Then the reducing pass also writes dx.
  // A launch that only applies reads these two. Without them, dmean and dvar must include the part
  // of the moments' gradients that comes through y.
  float* dscale;
  float* dbias;
  void* dx;
  void* dresidual;
  bool settles;           // The first pass writes dresidual,
  const void* second_dy;  // which the second then reads as dy.
};

constexpr int64_t gate_bytes(const slab::Shape& shape) {
  return (shape.outer * shape.channels * shape.inner + 7) / 8;
}

// Makes a flattened launch that only reduces write to the workspace, and says where that is bound.
slab::Pool divert_totals(ForwardArgs& args, void* workspace);
slab::Pool divert_totals(BackwardArgs& args, void* workspace);

slab::Problem describe(const ForwardArgs& args);
slab::Problem describe(const BackwardArgs& args);

cudaError_t launch(const ForwardArgs& args, const slab::Launch& launch);
cudaError_t launch(const BackwardArgs& args, const slab::Launch& launch);

}  // namespace jax_norm::batch_norm
