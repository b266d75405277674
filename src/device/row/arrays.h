// How a row kernel's arguments describe its arrays.
#pragma once

#include "device/parts/types.h"

namespace jax_norm::row {

// An array of x's size, a parameter, or a parameter's gradient. The dtype is a value, because a
// norm has too many arrays for templates, and one branch on it serves a thread's 16 elements.
struct Array {
  void* data = nullptr;  // Null when absent.
  DType dtype = DType::kF32;
  int slot = 0;  // For an input, its offset in a buffer. Otherwise the number of its table or sum.
  bool operator==(const Array&) const = default;
};

// An array with one or two 32-bit words for each row.
struct PerRow {
  void* data = nullptr;
  int words = 0;
  int slot = 0;
  bool operator==(const PerRow&) const = default;
};

// The partial statistics of some columns of a row, as in parts/reduce.cuh, and their number.
template <class T>
struct alignas(16) PartialOf {
  T x, y, count, unused;
};
using Partial = PartialOf<Real>;

// Which part of the work a launch does.
enum class Mode {
  kFused,
  kReduce,  // Leaves the partial of each part of a streamed row in the workspace.
  kApply,   // Takes each row's merged totals from there.
};

struct Pass {
  Mode mode = Mode::kFused;
  Partial* partials = nullptr;
  PerRow totals;
  bool operator==(const Pass&) const = default;
};

}  // namespace jax_norm::row
