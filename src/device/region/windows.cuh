// Pooling after a slab's norm. jax_norm/_region/windows.py defines the terms.
//
// Forward's second pass goes from window to window, and computes the region at each tap. Backward
// goes through x as usual, and collects each element's gradient from the windows that have it.
// Both read from global memory, because a position's neighbours lie in other threads' tiles.
#pragma once

#include "device/parts/elementwise.cuh"
#include "device/parts/vector.cuh"

namespace jax_norm::region {

struct WindowAxis {
  int size, window, stride, before, count;

  // The windows that it takes to reach every position. Those past `count` give no result.
  constexpr int to_cover() const {
    const int rest = size + before - window;
    const int needed = rest > 0 ? (rest + stride - 1) / stride + 1 : 1;
    return needed > count ? needed : count;
  }

  // The most windows that have one position.
  constexpr int overlap() const { return (window + stride - 1) / stride; }
};

// x is channels-last, and consists of *images*, which each have these axes.
template <int kChannels, WindowAxis... kAxes>
struct Windows {
  static constexpr int kRank = sizeof...(kAxes);
  static constexpr uint32_t kPositions = (kAxes.size * ...), kTaps = (kAxes.window * ...);
  static constexpr uint32_t kToCover = (kAxes.to_cover() * ...), kOverlap = (kAxes.overlap() * ...);

  // An element of x, or of the pooled array. Its offset means nothing unless it exists.
  struct Element {
    int64_t offset;
    bool exists;
    int tap;
  };

  // `window` counts the kToCover windows of each image.
  __device__ static Element tap_of(uint32_t window, uint32_t tap, int channel) {
    Digits x;
    each_axis([&](WindowAxis axis) {
      x.add(window % axis.to_cover() * axis.stride + tap % axis.window - axis.before, axis.size);
      window /= axis.to_cover(), tap /= axis.window;
    });
    return x.in_image(window, channel);
  }

  __device__ static Element result_of(uint32_t window, int channel) {
    Digits pooled;
    each_axis([&](WindowAxis axis) {
      pooled.add(window % axis.to_cover(), axis.count);
      window /= axis.to_cover();
    });
    return pooled.in_image(window, channel);
  }

  // One of the kOverlap windows that may have x's vector of V elements, and its tap there.
  template <int V>
  __device__ static Element window_with(int64_t offset, uint32_t which) {
    const uint32_t vector = static_cast<uint64_t>(offset) / V;
    uint32_t position = vector / (kChannels / V);
    Digits pooled, tap;
    each_axis([&](WindowAxis axis) {
      const uint32_t padded = position % axis.size + axis.before, back = which % axis.overlap();
      pooled.add(padded / axis.stride - back, axis.count);
      tap.add(padded % axis.stride + back * axis.stride, axis.window);
      position /= axis.size, which /= axis.overlap();
    });
    const Element found = pooled.in_image(position, vector % (kChannels / V) * V);
    return {found.offset, found.exists && tap.are_in_range, static_cast<int>(tap.number)};
  }

 private:
  // Builds an index from its last digit to its first. A negative digit wraps, and is out of range.
  struct Digits {
    uint32_t number = 0, unit = 1;
    bool are_in_range = true;

    __device__ void add(uint32_t digit, uint32_t base) {
      are_in_range &= digit < base;
      number += digit * unit;
      unit *= base;
    }

    __device__ Element in_image(uint32_t image, int channel) const {
      return {int64_t{image * unit + number} * kChannels + channel, are_in_range};
    }
  };

  template <class Visit>
  __device__ __forceinline__ static void each_axis(Visit visit) {
    constexpr WindowAxis kAll[] = {kAxes...};
#pragma unroll
    for (int i = kRank - 1; i >= 0; --i) visit(kAll[i]);
  }
};

// The sums of a window's taps, for each channel of a vector.
template <int V>
struct WindowSum {
  Real values[V] = {};

  __device__ void add(int, const Real (&taps)[V]) {
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] += taps[i];
  }
};

// Their maxima, and which tap has won each. Among equal ones, that is the first.
template <int V>
struct WindowMax {
  Real values[V], leaders[V];
  uint32_t winners[V] = {};

  __device__ WindowMax() {
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = leaders[i] = negative_infinity();
  }

  __device__ void add(int tap, const Real (&taps)[V]) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      values[i] = maximum(values[i], taps[i]);
      if (!(leaders[i] >= taps[i])) leaders[i] = taps[i], winners[i] = tap;
    }
  }

  __device__ void write_winners(uint8_t* to) const {
    BitsOf<V> bits = {};
#pragma unroll
    for (int i = 0; i < V; ++i) reinterpret_cast<uint8_t*>(&bits)[i] = winners[i];
    *reinterpret_cast<BitsOf<V>*>(to) = bits;
  }
};

}  // namespace jax_norm::region
