// Batch norm's backward Op for slab/kernel.cuh.
//
// With g the gradient at the activation's input, d = x - mean, r = 1 / sqrt(var + epsilon) and n
// values a channel:
//
//   dbias = sum(g)    dscale = r * sum(g * d)    dresidual = g
//   dx = scale * r * (g - dbias / n) + d * (2 * dvar - scale * r^2 * dscale) / n + dmean / n
//
// In a group, scale * dbias and scale * dscale are averaged over the channels.
#pragma once

#include "device/batch_norm/affine.cuh"
#include "device/batch_norm/fusion.cuh"
#include "device/batch_norm/relu_mask.cuh"
#include "device/parts/activation.cuh"
#include "device/slab/channels.cuh"
#include "device/slab/vector_place.cuh"

namespace jax_norm::batch_norm {

template <class Variant>
class Backward : public Variant {
  using X = typename Variant::X;
  using Y = typename Variant::Y;
  static constexpr int V = Variant::kVectorSize;
  using VectorPlace = slab::VectorPlace<V, Variant::kRagged>;

 public:
  using Args = BackwardArgs;
  using Reducer = Sums;
  static constexpr bool kCountsValues = false;

  static constexpr int kPairs = 1;
  float2 partials[kPairs][Variant::kChannels] = {};

  // The residual and the ReLU mask share a slot in the tile: no activation needs both.
  __device__ Backward(const Args& args, const slab::Plan& plan, const slab::Walk& walk)
      : args_(args),
        plan_(plan),
        sample_(walk.sample),
        x_(args.x, 0),
        dy_(args.dy, x_.kSlotBytes),
        residual_(args.residual, x_.kSlotBytes + dy_.kSlotBytes),
        relu_mask_(args.relu_mask, x_.kSlotBytes + dy_.kSlotBytes),
        mask_shift_(mask_shift<Variant>(args, walk)) {}

  __device__ Fusion fusion() const {
    return {args_.activation,
            args_.residual != nullptr,
            args_.relu_mask != nullptr,
            args_.frozen,
            false,
            !args_.has_unaligned_input,
            split_gains_};
  }

  template <class Loop>
  __device__ void specialize_start(Loop loop) const {
    specialize_alignment(fusion(), loop);
  }

  template <class Loop>
  __device__ void specialize_first(Loop loop) const {
    using enum Activation;
    specialize<Fusion{kNone}, Fusion{kRelu}, Fusion{kSilu}, Fusion{kRelu, false, true}>(fusion(),
                                                                                        loop);
  }

  template <class Loop>
  __device__ void specialize_second(Loop loop) const {
    specialize_first(loop);
  }

  __device__ void fetch(Fusion fusion, SharedAddress tile, VectorPlace at,
                        CachePolicy policy) const {
    at.fetch(x_, tile, policy, fusion.aligned);
    at.fetch(dy_, tile, policy, fusion.aligned);
    if (fusion.residual) at.fetch(residual_, tile, policy, fusion.aligned);
    if (fusion.relu_mask)
      relu_mask_.fetch(tile, (at.offset + mask_shift_) >> 3, policy, at.end > 0);
  }

  __device__ static bool has_late(Fusion) { return false; }

  __device__ static bool needs_busy_lanes(Fusion) { return false; }

  __device__ void fetch_late(Fusion, SharedAddress, VectorPlace, CachePolicy) const {}

  __device__ void prefetch_to_l2(int64_t offset) const {
    x_.prefetch_to_l2(offset);
    dy_.prefetch_to_l2(offset);
  }

  __device__ void load_channel(int64_t index) {
    owned_.load_parameters(args_, sample_, index);
    owned_.load_moments(args_, index);
    if (args_.dmean) dmean_ = args_.dmean[index];
    if (args_.dvar) dvar_ = args_.dvar[index];
    if (plan_.mode == slab::Mode::kApply && args_.dscale) {
      dscale_ = args_.dscale[index];
      dbias_ = args_.dbias[index];
    }
  }

  template <class Channels>
  __device__ void begin(const Channels& channels) {
    split_gains_ = affine_.receive(args_, owned_, channels);
    if (split_gains_) [[unlikely]]
      affine_.split(args_, owned_, channels);
  }

