// Asynchronous copies from global memory into shared memory that only the copying thread reads.
//
// They keep many loads in flight without registers or unrolling, and need no block barrier.
#pragma once

#include <cstdint>

#include "kernels/parts/cache.cuh"
#include "kernels/parts/pack.cuh"

namespace jax_norm {

// Closes a group of copies. Waits count groups, empty ones too.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all groups but the newest `kPending`.
template <int kPending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// An address in shared memory. With pointers, the compiler rederives the base at every use.
using SharedAddress = uint32_t;

// Hides where an address came from, so that the compiler keeps it rather than its ingredients.
__device__ inline SharedAddress computed_once(SharedAddress address) {
  asm("" : "+r"(address));
  return address;
}

__device__ inline SharedAddress address_of(const void* shared) {
  SharedAddress address = __cvta_generic_to_shared(shared);
  asm volatile("" : "+r"(address));
  return address;
}

// Reads only the first `bytes`, which may be none, and fills up with zeros. It goes through L1.
template <int kBytes>
__device__ void copy_async(SharedAddress to, const void* from, int bytes = kBytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
               "r"(bytes)
               : "memory");
}

// The same for data that only this thread reads. Only a 16-byte copy can pass L1 by.
template <int kBytes>
__device__ void copy_async(SharedAddress to, const void* from, int bytes, CachePolicy policy) {
  if constexpr (kBytes == 16) {
    // The mask changes no address. It stops ptxas 13.0 from folding a uniform register into this
    // one, which together with a cache hint makes an illegal instruction.
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to & ~15u),
        "l"(from), "r"(bytes), "l"(policy)
        : "memory");
  } else {
    copy_async<kBytes>(to, from, bytes);
  }
}

// One array's place in a tile: a pack of V elements for each thread of the block.
template <class T, int V>
class Staged {
 public:
  static constexpr int kBytes = sizeof(T) * V;
  // The smallest copy is 4 bytes, so a smaller pack arrives inside its aligned word.
  static constexpr int kSlotBytes = kBytes < 4 ? 4 : kBytes;

  // `bytes_before` is what each thread has in the tile ahead of this array.
  __device__ Staged(const void* array, int bytes_before)
      : array_(static_cast<const T*>(array)),
        slot_(computed_once(bytes_before * blockDim.x + kSlotBytes * threadIdx.x)) {}

  __device__ void fetch(SharedAddress tile, int64_t offset, CachePolicy policy,
                        int elements = V) const {
    // A read stops after those elements, where the array may end.
    const int skip = place_in_word(offset);
    const char* from = reinterpret_cast<const char*>(array_ + offset) - skip;
    copy_async<kSlotBytes>(tile + slot_, from, elements == 0 ? 0 : skip + elements * sizeof(T),
                           policy);
  }

  __device__ void prefetch_to_l2(int64_t offset) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(array_ + offset));
  }

  __device__ void read(SharedAddress tile, int64_t offset, float (&values)[V]) const {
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

  // A pack of at most 4 bytes, in the low bits. Any bits above it are zero.
  __device__ uint32_t read_word(SharedAddress tile, int64_t offset) const {
    uint32_t word;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(tile + slot_));
    return word >> 8 * place_in_word(offset);
  }

 private:
  __device__ int place_in_word(int64_t offset) const {
    return kBytes < 4 ? reinterpret_cast<uintptr_t>(array_ + offset) % 4 : 0;
  }

  const T* array_;
  int slot_;
};

}  // namespace jax_norm
