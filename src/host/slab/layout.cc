#include "host/slab/layout.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace jax_norm::slab {
namespace {

constexpr int64_t kMaxGrid = std::numeric_limits<int>::max();

// DRAM would idle for about three microseconds while a slab's blocks merge their partials, and
// prefetching kAheadBytes keeps it busy. Less is better where one block has the slab, because it
// pauses for less, and where runs are short, because those prefetches hold up the second pass.
constexpr int kAheadBytes = 80 * 1024;
constexpr int kLessAheadBytes = 48 * 1024;

// The vectors in a plane. Ragged planes all get the number that the worst-aligned one needs.
int64_t inner_vectors(const Plan& plan) {
  const int64_t inner = plan.shape.inner;
  return plan.planar
             ? ceil_div(inner + plan.vector_size - std::gcd<int64_t>(inner, plan.vector_size),
                        plan.vector_size)
             : 1;
}

Step step_of(const Plan& plan, int64_t positions) {
  const Shape& shape = plan.shape;
  if (!plan.planar && plan.vector_size > 1) return {-positions * shape.channels};  // See Walk.
  const int64_t outer = positions / inner_vectors(plan), inner = positions % inner_vectors(plan);
  const int64_t offset = outer * shape.channels * shape.inner + inner * plan.vector_size;
  const int64_t to_next_plane =
      shape.channels * shape.inner - inner_vectors(plan) * plan.vector_size;
  return {offset, offset + to_next_plane, inner, inner_vectors(plan) - inner};
}

bool divide_work(Plan& plan) {
  const Shape& shape = plan.shape;
  const int room = plan.bands * plan.lanes * plan.vector_channels();
  const int unit = std::lcm(plan.group, plan.vector_channels());
  if (room < unit) return false;
  plan.slab_channels = room / unit * unit;
  plan.layers = plan.warps / plan.bands;
  plan.by_bands = Divisor::of(plan.bands);
  plan.by_group = Divisor::of(plan.group);

  const int64_t slabs_per_sample = ceil_div(shape.channels, plan.slab_channels);
  const int64_t slabs = shape.samples * slabs_per_sample;
  if (slabs * plan.blocks_per_slab > kMaxGrid + 1 - 16 * kMaxBlocks) return false;
  plan.by_slabs_per_sample = Divisor::of(slabs_per_sample);
  plan.by_lanes = Divisor::of(plan.lanes);
  plan.by_slab_channels = Divisor::of(plan.slab_channels);
  plan.by_real_channels = Divisor::of(plan.copies > 1 ? shape.channels / plan.copies : 1);
  plan.slabs = slabs;
  return true;
}

// Blocks that wait for each other must all be on the chip at once. In a fused launch, blocks with a
// slab to themselves stay there too, so that each can prefetch its next slab. Other blocks queue.
bool share_out_slabs(Plan& plan, const Problem& problem, const Device& device) {
  const int by_memory =
      (device.shared_bytes + kReservedBytes) / (plan.shared_bytes + kReservedBytes);
  plan.side_by_side = plan.cooperative() ? 1 : std::min(kMaxWarps / plan.warps, by_memory);
  const int places = device.multiprocessors * plan.side_by_side;
  const int resident =
      std::min(places, plan.cooperative() ? kMaxBlocks : 16 * kMaxBlocks) / plan.blocks_per_slab;
  if (plan.cooperative() && resident == 0) return false;
  plan.rounds = plan.mode == Mode::kFused ? ceil_div(plan.slabs, resident) : 1;
  plan.slabs_per_round = ceil_div(plan.slabs, plan.rounds);
  plan.by_slabs_per_round = Divisor::of(plan.slabs_per_round);
  if (!plan.posts() || plan.mode == Mode::kApply) return true;
  if (plan.copies > 1 && plan.rounds > 1) return false;  // All copies must be in work at once.
  const int64_t boxes = int64_t{plan.slabs_per_round} * plan.bands * plan.vector_channels() *
                        (1 + plan.counts_values);
  return plan.slabs_per_round * plan.blocks_per_slab <= kMaxBlocks &&
         2 * boxes * plan.lines * 32 * kPartialBytes * problem.real_words <= kWorkspaceBytes;
}

bool lay_out_walk(Plan& plan) {
  plan.by_inner_vectors = Divisor::of(std::min(inner_vectors(plan), kMaxGrid));
  plan.warp_rows = 32 / plan.lanes;
  plan.by_warp_rows = Divisor::of(plan.warp_rows);
  plan.lines = ceil_div(plan.blocks_per_slab, plan.warp_rows);
  const int64_t positions = plan.shape.outer * inner_vectors(plan);
  const int64_t rows = int64_t{plan.blocks_per_slab} * plan.block_rows();
  if (positions / rows > kMaxGrid / 2 || (plan.short_lived && positions + rows > kMaxGrid))
    return false;
  plan.whole_tiles = positions / rows;
  plan.extra_rows = positions % rows;
  plan.tiles = ceil_div(positions, rows);
  const int64_t step = plan.short_lived ? plan.block_rows() : rows;
  plan.next_tile = step_of(plan, step);
  plan.last_tile = step_of(plan, (plan.tiles - 1) * step);
  return true;
}

bool lay_out_shared_memory(Plan& plan, const Problem& problem, const Device& device) {
  const int vector_channels = plan.vector_channels();
  const int depth = depth_for(problem.vector_size * problem.element_bytes);
  const int real_bytes = 4 * problem.real_words;
  const int ring = std::min(depth, plan.tiles);
  plan.tile_bytes = problem.kept_bytes * plan.threads();
  plan.late_tile_bytes = problem.late_bytes * plan.threads();
  const int table_entries = 32 * plan.bands * vector_channels;
  plan.fold_start = kTables * kTableRows * table_entries * real_bytes;
  const int fold_entries = plan.group > 1 ? table_entries + plan.slab_channels / plan.group : 0;
  plan.late_start = plan.fold_start + ceil_div(fold_entries * 2 * real_bytes, 128) * 128;
  plan.pinned_start = plan.late_start + ring * plan.late_tile_bytes;

  // The threads' partials take the ring's place between the passes.
  const int partials_bytes =
      plan.threads() * vector_channels * (2 + plan.counts_values) * real_bytes;
  const int room = device.shared_bytes - plan.pinned_start;
  const bool pins = plan.mode == Mode::kFused;
  // If all tiles fit at once, only those that the partials overwrite need a place in the ring.
  const int kept = std::min(plan.tiles, (room - partials_bytes) / plan.tile_bytes);
  const bool fits_all = pins && plan.tiles <= std::min(room / plan.tile_bytes, kept + depth);
  const int ring_bytes =
      std::max(partials_bytes, (fits_all ? plan.tiles - kept : ring) * plan.tile_bytes);
  if (ring_bytes > room) return false;
  plan.pinned = pins ? std::min(plan.tiles, (room - ring_bytes) / plan.tile_bytes) : 0;
  plan.ring_start = plan.pinned_start + plan.pinned * plan.tile_bytes;
  plan.ring_last = plan.ring_start + (depth - 1) * plan.tile_bytes;
  plan.shared_bytes = plan.ring_start + ring_bytes;
  plan.ahead = ceil_div(plan.planar && plan.blocks_per_slab > 1 ? kAheadBytes : kLessAheadBytes,
                        plan.tile_bytes);
  return true;
}

}  // namespace

std::optional<Plan> lay_out(const Problem& problem, const Device& device, Mode mode,
                            Choice choice) {
  Plan plan = {choice};
  plan.shape = problem.shape;
  plan.mode = mode;
  plan.vector_size = problem.vector_size;
  plan.group = problem.group;
  plan.copies = problem.copies;
  plan.counts_values = problem.counts_values;
  plan.planar = problem.shape.inner > 1;
  plan.ragged = plan.planar && problem.shape.inner % problem.vector_size != 0;
  const bool fits = (problem.may_cooperate || !plan.cooperative()) && divide_work(plan) &&
                    lay_out_walk(plan) && lay_out_shared_memory(plan, problem, device) &&
                    share_out_slabs(plan, problem, device);
  return fits ? std::optional(plan) : std::nullopt;
}

}  // namespace jax_norm::slab
