// ReLU, SiLU and their derivatives. They work on whole vectors, so that the branch on the
// activation is taken once for several elements.
#pragma once

#include "device/parts/real.cuh"
#include "device/parts/types.h"

namespace jax_norm {

// Its relative error grows with |z|, to 5e-6 where the result leaves the range of a float.
__device__ inline float coarse_exp(float z) {
  constexpr float kLog2E = 1.4426950409f;
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(kLog2E * z));
  return y;
}

__device__ inline float sigmoid(float z) { return reciprocal(1.0f + coarse_exp(-z)); }
__device__ inline double sigmoid(double z) { return 1 / (1 + exp(-z)); }

// This uses the special function unit once, where sigmoid() uses it twice, and that unit would
// limit a kernel on bfloat16. Its error is far below bfloat16's rounding, but not below float16's.
__device__ inline float coarse_tanh(float z) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(z));
  return y;
}

__device__ inline float relu(float z) {
  float y;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(y) : "f"(z));  // fmaxf would hide a NaN.
  return y;
}

template <bool kCoarse = false, int V>
__device__ void activate(Activation activation, float (&z)[V]) {
  if (activation == Activation::kRelu) {
#pragma unroll
    for (int i = 0; i < V; ++i) z[i] = relu(z[i]);
  } else if (activation == Activation::kSilu) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float half = 0.5f * z[i];
      z[i] = kCoarse ? fmaf(half, coarse_tanh(half), half) : z[i] * sigmoid(z[i]);
    }
  }
}

// Turns the gradient of activation(z) into that of z.
template <bool kCoarse = false, int V>
__device__ void through_activation(Activation activation, const float (&z)[V], float (&grad)[V]) {
  if (activation == Activation::kRelu) {
#pragma unroll
    for (int i = 0; i < V; ++i) grad[i] = z[i] > 0.0f ? grad[i] : 0.0f;
  } else if (activation == Activation::kSilu) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if constexpr (kCoarse) {
        const float half = 0.5f * z[i], t = coarse_tanh(half);
        grad[i] *= fmaf(fmaf(half, fmaf(-t, t, 1.0f), t), 0.5f, 0.5f);
      } else {
        const float s = sigmoid(z[i]);
        grad[i] *= fmaf(z[i], fmaf(-s, s, s), s);
      }
    }
  }
}

// Bit i says whether ReLU lets z[i] through.
template <int V>
__device__ unsigned relu_mask_of(const float (&z)[V]) {
  unsigned mask = 0;
#pragma unroll
  for (int i = 0; i < V; ++i) mask |= z[i] > 0.0f ? 1u << i : 0u;
  return mask;
}

template <int V>
__device__ void through_relu_mask(unsigned mask, float (&grad)[V]) {
#pragma unroll
  for (int i = 0; i < V; ++i) grad[i] = mask & (1u << i) ? grad[i] : 0.0f;
}

}  // namespace jax_norm
