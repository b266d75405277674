// The handler that runs any generated row kernel, forward or backward.
//
// Its attributes carry the kernel's code, and say what that moves and needs. Sizes come from the
// buffers alone, because XLA may split the call over devices. The first buffer has x's shape.
#include "host/ffi/handlers.h"

#include <algorithm>

#include "host/region/buffers.h"
#include "host/region/library.h"
#include "host/row/run.h"

namespace jax_norm::region {
namespace {

using Args = RowArgs<kMaxBuffers>;

// Checks the buffers against their roles, and fills in the kernel's arguments and its problem.
void read_buffers(Call& call, Args& args, row::Problem& problem) {
  const std::vector<Described> buffers = described_buffers(call);
  if (buffers.empty()) return;

  // The axes from `start` to `end` are the rows that share tables and sums.
  const Sizes x = buffers[0].shape;
  const int64_t rank = x.size(), start = rank + call.attribute<int32_t>("rows_start"),
                end = rank + call.attribute<int32_t>("rows_end");
  const bool has_shape = 0 <= start && start <= end && end < rank && product(x, 0, rank) > 0 &&
                         product(x, 0, rank - 1) <= kMaxRows;
  call.require(has_shape, "x", "must have the axes of rows, and from 1 to 2^30 rows");
  if (!has_shape) return;
  const int64_t width = x[rank - 1];
  problem.real_words = real_words(call);
  const row::Shape shape = problem.shape = {product(x, 0, start), product(x, start, end),
                                            product(x, end, rank - 1), width * problem.real_words};
  args.all_rows = shape.all_rows();
  problem.in_pieces = call.flag("in_pieces");
  const int64_t words_written = problem.in_pieces ? row::count_pieces(shape.width) : 1;

  for (size_t i = 0; i < buffers.size(); ++i) {
    const Described& buffer = buffers[i];
    const Sizes own = buffer.shape;
    const int64_t role = buffer.role;
    const auto rows = row_index(own, x, rank - 1);
    bool fits = rows && kUnused <= role && role <= kSum;
    if (fits) {
      const int64_t own_rows = product(own, 0, rank - 1);
      fits = own[rank - 1] == (role == kWord ? 1 : role == kWordOutput ? words_written : width);
      if (role == kInput || role == kOutput || role == kWordOutput)
        fits &= own_rows == args.all_rows;
      if (role == kTable || role == kSum) fits &= product(own, start, end) == 1;
      if (role == kSum) fits &= own_rows == shape.samples * shape.heads && buffer.element_bytes > 1;
      if (role == kTable || role == kSum)
        fits &= (buffer.element_bytes == 8) == (problem.real_words == 2);
    }
    const bool is_aligned = buffer.is_aligned;
    if (role == kSum && row::always_merges_columns(shape)) {
      call.allow_overlap(buffer.memory.untyped_data());
    } else if (role == kOutput || role == kSum) {
      fits &= is_aligned;
    }
    if (!fits) return reject_buffer(call, i);

    if (role == kInput || role == kPosition) problem.variant.aligned &= is_aligned;
    if (role == kTable) problem.aligned_columns &= is_aligned;
    problem.row_bytes += role == kInput ? buffer.element_bytes / problem.real_words : 0;
    problem.tables += role == kTable;
    problem.sums += role == kSum;
    const DType dtype = buffer.memory.element_type() == ffi::BF16  ? DType::kBF16
                        : buffer.memory.element_type() == ffi::F16 ? DType::kF16
                        : buffer.memory.element_type() == ffi::F64 ? DType::kF64
                                                                   : DType::kF32;
    args.buffers[i] = {{buffer.memory.untyped_data(), dtype}, *rows};
  }
}

// Reads what the kernel was compiled for, and checks that against the shape.
void read_needs(Call& call, row::Problem& problem) {
  const int64_t width = problem.shape.width;
  const int vector_size = problem.variant.vector_size =
      bounded(call, "vector_size", 2, 8) * problem.real_words;
  problem.variant.ragged = call.attribute<bool>("ragged");
  call.require((vector_size == 4 || vector_size == 8) &&
                   (problem.variant.ragged ? vector_size == 4 : width % vector_size == 0),
               "vector_size", "does not fit the width");
  call.require(problem.sums <= row::kMaxSums, "roles", "has too many sums");
  problem.buffer_units = bounded(call, "buffer_units", 0, 1024);
  problem.shared_sums = bounded(call, "shared_sums", 0, problem.sums);
  problem.best_block_threads = bounded(call, "best_block_threads", 32, row::kMaxThreads);
  problem.start_rows = bounded(call, "start_rows", 1, 1024);
  problem.paired_columns = bounded(call, "paired_columns", 0, width);
  problem.instructions = call.optional_attribute<int32_t>("instructions").value_or(0);
  problem.lanes = call.optional_attribute<int32_t>("lanes").value_or(0);
  if (call.optional_attribute<int32_t>("tile_layers")) {
    problem.tile_layers = bounded(call, "tile_layers", 1, 8);
    problem.rows_per_block = bounded(call, "rows_per_layer", 8, row::kMaxThreads);
    problem.staged_units = bounded(call, "staged_units", 0, 1024);
    call.require(call.flag("flat") && problem.shape.rows % 8 == 0, "x",
                 "must have whole bands of rows");
  }
  if (const auto known = call.optional_attribute<int32_t>("full_width").value_or(0)) {
    call.require(known * problem.real_words == width, "full_width", "does not fit the width");
  }
}

// The threads that a multiprocessor has registers for. Each of its four quarters has 2^14, and
// hands them out in eights. More than two full blocks gain nothing.
int resident_threads(int registers) {
  const int warps_a_quarter = (1 << 14) / 32 / (ceil_div(std::max(registers, 1), 8) * 8);
  return std::min(warps_a_quarter * 4 * 32, 2 * row::kMaxThreads);
}

cudaError_t launch(Kernel kernel, Args args, Sizes roles, Sizes reductions, row::Launch how) {
  row::ColumnMerge merge;
  for (size_t i = 0; i < roles.size(); ++i) {
    if (roles[i] == kSum) how.divert(args.buffers[i].array, merge);
  }
  auto* totals = reinterpret_cast<float*>(how.workspace + how.places.row_totals);
  args.totals = totals;
  args.partials = reinterpret_cast<row::Partial*>(how.workspace + how.places.row_partials);
  for (; how.plan.streamed() && args.reduction < std::ssize(reductions); ++args.reduction) {
    const auto reduction = static_cast<row::Reduction>(reductions[args.reduction]);
    float* own = totals + (how.is_double ? 4 : 2) * args.reduction * args.all_rows;
    cudaError_t error = how.run(kernel, args);
    if (!error)
      error = merge_rows(how.plan, reduction, args.partials, own, how.is_double, how.stream);
    if (error) return error;
    how.plan = reverse(how.plan);  // The next launch starts on what this one has left in L2.
  }
  const cudaError_t error = how.run(kernel, args);
  return error ? error : merge_columns(how.plan, merge, how.stream);
}

ffi::Error execute(Call& call, cudaStream_t stream) {
  const ffi::ErrorOr<Loaded> loaded = load(call);
  if (!loaded) return loaded.error();

  Args args = {};
  RowCall rows = {.problem = {.shape = {1, 1, 1, 1}}, .device = loaded->device};
  read_buffers(call, args, rows.problem);
  read_needs(call, rows.problem);
  const Sizes roles = call.attribute<Sizes>("roles"),
              reductions = call.attribute<Sizes>("reductions");
  rows.problem.reductions = reductions.size();
  rows.problem.resident_threads = resident_threads(loaded->registers);

  const bool is_flat = call.flag("flat"), has_one_block = is_flat || call.flag("one_block");
  call.require(!rows.problem.in_pieces || reductions.size() == 0, "reductions",
               "must be empty for a row in pieces");
  const int segments = call.optional_attribute<int32_t>("segments").value_or(0);
  rows.device.has_clusters &= !has_one_block && reductions.size() > 0;
  rows.kernel_for = [&](const row::Plan&) { return loaded->kernel; };
  rows.launch = [&](const row::Launch& how) {
    const bool fits = (!has_one_block || how.plan.parts == 1) &&
                      (!is_flat || how.plan.row_sets == 1) &&
                      (segments == 0 || how.plan.segments == segments);
    return fits ? launch(loaded->kernel, args, roles, reductions, how)
                : cudaErrorInvalidConfiguration;
  };
  return run_rows(call, rows, stream);
}

ffi::Error initialize(Call& call) {
  const ffi::Error error = load_generated(call);
  return error.failure() ? error : load_set<row::kernels>(call);  // Those merge rows and columns.
}

}  // namespace
}  // namespace jax_norm::region

jax_norm::Handlers jax_norm::row_region_handlers() {
  return {{"jax_norm_row_region", kHandler<region::initialize, region::execute>}};
}
