// Dropout's mask, which each direction computes anew. jax_norm/_region/dropout.py defines it.
#pragma once

#include "device/parts/philox.cuh"
#include "device/row/fragment.cuh"

namespace jax_norm::row {

// Which of the columns from 8 * octet to 8 * octet + 7 are kept.
__device__ inline Flags kept_in_octet(int octet, int branch, uint2 seed, uint32_t threshold) {
  const uint4 bits = philox(make_uint4(octet, branch, seed.x, seed.y));
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  Flags kept = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t at_top = i % 2 == 0 ? words[i / 2] << 16 : words[i / 2];
    if (at_top >= threshold << 16) kept |= 1u << i;
  }
  return kept;
}

// Which of a fragment's elements are kept, in the row that has this seed.
template <Variant K>
__device__ Flags kept_in_fragment(const Fragment<K>& fragment, int branch, uint2 seed,
                                  uint32_t threshold) {
  constexpr int V = K.vector_size;
  Flags kept = 0;
#pragma unroll(V == 8 ? 2 : 1)
  for (int k = 0; k < Fragment<K>::kVectors; ++k) {
    const int column = fragment.first + k * fragment.stride;
    Flags near = kept_in_octet(column >> 3, branch, seed, threshold);
    if constexpr (V < 8) {
      if (K.ragged && (column & 7) + V > 8) {
        near |= kept_in_octet((column >> 3) + 1, branch, seed, threshold) << 8;
      }
      near >>= column & 7;
    }
    kept |= (near & Fragment<K>::kWholeVector) << k * V;
  }
  return kept;
}

}  // namespace jax_norm::row
