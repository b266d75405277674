// Finds the elements of an array that lies in memory in another order, or in several parts.
// jax_norm/_region/moves.py defines the terms, and the generator prints each array's Map.
#pragma once

#include "device/region/args.h"

namespace jax_norm::region {

constexpr int kBlock = 8;  // So many adjacent elements, from a multiple of it, move together.

// Where one of the whole's blocks lies. A Map's find(block) returns it.
struct Spot {
  int part;
  uint32_t block;
};

// The Map of an array that is not moved.
struct InOrder {};

// Stands for a pointer to one of the whole's elements. Adding to it gives a real pointer, which
// holds only up to the end of its block.
template <class T, class Map>
struct MovedPointer {
  const Buffer* parts;
  int64_t element;

  __device__ T* operator+(int offset) const {
    const uint64_t index = element + offset;
    const Spot spot = Map::find(static_cast<uint32_t>(index / kBlock));
    return static_cast<T*>(parts[spot.part].array.data) + uint64_t{spot.block} * kBlock +
           index % kBlock;
  }
};

// `parts` is the array's first buffer. Its other parts follow that.
template <class T, class Map>
__device__ auto pointer_to(const Buffer* parts, int64_t element) {
  if constexpr (kIsSame<Map, InOrder>) {
    return static_cast<T*>(parts->array.data) + element;
  } else {
    return MovedPointer<T, Map>{parts, element};
  }
}

// Writes zeros to kRows runs of kWidth blocks, which start kPitch apart from block kStart on. The
// whole grid shares that work.
template <class T, uint32_t kStart, uint32_t kWidth, uint32_t kPitch, uint32_t kRows>
__device__ void clear_blocks(const Buffer& part) {
  constexpr int kStores = kBlock * sizeof(T) / sizeof(uint4);
  static_assert(kStores > 0);
  const uint64_t threads = uint64_t{gridDim.x} * blockDim.x;
#pragma unroll 1
  for (uint64_t i = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < kRows * kWidth;
       i += threads) {
    const uint32_t number = i, block = kStart + number / kWidth * kPitch + number % kWidth;
    uint4* to = static_cast<uint4*>(part.array.data) + uint64_t{block} * kStores;
#pragma unroll
    for (int store = 0; store < kStores; ++store) to[store] = {};
  }
}

}  // namespace jax_norm::region
