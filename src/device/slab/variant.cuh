// What a slab kernel knows of its arrays while it is compiled. Every Op derives from a Variant.
#pragma once

#include "device/parts/floats.cuh"

namespace jax_norm::slab {

template <class Input, class Output, int kElements, bool kOneChannel, bool kMayHavePads = false>
struct Variant {
  using X = Input;
  using Y = Output;
  static constexpr int kVectorSize = kElements;
  static constexpr bool kPlanar = kOneChannel;  // A vector's elements all belong to one channel.
  static constexpr bool kRagged = kMayHavePads;
  static constexpr int kElementBytes = sizeof(X) < sizeof(Y) ? sizeof(X) : sizeof(Y);
  static constexpr bool kCoarse = kVectorSize == 8 && kIsSame<Y, bfloat16>;  // See coarse_tanh().
  static constexpr int kChannels = kPlanar ? 1 : kVectorSize;                // In one vector.
  static constexpr int kValuesKept = 3;  // A mean, a gain and a bias. An Op may have its own.
  static constexpr bool kOwnFirstPass = false, kOwnSecondPass = false;

  __device__ static constexpr int channel_of(int element) { return kPlanar ? 0 : element; }
};

}  // namespace jax_norm::slab
