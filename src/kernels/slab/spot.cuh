// Where a thread's pack lies, and which of its elements are pads.
#pragma once

#include "kernels/parts/staging.cuh"

namespace jax_norm::slab {

template <int V, bool kRagged>
struct Spot {
  int64_t offset;          // In elements, from the start of the array.
  int first = 0, end = V;  // The elements in between are no pads.

  // The plane's `pack`-th, which would lie at `unaligned` if the plane started on a whole one.
  __device__ Spot(int64_t unaligned, int pack, int plane) : offset(unaligned) {
    if constexpr (kRagged) {
      const int phase = unaligned & (V - 1);
      offset -= phase;
      first = phase - pack * V;
      end = min(max(first + plane, 0), V);
    }
  }

  // Reading stops at the plane's end, which may be the array's.
  template <class T>
  __device__ void fetch(const Staged<T, V>& array, SharedAddress tile, CachePolicy policy) const {
    array.fetch(tile, offset, policy, end);
  }

  __device__ void fill_pads(float (&values)[V], float filler) const {
    if (is_whole()) return;
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = has(i) ? values[i] : filler;
  }

  template <class T>
  __device__ void write(void* array, const float (&values)[V]) const {
    T* to = static_cast<T*>(array) + offset;
    if (is_whole()) return store(to, values);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (has(i)) to[i] = static_cast<T>(values[i]);
    }
  }

 private:
  __device__ bool is_whole() const { return !kRagged || (first <= 0 && end == V); }
  __device__ bool has(int i) const { return first <= i && i < end; }
};

}  // namespace jax_norm::slab
