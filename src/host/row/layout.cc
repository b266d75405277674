#include "host/row/layout.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <numeric>

namespace jax_norm::row {
namespace {

// The workspace has room for column partials from one full block on each multiprocessor of a chip
// that is twice an H100's size.
constexpr int64_t kPartialColumns = 256 * kMaxThreads * kElements;

constexpr int kRaggedVectorSize = 4;

// Kernels hold a column in an int, and a row's last block reaches some way past the row's end.
constexpr int64_t kMaxWidth = (int64_t{1} << 31) - (1 << 16);

int64_t columns_with_phase(int64_t width) {
  return width + kRaggedVectorSize - std::gcd<int64_t>(width, kRaggedVectorSize);
}

int64_t row_sets_for(const Shape& shape) {
  const int64_t phases =
      kRaggedVectorSize / std::gcd<int64_t>(shape.heads * shape.width, kRaggedVectorSize);
  return shape.heads * std::min(phases, shape.rows);
}

int64_t round_to_unit(int64_t bytes) { return ceil_div(bytes, kUnitBytes) * kUnitBytes; }

void lay_out_shared_memory(Plan& plan, const Problem& problem) {
  constexpr int kFloatBytes = kFloatUnits * kUnitStride;
  plan.table_bytes = ceil_div(plan.threads_per_row, 32) * kFloatBytes;
  plan.warps_start = kExchangeBytes * problem.real_words + problem.tables * plan.table_bytes;
  plan.buffers_start = problem.shared_sums * kFloatBytes + problem.staged_units * kUnitStride;
  plan.buffer_bytes = (problem.buffer_units + plan.streamed()) *
                      kUnitStride;  // A streamed row also has its totals.
  // At the end, the sums that were in registers are stored in the buffers' place.
  plan.warp_bytes = std::max(plan.buffers_start + std::min(plan.iterations, 2) * plan.buffer_bytes,
                             problem.sums * kFloatBytes);
  plan.shared_bytes = plan.warps_start + plan.threads() / 32 * plan.warp_bytes;
}

}  // namespace

Plan reverse(Plan plan) {
  plan.reversed = !plan.reversed;
  plan.step = -plan.step;
  plan.offset_step = -plan.offset_step;
  return plan;
}

int64_t threads_for(const Problem& problem) {
  return ceil_div(columns_with_phase(problem.shape.width), kElements);
}

int64_t count_pieces(int64_t width) { return ceil_div(columns_with_phase(width), 32 * kElements); }

int64_t max_chunks(const Shape& shape) {
  const int64_t row_sets = row_sets_for(shape);
  const int64_t rows = ceil_div(shape.rows * shape.heads, row_sets);
  return std::clamp<int64_t>(kPartialColumns / (shape.samples * row_sets * shape.width), 1, rows);
}

bool always_merges_columns(const Shape& shape) {
  return shape.samples * shape.heads == 1 && shape.rows > kMaxThreads && max_chunks(shape) > 1;
}

Workspace lay_out_workspace(const Shape& shape, int sums, int reductions, int real_words) {
  const int64_t partials = max_chunks(shape) * row_sets_for(shape);
  const int64_t parts = ceil_div(columns_with_phase(shape.width), kMinPartThreads * kElements);
  const int64_t streamed_rows = parts > 1 && reductions > 0 ? shape.all_rows() : 0;
  Workspace workspace;
  workspace.sum_bytes =
      partials > shape.heads ? round_to_unit(shape.samples * partials * shape.width * 4) : 0;
  workspace.row_partials = sums * workspace.sum_bytes;
  workspace.row_totals = workspace.row_partials + streamed_rows * parts * 16 * real_words;
  workspace.bytes = workspace.row_totals + streamed_rows * 8 * real_words * reductions;
  return workspace;
}

std::optional<Plan> lay_out(const Problem& problem, const Device& device, Choice choice) {
  const Shape& shape = problem.shape;
  const int64_t row_sets = row_sets_for(shape);
  if (shape.samples * row_sets > INT_MAX / choice.parts / choice.chunks) return std::nullopt;
  if (shape.width > kMaxWidth) return std::nullopt;

  Plan plan = {choice};
  plan.shape = shape;
  plan.variant = problem.variant;
  plan.paired_columns = problem.paired_columns;
  plan.vector_columns = problem.aligned_columns && shape.width % kRaggedVectorSize == 0;
  plan.threads_per_row = choice.lanes * choice.segments;
  plan.segment_span = std::bit_ceil<unsigned>(choice.segments);
  plan.row_sets = row_sets;
  plan.by_threads_per_row = Divisor::of(plan.threads_per_row);
  plan.by_parts = Divisor::of(choice.parts);
  plan.by_row_sets = Divisor::of(row_sets);
  plan.by_chunks = Divisor::of(choice.chunks);
  plan.by_heads = Divisor::of(shape.heads);
  plan.float_width = shape.width;
  plan.inverse_width = 1.0 / shape.width;

  const int64_t rows = ceil_div(shape.rows * shape.heads, row_sets);
  const int64_t rows_at_once = choice.rows_per_block * problem.tile_layers;
  const int64_t iterations = ceil_div(rows, choice.chunks * rows_at_once);
  plan.iterations = iterations;
  plan.sample_rows = shape.rows * shape.heads;
  plan.chunk_step = row_sets * rows_at_once * (choice.interleaved ? 1 : iterations);
  plan.step = row_sets * rows_at_once * (choice.interleaved ? choice.chunks : 1);
  plan.offset_step = plan.step * shape.width;
  lay_out_shared_memory(plan, problem);

  const bool fits = iterations < INT_MAX - 2 && plan.threads() <= kMaxThreads &&
                    plan.threads() % 32 == 0 && plan.shared_bytes <= device.shared_bytes &&
                    (problem.sums == 0 || choice.chunks <= max_chunks(shape));
  return fits ? std::optional(plan) : std::nullopt;
}

}  // namespace jax_norm::row
