// Keeps eight floats in a tile between the two passes, in 24 bytes.
#pragma once

#include "device/slab/tile_input.cuh"

namespace jax_norm::slab {

// A float's upper half goes into the slot of an input that the second pass does not need, and its
// next byte into a spare slot. So it changes by less than 2^-15 of itself, and zeros, infinities
// and NaN stay as they are.
class CarriedVector {
 public:
  __device__ CarriedVector(int slot, int spare_slot)
      : halves_(nullptr, slot), bytes_(nullptr, spare_slot) {}

  __device__ void write(SharedAddress tile, const float (&values)[8]) const {
    float halves[4], bytes[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) halves[i] = permute(values[2 * i], values[2 * i + 1], 0x7632);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float* four = values + 4 * i;
      bytes[i] = permute(permute(four[0], four[1], 0x51), permute(four[2], four[3], 0x51), 0x5410);
    }
    halves_.overwrite(tile, halves);
    bytes_.overwrite(tile, bytes);
  }

  __device__ void read(SharedAddress tile, float (&values)[8]) const {
    float halves[4], bytes[2];
    halves_.read(tile, 0, halves);
    bytes_.read(tile, 0, bytes);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i % 2 ? 0x32 : 0x10, byte = 4 + i % 4;
      values[i] = permute(halves[i / 2], bytes[i / 4], half << 8 | byte << 4 | (byte + 8));
    }
  }

 private:
  // Each hexadecimal digit chooses a byte of the result: 0 to 3 one of a's, and 4 to 7 one of b's.
  // With 8 added, that byte's top bit fills the result's byte.
  __device__ static float permute(float a, float b, int digits) {
    uint32_t word;
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(word)
        : "r"(__float_as_uint(a)), "r"(__float_as_uint(b)), "r"(digits));
    return __uint_as_float(word);
  }

  TileInput<float, 4> halves_;
  TileInput<float, 2> bytes_;
};

}  // namespace jax_norm::slab
