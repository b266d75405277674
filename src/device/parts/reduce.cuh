// Merging partial statistics. Every merge has a fixed order, so results repeat bit for bit.
//
// A partial is a Real2 that describes `count` values. A reducer says how to merge several by plain
// addition: `to_sum` restates a partial relative to an origin that all of them share, and
// `from_sum` turns the total back into a partial.
#pragma once

#include "device/parts/real.cuh"
#include "device/parts/types.h"

namespace jax_norm {

constexpr unsigned kWholeWarp = 0xffffffffu;

// The reducer for a partial that is two plain sums.
struct Sums {
  __device__ static Real2 to_sum(Real2 partial, Real, Real) { return partial; }
  __device__ static Real2 from_sum(Real2 sum, Real, Real) { return sum; }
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
  __device__ static void add(Real2 (&partials)[V], const Real (&values)[V], int before) {
    const Real weight = reciprocal(before + 1);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const Real delta = difference(values[i], partials[i].x);
      partials[i].x = multiply_add(delta, weight, partials[i].x);
      partials[i].y = multiply_add(delta, difference(values[i], partials[i].x), partials[i].y);
    }
  }

  // Adds a vector of values to one partial, which has `before` such vectors so far.
  template <int V>
    requires(V > 1)
  __device__ static void add(Real2 (&partial)[1], const Real (&values)[V], int before) {
    const Real origin = before == 0 ? values[0] : partial[0].x;
    add_around(origin, partial[0], values, static_cast<Real>(before + 1) * V);
  }

  // Adds V values to a partial whose mean is `origin`, or which is empty. `count` is its new
  // number of values. A value that equals the origin adds nothing, so `count` may leave it out.
  template <int V>
  __device__ static void add_around(Real origin, Real2& partial, const Real (&values)[V],
                                    Real count) {
    Real2 sum = {0.0f, partial.y};
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const Real delta = values[i] - origin;
      sum = {sum.x + delta, multiply_add(delta, delta, sum.y)};
    }
    partial = from_sum(sum, count, origin);
  }

  __device__ static Real2 to_sum(Real2 partial, Real count, Real origin) {
    const Real delta = partial.x - origin;
    const Real total = count * delta;
    return {total, multiply_add(total, delta, partial.y)};
  }

  __device__ static Real2 from_sum(Real2 sum, Real count, Real origin) {
    const Real delta = sum.x * reciprocal(larger(count, 1.0f));
    const Real squares = multiply_add(-sum.x, delta, sum.y);
    return {origin + delta, squares < 0.0f ? 0.0f : squares};
  }
};

__device__ inline void operator+=(Real2& a, Real2 b) {
  a.x += b.x;
  a.y += b.y;
}

// Merges partials one after another, within a thread.
template <class Reducer>
class Merger {
 public:
  // `first` only sets the origin, and is still to be added.
  __device__ explicit Merger(Real2 first) : origin_(first.x) {}

  __device__ void add(Real2 partial, Real count) {
    sum_ += Reducer::to_sum(partial, count, origin_);
    count_ += count;
  }

  // Moves the origin to the mean so far. If the first partial is an outlier, the cancellation grows
  // with the number of partials that are merged around it, so a long merge does this after a few.
  __device__ void recenter() {
    const Real2 partial = result();
    origin_ = partial.x;
    sum_ = Reducer::to_sum(partial, count_, origin_);
  }

  __device__ Real count() const { return count_; }
  __device__ Real2 result() const { return Reducer::from_sum(sum_, count_, origin_); }

 private:
  Real origin_;
  Real2 sum_ = {};
  Real count_ = 0;
};

// Merges moments whose counts differ widely, or are 0, where no one partial is a safe origin. Each
// step is the pairwise update of Chan, Golub and LeVeque, which has no cancellation. The mean is
// kept as an offset from the first one, so that a large mean is rounded only once.
class PairwiseMerger {
 public:
  __device__ explicit PairwiseMerger(Real2) {}

  __device__ void add(Real2 partial, Real count) { add(partial.x, 0.0f, partial.y, count); }

  // Adds what the thread `distance` lanes higher has merged, if the warp has such a thread.
  __device__ void add_lane_above(int distance) {
    const auto above = [&](Real value) {
      value = __shfl_down_sync(kWholeWarp, value, distance);
      return threadIdx.x % 32 + distance < 32 ? value : 0.0f;
    };
    add(above(origin_), above(offset_), above(squares_), above(count_));
  }

  __device__ void recenter() {}
  __device__ Real count() const { return count_; }
  __device__ Real2 result() const { return {origin_ + offset_, squares_}; }

 private:
  __device__ void add(Real origin, Real offset, Real squares, Real count) {
    if (count_ == 0.0f) origin_ = origin;
    const Real delta = (origin - origin_) + (offset - offset_);
    const Real step = delta * (count * reciprocal(larger(count_ + count, 1.0f)));
    offset_ += step;
    squares_ += multiply_add(step * count_, delta, squares);
    count_ += count;
  }

  Real origin_ = 0, offset_ = 0, squares_ = 0, count_ = 0;
};

// Reads a warp as rows of `width` lanes, and sums each column into the first row.
__device__ inline Real2 sum_warp_rows(Real2 sum, int width) {
#pragma unroll 1
  for (int distance = width; distance < 32; distance *= 2) {
    const Real2 other = {__shfl_down_sync(kWholeWarp, sum.x, distance),
                         __shfl_down_sync(kWholeWarp, sum.y, distance)};
    if (threadIdx.x % 32 + distance < 32) sum += other;
  }
  return sum;
}

}  // namespace jax_norm
