// Dropout's mask, made anew in each direction. jax_norm/_row/dropout.py defines it.
#pragma once

#include "kernels/parts/philox.cuh"
#include "kernels/row/columns.cuh"
#include "kernels/row_norm/row_norm.h"

namespace jax_norm::row_norm {

using row::each_element;
using row::Flags;
using row::Values;
using row::Variant;

// Which of columns 8 * group to 8 * group + 7 stay.
__device__ inline Flags kept_in_group(int group, int branch, uint2 seed, uint32_t threshold) {
  const uint4 bits = philox(make_uint4(group, branch, seed.x, seed.y));
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  Flags kept = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t at_top = i % 2 == 0 ? words[i / 2] << 16 : words[i / 2];
    if (at_top >= threshold << 16) kept |= 1u << i;
  }
  return kept;
}

// Which of the thread's elements stay.
template <Variant K>
__device__ Flags kept_in_row(const Common& args, int branch, const row::Row<K>& row) {
  using Share = row::Share<K>;
  constexpr int V = K.pack;
  const uint32_t threshold = args.dropouts[branch].threshold;
  if (threshold == 0) return row::kAll;
  const uint2 seed = row.read_words(args.seeds);
  Flags kept = 0;
#pragma unroll(V == 8 ? 2 : 1)
  for (int k = 0; k < Share::kPacks; ++k) {
    const int column = row.share.first + k * row.share.stride;
    Flags near = kept_in_group(column >> 3, branch, seed, threshold);
    if constexpr (V < 8) {
      if (Share::kMayBeRagged && (column & 7) + V > 8)
        near |= kept_in_group((column >> 3) + 1, branch, seed, threshold) << 8;
      near >>= column & 7;
    }
    kept |= (near & Share::kWholePack) << k * V;
  }
  return kept;
}

__device__ inline void drop(const Dropout& dropout, Flags kept, Values& values) {
  if (dropout.threshold == 0) return;
  each_element([&](int i) { values[i] = kept >> i & 1 ? values[i] * dropout.gain : 0.0f; });
}

// dropout(x + pre_bias) + dropout(parallel_x).
template <Variant K>
__device__ void add_branches(const Common& args, const row::Tables<K>& tables,
                             const row::Row<K>& row, const Flags (&kept)[2], Values& sum) {
  row.read(args.branches[0], sum);
  tables.apply({}, args.parameters[kPreBias], sum);
  drop(args.dropouts[0], kept[0], sum);
  if (!args.branches[1].data) return;
  Values parallel;
  row.read(args.branches[1], parallel);
  drop(args.dropouts[1], kept[1], parallel);
  each_element([&](int i) { sum[i] += parallel[i]; });
}

}  // namespace jax_norm::row_norm
