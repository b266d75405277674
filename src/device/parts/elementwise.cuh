// The element-wise functions that jax_norm/_region/elementwise.py needs beside CUDA's own.
#pragma once

#include "device/parts/activation.cuh"
#include "device/parts/floats.cuh"

namespace jax_norm {

// Unlike fmaxf and fminf, these return NaN if either argument is NaN, as JAX's do.
__device__ inline float maximum(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

__device__ inline float minimum(float a, float b) {
  float y;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

__device__ inline double maximum(double a, double b) { return a > b || a != a ? a : b; }
__device__ inline double minimum(double a, double b) { return a < b || a != a ? a : b; }

// These two are within two ulp, which is what XLA uses too. Exact ones would each need a branch.
__device__ inline float divide(float a, float b) {
  float y;
  asm("div.full.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

__device__ inline float square_root(float x) {
  float y;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline double divide(double a, double b) { return a / b; }
__device__ inline double square_root(double x) { return sqrt(x); }

// The coarse functions are for bfloat16. Those below are within 1e-4 of their own value, which is a
// fortieth of its rounding. Near 0, where the general formula cancels, they take a short series.

__device__ inline float coarse_expm1(float x) {
  return fabsf(x) < 0x1p-7f ? fmaf(0.5f * x, x, x) : coarse_exp(x) - 1.0f;
}

__device__ inline float coarse_log1p(float x) {
  constexpr float kLn2 = 0.6931471806f;
  float log2;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(log2) : "f"(1.0f + x));
  return fabsf(x) < 0x1p-7f ? fmaf(-0.5f * x, x, x) : kLn2 * log2;
}

// erfc(|x|). The polynomial is a minimax fit to erfc(x) exp(x^2) / t, with a relative error of
// 4e-6.
__device__ inline float coarse_tail(float x) {
  const float t = reciprocal(fmaf(0.435f, fabsf(x), 1.0f));
  float sum = fmaf(-0.15191229f, t, 0.38434854f);
  sum = fmaf(fmaf(sum, t, 0.009490045f), t, 0.27520058f);
  sum = fmaf(fmaf(sum, t, 0.23690447f), t, 0.24596488f);
  return sum * t * coarse_exp(-(x * x));
}

__device__ inline float coarse_erfc(float x) {
  const float tail = coarse_tail(x);
  return x < 0.0f ? 2.0f - tail : tail;
}

__device__ inline float coarse_erf(float x) {
  constexpr float kSlope = 1.1283791671f;
  return fabsf(x) < 0.125f ? x * fmaf(x * x, -kSlope / 3, kSlope)
                           : copysignf(1.0f - coarse_tail(x), x);
}

// Divides many values by one, with two products each. The reciprocal of a subnormal number would
// overflow, so such a divisor and its dividends are scaled up first.
template <bool kMayBeSubnormal>
class SharedDivisor {
 public:
  __device__ explicit SharedDivisor(Real divisor)
      : scale_(kMayBeSubnormal && fabs(divisor) < kLeastNormal ? kScale : 1),
        inverse_(divide(Real{1}, divisor * scale_)) {}

  __device__ Real quotient(Real dividend) const { return dividend * scale_ * inverse_; }

 private:
  static constexpr Real kLeastNormal = kIsDouble ? 0x1p-1022 : 0x1p-126;
  static constexpr Real kScale = kIsDouble ? 0x1p53 : 0x1p24;

  Real scale_, inverse_;
};

// Zeros and NaN are their own sign.
__device__ inline Real sign(Real x) { return x > 0 ? 1 : x < 0 ? -1 : x; }

template <int kExponent>
__device__ Real power(Real x) {
  if constexpr (kExponent < 0) {
    return divide(Real{1}, power<-kExponent>(x));
  } else if constexpr (kExponent <= 1) {
    return kExponent == 0 ? 1 : x;
  } else {
    const Real root = power<kExponent / 2>(x);
    return kExponent % 2 == 0 ? root * root : root * root * x;
  }
}

// The nearest value that a T can hold.
template <class T>
__device__ Real rounded(Real x) {
  if constexpr (kIsSame<T, bfloat16>) {
    return __uint_as_float(T::narrow_pair(0.0f, x));
  } else {
    return to_real(static_cast<T>(x));
  }
}

}  // namespace jax_norm
