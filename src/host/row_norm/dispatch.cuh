// Finds the built kernel that is most specialized for a call.
#pragma once

#include "device/row/kernel.cuh"
#include "device/row_norm/forms.cuh"
#include "host/row_norm/launch.h"

namespace jax_norm::row_norm {

constexpr int64_t kMaxIntRows = 1 << 29;  // An int can count twice so many.

// `dtype` is x's.
template <template <class> class Op, class Args>
Kernel dispatch(const Args& args, DType dtype, const row::Plan& plan) {
  using enum Specialization;
  using enum DType;
  const auto pick = []<class F>(F) { return built<row::kernels, row::kernel<Op<F>>>; };
  const bool lean = is_lean(args, plan.variant), has_eight = plan.variant.vector_size == 8;
  if (!plan.variant.aligned) return pick(Form<4, kUnaligned>{});
  if (!plan.vector_columns) return pick(Form<4, kGeneral>{});
  if (lean && !plan.streamed() && plan.row_sets == 1 && args == args.bare(dtype)) {
    const bool is_bfloat16 = has_eight && dtype == kBF16;
    const bool is_usual = is_bfloat16 && args.is_affine_layer_norm() && plan.parts == 1 &&
                          plan.shape.all_rows() <= kMaxIntRows;
    if (args.activation == Activation::kNone) {
      if (dtype == kF32) return pick(Form<4, kBare, kF32>{});
      if (is_usual && plan.lanes == 16) return pick(Form<8, kBare, kBF16, 16>{});
      if (is_usual && plan.lanes == 32) return pick(Form<8, kBare, kBF16, 32>{});
      if (is_bfloat16) return pick(Form<8, kBare, kBF16>{});
      if (has_eight) return pick(Form<8, kBare, kF16>{});
    }
    if (is_usual && plan.lanes == 32) return pick(Form<8, kActivated, kBF16, 32>{});
    if (is_bfloat16) return pick(Form<8, kActivated, kBF16>{});
  }
  if (has_eight) return lean ? pick(Form<8, kLean>{}) : pick(Form<8, kGeneral>{});
  return lean ? pick(Form<4, kLean>{}) : pick(Form<4, kGeneral>{});
}

}  // namespace jax_norm::row_norm
