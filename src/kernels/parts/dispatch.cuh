// From dtypes and a layout known at run time to a template instantiation.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

#include "kernels/types.h"

namespace jax_norm {

template <class Input, class Output, int kElements, bool kOneChannel, bool kMayHavePads = false>
struct Variant {
  using X = Input;
  using Y = Output;
  static constexpr int kPack = kElements;       // Elements that a thread moves at once.
  static constexpr bool kPlanar = kOneChannel;  // They share a channel, rather than a position.
  static constexpr bool kRagged = kMayHavePads;
  static constexpr int kElementBytes = sizeof(X) < sizeof(Y) ? sizeof(X) : sizeof(Y);
  static constexpr bool kCoarse = kPack == 8 && std::is_same_v<Y, __nv_bfloat16>;  // For SiLU.
  static constexpr int kChannels = kPlanar ? 1 : kPack;

  __device__ static constexpr int channel_of(int element) { return kPlanar ? 0 : element; }
};

struct Layout {
  int pack;
  bool planar, ragged;
};

template <class X, class Y, class Visit>
cudaError_t dispatch_layout(Layout layout, Visit visit) {
  constexpr int kWidest = sizeof(X) == 2 && sizeof(Y) == 2 ? 8 : 4;
  // A single element is in one channel in any layout.
  if (layout.pack == 1) return visit(Variant<X, Y, 1, true>{});
  if (layout.pack == 4 && !layout.planar) return visit(Variant<X, Y, 4, false>{});
  if (layout.pack != kWidest) return cudaErrorInvalidValue;
  if (!layout.planar) return visit(Variant<X, Y, kWidest, false>{});
  // Mixed dtypes are rare enough to share one kernel for all planes.
  if constexpr (sizeof(X) == sizeof(Y)) {
    if (!layout.ragged) return visit(Variant<X, Y, kWidest, true>{});
  }
  return visit(Variant<X, Y, kWidest, true, true>{});
}

// Calls visit(Variant<...>{}). The dtypes are equal, or one of them is float32.
template <class Visit>
cudaError_t dispatch(DType x, DType y, Layout layout, Visit visit) {
  using enum DType;
  using bf16 = __nv_bfloat16;
  if (x == kF32 && y == kF32) return dispatch_layout<float, float>(layout, visit);
  if (x == kBF16 && y == kBF16) return dispatch_layout<bf16, bf16>(layout, visit);
  if (x == kF16 && y == kF16) return dispatch_layout<__half, __half>(layout, visit);
  if (x == kBF16 && y == kF32) return dispatch_layout<bf16, float>(layout, visit);
  if (x == kF16 && y == kF32) return dispatch_layout<__half, float>(layout, visit);
  if (x == kF32 && y == kBF16) return dispatch_layout<float, bf16>(layout, visit);
  if (x == kF32 && y == kF16) return dispatch_layout<float, __half>(layout, visit);
  return cudaErrorInvalidValue;
}

}  // namespace jax_norm
