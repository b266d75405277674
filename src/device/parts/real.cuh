// Arithmetic on `Real`, the type that a kernel computes in. types.h chooses that.
//
// These functions take their arguments as Reals, so integers and float literals may be among them.
#pragma once

#include "device/parts/types.h"

namespace jax_norm {

using Real2 = Conditional<kIsDouble, double2, float2>;

__device__ inline Real multiply_add(Real a, Real b, Real c) { return fma(a, b, c); }

// Unlike JAX's, this maximum ignores a NaN.
__device__ inline Real larger(Real a, Real b) { return fmax(a, b); }

__device__ inline Real clamped(Real x, Real most) { return fmin(larger(x, 0), most); }

__device__ inline Real negative_infinity() { return __uint_as_float(0xff800000u); }

// a - b, which the compiler never fuses with a product that gave one of them.
__device__ inline Real difference(Real a, Real b) {
  return kIsDouble ? __dsub_rn(a, b) : __fsub_rn(a, b);
}

// 1 / x to within one ulp, with no branch. It is wrong at the ends of a Real's range, so it must
// not stand in for a division by a user's value. For a float it is one instruction, which gives 0
// if |x| exceeds 2^126.
__device__ inline Real reciprocal(Real x) {
  if (kIsDouble) {
    double y;
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(y) : "d"(static_cast<double>(x)));
#pragma unroll
    for (int step = 0; step < 2; ++step) y = fma(y, fma(-y, static_cast<double>(x), 1.0), y);
    return y;
  }
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(static_cast<float>(x)));
  return y;
}

}  // namespace jax_norm
