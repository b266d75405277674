// Merging partial statistics. Every merge has a fixed order, so results repeat bit for bit.
//
// A partial is a float2 that describes `count` values. A reducer says how to merge several by plain
// addition: `to_sum` restates a partial relative to an origin that all of them share, and
// `from_sum` turns the total back into a partial.
#pragma once

#include "kernels/parts/reciprocal.cuh"

namespace jax_norm {

constexpr unsigned kWholeWarp = 0xffffffffu;

// Two running sums.
struct Sums {
  __device__ static float2 to_sum(float2 partial, float, float) { return partial; }
  __device__ static float2 from_sum(float2 sum, float, float) { return sum; }
};

// A mean and the sum of squared deviations from it. The origin is the first partial's mean, so the
// cancellation in a merge is bounded by the number of partials, however large the mean is.
struct Moments {
  // Adds one value to each partial, after `before` others: Welford's update.
  template <int V>
  __device__ static void add(float2 (&partials)[V], const float (&values)[V], int before) {
    const float weight = reciprocal(before + 1);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float delta = values[i] - partials[i].x;
      partials[i].x = fmaf(delta, weight, partials[i].x);
      partials[i].y = fmaf(delta, values[i] - partials[i].x, partials[i].y);
    }
  }

  // Adds V values to one partial, after `before` other such packs.
  template <int V>
    requires(V > 1)
  __device__ static void add(float2 (&partial)[1], const float (&values)[V], int before) {
    const float origin = before == 0 ? values[0] : partial[0].x;
    float2 sum = {0.0f, partial[0].y};
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float delta = values[i] - origin;
      sum = {sum.x + delta, fmaf(delta, delta, sum.y)};
    }
    partial[0] = from_sum(sum, static_cast<float>(before + 1) * V, origin);
  }

  __device__ static float2 to_sum(float2 partial, float count, float origin) {
    const float delta = partial.x - origin;
    const float total = count * delta;
    return {total, fmaf(total, delta, partial.y)};
  }

  __device__ static float2 from_sum(float2 sum, float count, float origin) {
    const float delta = sum.x * reciprocal(fmaxf(count, 1.0f));
    const float squares = fmaf(-sum.x, delta, sum.y);
    return {origin + delta, squares < 0.0f ? 0.0f : squares};
  }
};

__device__ inline void operator+=(float2& a, float2 b) {
  a.x += b.x;
  a.y += b.y;
}

// Reads a warp as rows of `width` lanes and merges each column into the first row. Lanes past the
// last whole row must hold empty partials.
template <class Reducer, int V>
__device__ void merge_warp_rows(float2 (&partials)[V], int width, float count, float warp_count) {
  const int lane = threadIdx.x % 32;
  float origins[V];
#pragma unroll
  for (int i = 0; i < V; ++i) {
    origins[i] = __shfl_sync(kWholeWarp, partials[i].x, lane % width);
    partials[i] = Reducer::to_sum(partials[i], count, origins[i]);
  }
  for (int distance = width; distance < 32; distance *= 2) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float2 other = {__shfl_down_sync(kWholeWarp, partials[i].x, distance),
                            __shfl_down_sync(kWholeWarp, partials[i].y, distance)};
      if (lane + distance < 32) partials[i] += other;
    }
  }
#pragma unroll
  for (int i = 0; i < V; ++i) partials[i] = Reducer::from_sum(partials[i], warp_count, origins[i]);
}

// Merges partial_at(0) ... partial_at(parts - 1) in each aligned group of `crew` lanes, a power of
// two. The whole warp calls it, and every lane gets its group's result.
template <class Reducer, class PartialAt, class CountAt>
__device__ float2 merge_list(int parts, int crew, float count, PartialAt partial_at,
                             CountAt count_at) {
  constexpr int kBatch = 6;  // Loads in flight: the list may be in global memory.
  const float origin = parts > 0 ? partial_at(0).x : 0.0f;
  float2 sum = {};
  for (int first = threadIdx.x & (crew - 1); first < parts; first += kBatch * crew) {
    float2 batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * crew < parts) batch[i] = partial_at(first + i * crew);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int part = first + i * crew;
      if (part < parts) sum += Reducer::to_sum(batch[i], count_at(part), origin);
    }
  }
  for (int distance = 1; distance < crew; distance *= 2) {
    sum += {__shfl_xor_sync(kWholeWarp, sum.x, distance),
            __shfl_xor_sync(kWholeWarp, sum.y, distance)};
  }
  return Reducer::from_sum(sum, count, origin);
}

}  // namespace jax_norm
