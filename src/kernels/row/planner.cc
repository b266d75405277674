#include "kernels/row/planner.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>

namespace jax_norm::row {
namespace {

constexpr int kMaxResidentBlocks = 16;
constexpr int kBriefWaves =
    5;  // With fewer, a last wave that is part empty costs more than is won.

// A plan's cost is its time over that of the best conceivable one, less 1. These weights are fitted
// to sweeps on an H100.
constexpr double kIdleLanes = 0.5;      // In a team, at 2 bytes an element.
constexpr double kIdleRegisters = 0.1;  // Squared.
constexpr double kIdleChip = 0.8;       // Multiprocessors without a block.
constexpr double kCluster = 0.03;
constexpr double kBarrier = 0.03;
constexpr double kBlockSize = 0.008;  // For each doubling away from 96 threads, or 256 in backward.
constexpr double kPartialBytes = 0.8;  // For each byte of input,
constexpr double kLaunchBytes = 1e6;   // of which a launch's latency is worth so many more.
constexpr double kPersistence = 0.05;
constexpr double kLoneTeam = 0.015;  // Shares its tables with no other, and lives briefly.

class Search {
 public:
  Search(const Problem& problem, const Device& device, const ResidentClusters& resident_clusters)
      : problem_(problem), device_(device), resident_clusters_(resident_clusters) {}

  // Every team and block for a row in that many parts.
  void try_parts(int64_t parts, bool clustered) {
    const int64_t threads = ceil_div(threads_for(problem_), parts);
    if (threads > kMaxThreads || parts > INT_MAX) return;
    const int most_lanes = std::min<int>(std::bit_ceil<unsigned>(threads), 32);
    for (int lanes = most_lanes; lanes == most_lanes || (lanes >= 8 && parts == 1); lanes /= 2) {
      Choice choice = {lanes, static_cast<int>(ceil_div(threads, lanes)), 1,
                       static_cast<int>(parts), clustered};
      const int team = choice.lanes * choice.groups;
      if (choice.groups > lanes || (parts > 1 && team < kMinPartThreads)) continue;
      for (; choice.teams * team <= (parts > 1 ? team : kMaxThreads); ++choice.teams) {
        if (choice.teams * team % 32 == 0) consider(choice);
      }
    }
  }

  std::optional<Plan> best;

 private:
  // Chooses the chunks, and keeps the plan if it is the cheapest.
  void consider(Choice choice) {
    choice.chunks = 1;
    std::optional<Plan> plan = lay_out(problem_, device_, choice);
    if (!plan) return;
    const int64_t steps = plan->iterations, chunk_blocks = plan->blocks();
    const int side_by_side = resident_blocks(problem_, device_, *plan);
    const int64_t resident = choice.clustered ? resident_clusters_(*plan) * choice.parts
                                              : side_by_side * device_.multiprocessors;
    if (resident == 0) return;

    // Short-lived blocks keep DRAM about 5% busier than persistent ones, which drift apart. But
    // column sums would cost a partial for each, and a cluster of large blocks must wait until all
    // of its places are free.
    const int64_t brief = ceil_div(steps, short_life(*plan));
    const bool is_brief = problem_.sums == 0 && side_by_side >= (choice.clustered ? 4 : 2) &&
                          brief * chunk_blocks >= kBriefWaves * resident &&
                          brief <= INT_MAX / chunk_blocks;
    choice.chunks = is_brief ? brief : even_chunks(steps, chunk_blocks, resident);
    choice.interleaved = !is_brief;
    plan = lay_out(problem_, device_, choice);
    if (!plan) return;
    const double cost = cost_of(*plan, resident);
    if (!best || cost < least_) best = plan, least_ = cost;
  }

  // The lanes of a team that have elements, as a share.
  double useful_lanes(const Plan& plan) const {
    return static_cast<double>(threads_for(problem_)) / plan.team_threads / plan.parts;
  }

  // The rows that pay for a block's start. That takes more where instructions are scarce.
  int short_life(const Plan& plan) const {
    const bool is_light = problem_.row_bytes <= 2;
    const bool starts_dearly = useful_lanes(plan) < 0.95 || (is_light && plan.teams == 1);
    return (is_light || plan.variant.pack == 8 ? 2 : 1) * (starts_dearly ? 2 : 1) *
           (plan.variant.lean ? 1 : 2);
  }

  // The fewest chunks that come close to filling every wave.
  int64_t even_chunks(int64_t steps, int64_t chunk_blocks, int64_t resident) const {
    const int64_t most = problem_.sums ? std::min(steps, max_chunks(problem_.shape)) : steps;
    int64_t best_chunks = 1;
    double least = 0;
    for (int waves = 1; waves <= 8; ++waves) {
      const int64_t chunks = std::clamp<int64_t>(waves * resident / chunk_blocks, 1, most);
      const double time =
          ceil_div(chunks * chunk_blocks, resident) * (ceil_div(steps, chunks) + 2.0);
      if (waves == 1 || time < 0.95 * least) best_chunks = chunks, least = time;
    }
    return best_chunks;
  }

  double cost_of(const Plan& plan, int64_t resident) const {
    const double rows = plan.shape.all_rows(), blocks = plan.blocks();
    const double bytes = std::max(problem_.row_bytes, 2);
    const double useful = useful_lanes(plan);
    const double running = std::min<double>(blocks, resident) / device_.multiprocessors;
    const int room = kMaxThreads * full_blocks(problem_.variant.lean, problem_.backward);
    const double idle_registers = 1 - running * plan.threads() * useful / room;
    const double row_slots = blocks / plan.parts * plan.teams * plan.iterations;
    return kIdleLanes * (1 / useful - 1) * 2 / bytes + (row_slots / rows - 1) * 2 / bytes +
           kIdleRegisters * idle_registers * idle_registers +
           kIdleChip * std::max(1 - running, 0.0) + kCluster * plan.clustered +
           kBarrier * (plan.groups > 1) +
           kBlockSize * std::abs(std::log2(plan.threads() / (problem_.backward ? 256.0 : 96.0))) +
           kPartialBytes * problem_.sums * 8 * blocks / plan.parts /
               (rows * bytes + kLaunchBytes / plan.shape.width) +
           (plan.interleaved ? kPersistence : kLoneTeam / plan.teams);
  }

  const Problem& problem_;
  const Device& device_;
  const ResidentClusters& resident_clusters_;
  double least_ = 0;
};

}  // namespace

int resident_blocks(const Problem& problem, const Device& device, const Plan& plan) {
  const int threads = kMaxThreads * full_blocks(problem.variant.lean, problem.backward);
  return std::min({threads / plan.threads(), kMaxResidentBlocks,
                   (device.shared_bytes + kReservedBytes) / (plan.shared_bytes + kReservedBytes)});
}

std::optional<Plan> make_plan(const Problem& problem, const Device& device,
                              const ResidentClusters& resident_clusters) {
  Search search(problem, device, resident_clusters);
  const int64_t threads = threads_for(problem);
  search.try_parts(1, /*clustered=*/false);
  for (int parts = 2; device.has_clusters && parts <= kMaxCluster; ++parts) {
    if (threads >= 2 * kMinPartThreads * parts) search.try_parts(parts, /*clustered=*/true);
  }
  for (int part = 256; !search.best && part >= kMinPartThreads; part /= 2) {
    search.try_parts(ceil_div(threads, part), /*clustered=*/false);
  }
  return search.best;
}

}  // namespace jax_norm::row
