// The 16-bit float types, and their conversions from and to float.
//
// CUDA's own headers for these types would add to the time of every NVRTC compilation.
#pragma once

#include "device/parts/types.h"

namespace jax_norm {

// Each type also converts two values at once. The first of them is in the word's low half.
struct bfloat16 {
  uint16_t bits;

  bfloat16() = default;
  __device__ explicit bfloat16(float value) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  }
  __device__ explicit operator float() const { return widen_pair(bits).x; }

  __device__ static float2 widen_pair(uint32_t word) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
  }

  __device__ static uint32_t narrow_pair(float low, float high) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }
};

struct float16 {
  uint16_t bits;

  float16() = default;
  __device__ explicit float16(float value) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  }
  __device__ explicit operator float() const { return widen_pair(bits).x; }

  __device__ static float2 widen_pair(uint32_t word) {
    float2 pair;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, "
        "high; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
    return pair;
  }

  __device__ static uint32_t narrow_pair(float low, float high) {
    uint32_t word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }
};

template <class T>
__device__ Real to_real(T element) {
  return static_cast<Conditional<sizeof(T) == 8, double, float>>(element);
}

// Calls visit(T{}), where T is the element type of a dtype that is only known at run time. A
// kernel that computes in double gets such arrays only as doubles.
template <bool kMayBeFloat = true, class Visit>
__device__ __forceinline__ void with_type(DType dtype, Visit visit) {
  if constexpr (kIsDouble) {
    visit(0.0);
  } else if (dtype == DType::kBF16) {
    visit(bfloat16{});
  } else if (!kMayBeFloat || dtype == DType::kF16) {
    visit(float16{});
  } else if constexpr (kMayBeFloat) {
    visit(0.0f);
  }
}

}  // namespace jax_norm
