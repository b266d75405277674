// The built kernels of each direction have one source, and differ in how much they know of their
// arguments while compiling. With 16-bit elements and nothing fused, every branch costs time.
#pragma once

#include "device/row_norm/args.h"

namespace jax_norm::row_norm {

enum class Specialization {
  kUnaligned,  // Takes every fusion, and arrays at any address.
  kGeneral,    // Takes every fusion.
  kLean,       // Without ragged rows and the rarer fusions, which cost registers and branches.
  kActivated,  // One dtype, and only an activation fused.
  kBare,       // One dtype, and nothing fused.
};

// A form with one dtype may also know the `kLanes` of a segment. It is then for a layer norm with a
// scale and a bias, whose rows each fit one block. Of all bare norms, that spends the most
// instructions.
template <int kVectorSize, Specialization kLevel, DType kDType = DType::kF32, int kLanes = 0>
struct Form {
  using Index = Conditional<kLanes == 0, int64_t, int>;
  static constexpr bool kLean = kLevel >= Specialization::kLean;
  static constexpr bool kHasOneDType = kLevel >= Specialization::kActivated;
  static constexpr row::Variant kVariant = {kVectorSize, kVectorSize == 4 && !kLean,
                                            kLevel != Specialization::kUnaligned};

  // The arguments, with constants in the place of what this form knows.
  template <class Args>
  __device__ static Args view(const Args& given) {
    if (kHasOneDType) {
      Args bare = given.bare(kDType);
      if (kLevel == Specialization::kBare) bare.activation = Activation::kNone;
      if (kLanes != 0) bare.assume_affine_layer_norm();
      return bare;
    }
    return kLean ? given.without_rare_fusions() : given;
  }

  __device__ static row::Plan view(const row::Plan& given) {
    row::Plan plan = kHasOneDType ? given.flat() : given;
    if (kLanes != 0) {
      plan.lanes = kLanes;
      plan.parts = 1;
      plan.by_parts = {1, 0, 0};
      plan.clustered = false;
    }
    return plan;
  }

  // Calls visit(index) for each parameter. Only a lean kernel has the registers to unroll that.
  template <class Visit>
  __device__ __forceinline__ static void each_parameter(Visit visit) {
    if constexpr (kLean) {
      visit(kScale);
      visit(kBias);
      if constexpr (kLevel == Specialization::kLean) visit(kPreBias);
    } else {
#pragma unroll 1
      for (int i = 0; i < kParameters; ++i) visit(i);
    }
  }
};

}  // namespace jax_norm::row_norm
