#include "host/slab/planner.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

namespace jax_norm::slab {
namespace {

// The cost model, in microseconds and bytes. It ranks one problem's plans, and
// jax_norm/_cost/estimates.py builds on it. The figures are fitted to an H100, and other chips
// scale them by their multiprocessors and L2.
constexpr double kDramRate = 22e3;    // One multiprocessor's share of DRAM, in bytes a microsecond.
constexpr double kSoloRate = 62e3;    // What a multiprocessor moves if it has DRAM to itself.
constexpr double kTileIssue = 0.125;  // One pass over a tile of kMaxWarps warps, with two arrays.
constexpr double kSplitIssue = 30;    // That doubles if a warp accesses runs of so many bytes.
constexpr double kTileLatency = 0.2;  // The least time for a tile of any size.
constexpr double kSlabOverhead = 0.55;  // Starting a slab and merging it within the block.
constexpr double kWarpOverhead = 0.04;  // What each warp adds to that.
constexpr double kMeeting = 1.5;        // Merging across blocks. As a launch it takes thrice that.
constexpr double kPartialRead = 5e-4;   // What each partial that a block reads adds to that.
constexpr double kL2Share = 0.33;       // The part of L2 that survives until the second pass.
constexpr double kSecondRead = 0.5;     // The cost of reading a byte again, even from L2.
constexpr double kThin =
    0.08;  // The slowdown with half the warps, and so half the loads in flight.

// DRAM is fastest on long runs of adjacent bytes, and a slab's run is its channels at one index of
// the outer axis. Each of these constants is the number of bytes that are in effect wasted on a
// run.
constexpr double kRunWaste = 0.8;
constexpr double kMaskWaste = 15;      // With a flat bit mask, which has the shortest runs of all.
constexpr double kStraddleWaste = 78;  // If the run shares a sector with the next slab's.
constexpr double kNearWaste = 20;    // The same, if both slabs are in work at about the same time.
constexpr double kRoundWaste = 4.7;  // On the run that a round's slabs form together.
constexpr double kPartOfALine = 0.28;  // The slowdown if that run is shorter than a line of L2.

// Over a long launch the slabs' blocks drift apart, and their runs no longer share DRAM pages. A
// run of kDriftRun bytes then takes twice as long.
constexpr double kDriftRun = 39;
constexpr double kDriftBytes = 400e6;

constexpr int kLineBytes = 128;
constexpr int kAtomBytes = 64;  // DRAM reads so many at once. Two rounds that share them both do.
constexpr int kSectorBytes = 32;
constexpr int kShortPlaneBytes = 512;

// A short-lived block takes kShortLivedTiles tiles. It takes fewer if that is needed to give each
// multiprocessor kShortLivedBlocks blocks.
constexpr int kShortLivedTiles = 5;
constexpr int kShortLivedBlocks = 3;

double dram_penalty(const Problem& problem, const Plan& plan, double bytes) {
  const int64_t channel = problem.shape.inner * problem.element_bytes;
  const int64_t row = problem.shape.channels * channel, run = plan.slab_channels * channel;
  if (run >= row) return 1;
  const bool straddles = std::gcd(plan.planar ? channel : run, row) % kSectorBytes != 0;
  const double apart = 1 - std::exp(-bytes / kDriftBytes);
  const double straddle = plan.rounds > 1 ? kStraddleWaste : kNearWaste + kStraddleWaste * apart;
  const double waste = kRunWaste + kMaskWaste * problem.has_flat_mask + straddle * straddles;
  const double in_work = static_cast<double>(run) * plan.slabs_per_round;
  const double drift = std::pow(kDriftRun / run, 2) * apart;
  const bool splits_atoms = std::gcd(run * plan.slabs_per_round, row) % kAtomBytes != 0;
  const double in_rounds =
      (kRoundWaste + kAtomBytes * splits_atoms) / in_work + kPartOfALine * (in_work < kLineBytes);
  return 1 + waste / run + drift + (in_work < row ? in_rounds : 0);
}

std::set<int> lane_counts(const Problem& problem) {
  const Shape& shape = problem.shape;
  const bool planar = shape.inner > 1;
  const int64_t most = planar ? shape.channels : shape.channels / problem.vector_size;
  std::set<int> counts;
  for (int lanes = 1; lanes <= 32; lanes *= 2) {
    // Lanes split a warp's access among planes, which pays only where the planes are short.
    if (planar && lanes > 1 && lanes * shape.inner * problem.element_bytes > kShortPlaneBytes)
      break;
    // One lane would read a single vector at each position, which is less than a sector.
    if (!planar && lanes == 1 && most > 1) continue;
    counts.insert(std::min<int64_t>(lanes, most));
    // Also try the same number of slabs, filled evenly.
    if (!planar && lanes >= 4) counts.insert(ceil_div(most, ceil_div(most, lanes)));
  }
  return counts;
}

// The plan with the same lanes and short-lived blocks, if there is a kernel for that.
std::optional<Plan> make_short_lived(const Problem& problem, const Device& device,
                                     const Plan& plan) {
  const bool has_kernel =
      !problem.is_generated &&
      has_apply_kernel(problem.vector_size * problem.element_bytes, plan.ragged);
  if (plan.mode != Mode::kApply || !has_kernel || plan.bands > 1) return std::nullopt;
  Choice choice = {
      .lanes = plan.lanes, .warps = kMinWarps, .blocks_per_slab = 1, .short_lived = true};
  const std::optional<Plan> alone = lay_out(problem, device, plan.mode, choice);
  if (!alone) return std::nullopt;
  const int64_t to_fill = ceil_div(kShortLivedBlocks * device.multiprocessors, alone->slabs);
  choice.blocks_per_slab =
      std::clamp<int64_t>(to_fill, ceil_div(alone->tiles, kShortLivedTiles), alone->tiles);
  return lay_out(problem, device, plan.mode, choice);
}

}  // namespace

int64_t count_waves(const Device& device, const Plan& plan) {
  return plan.rounds * ceil_div(ceil_div(plan.blocks(), device.multiprocessors), plan.side_by_side);
}

double estimate(const Problem& problem, const Device& device, const Plan& plan) {
  const bool is_fused = plan.mode == Mode::kFused;
  const int passes = is_fused ? 2 : 1;
  const double blocks_each = ceil_div(plan.blocks(), device.multiprocessors);
  const double waves = count_waves(device, plan);

  const Shape& shape = problem.shape;
  const double vectors =
      1.0 * shape.samples * shape.outer * shape.channels * shape.inner / plan.vector_size;
  const int applied = plan.mode == Mode::kReduce ? 0 : problem.late_bytes + problem.written_bytes;
  const double unpinned = is_fused ? 1 - static_cast<double>(plan.pinned) / plan.tiles : 0;
  const double reread = unpinned * vectors * problem.kept_bytes;
  const double moved = vectors * (problem.kept_bytes + applied) + kSecondRead * reread +
                       std::max(reread - kL2Share * device.l2_bytes * waves, 0.0);
  const double bytes = moved * dram_penalty(problem, plan, moved);
  const bool is_thin = plan.warps * plan.side_by_side <= kMinWarps;
  const double dram =
      bytes / (kDramRate * device.multiprocessors) * (1 + kThin * is_thin * unpinned);

  // A last tile that only some rows have costs between nothing and a whole one.
  const double extra = 1.0 * plan.extra_rows / (plan.blocks_per_slab * plan.block_rows());
  const double tiles = (plan.tiles + plan.whole_tiles + extra) / 2;
  const double walkers = 1.0 * plan.slab_channels / plan.vector_channels() * plan.block_rows();
  // A narrow vector takes no fewer instructions than a full one.
  const double arrays =
      1.0 * (problem.kept_bytes + applied) / slot_bytes(plan.vector_size * problem.element_bytes);
  const double split = kSplitIssue / (16 * (plan.planar ? plan.warp_rows : plan.lanes));
  const double issue = kTileIssue * arrays / 2 * (1 + split) * passes * plan.warps / kMaxWarps;
  const double tile = std::max(walkers * bytes / vectors / kSoloRate, issue);
  const double busiest =
      tiles * std::max(plan.rounds * blocks_each * tile, waves * kTileLatency * passes);

  double overhead = kSlabOverhead + kWarpOverhead * plan.warps;
  if (plan.blocks_per_slab > 1 && plan.mode != Mode::kApply) {
    overhead +=
        kMeeting * (is_fused ? 1 : 3) + kPartialRead * plan.blocks_per_slab * plan.slab_channels;
  }
  if (plan.copies > 1 && plan.mode != Mode::kApply) overhead += kMeeting;
  // The two limits overlap, but not perfectly.
  return std::hypot(dram, busiest) + waves * overhead;
}

std::vector<Choice> block_shapes(const Problem& problem) {
  std::vector<Choice> choices;
  const auto add = [&](int lanes, int bands) {
    for (const int warps : {kMaxWarps, kMinWarps}) {
      if (bands <= warps) choices.push_back({lanes, warps / bands * bands, 1, bands});
    }
  };
  if (problem.group == 1) {
    for (const int lanes : lane_counts(problem)) add(lanes, 1);
  } else if (problem.shape.inner == 1 && problem.vector_size > 1) {
    const int64_t least =
        std::lcm<int64_t>(problem.group, problem.vector_size) / problem.vector_size;
    const int64_t most = std::min<int64_t>(problem.shape.channels / problem.vector_size, 32);
    for (int64_t lanes = least; lanes <= most; lanes += least) add(lanes, 1);
  } else {
    for (int lanes = 1; lanes <= 32; lanes *= 2) {
      // A group of short planes is too little work to pay for a slab of its own.
      const int most = problem.shape.inner * problem.element_bytes <= kShortPlaneBytes ? 8 : 1;
      for (int groups = 1; groups <= most; groups *= 2) {
        const int64_t bands = ceil_div(groups * problem.group, lanes);
        if (bands <= kMaxWarps) add(lanes, bands);
      }
    }
  }
  return choices;
}

std::optional<Plan> make_plan(const Problem& problem, const Device& device, Mode mode) {
  std::optional<Plan> best;
  double best_time = 0;
  for (Choice choice : block_shapes(problem)) {
    for (choice.blocks_per_slab = 1; choice.blocks_per_slab <= kMaxBlocks;
         ++choice.blocks_per_slab) {
      const std::optional<Plan> plan = lay_out(problem, device, mode, choice);
      if (!plan) continue;
      const double time = estimate(problem, device, *plan);
      if (!best || time < best_time) {
        best = plan;
        best_time = time;
      }
      if (plan->tiles == 1) break;  // Further blocks would have nothing to do.
    }
  }
  const std::optional<Plan> short_lived =
      best ? make_short_lived(problem, device, *best) : std::nullopt;
  return short_lived ? short_lived : best;
}

}  // namespace jax_norm::slab
