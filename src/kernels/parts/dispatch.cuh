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
  static constexpr int kChannels = kPlanar ? 1 : kPack;

  __device__ static constexpr int channel_of(int element) { return kPlanar ? 0 : element; }
};

template <class X, class Y, class Visit>
cudaError_t dispatch_pack(int pack, bool planar, Visit visit) {
  constexpr int kFull = 16 / (sizeof(X) > sizeof(Y) ? sizeof(X) : sizeof(Y));
  // A single element is in one channel in any layout.
  if (pack == 1) return visit(Variant<X, Y, 1, true>{});
  if (pack != kFull) return cudaErrorInvalidValue;
  return planar ? visit(Variant<X, Y, kFull, true>{}) : visit(Variant<X, Y, kFull, false>{});
}

// Calls visit(Variant<...>{}). The dtypes are equal, or one of them is float32.
template <class Visit>
cudaError_t dispatch(DType x, DType y, int pack, bool planar, Visit visit) {
  using enum DType;
  using bf16 = __nv_bfloat16;
  if (x == kF32 && y == kF32) return dispatch_pack<float, float>(pack, planar, visit);
  if (x == kBF16 && y == kBF16) return dispatch_pack<bf16, bf16>(pack, planar, visit);
#if !FEW
  if (x == kF16 && y == kF16) return dispatch_pack<__half, __half>(pack, planar, visit);
  if (x == kBF16 && y == kF32) return dispatch_pack<bf16, float>(pack, planar, visit);
  if (x == kF16 && y == kF32) return dispatch_pack<__half, float>(pack, planar, visit);
  if (x == kF32 && y == kBF16) return dispatch_pack<float, bf16>(pack, planar, visit);
  if (x == kF32 && y == kF16) return dispatch_pack<float, __half>(pack, planar, visit);
#endif
  return cudaErrorInvalidValue;
}

}  // namespace jax_norm
