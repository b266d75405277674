// The base of every generated Op for slab/kernel.cuh. It has the loads, stores and reductions, so
// that jax_norm/_backends/slab/printer.py has to print little more than the arithmetic.
//
// `buffer` is an array's number in the arguments. `slot` is the number of bytes that a thread has
// in a tile for the arrays before it.
#pragma once

#include "device/parts/bytes.cuh"
#include "device/parts/elementwise.cuh"
#include "device/region/args.h"
#include "device/region/moves.cuh"
#include "device/region/windows.cuh"
#include "device/slab/carried_vector.cuh"
#include "device/slab/kernel.cuh"
#include "device/slab/variant.cuh"

namespace jax_norm::region {

template <class Variant, int kBuffers, class Statistics, int kPairsOfStatistics, bool kCounts>
class SlabBase : public Variant {
 public:
  static constexpr int V = Variant::kVectorSize;
  static constexpr int kChannels = Variant::kChannels;
  static constexpr int kPairs = kPairsOfStatistics;
  static constexpr bool kCountsValues = kCounts;
  using Args = SlabArgs<kBuffers>;
  using Reducer = Statistics;
  using Place = slab::VectorPlace<V, Variant::kRagged>;
  using Values = Real[V];
  using Totals = slab::Partial[kPairs];

  Real2 partials[kPairs][kChannels] = {};
  Real counts[kChannels] = {};

  __device__ SlabBase(const Args& args, const slab::Plan& plan, const slab::Walk& walk)
      : args_(args),
        plan_(plan),
        is_first_block_(walk.block_in_slab == 0),
        is_first_round_(walk.round == 0) {}

  // The source is already special to one region, so only the addresses are left to run time.
  struct Fusion {
    bool aligned;  // Every input starts on a whole vector.
  };
  __device__ Fusion fusion() const { return {args_.aligned}; }
  __device__ static bool needs_busy_lanes(Fusion) { return false; }

  template <class Loop>
  __device__ void specialize_start(Loop loop) const {
    loop(fusion());
  }

  template <class Loop>
  __device__ void specialize_first(Loop loop) const {
    loop(fusion());
  }

  template <class Loop>
  __device__ void specialize_second(Loop loop) const {
    loop(fusion());
  }

  __device__ void store_totals(int64_t index) const {
    if (plan_.mode == slab::Mode::kFused || !args_.totals) return;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) stored(index)[pair] = totals_[pair];
  }

 protected:
  // Arrays of x's size.

  template <class T, class Map = InOrder>
  __device__ void fetch_elements(Fusion fusion, int buffer, int slot, SharedAddress tile, Place at,
                                 CachePolicy policy) const {
    elements<T, Map>(buffer, slot, at.offset)
        .fetch(tile, at.offset, policy, at.end, fusion.aligned);
  }

  template <class T, class Map = InOrder>
  __device__ void read_elements(int buffer, int slot, SharedAddress tile, Place at,
                                Values& values) const {
    elements<T, Map>(buffer, slot, at.offset).read(tile, at.offset, values);
  }

  // Leaves values for the second pass, in the place of an input whose type holds them exactly.
  template <class T>
  __device__ void carry(int slot, SharedAddress tile, const Values& values) const {
    input<T, V>(0, slot).overwrite(tile, values);
  }

  template <class T, class Map = InOrder>
  __device__ void prefetch_elements(int buffer, int64_t offset) const {
    elements<T, Map>(buffer, 0, offset).prefetch_to_l2(offset);
  }

  template <class T, class Map = InOrder>
  __device__ void write_elements(int buffer, Place at, const Values& values) const {
    at.template write<T>(origin<T, Map>(buffer, at.offset), values);
  }

  template <class T, uint32_t... kSizes>
  __device__ void clear_gap(int buffer) const {
    if (is_first_round_) clear_blocks<T, kSizes...>(args_.buffers[buffer]);
  }

  // Pooling. W is a kind of Windows.

