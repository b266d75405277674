// What a batch norm kernel fuses, and how its loops get that as a compile-time constant.
#pragma once

#include "device/parts/types.h"

namespace jax_norm::batch_norm {

struct Fusion {
  Activation activation = Activation::kNone;
  bool residual = false;
  bool relu_mask = false;    // ReLU's signs are written or read as bits.
  bool frozen = false;       // The statistics do not depend on x.
  bool shortcut = false;     // The residual has a norm of its own.
  bool aligned = true;       // Every input starts on a whole vector.
  bool split_gains = false;  // See Affine.
};

__device__ inline bool same(Fusion a, Fusion b) {
  return a.activation == b.activation && a.residual == b.residual && a.relu_mask == b.relu_mask &&
         a.frozen == b.frozen && a.shortcut == b.shortcut && a.aligned == b.aligned &&
         a.split_gains == b.split_gains;
}

// Calls loop(fusion), which must be inlined. Each fusion in kCommon gets a copy without branches:
// on data that is already on chip, the loops are bound by their instruction count.
template <Fusion... kCommon, class Loop>
__device__ __forceinline__ void specialize(Fusion fusion, Loop loop) {
  if (!((same(fusion, kCommon) && (loop(kCommon), true)) || ...)) loop(fusion);
}

// Calls loop(fusion) with a constant `aligned`. That keeps the long code for unaligned inputs out
// of a launch's first instructions, which all miss the cache.
template <class Loop>
__device__ __forceinline__ void specialize_alignment(Fusion fusion, Loop loop) {
  if (fusion.aligned) [[likely]] {
    fusion.aligned = true;
    loop(fusion);
  } else {
    fusion.aligned = false;
    loop(fusion);
  }
}

}  // namespace jax_norm::batch_norm
