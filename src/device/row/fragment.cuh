// A thread's *fragment* of a row: which columns those are, and moving them between memories.
#pragma once

#include "device/parts/async_copy.cuh"
#include "device/parts/vector.cuh"
#include "device/row/plan.h"

namespace jax_norm::row {

using Values = Real[kElements];

// One bit for each of a thread's elements.
using Flags = unsigned;
constexpr Flags kAll = (1u << kElements) - 1;

template <class Function>
__device__ __forceinline__ void each_element(Function function) {
#pragma unroll
  for (int i = 0; i < kElements; ++i) function(i);
}

// The sum of term(i) over a thread's elements. Two chains of additions halve its latency.
template <class Term>
__device__ __forceinline__ Real sum_of(Term term) {
  Real sums[2] = {term(0), term(1)};
#pragma unroll
  for (int i = 2; i < kElements; ++i) sums[i % 2] += term(i);
  return sums[0] + sums[1];
}

// The thread's unit that comes `index` units after the one at `first`.
__device__ inline float4& unit_at(SharedAddress first, int index = 0) {
  return static_cast<float4*>(__cvta_shared_to_generic(first))[index * (kUnitStride / kUnitBytes)];
}

template <class T>
__device__ void read_units(SharedAddress from, Values& values) {
  uint32_t words[kElements * sizeof(T) / 4];
#pragma unroll
  for (int i = 0; i < sizeof(words) / 4; i += 4) {
    const float4 unit = unit_at(from, i / 4);
    words[i] = __float_as_uint(unit.x), words[i + 1] = __float_as_uint(unit.y);
    words[i + 2] = __float_as_uint(unit.z), words[i + 3] = __float_as_uint(unit.w);
  }
  widen<T>(words, values);
}

template <class T = Real>
__device__ void write_units(SharedAddress to, const Values& values) {
  const Vector<T, kElements> vector = narrow<T>(values);
#pragma unroll
  for (int i = 0; i < sizeof(vector) / 4; i += 4) {
    const uint32_t* words = vector.words + i;
    unit_at(to, i / 4) = {__uint_as_float(words[0]), __uint_as_float(words[1]),
                          __uint_as_float(words[2]), __uint_as_float(words[3])};
  }
}

// Neighbouring threads have neighbouring vectors, so a thread's own vectors lie `stride` apart.
//
// For RoPE, a variant may pair halves. Then only the first half of a thread's vectors lie so, and
// each of the others holds the partners of one of those. The plan's `paired_columns` are paired
// half with half, and so are any remaining columns, which have no partners of their own.
template <Variant K>
struct Fragment {
  static constexpr int V = K.vector_size;
  static constexpr int kVectors = kElements / V;
  static constexpr int kSides = K.pairs_halves ? 2 : 1;
  static constexpr int kSideVectors = kVectors / kSides;
  static constexpr Flags kWholeVector = (1u << V) - 1;

  int first;    // The first element's column. It is negative if that is in the previous row.
  int stride;   // The columns from one vector to the next.
  Flags valid;  // The elements that are in the row.
  int side_columns, paired_half;

  __device__ Fragment(const Plan& plan, int part, int thread, int phase)
      : first((part * kSideVectors * plan.threads_per_row + thread) * V - phase),
        stride(plan.threads_per_row * V),
        valid(0),
        side_columns(static_cast<int>(plan.shape.width) / kSides),
        paired_half(plan.paired_columns / 2) {
    // Where the Op knows these sizes, every test of `valid` goes away.
    const bool is_full = plan.shape.width == int64_t{plan.parts} * plan.threads_per_row * kElements;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const int column = first + k % kSideVectors * stride;
      if constexpr (K.ragged) {
        const int end = min(max(side_columns - column, 0), V);
        valid |= ((1u << end) - 1 & ~0u << max(-column, 0)) << k * V;
      } else if (is_full || column < side_columns) {
        valid |= kWholeVector << k * V;
      }
    }
  }

  // The columns from `first` to vector k.
  __device__ int offset(int k) const {
    if constexpr (!K.pairs_halves) return k * stride;
    const int own = k % kSideVectors * stride;
    const bool is_paired = first + own < paired_half;
    if (k < kSideVectors) return own + (is_paired ? 0 : paired_half);
    return own + (is_paired ? paired_half : side_columns);
  }

