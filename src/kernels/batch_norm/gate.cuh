// Where an element's bit lies in the gate, which batch_norm.h describes, and who can write it.
#pragma once

#include "kernels/batch_norm/batch_norm.h"
#include "kernels/slab/walk.cuh"

namespace jax_norm::batch_norm {

// The bits by which tiling moves that element's. They are whole bytes.
__device__ inline int tiling_shift(const Common& args, unsigned outer, unsigned channel) {
  const int row = outer % kGateRows, tile = channel / kGateChannels;
  return tile * (kGateRows - 1) * kGateChannels +
         row * (kGateChannels - static_cast<int>(args.shape.channels));
}

// Turns an element's offset into its bit's, for a whole walk: its steps are multiples of kGateRows.
// Each sample's gate starts on a new byte.
template <class Variant>
__device__ int64_t gate_shift(const Common& args, const slab::Walk& walk) {
  static_assert(slab::kMinWarps % kGateRows == 0);
  const slab::Shape& shape = args.shape;
  const int tiling = args.tiled_gate ? tiling_shift(args, walk.first_outer, walk.first_channel) : 0;
  if (Variant::kPack == 8) return tiling;
  return tiling + walk.sample * (args.gate_bytes * 8 - shape.outer * shape.channels * shape.inner);
}

// Whether each byte of the gate belongs to one thread, or to two that a shuffle can join.
inline bool writes_whole_bytes(const slab::Plan& plan) {
  if (plan.ragged) return false;
  if (plan.pack != 4) return plan.pack == 8;
  if (!plan.planar) return plan.shape.channels % 8 == 0 && plan.lanes % 2 == 0;
  return plan.shape.inner % 8 == 0 && 16 % plan.lanes == 0;
}

// Where they do not, the gate is read off y afterwards. Each warp makes 32 bytes of one sample's.
template <class Y>
__global__ void gate_from_output(const __grid_constant__ ForwardArgs args, int64_t warps_a_sample) {
  const int64_t elements = args.shape.outer * args.shape.channels * args.shape.inner;
  const int64_t warp = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / 32;
  const int64_t sample = warp / warps_a_sample, first_byte = warp % warps_a_sample * 32;
  if (sample >= args.shape.samples) return;

  const int lane = threadIdx.x % 32;
  const Y* from = static_cast<const Y*>(args.y) + sample * elements;
  float y[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int64_t element = first_byte * 8 + i * 32 + lane;
    y[i] = element < elements ? static_cast<float>(from[element]) : 0.0f;
  }
  unsigned word = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const unsigned signs = __ballot_sync(kWholeWarp, y[i] > 0.0f);
    if (lane / 4 == i) word = signs;
  }
  int64_t byte = first_byte + lane;
  if (byte >= args.gate_bytes) return;
  if (args.tiled_gate) {
    byte += tiling_shift(args, byte * 8 / args.shape.channels, byte * 8 % args.shape.channels) / 8;
  }
  args.gate[sample * args.gate_bytes + byte] = word >> lane % 4 * 8;
}

}  // namespace jax_norm::batch_norm
