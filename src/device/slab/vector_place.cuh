// Where a thread's vector lies, and which of its elements are pads.
#pragma once

#include "device/slab/tile_input.cuh"

namespace jax_norm::slab {

template <int V, bool kRagged>
struct VectorPlace {
  int64_t offset;          // In elements, from the start of the array.
  int first = 0, end = V;  // The elements from `first` up to `end` are real, and the rest pads.

  // The vector with that `index` in a plane of `plane` elements. `unaligned` is the plane's start
  // plus index * V. A ragged plane's vectors begin at the multiple of V below that.
  __device__ VectorPlace(int64_t unaligned, int64_t index, int64_t plane) : offset(unaligned) {
    if constexpr (kRagged) {
      const int phase = unaligned & (V - 1);
      offset -= phase;
      first = index == 0 ? phase : 0;
      end = min(max(plane + phase - index * V, int64_t{0}), int64_t{V});
    }
  }

  // Reading stops at the plane's end, which may be the array's.
  template <class T>
  __device__ void fetch(const TileInput<T, V>& array, SharedAddress tile, CachePolicy policy,
                        bool is_aligned) const {
    array.fetch(tile, offset, policy, end, is_aligned);
  }

  __device__ void fill_pads(Real (&values)[V], Real filler) const {
    if (is_whole()) return;
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = has(i) ? values[i] : filler;
  }

  __device__ bool has(int i) const { return !kRagged || (first <= i && i < end); }
  __device__ int count() const { return end - first; }

  __device__ Real first_of(const Real (&values)[V]) const {
    Real value = values[0];
#pragma unroll
    for (int i = 1; i < V; ++i) value = i == first ? values[i] : value;
    return value;
  }

  template <class T>
  __device__ void write(void* array, const Real (&values)[V]) const {
    T* to = static_cast<T*>(array) + offset;
    if (is_whole()) return store(to, values);
    if constexpr (kRagged) write_part<0, V>(to, narrow<T>(values));
  }

 private:
  // Writes the real elements with as few stores as alignment allows, because L2 is slow at stores
  // that cover only part of a sector.
  template <int kFirst, int kCount, class T>
  __device__ void write_part(T* to, const Vector<T, V>& vector) const {
    constexpr int kByte = kFirst * sizeof(T), kBytes = kCount * sizeof(T);
    if (kCount < V && first <= kFirst && kFirst + kCount <= end) {
      const uint32_t* words = vector.words + kByte / 4;
      if constexpr (kBytes == 8) *reinterpret_cast<uint2*>(to + kFirst) = {words[0], words[1]};
      if constexpr (kBytes == 4) *reinterpret_cast<uint32_t*>(to + kFirst) = *words;
      using Small = Conditional<kBytes == 2, uint16_t, uint8_t>;
      if constexpr (kBytes < 4) *reinterpret_cast<Small*>(to + kFirst) = *words >> kByte % 4 * 8;
    } else if constexpr (kCount > 1) {
      write_part<kFirst, kCount / 2>(to, vector);
      write_part<kFirst + kCount / 2, kCount / 2>(to, vector);
    }
  }

  __device__ bool is_whole() const { return !kRagged || (first == 0 && end == V); }
};

}  // namespace jax_norm::slab
