// Finds the built kernel for dtypes and a plan that are only known at run time.
#pragma once

#include "device/slab/kernel.cuh"
#include "device/slab/variant.cuh"
#include "host/cuda/kernel_set.h"
#include "host/slab/layout.h"

namespace jax_norm::slab {

template <class Op>
Kernel kernel_of(const Plan& plan) {
  if constexpr (has_apply_kernel(Op::kVectorSize * Op::kElementBytes, Op::kRagged)) {
    if (plan.short_lived) return built<kernels, apply_kernel<Op>>;
  }
  return built<kernels, kernel<Op>>;
}

template <template <class> class Op, class X, class Y>
Kernel kernel_for_layout(const Plan& plan) {
  constexpr int kWidest = sizeof(X) == 2 && sizeof(Y) == 2 ? 8 : 4;
  // A single element is in one channel in any layout.
  if (plan.vector_size == 1) return kernel_of<Op<Variant<X, Y, 1, true>>>(plan);
  if (plan.vector_size == 4 && !plan.planar) return kernel_of<Op<Variant<X, Y, 4, false>>>(plan);
  if (plan.vector_size != kWidest) return {};
  if (!plan.planar) return kernel_of<Op<Variant<X, Y, kWidest, false>>>(plan);
  // Mixed dtypes are rare enough to use the ragged kernel for all planes.
  if constexpr (sizeof(X) == sizeof(Y)) {
    if (!plan.ragged) return kernel_of<Op<Variant<X, Y, kWidest, true>>>(plan);
  }
  return kernel_of<Op<Variant<X, Y, kWidest, true, true>>>(plan);
}

// The dtypes must be equal, or one of them float32. Otherwise it returns no kernel.
template <template <class> class Op>
Kernel dispatch(DType x, DType y, const Plan& plan) {
  using enum DType;
  if (x == kF32 && y == kF32) return kernel_for_layout<Op, float, float>(plan);
  if (x == kBF16 && y == kBF16) return kernel_for_layout<Op, bfloat16, bfloat16>(plan);
  if (x == kF16 && y == kF16) return kernel_for_layout<Op, float16, float16>(plan);
  if (x == kBF16 && y == kF32) return kernel_for_layout<Op, bfloat16, float>(plan);
  if (x == kF16 && y == kF32) return kernel_for_layout<Op, float16, float>(plan);
  if (x == kF32 && y == kBF16) return kernel_for_layout<Op, float, bfloat16>(plan);
  if (x == kF32 && y == kF16) return kernel_for_layout<Op, float, float16>(plan);
  return {};
}

}  // namespace jax_norm::slab
