#pragma once

namespace jax_norm {

// 1 / x to within one ulp, in one instruction. It is 0 if |x| exceeds 2^126, and infinite if x is
// subnormal, so it must not stand in for a division by a user's value.
__device__ inline float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace jax_norm
