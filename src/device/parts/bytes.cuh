// The element types of one byte: booleans, and the two FP8 formats. Only generated kernels use
// them.
#pragma once

#include "device/parts/floats.cuh"

namespace jax_norm {

// Each type widens a byte that is in a word's low bits, whatever the other bits are.
struct bool8 {
  uint8_t bits;

  __device__ explicit operator float() const { return widen(bits); }
  __device__ static float widen(uint32_t word) { return word & 0xff ? 1.0f : 0.0f; }
};

// Rounds a magnitude to so many bits after the point, and to a multiple of 2^kLeastPower. Adding a
// large power of two pushes the unwanted bits out, and rounds to even.
template <int kMantissaBits, int kLeastPower>
__device__ float round_magnitude(float magnitude) {
  const uint32_t exponent =
      max(__float_as_uint(magnitude) >> 23, uint32_t{127 + kLeastPower + kMantissaBits});
  const float large = __uint_as_float(exponent + 23 - kMantissaBits << 23);
  return __fadd_rn(__fadd_rn(magnitude, large), -large);
}

// As in JAX, neither format saturates. This one has no infinity, so what is too large becomes NaN.
struct float8_e4m3fn {
  uint8_t bits;

  __device__ explicit float8_e4m3fn(float value) : bits(narrow_pair(value, 0.0f)) {}
  __device__ explicit operator float() const { return widen(bits); }

  // Moved into a float16, the bits are the value over 256.
  __device__ static float widen(uint32_t word) {
    const float value = float16::widen_pair((word & 0x80) << 8 | (word & 0x7f) << 7).x * 256.0f;
    return (word & 0x7f) == 0x7f ? __uint_as_float(0x7fffffff) : value;
  }

  __device__ static uint32_t narrow_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
    const auto in_range = [](float x) {
      return fabsf(x) > 464.0f ? __uint_as_float(0x7fffffff) : x;
    };
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(pair)
        : "f"(in_range(high)), "f"(in_range(low)));
    return pair;
#else
    const auto narrow = [](float x) -> uint32_t {
      if (!(fabsf(x) <= 464.0f)) return 0x7f;
      const float16 scaled(round_magnitude<3, -9>(fabsf(x)) * (1.0f / 256.0f));
      return __float_as_uint(x) >> 31 << 7 | scaled.bits >> 7;
    };
    return narrow(high) << 8 | narrow(low);
#endif
  }
};

// The high byte of a float16.
struct float8_e5m2 {
  uint8_t bits;

  __device__ explicit float8_e5m2(float value) {
    // The limit keeps the rounding in range, and is itself beyond a float16's.
    const float magnitude =
        round_magnitude<2, -16>(fabsf(value) > 65536.0f ? 65536.0f : fabsf(value));
    bits = __float_as_uint(value) >> 31 << 7 | float16(magnitude).bits >> 8;
  }
  __device__ explicit operator float() const { return widen(bits); }

  __device__ static float widen(uint32_t word) { return float16::widen_pair(word << 8).x; }

  __device__ static uint32_t narrow_pair(float low, float high) {
    return float8_e5m2(high).bits << 8 | float8_e5m2(low).bits;
  }
};

}  // namespace jax_norm
