// The per-channel map from x to the activation's input.
//
// Both directions compute it here, to the same bits, so backward sees the ReLU signs of forward.
#pragma once

#include "device/batch_norm/args.h"
#include "device/parts/elementwise.cuh"
#include "device/parts/reduce.cuh"
#include "device/parts/vector.cuh"

namespace jax_norm::batch_norm {

// `index` is the channel's index in a (samples, channels) array.
__device__ inline float load_own(const Common& args, const Parameter& parameter, int sample,
                                 int64_t index, float if_absent) {
  float value = if_absent;
  if (parameter.data == nullptr) return value;
  index -= (parameter.is_shared ? sample : 0) * args.shape.channels;
  with_type(parameter.dtype, [&]<class T>(T) {
    value = static_cast<float>(static_cast<const T*>(parameter.data)[index]);
  });
  return value;
}

// A channel's parameters and statistics, which the thread that owns it holds.
struct Channel {
  float scale = 0, bias = 0, mean = 0, var = 0;

  __device__ void load_parameters(const Common& args, int sample, int64_t index) {
    scale = load_own(args, args.scale, sample, index, 1.0f);
    bias = load_own(args, args.bias, sample, index, 0.0f);
  }

  __device__ void load_moments(const Common& args, int64_t index) {
    mean = args.mean[index];
    var = args.var[index];
  }

  __device__ void load(const Common& args, const Shortcut& shortcut, int sample, int64_t index) {
    *this = {load_own(args, shortcut.scale, sample, index, 1.0f),
             load_own(args, shortcut.bias, sample, index, 0.0f), shortcut.mean[index],
             shortcut.var[index]};
  }

  __device__ float inverse_std(const Common& args) const {
    return rsqrtf(__fadd_rn(var, args.epsilon));
  }

  // Whether scale * inverse_std is too large or too small for a float.
  __device__ bool gain_loses_range(const Common& args) const {
    const float gain = fabsf(scale * inverse_std(args));
    return gain > 0x1.fffffep127f || (gain < 0x1p-126f && scale != 0.0f);
  }
};

// The mean, gain and bias for each element of a thread's vector.
//
// A gain is scale * inverse_std, which can leave a float's range where the results do not. If that
// happens in any of a block's channels, the block *splits* its gains: it keeps their square roots,
// with the scale's sign, and multiplies twice.
template <class Variant>
class Affine {
  using Values = float[Variant::kVectorSize];

 public:
  // Returns whether the block must split its gains.
  template <int kTable = 0, class Channels>
  __device__ bool receive(const Common& args, const Channel& owned, const Channels& channels) {
    const float gain = owned.scale * owned.inverse_std(args);
    bool must_split;
    channels.template broadcast<kTable>({owned.mean, gain, owned.bias}, values_, [&] {
      must_split = __syncthreads_or(channels.is_owner() && owned.gain_loses_range(args));
    });
    // Only a warp's vote tells ptxas that all threads agree. The loops that branch on it would
    // otherwise lose their uniform registers.
    return __any_sync(kWholeWarp, must_split);
  }

  template <int kTable = 0, class Channels>
  __device__ void split(const Common& args, const Channel& owned, const Channels& channels) {
    const float root = square_root(fabsf(owned.scale)) * square_root(owned.inverse_std(args));
    __syncthreads();  // Every thread has read the table.
    channels.template broadcast<kTable>({owned.mean, copysignf(root, owned.scale), owned.bias},
                                        values_);
  }

  // Subtracting first costs an instruction, and keeps a large mean from cancelling.
  __device__ void center(Values& x) const {
#pragma unroll
    for (int i = 0; i < Variant::kVectorSize; ++i) x[i] -= at(0, i);
  }

  // Sets result[i] to values[i] * gain + term(i).
  template <class Term>
  __device__ void scale_and_add(bool split, const Values& values, Term term, Values& result) const {
#pragma unroll
    for (int i = 0; i < Variant::kVectorSize; ++i) result[i] = values[i];
    if (split) {
#pragma unroll
      for (int i = 0; i < Variant::kVectorSize; ++i) result[i] *= fabsf(at(1, i));
    }
#pragma unroll
    for (int i = 0; i < Variant::kVectorSize; ++i) result[i] = fmaf(result[i], at(1, i), term(i));
  }

  __device__ void apply(bool split, const Values& centered, Values& z) const {
    scale_and_add(split, centered, [&](int i) { return at(2, i); }, z);
  }

  __device__ void normalize(bool split, Values& x) const {
    center(x);
    apply(split, x, x);
  }

  __device__ void clear_gains() {
#pragma unroll
    for (float& gain : values_[1]) gain = 0.0f;
  }

 private:
  __device__ float at(int k, int i) const { return values_[k][Variant::channel_of(i)]; }

  float values_[3][Variant::kChannels];
};

}  // namespace jax_norm::batch_norm
