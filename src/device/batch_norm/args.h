// Batch norm's kernels: y = activation((x - mean) * scale / sqrt(var + epsilon) + bias + residual).
//
// Activation-sized arrays are (samples, outer, channels, inner), and the others (samples,
// channels). x and dx have `x_dtype`; y, the residual and their gradients have `y_dtype`.
//
// Group norm is the same for each sample, with one more step: the statistics of x + pre_bias are
// pooled over each `group` channels. A channel's `mean` is then what it subtracts from x.
//
// The *ReLU mask* is what add+ReLU keeps for backward. Each sample has mask_bytes() bytes of it, in
// which bit i % 8 of byte i / 8 is set if the ReLU let element i through. A narrow slab would move
// only a few bytes of that at a time, which is slow. So the mask may be *tiled*: the bytes for
// kMaskTileRows positions and kMaskTileChannels channels then lie together. The custom calls name
// the mask "gate", and that attribute "tiled_gate".
#pragma once

#include "device/slab/plan.h"

namespace jax_norm::batch_norm {

constexpr int kMaskTileRows = 8;
constexpr int kMaskTileChannels = 64;

// A scale or a bias. It is read once a channel, so its dtype is a value, not a template parameter.
struct Parameter {
  const void* data = nullptr;  // Null when absent.
  DType dtype = DType::kF32;
  bool is_shared = false;  // All samples have the same one.
};

// The arguments of both directions. Optional arrays are null when absent.
struct Common {
  slab::Shape shape;
  DType x_dtype, y_dtype;
  Activation activation;
  float epsilon;
  int group = 1;
  float inverse_count;  // 1 / the number of values in a channel's statistics, on all devices.
  const void* x;
  Parameter scale, bias;
  const void* residual;
  float* mean;  // Forward writes these two, unless it only applies.
  float* var;
  uint8_t* relu_mask;
  int64_t mask_bytes;
  bool tiled_mask;
  bool has_unaligned_input;  // An input of x's size starts inside a vector.
};

// A second norm, with given statistics, that is applied to the residual before it is added.
struct Shortcut {
  Parameter scale, bias;
  const float* mean;
  const float* var;
};

struct ForwardArgs : Common {
  Shortcut shortcut;
  Parameter pre_bias;
  float* excess;  // A channel's own mean of x, minus `mean`. The gradient of pre_bias needs it.
  void* y;
};

struct BackwardArgs : Common {
  const void* dy;
  const float* dmean;  // The gradients of the returned moments.
  const float* dvar;
  bool frozen;  // The statistics do not depend on x. Then the reducing pass also writes dx.
  // A launch that only applies reads these two. Without them, dmean and dvar must include the part
  // of the moments' gradients that comes through y.
  float* dscale;
  float* dbias;
  void* dx;
  void* dresidual;
};

constexpr int64_t mask_bytes(const slab::Shape& shape) {
  return (shape.outer * shape.channels * shape.inner + 7) / 8;
}

constexpr bool has_whole_tiles(const slab::Shape& shape) {
  const bool is_divisible =
      shape.outer % kMaskTileRows == 0 && shape.channels % kMaskTileChannels == 0;
  return is_divisible && shape.inner == 1 && shape.channels < 1 << 24;  // Keeps offsets in 32 bits.
}

}  // namespace jax_norm::batch_norm
