#include "kernels/slab/plan.h"

#include <algorithm>
#include <bit>
#include <limits>

namespace jax_norm::slab {
namespace {

constexpr int kMaxSlabChannels = 32 * 8;
constexpr int kPartialBytes = 8;
constexpr int kSpreadBytes = 3 * 4;  // The most that an owner gives out at once.
constexpr int64_t kMaxGrid = std::numeric_limits<int>::max();

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

Step step_of(const Plan& plan, int64_t positions) {
  const int64_t inner = positions % plan.inner_packs;
  const int64_t outer = positions / plan.inner_packs;
  const Shape& shape = plan.shape;
  const int64_t offset = outer * shape.channels * shape.inner + inner * plan.pack;
  return {offset, offset + (shape.channels - 1) * shape.inner, inner, plan.inner_packs - inner};
}

bool divide_work(Plan& plan, const Device& device) {
  const Shape& shape = plan.shape;
  plan.slab_channels = plan.planar ? plan.lanes : plan.lanes * plan.pack;
  if (plan.slab_channels > plan.threads()) return false;
  plan.crew = std::bit_floor<unsigned>(std::min(32, plan.threads() / plan.slab_channels));

  const int64_t slabs_per_sample = ceil_div(shape.channels, plan.slab_channels);
  const int64_t slabs = shape.samples * slabs_per_sample;
  if (slabs * plan.team > kMaxGrid) return false;
  plan.slabs_per_sample = slabs_per_sample;
  plan.slabs = slabs;

  // Blocks that meet at a barrier must all be on the chip at once. The others just queue.
  const int64_t resident_teams = std::min(device.multiprocessors, kMaxBlocks) / plan.team;
  if (plan.cooperative() && resident_teams == 0) return false;
  plan.rounds = plan.cooperative() ? ceil_div(slabs, resident_teams) : 1;
  plan.teams = ceil_div(slabs, plan.rounds);
  return plan.team == 1 || plan.stage == Stage::kApply || plan.teams * plan.team <= kMaxBlocks;
}

bool lay_out_walk(Plan& plan) {
  plan.inner_packs = plan.planar ? plan.shape.inner / plan.pack : 1;
  plan.warp_rows = 32 / plan.lanes;
  const int64_t positions = plan.shape.outer * plan.inner_packs;
  const int64_t rows = int64_t{plan.team} * plan.warps * plan.warp_rows;
  if (rows > kMaxGrid || positions / rows > kMaxGrid / 2) return false;
  plan.whole_tiles = positions / rows;
  plan.extra_rows = positions % rows;
  plan.tiles = ceil_div(positions, rows);
  plan.next_tile = step_of(plan, rows);
  plan.last_tile = step_of(plan, (plan.tiles - 1) * rows);
  return true;
}

bool lay_out_shared_memory(Plan& plan, const Problem& problem, const Device& device) {
  const int ring = std::min(problem.depth, plan.tiles);
  const int scratch = plan.slab_channels * std::max(plan.warps * kPartialBytes, kSpreadBytes);
  plan.tile_bytes = problem.kept_bytes * plan.threads();
  plan.late_tile_bytes = problem.late_bytes * plan.threads();
  plan.late_start = ceil_div(scratch, 128) * 128;
  plan.kept_start = plan.late_start + ring * plan.late_tile_bytes;

  const int room = (device.shared_bytes - plan.kept_start) / plan.tile_bytes;
  if (room < ring) return false;
  plan.pinned = plan.stage == Stage::kFused ? std::min(plan.tiles, room) - ring : 0;
  plan.shared_bytes = plan.kept_start + (ring + plan.pinned) * plan.tile_bytes;
  return true;
}

}  // namespace

std::optional<Plan> lay_out(const Problem& problem, const Device& device, Stage stage,
                            Choice choice) {
  Plan plan = {};
  plan.shape = problem.shape;
  plan.stage = stage;
  plan.pack = problem.pack;
  plan.planar = problem.shape.inner > 1;
  plan.lanes = choice.lanes;
  plan.warps = choice.warps;
  plan.team = choice.team;
  const bool fits = divide_work(plan, device) && lay_out_walk(plan) &&
                    lay_out_shared_memory(plan, problem, device);
  return fits ? std::optional(plan) : std::nullopt;
}

int choose_pack(const Shape& shape, int widest_element_bytes, bool aligned) {
  const int full = 16 / widest_element_bytes;
  const int64_t minor = shape.inner > 1 ? shape.inner : shape.channels;
  return aligned && minor % full == 0 ? full : 1;
}

int64_t workspace_bytes(int64_t channels) {
  const int64_t slab_channels = std::min<int64_t>(channels, kMaxSlabChannels);
  return 2 * kMaxBlocks * slab_channels * kPartialBytes;
}

std::optional<Plan> make_plan(const Problem& problem, const Device& device, Stage stage) {
  const Shape& s = problem.shape;
  const bool planar = s.inner > 1;
  int lanes = planar ? 1 : std::min<int64_t>(s.channels / problem.pack, problem.pack == 1 ? 32 : 8);
  int64_t slabs = s.samples * ceil_div(s.channels, planar ? lanes : lanes * problem.pack);
  int team = std::max<int64_t>(1, device.multiprocessors / slabs);
  for (int warps = 16; warps; warps /= 2)
    if (auto plan = lay_out(problem, device, stage, {lanes, warps, team})) return plan;
  return {};
}

}  // namespace jax_norm::slab
