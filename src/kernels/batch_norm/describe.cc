// Tells the planner what batch norm's kernels move, and the pool what they leave.
#include <algorithm>
#include <initializer_list>
#include <utility>

#include "kernels/batch_norm/batch_norm.h"
#include "kernels/slab/planner.h"

namespace jax_norm::batch_norm {
namespace {

// The problem with x as its only input.
slab::Problem describe_x(const Common& args, std::initializer_list<const void*> other_arrays) {
  const auto is_aligned = [](const void* p) { return reinterpret_cast<uintptr_t>(p) % 16 == 0; };
  const bool aligned = is_aligned(args.x) && is_aligned(args.residual) &&
                       std::ranges::all_of(other_arrays, is_aligned);
  const int x_bytes = size_of(args.x_dtype), y_bytes = size_of(args.y_dtype);
  const int pack = slab::choose_pack(args.shape, std::max(x_bytes, y_bytes), aligned);
  return {.shape = args.shape,
          .pack = pack,
          .element_bytes = std::min(x_bytes, y_bytes),
          .kept_bytes = slab::slot_bytes(pack * x_bytes),
          .side_bytes = 0,
          .written_bytes = 0,
          .has_residual = args.residual || args.gate,
          .group = args.group};
}

slab::Pool divert(const Common& args, void* workspace, bool are_moments,
                  std::initializer_list<float**> totals) {
  slab::Pool pool = {are_moments};
  for (int i = 0; float** array : totals) {
    if (*array) pool.results[i] = std::exchange(*array, args.flat.array(workspace, i));
    ++i;
  }
  return pool;
}

}  // namespace

slab::Pool divert_totals(ForwardArgs& args, void* workspace) {
  args.inverse_count = 1.0 / args.shape.outer;
  return divert(args, workspace, /*are_moments=*/true, {&args.mean, &args.var, &args.excess});
}

slab::Pool divert_totals(BackwardArgs& args, void* workspace) {
  return divert(args, workspace, /*are_moments=*/false, {&args.dscale, &args.dbias});
}

slab::Problem describe(const ForwardArgs& args) {
  slab::Problem problem = describe_x(args, {args.y});
  const int y_bytes = problem.pack * size_of(args.y_dtype);
  if (args.residual) problem.side_bytes = slab::slot_bytes(y_bytes);
  problem.written_bytes = y_bytes;
  return problem;
}

slab::Problem describe(const BackwardArgs& args) {
  slab::Problem problem = describe_x(args, {args.dy, args.dtwin, args.dx, args.dresidual});
  const int y_bytes = problem.pack * size_of(args.y_dtype);
  problem.kept_bytes += slab::slot_bytes(y_bytes);
  if (args.residual) problem.kept_bytes += slab::slot_bytes(y_bytes);
  if (args.gate) (args.settles ? problem.side_bytes : problem.kept_bytes) += slab::slot_bytes(1);
  if (args.dtwin) problem.side_bytes += slab::slot_bytes(y_bytes);
  problem.written_bytes = problem.pack * size_of(args.x_dtype) + (args.dresidual ? y_bytes : 0);
  return problem;
}

}  // namespace jax_norm::batch_norm