  __device__ void accumulate(Fusion fusion, SharedAddress tile, VectorPlace at, int, bool) {
    float centered[V], g[V];
    read(fusion, tile, at.offset, centered, g);
    at.fill_pads(centered, 0.0f);
    at.fill_pads(g, 0.0f);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      float2& sums = partials[0][Variant::channel_of(i)];
      sums = {sums.x + g[i], fmaf(g[i], centered[i], sums.y)};
    }
    if (fusion.frozen) write_frozen(fusion, at, g);
  }

  template <class Channels>
  __device__ void set_totals(const Channels&, const slab::Partial (&totals)[kPairs]) {
    dbias_ = totals[0].value.x;
    dscale_ = totals[0].value.y * owned_.inverse_std(args_);
  }

  __device__ void store_totals(int64_t index) const {
    args_.dscale[index] = dscale_;
    args_.dbias[index] = dbias_;
  }

  template <class Channels>
  __device__ void prepare(const Channels& channels) {
    const float r = owned_.inverse_std(args_);
    const float share = args_.inverse_count;
    const float slope = (2.0f * dvar_ - owned_.scale * dscale_ * r * r) * share;
    // A single value's dx is exactly 0 through y, which two rounded terms would not give.
    const bool is_alone = share == 1.0f && args_.group == 1 && args_.dscale;
    const float through_y = is_alone ? 0.0f : -owned_.scale * dbias_ * r;
    float2 terms = {slope, (dmean_ + through_y) * share};
    if (args_.group > 1) {
      const float2 sums = channels.template fold<Sums>(terms);
      terms = {sums.x * reciprocal(args_.group), sums.y * reciprocal(args_.group)};
    }
    channels.template broadcast<1>({terms.x, terms.y}, terms_);
    if (is_alone) affine_.clear_gains();
  }

  __device__ void apply(Fusion fusion, SharedAddress tile, SharedAddress, VectorPlace at, unsigned,
                        bool) const {
    float centered[V], g[V], dx[V];
    read(fusion, tile, at.offset, centered, g);
    const auto through_moments = [&](int i) {
      const int c = Variant::channel_of(i);
      return fmaf(centered[i], terms_[0][c], terms_[1][c]);
    };
    affine_.scale_and_add(fusion.split_gains, g, through_moments, dx);
    write(fusion, at, dx, g);
  }

 private:
  __device__ void read(Fusion fusion, SharedAddress tile, int64_t offset, float (&centered)[V],
                       float (&g)[V]) const {
    x_.read(tile, offset, centered);
    dy_.read(tile, offset, g);
    affine_.center(centered);

    if (fusion.relu_mask) {
      const int64_t bit = offset + mask_shift_;
      through_relu_mask(relu_mask_.read_word(tile, bit >> 3) >> (V == 8 ? 0 : bit & 7), g);
    } else if (fusion.activation != Activation::kNone) {
      float z[V];
      affine_.apply(fusion.split_gains, centered, z);
      if (fusion.residual) {
        float residual[V];
        residual_.read(tile, offset, residual);
#pragma unroll
        for (int i = 0; i < V; ++i) z[i] += residual[i];
      }
      through_activation<Variant::kCoarse>(fusion.activation, z, g);
    }
  }

  __device__ void write_frozen(Fusion fusion, VectorPlace at, const float (&g)[V]) const {
    float dx[V];
    affine_.scale_and_add(fusion.split_gains, g, [](int) { return -0.0f; }, dx);
    write(fusion, at, dx, g);
  }

  __device__ void write(Fusion fusion, VectorPlace at, const float (&dx)[V],
                        const float (&g)[V]) const {
    if (args_.dx) at.template write<X>(args_.dx, dx);
    if ((fusion.relu_mask || fusion.residual) && args_.dresidual)
      at.template write<Y>(args_.dresidual, g);
  }

  const Args& args_;
  const slab::Plan& plan_;
  int sample_;
  slab::TileInput<X, V> x_;
  slab::TileInput<Y, V> dy_, residual_;
  slab::TileInput<uint8_t, 1> relu_mask_;
  int64_t mask_shift_;
  Channel owned_;
  float dmean_ = 0, dvar_ = 0, dscale_ = 0, dbias_ = 0;
  bool split_gains_ = false;
  Affine<Variant> affine_;
  float terms_[2][Variant::kChannels];  // dx = gain * g + terms_[0] * d + terms_[1].
};

}  // namespace jax_norm::batch_norm
