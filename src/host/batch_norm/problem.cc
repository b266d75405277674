// Tells the planner what batch norm's kernels move.
#include <algorithm>
#include <initializer_list>

#include "host/batch_norm/launch.h"
#include "host/slab/vectorization.h"

namespace jax_norm::batch_norm {
namespace {

bool are_aligned(std::initializer_list<const void*> arrays) {
  return std::ranges::all_of(
      arrays, [](const void* p) { return reinterpret_cast<uintptr_t>(p) % 16 == 0; });
}

// The problem with x as its only input. The inputs' addresses play no part in it, because the
// launches must not depend on them. Results are only unaligned in programs that 0.1.0 exported.
slab::Problem problem_of_x(const Common& args, std::initializer_list<const void*> results) {
  // A vector's bits of the ReLU mask must not straddle two bytes, in any sample.
  const slab::Shape& given = args.shape;
  const bool shifts_mask = args.relu_mask && given.samples > 1 && given.inner > 1 &&
                           args.mask_bytes * 8 != given.outer * given.channels * given.inner;
  const bool aligned = !shifts_mask && are_aligned(results);
  const int x_bytes = size_of(args.x_dtype), y_bytes = size_of(args.y_dtype);
  const auto [vector_size, copies, shape] =
      slab::choose_vectorization(given, std::max(x_bytes, y_bytes), aligned);
  return {.shape = shape,
          .vector_size = vector_size,
          .element_bytes = std::min(x_bytes, y_bytes),
          .kept_bytes = slab::slot_bytes(vector_size * x_bytes),
          .late_bytes = 0,
          .written_bytes = 0,
          .has_flat_mask = args.relu_mask && !args.tiled_mask,
          .group = args.group,
          .copies = copies};
}

}  // namespace

slab::Problem problem_of(ForwardArgs& args) {
  args.has_unaligned_input = !are_aligned({args.x, args.residual});
  slab::Problem problem = problem_of_x(args, {args.y});
  const int y_bytes = problem.vector_size * size_of(args.y_dtype);
  if (args.residual) problem.late_bytes = slab::slot_bytes(y_bytes);
  problem.written_bytes = y_bytes;
  const bool is_mixed = size_of(args.x_dtype) != size_of(args.y_dtype);
  problem.counts_values = problem.shape.inner > 1 && problem.vector_size > 1 &&
                          (is_mixed || problem.shape.inner % problem.vector_size != 0);
  return problem;
}

slab::Problem problem_of(BackwardArgs& args) {
  args.has_unaligned_input = !are_aligned({args.x, args.residual, args.dy});
  slab::Problem problem = problem_of_x(args, {args.dx, args.dresidual});
  const int y_bytes = problem.vector_size * size_of(args.y_dtype);
  problem.kept_bytes += slab::slot_bytes(y_bytes);
  if (args.residual) problem.kept_bytes += slab::slot_bytes(y_bytes);
  if (args.relu_mask) problem.kept_bytes += slab::slot_bytes(1);
  problem.written_bytes =
      problem.vector_size * size_of(args.x_dtype) + (args.dresidual ? y_bytes : 0);
  return problem;
}

}  // namespace jax_norm::batch_norm
