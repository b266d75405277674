#include "kernels/slab/planner.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

namespace jax_norm::slab {
namespace {

// The cost model, in microseconds and bytes. It only has to rank one problem's plans. The figures
// are fitted to an H100, and other chips scale them by their multiprocessors and L2.
constexpr double kDramRate = 22e3;       // A multiprocessor's share of DRAM's bytes a microsecond.
constexpr double kSoloRate = 58e3;       // What one can move when it has DRAM to itself.
constexpr double kTileIssue = 0.27;      // One pass over a tile of kMaxWarps, if data is at hand.
constexpr double kTileLatency = 0.19;    // The least for a tile of any size.
constexpr double kSlabOverhead = 0.8;    // To start a slab, and merge it within the block.
constexpr double kMeeting = 1.1;         // To merge within a team, and three times that as a launch.
constexpr double kPartialRead = 2.3e-4;  // For each partial that a block reads there.
constexpr double kL2Share = 0.19;        // Of L2, what survives from the first pass to the second.

// DRAM is best at long runs. Each of these is the bytes that a run effectively wastes.
constexpr double kRunWaste = 6;         // A slab's part of a row.
constexpr double kResidualWaste = 9;     // More with a residual, whose gate has the shortest runs.
constexpr double kStraddleWaste = 1.5;  // More, if it shares a sector with its neighbour.
constexpr double kRoundWaste = 24;      // The part of a row that all teams together have in work.

constexpr int kSectorBytes = 32;

double dram_penalty(const Problem& problem, const Plan& plan) {
  const int64_t channel = problem.shape.inner * problem.element_bytes;
  const int64_t row = problem.shape.channels * channel, run = plan.slab_channels * channel;
  if (run >= row) return 1;
  const bool straddles = std::gcd(plan.planar ? channel : run, row) % kSectorBytes != 0;
  const double waste = kRunWaste + kResidualWaste * problem.has_residual + kStraddleWaste * straddles;
  const double in_work = static_cast<double>(run) * plan.teams;
  return 1 + waste / run + (in_work < row ? kRoundWaste / in_work : 0);
}

double estimate(const Problem& problem, const Device& device, const Plan& plan) {
  const bool is_fused = plan.stage == Stage::kFused;
  const int passes = is_fused ? 2 : 1;
  const int side_by_side =
      plan.cooperative() ? 1 : std::min(kMaxWarps / plan.warps, device.shared_bytes / plan.shared_bytes);
  const double blocks_each = std::ceil(static_cast<double>(plan.blocks()) / device.multiprocessors);
  const double waves = plan.rounds * std::ceil(blocks_each / side_by_side);

  const Shape& shape = problem.shape;
  const double packs = 1.0 * shape.samples * shape.outer * shape.channels * shape.inner / plan.pack;
  const int applied = plan.stage == Stage::kReduce ? 0 : problem.late_bytes + problem.written_bytes;
  const double unpinned = is_fused ? 1 - static_cast<double>(plan.pinned) / plan.tiles : 0;
  const double reread = unpinned * packs * problem.kept_bytes - kL2Share * device.l2_bytes * waves;
  const double bytes = (packs * (problem.kept_bytes + applied) + std::max(reread, 0.0)) *
                       dram_penalty(problem, plan);
  const double dram = bytes / (kDramRate * device.multiprocessors);

  const double tile = std::max(plan.threads() * bytes / packs / kSoloRate,
                               kTileIssue * passes * plan.warps / kMaxWarps);
  const double busiest =
      plan.tiles * std::max(plan.rounds * blocks_each * tile, waves * kTileLatency * passes);

  double overhead = kSlabOverhead;
  if (plan.team > 1 && plan.stage != Stage::kApply) {
    overhead += kMeeting * (is_fused ? 1 : 3) + kPartialRead * plan.team * plan.slab_channels;
  }
  // The two limits overlap, but not perfectly.
  return std::hypot(dram, busiest) + waves * overhead;
}

std::set<int> lane_counts(const Problem& problem) {
  const Shape& shape = problem.shape;
  const bool planar = shape.inner > 1;
  const int64_t most = planar ? shape.channels : shape.channels / problem.pack;
  std::set<int> counts;
  for (int lanes = 1; lanes <= 32; lanes *= 2) {
    // Lanes split a warp's access among planes, which pays only where the planes are short.
    if (planar && lanes > 1 && lanes * shape.inner * problem.element_bytes > 512) break;
    // A single pack is less than a sector.
    if (!planar && lanes == 1 && most > 1) continue;
    counts.insert(std::min<int64_t>(lanes, most));
    // As many slabs, evenly filled.
    if (!planar && lanes >= 4) counts.insert(ceil_div(most, ceil_div(most, lanes)));
  }
  return counts;
}

}  // namespace

int choose_pack(const Shape& shape, int widest_element_bytes, bool aligned) {
  const int full = 16 / widest_element_bytes;
  const int64_t minor = shape.inner > 1 ? shape.inner : shape.channels;
  return aligned && minor % full == 0 ? full : 1;
}

std::optional<Plan> make_plan(const Problem& problem, const Device& device, Stage stage) {
  std::optional<Plan> best;
  double best_time = 0;
  for (const int lanes : lane_counts(problem)) {
    for (const int warps : {kMaxWarps, kMinWarps}) {
      for (int team = 1; team <= kMaxBlocks; ++team) {
        const std::optional<Plan> plan = lay_out(problem, device, stage, {lanes, warps, team});
        if (!plan) continue;
        const double time = estimate(problem, device, *plan);
        if (!best || time < best_time) {
          best = plan;
          best_time = time;
        }
        if (plan->tiles == 1) break;  // Further blocks would have nothing to do.
      }
    }
  }
  return best;
}

}  // namespace jax_norm::slab
