// Asynchronous copies from global memory into shared memory that only the copying thread reads.
//
// They keep many loads in flight without registers or unrolling, and need no block barrier.
#pragma once

#include "device/parts/cache.cuh"

namespace jax_norm {

// Closes the current group of copies. await_copies() counts groups, including empty ones.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all groups but the newest `kPending`.
template <int kPending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// An address in shared memory. With pointers, the compiler rederives the base at every use.
using SharedAddress = uint32_t;

// Hides where an address came from, so that the compiler keeps it in one register instead of
// recomputing it from several.
__device__ inline SharedAddress computed_once(SharedAddress address) {
  asm("" : "+r"(address));
  return address;
}

// What follows from the result is computed again at each call. The compiler would otherwise compute
// it once, and keep it in registers through the loops in between.
template <class Word>
__device__ Word computed_here(Word value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ inline SharedAddress address_of(const void* shared) {
  return computed_here<SharedAddress>(__cvta_generic_to_shared(shared));
}

// Copies through L1. It reads only the first `bytes`, which may be 0, and fills the rest with
// zeros.
template <int kBytes>
__device__ void copy_async(SharedAddress to, const void* from, int bytes = kBytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
               "r"(bytes)
               : "memory");
}

// The same for data that no other thread reads, which should bypass L1. Only a 16-byte copy can.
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

}  // namespace jax_norm
