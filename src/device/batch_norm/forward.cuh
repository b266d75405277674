// Batch norm's forward Op for slab/kernel.cuh. The first pass finds each channel's mean and
// variance, and the second writes y and the ReLU mask.
#pragma once

#include "device/batch_norm/affine.cuh"
#include "device/batch_norm/fusion.cuh"
#include "device/batch_norm/relu_mask.cuh"
#include "device/parts/activation.cuh"
#include "device/slab/channels.cuh"
#include "device/slab/vector_place.cuh"

namespace jax_norm::batch_norm {

template <class Variant>
class Forward : public Variant {
  using X = typename Variant::X;
  using Y = typename Variant::Y;
  static constexpr int V = Variant::kVectorSize;
  using VectorPlace = slab::VectorPlace<V, Variant::kRagged>;

 public:
  using Args = ForwardArgs;
  using Reducer = Moments;

  static constexpr bool kCountsValues = Variant::kRagged;

  static constexpr int kPairs = 1;
  float2 partials[kPairs][Variant::kChannels] = {};
  float counts[1] = {};

  __device__ Forward(const Args& args, const slab::Plan& plan, const slab::Walk& walk)
      : args_(args),
        plan_(plan),
        sample_(walk.sample),
        x_(args.x, 0),
        residual_(args.residual, 0),
        mask_shift_(mask_shift<Variant>(args, walk)) {}

  __device__ Fusion fusion() const {
    return {args_.activation,
            args_.residual != nullptr,
            args_.relu_mask != nullptr,
            false,
            args_.shortcut.mean != nullptr,
            !args_.has_unaligned_input,
            split_gains_};
  }

  template <class Loop>
  __device__ void specialize_start(Loop loop) const {
    specialize_alignment(fusion(), loop);
  }

  template <class Loop>
  __device__ void specialize_first(Loop loop) const {
    specialize<Fusion{}>({.aligned = !args_.has_unaligned_input}, loop);
  }

  template <class Loop>
  __device__ void specialize_second(Loop loop) const {
    using enum Activation;
    specialize<Fusion{kNone}, Fusion{kRelu}, Fusion{kSilu}, Fusion{kRelu, true, true},
               Fusion{kRelu, true, true, false, true}>(fusion(), loop);
  }

  __device__ void fetch(Fusion fusion, SharedAddress tile, VectorPlace at,
                        CachePolicy policy) const {
    at.fetch(x_, tile, policy, fusion.aligned);
  }

  __device__ static bool has_late(Fusion fusion) { return fusion.residual; }

  __device__ static bool needs_busy_lanes(Fusion fusion) { return V == 4 && fusion.relu_mask; }

  __device__ void fetch_late(Fusion fusion, SharedAddress tile, VectorPlace at,
                             CachePolicy policy) const {
    if (fusion.residual) at.fetch(residual_, tile, policy, fusion.aligned);
  }

  __device__ void prefetch_to_l2(int64_t offset) const { x_.prefetch_to_l2(offset); }

  __device__ void load_channel(int64_t index) {
    owned_.load_parameters(args_, sample_, index);
    pre_bias_ = load_own(args_, args_.pre_bias, sample_, index, 0.0f);
    if (plan_.mode == slab::Mode::kApply) owned_.load_moments(args_, index);
    if (args_.shortcut.mean) shortcut_owned_.load(args_, args_.shortcut, sample_, index);
  }

  template <class Channels>
  __device__ void begin(const Channels&) {}

  __device__ void accumulate(Fusion, SharedAddress tile, VectorPlace at, int tiles_before, bool) {
    float x[V];
    x_.read(tile, at.offset, x);
    if constexpr (kCountsValues) {
      float origin = partials[0][0].x;
      if (counts[0] == 0.0f) origin = at.first_of(x);
      at.fill_pads(x, origin);
      counts[0] += at.count();
      Moments::add_around(origin, partials[0][0], x, counts[0]);
    } else {
      Moments::add(partials[0], x, tiles_before);
    }
  }

  template <class Channels>
  __device__ void set_totals(const Channels& channels, const slab::Partial (&merged)[kPairs]) {
    const float2 totals = merged[0].value;
    owned_.mean = totals.x;
    owned_.var = totals.y * args_.inverse_count;
    if (args_.group > 1) {
      const float2 pooled = channels.template fold<Moments>({owned_.mean + pre_bias_, owned_.var});
      owned_.mean = pooled.x - pre_bias_;
      owned_.var = pooled.y * reciprocal(args_.group);
    }
    excess_ = totals.x - owned_.mean;
  }

  __device__ void store_totals(int64_t index) const {
    args_.mean[index] = owned_.mean;
    args_.var[index] = owned_.var;
    if (args_.excess) args_.excess[index] = excess_;
  }

  template <class Channels>
  __device__ void prepare(const Channels& channels) {
    const bool has_shortcut = args_.shortcut.mean;
    split_gains_ = affine_.receive(args_, owned_, channels);
    if (has_shortcut)
      split_gains_ |= shortcut_.template receive<1>(args_, shortcut_owned_, channels);
    if (split_gains_) [[unlikely]] {
      affine_.split(args_, owned_, channels);
      if (has_shortcut) shortcut_.template split<1>(args_, shortcut_owned_, channels);
    }
  }

  __device__ void apply(Fusion fusion, SharedAddress tile, SharedAddress late_tile, VectorPlace at,
                        unsigned busy_lanes, bool) const {
    float z[V];
    x_.read(tile, at.offset, z);
    affine_.normalize(fusion.split_gains, z);
    if (fusion.residual) {
      float residual[V];
      residual_.read(late_tile, at.offset, residual);
      if (fusion.shortcut) shortcut_.normalize(fusion.split_gains, residual);
#pragma unroll
      for (int i = 0; i < V; ++i) z[i] += residual[i];
      if (fusion.relu_mask) store_relu_mask(relu_mask_of(z), at.offset, busy_lanes);
    }
    activate<Variant::kCoarse>(fusion.activation, z);
    at.template write<Y>(args_.y, z);
  }

 private:
  // The launcher only passes a mask if each of its bytes belongs to one thread or to two
  // neighbours.
  __device__ void store_relu_mask(unsigned bits, int64_t offset, unsigned busy_lanes) const {
    if constexpr (V == 4) {
      bits |= __shfl_xor_sync(busy_lanes, bits, 1) << 4;
      if (offset & 4) return;
    }
    if constexpr (V > 1) args_.relu_mask[(offset + mask_shift_) >> 3] = bits;
  }

  const Args& args_;
  const slab::Plan& plan_;
  int sample_;
  slab::TileInput<X, V> x_;
  slab::TileInput<Y, V> residual_;
  int64_t mask_shift_;
  Channel owned_, shortcut_owned_;
  float pre_bias_ = 0, excess_ = 0;
  bool split_gains_ = false;
  Affine<Variant> affine_, shortcut_;
};

}  // namespace jax_norm::batch_norm