  __device__ int column(int element) const { return first + offset(element / V) + element % V; }

  // Whether an element is in the row. Unless rows are ragged, one flag serves a whole vector.
  __device__ bool has(int element) const {
    return valid >> (K.ragged ? element : element / V * V) & 1;
  }

  __device__ static Flags of_vector(Flags flags, int k) { return flags >> k * V & kWholeVector; }

  // The sum of the elements that are in the row. Each passes through only four additions.
  __device__ Real sum_as_tree(const Values& values) const {
    Values sums;
    each_element([&](int i) { sums[i] = K.ragged && !has(i) ? 0.0f : values[i]; });
#pragma unroll
    for (int level = 0; 1 << level < kElements; ++level) {
      const int step = 1 << level;
#pragma unroll
      for (int i = 0; i < kElements; i += 2 * step) {
        sums[i] += sums[i + step];
        if (!K.ragged && 2 * step == V && !has(i)) sums[i] = 0.0f;
      }
    }
    return sums[0];
  }

  // Zeroes the elements of the previous row. Those past the row's end already arrive as zeros.
  __device__ void clear_foreign(Values& values) const {
    if constexpr (K.ragged) {
#pragma unroll
      for (int i = 0; i < V - 1; ++i) values[i] = first + i < 0 ? 0.0f : values[i];
    }
  }

  // Starts copying the elements up to the last one in `flags`, and fills the rest with zeros.
  // `from` plus a vector's offset points to that vector. The cache policy is optional.
  template <class T, class Pointer, class... Policy>
  __device__ void fetch(SharedAddress to, Pointer from, Flags flags, Policy... policy) const {
    constexpr int kVectorBytes = V * sizeof(T), kCopyBytes = kVectorBytes < 16 ? kVectorBytes : 16;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const Flags present = of_vector(flags, k);
      // Reading stops at the row's end, which may be the array's.
      const int bytes =
          K.ragged ? (32 - __clz(present)) * sizeof(T) : (present != 0 ? kCopyBytes : 0);
#pragma unroll
      for (int done = 0; done < kVectorBytes; done += kCopyBytes) {
        const int place = k * kVectorBytes + done;
        copy_async<kCopyBytes>(to + place / kUnitBytes * kUnitStride + place % kUnitBytes,
                               from + offset(k) + done / sizeof(T), bytes, policy...);
      }
    }
  }

  // The same for an array that is not aligned. No asynchronous copy is as small as a 16-bit
  // element, so these go through registers.
  template <class T>
  __device__ void load(SharedAddress to, const T* from, Flags flags) const {
    using Bits = Conditional<sizeof(T) == 4, uint32_t, uint16_t>;
    constexpr int kPerWord = 4 / sizeof(T);
    uint32_t words[kElements / kPerWord] = {};
    each_element([&](int i) {
      const Bits* element = reinterpret_cast<const Bits*>(from) + offset(i / V) + i % V;
      words[i / kPerWord] |= uint32_t{flags >> i & 1 ? *element : Bits{}} << i % kPerWord * 16;
    });
#pragma unroll
    for (int i = 0; i < kElements / kPerWord; i += 4) {
      unit_at(to, i / 4) = {__uint_as_float(words[i]), __uint_as_float(words[i + 1]),
                            __uint_as_float(words[i + 2]), __uint_as_float(words[i + 3])};
    }
  }

  // Writes the elements in `flags`. `to` plus a vector's offset points to that vector.
  template <class T, class Pointer>
  __device__ void write(Pointer to, Flags flags, const Values& values) const {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const auto& vector = reinterpret_cast<const Real(&)[V]>(values[k * V]);
      const Flags present = of_vector(flags, k);
      if (K.aligned && (K.ragged ? present == kWholeVector : present != 0)) {
        store</*kStreaming=*/false>(to + offset(k), vector);
      } else if (K.ragged && present != 0) {
#pragma unroll
        for (int i = 0; i < V; ++i) {
          if (present >> i & 1) (to + offset(k))[i] = static_cast<T>(vector[i]);
        }
      }
    }
  }
};

}  // namespace jax_norm::row
