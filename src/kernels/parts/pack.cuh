// Moving a few adjacent elements at once, and converting them from and to float.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/types.h"

namespace jax_norm {

// The raw bits of V elements of T, aligned so that one instruction moves them.
template <class T, int V>
struct alignas(sizeof(T) * V) Pack {
  uint32_t words[sizeof(T) * V / 4];
};

template <class T>
__device__ float2 widen_pair(uint32_t word) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  }
}

template <class T>
__device__ uint32_t narrow_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

// The elements in `words`, which for a single one holds it in its low bits.
template <class T, int V, int kWords>
__device__ void widen(const uint32_t (&words)[kWords], float (&values)[V]) {
#pragma unroll
  for (int i = 0; i < V; ++i) {
    if constexpr (sizeof(T) == 4) {
      values[i] = __uint_as_float(words[i]);
    } else {
      const float2 pair = widen_pair<T>(words[i / 2]);
      values[i] = i % 2 == 0 ? pair.x : pair.y;
    }
  }
}

template <class T, int V>
__device__ Pack<T, V> narrow(const float (&values)[V]) {
  Pack<T, V> pack;
#pragma unroll
  for (int i = 0; i < sizeof(pack) / 4; ++i) {
    if constexpr (sizeof(T) == 2) {
      pack.words[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
    } else {
      pack.words[i] = __float_as_uint(values[i]);
    }
  }
  return pack;
}

template <class T, int V>
__device__ void round_to(float (&values)[V]) {
  widen<T>(narrow<T>(values).words, values);
}

// Streaming data does not push what a kernel still needs out of L2.
template <bool kStreaming = true, class T, int V>
__device__ void store(T* to, const float (&values)[V]) {
  if constexpr (V == 1) {
    *to = static_cast<T>(values[0]);
  } else {
    const Pack<T, V> pack = narrow<T>(values);
    using Bits = std::conditional_t<sizeof(pack) == 16, uint4, uint2>;
    if constexpr (kStreaming) {
      __stcs(reinterpret_cast<Bits*>(to), reinterpret_cast<const Bits&>(pack));
    } else {
      __stwb(reinterpret_cast<Bits*>(to), reinterpret_cast<const Bits&>(pack));
    }
  }
}

// Calls visit(T{}) with the dtype's element type.
template <bool kMayBeFloat = true, class Visit>
__device__ __forceinline__ void with_type(DType dtype, Visit visit) {
  if (dtype == DType::kBF16) {
    visit(__nv_bfloat16{});
  } else if (!kMayBeFloat || dtype == DType::kF16) {
    visit(__half{});
  } else if constexpr (kMayBeFloat) {
    visit(0.0f);
  }
}

__device__ inline float load(const Parameter& parameter, int64_t index, float if_absent) {
  float value = if_absent;
  if (parameter.data == nullptr) return value;
  with_type(parameter.dtype, [&]<class T>(T) {
    value = static_cast<float>(static_cast<const T*>(parameter.data)[index]);
  });
  return value;
}

}  // namespace jax_norm
