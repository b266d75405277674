// From dtypes and a pack size known at run time to a template instantiation.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "kernels/types.h"

namespace jax_norm {

template <class Input, class Output, int kElements, bool kOneChannel>
struct Variant {
  using X = Input;
  using Y = Output;
  static constexpr int kPack = kElements;       // Elements that a thread moves at once.
  static constexpr bool kPlanar = kOneChannel;  // They share a channel, rather than a position.
  static constexpr int kElementBytes = sizeof(X) < sizeof(Y) ? sizeof(X) : sizeof(Y);
  static constexpr int kChannels = kPlanar ? 1 : kPack;

  __device__ static constexpr int channel_of(int element) { return kPlanar ? 0 : element; }
};

template <class X, class Y, int kPack, class Visit>
cudaError_t dispatch_layout(bool planar, Visit visit) {
  return planar ? visit(Variant<X, Y, kPack, true>{}) : visit(Variant<X, Y, kPack, false>{});
}

template <class X, class Y, class Visit>
cudaError_t dispatch_pack(int pack, bool planar, Visit visit) {
  if constexpr (sizeof(X) == 2 && sizeof(Y) == 2) {
    if (pack == 8) return dispatch_layout<X, Y, 8>(planar, visit);
  }
  if (pack == 4) return dispatch_layout<X, Y, 4>(planar, visit);
  // A single element is in one channel in any layout.
  return pack == 1 ? visit(Variant<X, Y, 1, true>{}) : cudaErrorInvalidValue;
}

// Calls visit(Variant<...>{}). The dtypes are equal, or one of them is float32.
template <class Visit>
cudaError_t dispatch(DType x, DType y, int pack, bool planar, Visit visit) {
  using enum DType;
  using bf16 = __nv_bfloat16;
  if (x == kF32 && y == kF32) return dispatch_pack<float, float>(pack, planar, visit);
  if (x == kBF16 && y == kBF16) return dispatch_pack<bf16, bf16>(pack, planar, visit);
  if (x == kF16 && y == kF16) return dispatch_pack<__half, __half>(pack, planar, visit);
  if (x == kBF16 && y == kF32) return dispatch_pack<bf16, float>(pack, planar, visit);
  if (x == kF16 && y == kF32) return dispatch_pack<__half, float>(pack, planar, visit);
  if (x == kF32 && y == kBF16) return dispatch_pack<float, bf16>(pack, planar, visit);
  if (x == kF32 && y == kF16) return dispatch_pack<float, __half>(pack, planar, visit);
  return cudaErrorInvalidValue;
}

}  // namespace jax_norm
