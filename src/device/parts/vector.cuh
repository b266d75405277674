// A *vector* is a few adjacent elements that one instruction loads or stores.
#pragma once

#include "device/parts/floats.cuh"

namespace jax_norm {

// The raw bits of V elements of T, aligned so that one instruction moves them.
template <class T, int V>
struct alignas(uint32_t) alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Vector {
  uint32_t words[(sizeof(T) * V + 3) / 4];
};

// The CUDA type that moves so many bytes in one instruction.
template <int kBytes>
using BitsOf = Conditional<
    kBytes == 16, uint4,
    Conditional<kBytes == 8, uint2,
                Conditional<kBytes == 4, uint32_t, Conditional<kBytes == 2, uint16_t, uint8_t>>>>;

// Reads through L1, from an array that the kernel does not write.
template <int V, class T>
__device__ Vector<T, V> load(const T* from, bool is_aligned) {
  Vector<T, V> vector = {};
  if (__builtin_expect(is_aligned, true)) {
    using Bits = BitsOf < sizeof(T) * V<16 ? sizeof(T) * V : 16>;
#pragma unroll
    for (int i = 0; i < sizeof(T) * V / sizeof(Bits); ++i) {
      reinterpret_cast<Bits*>(&vector)[i] = __ldg(reinterpret_cast<const Bits*>(from) + i);
    }
  } else {
    using Bits = BitsOf<sizeof(T)>;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      reinterpret_cast<Bits*>(&vector)[i] = reinterpret_cast<const Bits*>(from)[i];
    }
  }
  return vector;
}

// Converts raw bits to values. A single 16-bit element is in the low half of its word.
template <class T, class Value, int V, int kWords>
__device__ void widen(const uint32_t (&words)[kWords], Value (&values)[V]) {
#pragma unroll
  for (int i = 0; i < V; ++i) {
    if constexpr (sizeof(T) == 8) {
      values[i] = __hiloint2double(words[2 * i + 1], words[2 * i]);
    } else if constexpr (sizeof(T) == 4) {
      values[i] = __uint_as_float(words[i]);
    } else if constexpr (sizeof(T) == 1) {
      values[i] = T::widen(words[i / 4] >> i % 4 * 8);
    } else {
      const float2 pair = T::widen_pair(words[i / 2]);
      values[i] = i % 2 == 0 ? pair.x : pair.y;
    }
  }
}

template <class T, class Value, int V>
__device__ Vector<T, V> narrow(const Value (&values)[V]) {
  Vector<T, V> vector;
#pragma unroll
  for (int i = 0; i < sizeof(vector) / 4; ++i) {
    if constexpr (sizeof(T) == 2) {
      vector.words[i] = T::narrow_pair(values[2 * i], values[2 * i + 1]);
    } else if constexpr (sizeof(T) == 1) {
      const Value* four = values + 4 * i;
      vector.words[i] = T::narrow_pair(four[2], four[3]) << 16 | T::narrow_pair(four[0], four[1]);
    } else if constexpr (sizeof(T) == 8) {
      vector.words[i] = i % 2 == 0 ? __double2loint(values[i / 2]) : __double2hiint(values[i / 2]);
    } else {
      vector.words[i] = __float_as_uint(values[i]);
    }
  }
  return vector;
}

template <class T, int V>
__device__ void round_to(float (&values)[V]) {
  widen<T>(narrow<T>(values).words, values);
}

// A streaming store tells L2 to evict the data first, which keeps what the kernel still needs.
template <bool kStreaming = true, class T, int V>
__device__ void store(T* to, const Real (&values)[V]) {
  if constexpr (V == 1) {
    *to = static_cast<T>(values[0]);
  } else if constexpr (sizeof(T) * V > 16) {
    const auto* halves = reinterpret_cast<const Real(*)[V / 2]>(values);
    store<kStreaming>(to, halves[0]);
    store<kStreaming>(to + V / 2, halves[1]);
  } else {
    const Vector<T, V> vector = narrow<T>(values);
    using Bits = BitsOf<sizeof(vector)>;
    if constexpr (kStreaming) {
      __stcs(reinterpret_cast<Bits*>(to), reinterpret_cast<const Bits&>(vector));
    } else {
      __stwb(reinterpret_cast<Bits*>(to), reinterpret_cast<const Bits&>(vector));
    }
  }
}

}  // namespace jax_norm