  // Calls visit(window) for the thread's share of its sample's windows. A first pass starts at the
  // end, as it does with tiles.
  template <class W, bool kIsFirstPass, class Visit>
  __device__ __forceinline__ void each_window(const slab::Walk& walk, Visit visit) const {
    if (walk.tiles == 0) return;
    const uint32_t outer = plan_.shape.outer, count = outer / W::kPositions * W::kToCover;
    const uint32_t rows = plan_.blocks_per_slab * plan_.layers * plan_.warp_rows;
#pragma unroll 1
    for (uint32_t window = outer - 1 - walk.first_outer; window < count; window += rows) {
      visit(walk.sample * count + (kIsFirstPass ? count - 1 - window : window));
    }
  }

  template <class T, class Map = InOrder>
  __device__ Vector<T, V> load_elements(int buffer, int64_t offset, bool is_aligned) const {
    return load<V>(origin<T, Map>(buffer, offset) + offset, is_aligned);
  }

  template <class T, class Element>
  __device__ void write_pooled(int buffer, Element result, const Values& values) const {
    if (result.exists) store</*kStreaming=*/false>(data<T>(buffer) + result.offset, values);
  }

  template <class Element>
  __device__ void write_winners(int buffer, Element result, const WindowMax<V>& largest) const {
    if (result.exists) largest.write_winners(data<uint8_t>(buffer) + result.offset);
  }

  __device__ unsigned load_bits(int buffer, int64_t offset) const {
    return __ldg(data<uint8_t>(buffer) + byte_of({offset, 0, 0}));
  }

  template <class T, class W, bool kHasWinners>
  __device__ void load_gradient(int buffer, int winners, uint32_t cell, int channel,
                                bool is_aligned,
                                CellGradient<T, V, W, kHasWinners>& gradient) const {
#pragma unroll
    for (int which = 0; which < W::kOverlap; ++which) {
      const auto window = W::reaching(cell, which, channel);
      gradient.load_window(which, data<T>(buffer), data<uint8_t>(winners), window, is_aligned);
    }
  }

  // Smaller arrays that vary among a channel's positions. One has N = V values for a vector, or
  // N = 1 if it is the same along the vector.

  template <class T, int N, int kRuns>
  __device__ void fetch_position(Fusion fusion, int buffer, int slot, SharedAddress tile, Place at,
                                 CachePolicy) const {
    input<T, N>(buffer, slot)
        .fetch(tile, position<kRuns>(buffer, at), later_use(), at.end > 0 ? N : 0, fusion.aligned);
  }

  template <class T, int N, int kRuns>
  __device__ void read_position(int buffer, int slot, SharedAddress tile, Place at,
                                Values& values) const {
    Real own[N];
    input<T, N>(buffer, slot).read(tile, position<kRuns>(buffer, at), own);
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = own[i % N];
  }

  // For one that has a value for each sample and channel. A slot would only take a tile's room.
  template <class T, int kRuns>
  __device__ void read_steady(int buffer, Place at, Values& values) const {
    const int64_t offset = at.end > 0 ? position<kRuns>(buffer, at) : 0;
    widen<T>(load<V>(data<T>(buffer) + offset, fusion().aligned).words, values);
  }

  // Booleans that forward keeps for backward, with a byte for each vector.

  __device__ void fetch_bits(Fusion, int buffer, int slot, SharedAddress tile, Place at,
                             CachePolicy policy) const {
    input<uint8_t, 1>(buffer, slot).fetch(tile, byte_of(at), policy);
  }

  __device__ unsigned read_bits(int buffer, int slot, SharedAddress tile, Place at) const {
    return input<uint8_t, 1>(buffer, slot).read_word(tile, byte_of(at));
  }

  __device__ void write_bits(int buffer, Place at, unsigned bits) const {
    data<uint8_t>(buffer)[byte_of(at)] = bits;
  }

  // Arrays with one value for each channel, which the channel's owner reads and writes.

  template <class T, bool kEveryChannel, int kRuns>
  __device__ Real read_word(int buffer, int64_t index) const {
    if (!kEveryChannel) index = args_.buffers[buffer].rows.template of<kRuns>(index);
    return to_real(data<T>(buffer)[index]);
  }

