// The basic types that host and device code share.
//
// NVRTC has no standard library, so device headers take their integer types and traits from here.
#pragma once

#ifdef __CUDACC__
#define JAX_NORM_HOST_DEVICE __host__ __device__
#else
#define JAX_NORM_HOST_DEVICE
#endif

namespace jax_norm {

// The same types as those of <cstdint> on 64-bit Linux.
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long;
using int64_t = long;
static_assert(sizeof(int64_t) == 8);

template <class A, class B>
constexpr bool kIsSame = false;
template <class T>
constexpr bool kIsSame<T, T> = true;

template <bool kCondition, class IfTrue, class IfFalse>
struct Choose {
  using Type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Choose<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};
template <bool kCondition, class IfTrue, class IfFalse>
using Conditional = typename Choose<kCondition, IfTrue, IfFalse>::Type;

// The type that a kernel computes in. Only a generated kernel's source ever chooses another.
#ifndef JAX_NORM_REAL
#define JAX_NORM_REAL float
#endif
using Real = JAX_NORM_REAL;
constexpr bool kIsDouble = kIsSame<Real, double>;
constexpr int kRealWords = sizeof(Real) / 4;

enum class DType { kF32, kBF16, kF16, kF64 };

JAX_NORM_HOST_DEVICE constexpr int size_of(DType dtype) {
  return dtype == DType::kF32 ? 4 : dtype == DType::kF64 ? 8 : 2;
}

enum class Activation { kNone, kRelu, kSilu };

}  // namespace jax_norm
