// The fused activations and their slopes, a pack at a time, so that one branch serves a pack.
#pragma once

#include "kernels/parts/reciprocal.cuh"
#include "kernels/types.h"

namespace jax_norm {

__device__ inline float sigmoid(float z) {
  constexpr float kLog2E = 1.4426950409f;
  float decay;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(-kLog2E * z));
  return reciprocal(1.0f + decay);
}

// One trip to the special function unit, where sigmoid takes two. That unit would bound a kernel
// on bfloat16, whose rounding is far coarser than this error. float16's is not.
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
__device__ unsigned relu_gate(const float (&z)[V]) {
  unsigned gate = 0;
#pragma unroll
  for (int i = 0; i < V; ++i) gate |= z[i] > 0.0f ? 1u << i : 0u;
  return gate;
}

template <int V>
__device__ void through_gate(unsigned gate, float (&grad)[V]) {
#pragma unroll
  for (int i = 0; i < V; ++i) grad[i] = gate & (1u << i) ? grad[i] : 0.0f;
}

}  // namespace jax_norm
