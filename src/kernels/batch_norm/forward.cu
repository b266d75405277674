// The first pass finds each channel's mean and variance, and the second writes y and the gate.
#include "kernels/batch_norm/affine.cuh"
#include "kernels/batch_norm/gate.cuh"
#include "kernels/parts/activation.cuh"
#include "kernels/parts/dispatch.cuh"
#include "kernels/slab/kernel.cuh"

namespace jax_norm::batch_norm {
namespace {

template <class Variant>
class Forward : public Variant {
  using X = typename Variant::X;
  using Y = typename Variant::Y;
  static constexpr int V = Variant::kPack;
  using Spot = slab::Spot<V, Variant::kRagged>;

 public:
  using Args = ForwardArgs;
  using Reducer = Moments;

  float2 partials[Variant::kChannels] = {};

  __device__ Forward(const Args& args, const slab::Plan& plan, const slab::Walk& walk)
      : args_(args),
        plan_(plan),
        sample_(walk.sample),
        x_(args.x, 0),
        residual_(args.residual, 0),
        gate_shift_(gate_shift<Variant>(args, walk)) {}

  __device__ Fusion fusion() const {
    return {args_.activation, args_.residual != nullptr, args_.gate != nullptr, false,
            args_.shortcut.mean != nullptr};
  }

  template <class Loop>
  __device__ void specialize_first(Loop loop) const {
    loop(Fusion{});
  }

  template <class Loop>
  __device__ void specialize_second(Loop loop) const {
    using enum Activation;
    specialize<Fusion{kNone}, Fusion{kRelu}, Fusion{kSilu}, Fusion{kRelu, true, true},
               Fusion{kRelu, true, true, false, true}>(fusion(), loop);
  }

  __device__ void fetch(Fusion, SharedAddress tile, Spot at, CachePolicy policy) const {
    at.fetch(x_, tile, policy);
  }

  __device__ static bool has_late(Fusion fusion) { return fusion.residual; }

  __device__ void fetch_late(Fusion fusion, SharedAddress tile, Spot at, CachePolicy policy) const {
    if (fusion.residual) at.fetch(residual_, tile, policy);
  }

  __device__ void prefetch_to_l2(int64_t offset) const { x_.prefetch_to_l2(offset); }

  __device__ void load_channel(int64_t index) {
    owned_.load_parameters(args_, sample_, index);
    pre_bias_ = load_own(args_, args_.pre_bias, sample_, index, 0.0f);
    if (plan_.stage == slab::Stage::kApply) owned_.load_moments(args_, index);
    if (Variant::kRagged) owned_filler_ = filler_of(index);
    if (args_.shortcut.mean) shortcut_owned_.load(args_, args_.shortcut, sample_, index);
  }

  template <class Channels>
  __device__ void begin(const Channels& channels) {
    if (Variant::kRagged && channels.has_slab()) filler_ = filler_of(channels.walked_index());
  }

  __device__ void accumulate(Fusion, SharedAddress tile, Spot at, int tiles_before) {
    float x[V];
    x_.read(tile, at.offset, x);
    at.fill_pads(x, filler_);
    Moments::add(partials, x, tiles_before);
  }

  template <class Channels>
  __device__ void set_totals(const Channels& channels, float2 totals) {
    totals.y *= args_.inverse_count;
    if (Variant::kRagged && plan_.ragged) totals = without_pads(totals);
    owned_.mean = totals.x;
    owned_.var = totals.y;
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
    affine_.receive(args_, owned_, channels);
    if (args_.shortcut.mean) shortcut_.template receive<1>(args_, shortcut_owned_, channels);
  }

  __device__ void apply(Fusion fusion, SharedAddress tile, SharedAddress late_tile, Spot at,
                        unsigned busy_lanes) const {
    float z[V];
    x_.read(tile, at.offset, z);
    affine_.normalize(z);
    if (fusion.residual) {
      float residual[V];
      residual_.read(late_tile, at.offset, residual);
      if (fusion.shortcut) shortcut_.normalize(residual);
#pragma unroll
      for (int i = 0; i < V; ++i) z[i] += residual[i];
      if (fusion.gate) store_gate(relu_gate(z), at.offset, busy_lanes);
    }
    activate<Variant::kCoarse>(fusion.activation, z);
    at.template write<Y>(args_.y, z);
  }

 private:
  // Pads count as values, so that every thread's count follows from its tiles. They hold a typical
  // value of the channel, the median of three, so that taking them out again cancels little.
  __device__ float filler_of(int64_t index) const {
    const slab::Shape& shape = args_.shape;
    const X* plane = static_cast<const X*>(args_.x) +
                     (index + sample_ * (shape.outer - 1) * shape.channels) * shape.inner;
    const int64_t quarter = shape.inner / 4;
    const float a = plane[quarter], b = plane[2 * quarter], c = plane[3 * quarter];
    return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
  }

  // Of a mean, and squared deviations over the count of real values.
  __device__ float2 without_pads(float2 padded) const {
    const float distance = padded.x - owned_filler_, shift = distance * plan_.pads_a_value;
    const float var = fmaf(-shift, distance + shift, padded.y);
    return {padded.x + shift, var < 0.0f ? 0.0f : var};
  }

  // Only where writes_whole_bytes holds.
  __device__ void store_gate(unsigned gate, int64_t offset, unsigned busy_lanes) const {
    if constexpr (V == 4) {
      gate |= __shfl_xor_sync(busy_lanes, gate, 1) << 4;
      if (offset & 4) return;
    }
    if constexpr (V > 1) args_.gate[(offset + gate_shift_) >> 3] = gate;
  }

  const Args& args_;
  const slab::Plan& plan_;
  int sample_;
  Staged<X, V> x_;
  Staged<Y, V> residual_;
  int64_t gate_shift_;
  Channel owned_, shortcut_owned_;
  float pre_bias_ = 0, excess_ = 0, filler_ = 0, owned_filler_ = 0;
  Affine<Variant> affine_, shortcut_;
};

}  // namespace

cudaError_t launch(const ForwardArgs& args, const slab::Launch& launch) {
  const slab::Plan& plan = launch.plan;
  return dispatch(
      args.x_dtype, args.y_dtype, {plan.pack, plan.planar, plan.ragged}, [&](auto variant) {
        using T = decltype(variant);
        using Op = Forward<T>;
        const bool applies = plan.stage == slab::Stage::kFused || plan.stage == slab::Stage::kApply;
        if (!args.gate || !applies || writes_whole_bytes(plan))
          return slab::launch<Op>(args, launch);

        ForwardArgs without_gate = args;
        without_gate.gate = nullptr;
        if (cudaError_t error = slab::launch<Op>(without_gate, launch)) return error;
        cudaLaunchConfig_t config = {};
        constexpr int kWarps = 8;
        const int64_t warps_a_sample = ceil_div(args.gate_bytes, 32);
        config.blockDim = kWarps * 32;
        config.gridDim = ceil_div(args.shape.samples * warps_a_sample, kWarps);
        config.stream = launch.stream;
        return cudaLaunchKernelEx(&config, gate_from_output<typename T::Y>, args, warps_a_sample);
      });
}

}  // namespace jax_norm::batch_norm
