// The handler that runs any generated slab kernel, forward or backward.
//
// Its attributes carry the kernel's code, and say what that moves and needs. Sizes come from the
// buffers. The first has x's shape, which is (..., outer, channels, inner) with `outer_axes` axes
// in the place of outer.
#include "host/ffi/handlers.h"

#include <algorithm>

#include "host/region/buffers.h"
#include "host/region/library.h"
#include "host/slab/run.h"

namespace jax_norm::region {
namespace {

using Args = SlabArgs<kMaxBuffers>;
using slab::Mode;

constexpr int kMaxPairs = 8;
constexpr int kMaxSlotBytes = 1024;

// Reads what the kernel was compiled for, and checks that against x's shape.
slab::Problem read_problem(Call& call, slab::Shape shape) {
  slab::Problem problem = {.vector_size = bounded(call, "vector_size", 1, 8),
                           .element_bytes = bounded(call, "widest_input_bytes", 2, 8),
                           .kept_bytes = bounded(call, "kept_bytes", 4, kMaxSlotBytes),
                           .late_bytes = bounded(call, "late_bytes", 0, kMaxSlotBytes),
                           .group = bounded(call, "group", 1, 512),
                           .copies = bounded(call, "copies", 1, 8),
                           .counts_values = call.attribute<bool>("counts_values"),
                           .is_generated = true,
                           .real_words = real_words(call)};
  const int size = problem.vector_size, copies = problem.copies;
  const bool is_planar = shape.inner > 1;
  const bool has_whole_vectors = is_planar || shape.channels * copies % size == 0;
  call.require(
      (size == 1 || size * problem.real_words == 4 || (size == 8 && problem.real_words == 1)) &&
          has_whole_vectors && call.attribute<bool>("planar") == is_planar &&
          call.attribute<bool>("ragged") == (is_planar && shape.inner % size != 0),
      "vector_size", "does not fit x's shape");
  call.require(copies == 1 || (!is_planar && problem.real_words == 1 && copies <= size &&
                               shape.outer % copies == 0),
               "copies", "does not fit x's shape");
  call.require(shape.channels % problem.group == 0, "group", "must divide the channels");
  problem.shape = {shape.samples, shape.outer / copies, shape.channels * copies, shape.inner};
  return problem;
}

// Whether an array has the shape that the kernel's windows make of x.
bool is_pooled_x(Call& call, Sizes own, Sizes x) {
  const int rank = x.size();
  const int64_t positions = bounded(call, "image_positions", 1, kMaxRows);
  const int64_t windows = bounded(call, "image_windows", 1, positions);
  const bool suits_x = x[rank - 1] == 1 && x[rank - 2] == call.attribute<int32_t>("channels") &&
                       x[rank - 3] % positions == 0 && product(x, 0, rank) <= 4 * kMaxRows;
  std::vector<int64_t> pooled(x.begin(), x.end());
  pooled[rank - 3] = x[rank - 3] / positions * windows;
  return suits_x && own == Sizes(pooled);
}

// Checks the buffers against their roles, and fills in the kernel's arguments and what it moves.
void read_buffers(Call& call, const std::vector<Described>& buffers, int first_outer, Args& args,
                  slab::Problem& problem) {
  const Sizes x = buffers[0].shape;
  const int rank = x.size(), size = problem.vector_size;
  std::vector<int64_t> channels(x.begin(), x.end());  // x's shape without its positions.
  std::fill(channels.begin() + first_outer, channels.end() - 2, 1);
  channels.back() = 1;
  const int along = x[rank - 1] > 1 ? rank - 1 : rank - 2;  // The axis that vectors lie along.
  const bool has_whole_vectors = x[along] % size == 0;

  for (size_t i = 0; i < buffers.size(); ++i) {
    const Described& buffer = buffers[i];
    const Sizes own = buffer.shape;
    std::optional<RowIndex> index = RowIndex{};
    bool fits = false;
    switch (buffer.role) {
      case kUnused:
      case kInput:
        fits = own == x;
        break;
      case kOutput:
        fits = own == x && buffer.is_aligned;
        problem.written_bytes += size * buffer.element_bytes;
        break;
      case kPosition:
      case kRepeated:
        index = row_index(own, x, rank);
        fits = problem.copies == 1 &&
               (buffer.role == kRepeated ? own[along] == 1 || size == 1
                                         : own[along] == x[along] && has_whole_vectors);
        break;
      case kBits:
      case kBitsOutput:
        fits =
            has_whole_vectors && int64_t(buffer.memory.size_bytes()) * size == product(x, 0, rank);
        problem.has_flat_mask = true;
        break;
      case kPooled:
      case kPooledOutput:
        fits = is_pooled_x(call, own, x) && (buffer.role == kPooled || buffer.is_aligned);
        break;
      case kWord:
      case kWordOutput:
        index = row_index(own, channels, rank);
        fits = buffer.role == kWord || own == Sizes(channels);
        break;
    }
    if (!fits || !index) return reject_buffer(call, i);
    if (buffer.role == kInput || buffer.role == kPosition || buffer.role == kPooled)
      args.aligned &= buffer.is_aligned;
    args.buffers[i] = {{buffer.memory.untyped_data()}, *index};
  }
}

ffi::Error execute(Call& call, cudaStream_t stream) {
  const ffi::ErrorOr<Loaded> loaded = load(call);
  if (!loaded) return loaded.error();
  const std::vector<Described> buffers = described_buffers(call);
  if (buffers.empty()) return call.error();

  const Sizes x = buffers[0].shape;
  const int rank = x.size(), first_outer = rank - 2 - bounded(call, "outer_axes", 1, 2);
  call.require(first_outer >= 0 && product(x, 0, rank) > 0, "x",
               "must be (..., outer, channels, inner), and not empty");
  if (call.error().failure()) return call.error();
  const slab::Shape shape = {product(x, 0, first_outer), product(x, first_outer, rank - 2),
                             x[rank - 2], x[rank - 1]};

  slab::Problem problem = read_problem(call, shape);
  Args args = {.inverse_width = static_cast<float>(1.0 / (shape.outer * shape.inner)),
               .inverse_group = 1.0f / problem.group,
               .aligned = true};
  read_buffers(call, buffers, first_outer, args, problem);

  const int pairs = bounded(call, "pairs", 0, kMaxPairs);
  const Mode mode = pairs == 0                        ? Mode::kApply
                    : call.attribute<bool>("applies") ? Mode::kFused
                                                      : Mode::kReduce;
  const int64_t channels = shape.samples * shape.channels;
  auto* workspace = static_cast<char*>(
      call.workspace(slab_workspace_bytes(pairs, channels * problem.real_words)));
  if (ffi::Error error = call.finish(); error.failure()) return error;
  if (mode == Mode::kFused) args.totals = workspace + slab_workspace_bytes(pairs, 0);

  return run_slabs(
      call,
      {.problem = problem,
       .device = loaded->device,
       .workspace = workspace,
       .stream = stream,
       .kernel_for = [&](const slab::Plan&) { return loaded->kernel; },
       .launch = [&](const slab::Launch& how) { return how.run(loaded->kernel, args); }},
      mode);
}

}  // namespace
}  // namespace jax_norm::region

jax_norm::Handlers jax_norm::slab_region_handlers() {
  return {{"jax_norm_slab_region", kHandler<region::load_generated, region::execute>}};
}
