// What the handlers and the kernels both need to name.
#pragma once

namespace jax_norm {

enum class DType { kF32, kBF16, kF16 };

constexpr int size_of(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

enum class Activation { kNone, kRelu, kSilu };

// A scale or a bias. It is read once a channel, so its dtype is a value, not a template parameter.
struct Parameter {
  const void* data = nullptr;  // Null when absent.
  DType dtype = DType::kF32;
  bool is_shared = false;  // All samples have the same one.
};

}  // namespace jax_norm