  template <class T, class Channels>
  __device__ void write_word(int buffer, const Channels& channels, Real value) const {
    if (channels.is_owner() && is_first_block_) {
      data<T>(buffer)[channels.index()] = static_cast<T>(value);
    }
  }

  // Reductions over a channel's positions.

  // Sum number k is in pair k / 2.
  __device__ void add_to_sum(int number, Place at, int i, Real term) {
    Real2& pair = partials[number / 2][Variant::channel_of(i)];
    if (at.has(i)) (number % 2 == 0 ? pair.x : pair.y) += term;
  }

  __device__ Real sum(int number) const {
    return number % 2 == 0 ? totals_[number / 2].value.x : totals_[number / 2].value.y;
  }

  // Adds the values that are `selected`. The others may be NaN.
  __device__ void add_to_moments(Values& values, const bool (&selected)[V], int tiles_before) {
    if constexpr (!kCounts) {
      Moments::add(partials[0], values, tiles_before);
    } else {
      constexpr int kEach = V / kChannels;
#pragma unroll
      for (int channel = 0; channel < kChannels; ++channel) {
        Real2& partial = partials[0][channel];
        Real origin = partial.x, own[kEach];
#pragma unroll
        for (int i = channel * kEach; i < (channel + 1) * kEach; ++i) {
          if (selected[i] && counts[channel] == 0.0f) origin = values[i];
          if (selected[i]) counts[channel] += 1.0f;
          own[i % kEach] = selected[i] ? values[i] - origin : 0.0f;
        }
        Moments::add_around(0.0f, partial, own, counts[channel]);
        partial.x += origin;
      }
    }
  }

  __device__ Real mean() const { return totals_[0].value.x; }
  __device__ Real count() const { return totals_[0].count; }

  __device__ Real variance() const {
    return totals_[0].value.y * (kCounts ? reciprocal(larger(count(), 1.0f)) : inverse_width());
  }

  __device__ void keep(const Totals& totals) {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) totals_[pair] = totals[pair];
  }

  __device__ void load_totals(int64_t index) {
    if (plan_.mode != slab::Mode::kApply || !args_.totals) return;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) totals_[pair] = stored(index)[pair];
  }

  __device__ Real inverse_width() const {
    return kIsDouble ? reciprocal(plan_.shape.outer * plan_.shape.inner) : args_.inverse_width;
  }

  __device__ Real inverse_pool() const {
    return kIsDouble ? reciprocal(plan_.group) : args_.inverse_group;
  }

 private:
  static_assert(sizeof(slab::Partial) == kTotalsBytes * kRealWords);

  template <class T>
  __device__ T* data(int buffer) const {
    return static_cast<T*>(args_.buffers[buffer].array.data);
  }

  // Where the array would start, if all of it were in order around the vector at that offset.
  template <class T, class Map>
  __device__ T* origin(int buffer, int64_t offset) const {
    if constexpr (kIsSame<Map, InOrder>) return data<T>(buffer);
    return pointer_to<T, Map>(args_.buffers + buffer, offset) + 0 - offset;
  }

  template <class T, class Map>
  __device__ slab::TileInput<T, V> elements(int buffer, int slot, int64_t offset) const {
    return {origin<T, Map>(buffer, offset), slot};
  }

  template <class T, int N>
  __device__ slab::TileInput<T, N> input(int buffer, int slot) const {
    return {data<T>(buffer), slot};
  }

  template <int kRuns>
  __device__ int64_t position(int buffer, Place at) const {
    return args_.buffers[buffer].rows.template of<kRuns>(at.offset + at.first);
  }

  __device__ static uint64_t byte_of(Place at) { return static_cast<uint64_t>(at.offset) / V; }

  __device__ slab::Partial* stored(int64_t index) const {
    return static_cast<slab::Partial*>(args_.totals) + index * kPairs;
  }

  const Args& args_;
  const slab::Plan& plan_;
  bool is_first_block_, is_first_round_;
  Totals totals_ = {};
};

}  // namespace jax_norm::region
