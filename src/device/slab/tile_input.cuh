// Brings one input array into the tiles in shared memory, and reads it from there.
#pragma once

#include "device/parts/async_copy.cuh"
#include "device/parts/vector.cuh"

namespace jax_norm::slab {

// In a tile, the array has a slot with one vector of V elements for each thread of the block.
template <class T, int V>
class TileInput {
 public:
  static constexpr int kBytes = sizeof(T) * V;
  // The smallest copy is 4 bytes, so a smaller vector arrives inside its aligned word.
  static constexpr int kSlotBytes = kBytes < 4 ? 4 : kBytes;

  // `bytes_before` is the size of a thread's slots for the arrays that come earlier in the tile.
  __device__ TileInput(const void* array, int bytes_before)
      : array_(static_cast<const T*>(array)),
        slot_(computed_once(bytes_before * blockDim.x + kSlotBytes * threadIdx.x)) {}

  __device__ void fetch(SharedAddress tile, int64_t offset, CachePolicy policy,
                        int elements = V) const {
    // Nothing past `elements` is read, because the array may end there.
    const int skip = place_in_word(offset);
    const char* from = reinterpret_cast<const char*>(array_ + offset) - skip;
    copy_async<kSlotBytes>(tile + slot_, from, elements == 0 ? 0 : skip + elements * sizeof(T),
                           policy);
  }

  // The same for an array that may start inside a vector. That is rare, so the code for it is small
  // rather than fast.
  __device__ void fetch(SharedAddress tile, int64_t offset, CachePolicy policy, int elements,
                        bool is_aligned) const {
    if (V == 1 || __builtin_expect(is_aligned, true)) return fetch(tile, offset, policy, elements);
    using Piece = BitsOf<sizeof(T) < 4 ? sizeof(T) : 4>;
    constexpr int kPieces = sizeof(T) / sizeof(Piece);
    const auto* from = reinterpret_cast<const Piece*>(array_ + offset);
#pragma unroll 1
    for (int i = 0; i < V * kPieces; ++i) {
      const uint32_t value = i < elements * kPieces ? from[i] : 0;
      asm volatile("st.shared.u%2 [%0], %1;" ::"r"(tile + slot_ + place_in_word(offset) +
                                                   i * int{sizeof(Piece)}),
                   "r"(value), "n"(8 * sizeof(Piece))
                   : "memory");
    }
  }

  __device__ void prefetch_to_l2(int64_t offset) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(array_ + offset));
  }

  template <class Value>
  __device__ void read(SharedAddress tile, int64_t offset, Value (&values)[V]) const {
    uint32_t w[kSlotBytes / 4];
    if constexpr (kBytes == 16) {
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "r"(tile + slot_));
    } else if constexpr (kBytes == 8) {
      asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(tile + slot_));
    } else {
      w[0] = read_word(tile, offset);
    }
    widen<T>(w, values);
  }

  // Replaces the thread's vector in a tile.
  template <class Value>
  __device__ void overwrite(SharedAddress tile, const Value (&values)[V]) const {
    static_assert(kBytes == 16 || kBytes == 8);
    const Vector<T, V> vector = narrow<T>(values);
    const uint32_t* w = vector.words;
    if constexpr (kBytes == 16) {
      asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(tile + slot_), "r"(w[0]),
                   "r"(w[1]), "r"(w[2]), "r"(w[3]));
    } else {
      asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(tile + slot_), "r"(w[0]), "r"(w[1]));
    }
  }

  // Reads a vector of at most 4 bytes into the word's low bits. The other bits are zero.
  __device__ uint32_t read_word(SharedAddress tile, int64_t offset) const {
    uint32_t word;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(tile + slot_));
    return word >> 8 * place_in_word(offset);
  }

 private:
  __device__ int place_in_word(int64_t offset) const {
    return kBytes < 4 ? reinterpret_cast<uint64_t>(array_ + offset) % 4 : 0;
  }

  const T* array_;
  int slot_;
};

}  // namespace jax_norm::slab
