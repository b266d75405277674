// Pooling after a slab's norm. jax_norm/_region/windows.py defines the terms.
//
// Forward's second pass goes from window to window, and computes the region at each tap. Both of
// backward's passes go from *cell* to cell: those are boxes of one stride along each axis, whose
// positions get their gradients from the same few windows. All of these passes read from global
// memory, because a position's neighbours would lie in other threads' tiles.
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

  // Its cells, as windows that do not overlap. It leaves out those that are all padding.
  constexpr WindowAxis cells() const {
    return {size, stride, stride, before % stride, (size + before % stride + stride - 1) / stride};
  }
};

// x is channels-last, and consists of *images*, which each have these axes.
template <int kChannels, WindowAxis... kAxes>
struct Windows {
  static constexpr int kRank = sizeof...(kAxes);
  static constexpr uint32_t kPositions = (kAxes.size * ...), kTaps = (kAxes.window * ...);
  static constexpr uint32_t kToCover = (kAxes.to_cover() * ...), kOverlap = (kAxes.overlap() * ...);

  using Cells = Windows<kChannels, kAxes.cells()...>;

  // An element of x, or of the pooled array. Its offset means nothing unless it exists.
  struct Element {
    int64_t offset;
    bool exists;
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

  // One of the kOverlap windows that reach into a cell.
  __device__ static Element reaching(uint32_t cell, uint32_t which, int channel) {
    Digits pooled;
    each_axis([&](WindowAxis axis) {
      const uint32_t cells = axis.cells().count;
      pooled.add(cell % cells + axis.before / axis.stride - which % axis.overlap(), axis.count);
      cell /= cells, which /= axis.overlap();
    });
    return pooled.in_image(cell, channel);
  }

  // The tap that a cell's position is in that window, or -1 if the window ends before it.
  __device__ static int tap_at(uint32_t position, uint32_t which) {
    Digits tap;
    each_axis([&](WindowAxis axis) {
      tap.add(position % axis.stride + which % axis.overlap() * axis.stride, axis.window);
      position /= axis.stride, which /= axis.overlap();
    });
    return tap.are_in_range ? tap.number : -1;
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

// The gradients of the windows that reach into one cell.
template <class T, int V, class W, bool kHasWinners>
struct CellGradient {
  Vector<T, V> gradients[W::kOverlap] = {};
  Vector<uint8_t, V> winners[W::kOverlap] = {};

  __device__ void load_window(int which, const T* all, const uint8_t* all_winners,
                              typename W::Element window, bool is_aligned) {
    if (!window.exists) return;
    gradients[which] = load<V>(all + window.offset, is_aligned);
    if (kHasWinners) winners[which] = load<V>(all_winners + window.offset, is_aligned);
  }

  // Sums them for one of the cell's positions. A maximum's counts only where that has won.
  __device__ void at(int position, Real (&sums)[V]) const {
#pragma unroll
    for (int which = 0; which < W::kOverlap; ++which) {
      const int tap = W::tap_at(position, which);
      if (which > 0 && tap < 0) continue;
      Real terms[V];
      widen<T>(gradients[which].words, terms);
#pragma unroll
      for (int i = 0; i < V; ++i) {
        const uint32_t differences = winners[which].words[i / 4] ^ tap * 0x01010101u;
        const bool has_won = !kHasWinners || (differences & 0xffu << i % 4 * 8) == 0;
        if (which == 0) sums[i] = has_won ? terms[i] : 0;
        if (which > 0 && has_won) sums[i] += terms[i];
      }
    }
  }
};

}  // namespace jax_norm::region
