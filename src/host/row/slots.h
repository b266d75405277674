// Gives a row kernel's arrays their places in shared memory, and describes them to the planner.
#pragma once

#include <cstdint>

#include "device/row/arrays.h"
#include "host/row/layout.h"

namespace jax_norm::row {

// Each method ignores an array that is absent.
class Slots {
 public:
  explicit Slots(const Shape& shape)
      : problem_{.shape = shape, .variant = {shape.width % 8 == 0 ? 8 : 4, shape.width % 4 != 0}} {}

  void output(const Array& array) {
    if (array.data && array.dtype == DType::kF32) problem_.variant.vector_size = 4;
    check_alignment(array.data, problem_.variant.aligned);
  }

  void input(Array& array) {
    if (!array.data) return;
    output(array);
    array.slot = take_units(kElements * size_of(array.dtype) / kUnitBytes);
    problem_.row_bytes += size_of(array.dtype);
  }

  // Two such arrays share a unit.
  void input(PerRow& values) {
    if (!values.data) return;
    check_alignment(values.data, problem_.variant.aligned);
    values.slot = half_unit_ ? half_unit_ : take_units(1);
    half_unit_ = half_unit_ ? 0 : values.slot + kUnitBytes / 2;
  }

  void table(Array& parameter) {
    if (parameter.data) parameter.slot = problem_.tables++;
    check_alignment(parameter.data, problem_.aligned_columns);
  }

  // The sums that accumulate in shared memory must be added first.
  void sum(Array& gradient, bool in_registers) {
    if (!gradient.data) return;
    gradient.slot = problem_.sums++;
    problem_.shared_sums += !in_registers;
    check_alignment(gradient.data, problem_.aligned_columns);
  }

  const Problem& problem() const { return problem_; }

 private:
  // XLA may pass a pointer into a larger array, which is aligned only to its element.
  static void check_alignment(const void* data, bool& is_aligned) {
    is_aligned &= reinterpret_cast<uintptr_t>(data) % kUnitBytes == 0;
  }

  int take_units(int count) { return ((problem_.buffer_units += count) - count) * kUnitStride; }

  Problem problem_;
  int half_unit_ = 0;
};

}  // namespace jax_norm::row
