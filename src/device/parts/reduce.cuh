// Merging partial statistics. Every merge has a fixed order, so results repeat bit for bit.
//
// A partial is a float2 that describes `count` values. A reducer says how to merge several by plain
// addition: `to_sum` restates a partial relative to an origin that all of them share, and
// `from_sum` turns the total back into a partial.
#pragma once

#include "device/parts/reciprocal.cuh"
#include "device/parts/types.h"

namespace jax_norm {

constexpr unsigned kWholeWarp = 0xffffffffu;

// The reducer for a partial that is two plain sums.
struct Sums {
  __device__ static float2 to_sum(float2 partial, float, float) { return partial; }
  __device__ static float2 from_sum(float2 sum, float, float) { return sum; }
};

// The reducer for a partial that is a mean and the sum of squared deviations from it. The origin is
// the first partial's mean, so the cancellation in a merge is bounded by the number of partials,
// however large the mean is.
struct Moments {
  // Welford's update: adds one value to each partial, which has `before` values so far.
  //
  // If a value is a product, a plain subtraction would fuse with it and see it unrounded. The first
  // value would then differ from its own mean, and add that error times its size to the squares.
  template <int V>
  __device__ static void add(float2 (&partials)[V], const float (&values)[V], int before) {
    const float weight = reciprocal(before + 1);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float delta = __fsub_rn(values[i], partials[i].x);
      partials[i].x = fmaf(delta, weight, partials[i].x);
      partials[i].y = fmaf(delta, __fsub_rn(values[i], partials[i].x), partials[i].y);
    }
  }

  // Adds a vector of values to one partial, which has `before` such vectors so far.
  template <int V>
    requires(V > 1)
  __device__ static void add(float2 (&partial)[1], const float (&values)[V], int before) {
    const float origin = before == 0 ? values[0] : partial[0].x;
    add_around(origin, partial[0], values, static_cast<float>(before + 1) * V);
  }

  // Adds V values to a partial whose mean is `origin`, or which is empty. `count` is its new
  // number of values. A value that equals the origin adds nothing, so `count` may leave it out.
  template <int V>
  __device__ static void add_around(float origin, float2& partial, const float (&values)[V],
                                    float count) {
    float2 sum = {0.0f, partial.y};
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float delta = values[i] - origin;
      sum = {sum.x + delta, fmaf(delta, delta, sum.y)};
    }
    partial = from_sum(sum, count, origin);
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

// Merges partials one after another, within a thread.
template <class Reducer>
class Merger {
 public:
  // `first` only sets the origin, and is still to be added.
  __device__ explicit Merger(float2 first) : origin_(first.x) {}

  __device__ void add(float2 partial, float count) {
    sum_ += Reducer::to_sum(partial, count, origin_);
    count_ += count;
  }

  // Moves the origin to the mean so far. If the first partial is an outlier, the cancellation grows
  // with the number of partials that are merged around it, so a long merge does this after a few.
  __device__ void recenter() {
    const float2 partial = result();
    origin_ = partial.x;
    sum_ = Reducer::to_sum(partial, count_, origin_);
  }

  __device__ float count() const { return count_; }
  __device__ float2 result() const { return Reducer::from_sum(sum_, count_, origin_); }

 private:
  float origin_;
  float2 sum_ = {};
  float count_ = 0;
};

// Merges moments whose counts differ widely, or are 0, where no one partial is a safe origin. Each
// step is the pairwise update of Chan, Golub and LeVeque, which has no cancellation. The mean is
// kept as an offset from the first one, so that a large mean is rounded only once.
class PairwiseMerger {
 public:
  __device__ explicit PairwiseMerger(float2) {}

  __device__ void add(float2 partial, float count) { add(partial.x, 0.0f, partial.y, count); }

  // Adds what the thread `distance` lanes higher has merged, if the warp has such a thread.
  __device__ void add_lane_above(int distance) {
    const auto above = [&](float value) {
      value = __shfl_down_sync(kWholeWarp, value, distance);
      return threadIdx.x % 32 + distance < 32 ? value : 0.0f;
    };
    add(above(origin_), above(offset_), above(squares_), above(count_));
  }

  __device__ void recenter() {}
  __device__ float count() const { return count_; }
  __device__ float2 result() const { return {origin_ + offset_, squares_}; }

 private:
  __device__ void add(float origin, float offset, float squares, float count) {
    if (count_ == 0.0f) origin_ = origin;
    const float delta = (origin - origin_) + (offset - offset_);
    const float step = delta * (count * reciprocal(fmaxf(count_ + count, 1.0f)));
    offset_ += step;
    squares_ += fmaf(step * count_, delta, squares);
    count_ += count;
  }

  float origin_ = 0, offset_ = 0, squares_ = 0, count_ = 0;
};

// Reads a warp as rows of `width` lanes, and sums each column into the first row.
__device__ inline float2 sum_warp_rows(float2 sum, int width) {
#pragma unroll 1
  for (int distance = width; distance < 32; distance *= 2) {
    const float2 other = {__shfl_down_sync(kWholeWarp, sum.x, distance),
                          __shfl_down_sync(kWholeWarp, sum.y, distance)};
    if (threadIdx.x % 32 + distance < 32) sum += other;
  }
  return sum;
}

}  // namespace jax_norm
