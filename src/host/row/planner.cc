#include "host/row/planner.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>

namespace jax_norm::row {
namespace {

constexpr int kMaxResidentBlocks = 16;

// Short-lived blocks need at least so many waves. With fewer, a last wave that is partly empty
// costs more than they gain.
constexpr int kShortLivedWaves = 5;

// A plan's cost is its time over that of the best conceivable plan, less 1. These weights are
// fitted to sweeps on an H100.
constexpr double kIdleLanes = 0.5;      // For threads without elements, at 2 bytes an element.
constexpr double kIdleRegisters = 0.1;  // For the square of the share of unused registers.
constexpr double kIdleChip = 0.8;       // For the share of multiprocessors without a block.
constexpr double kCluster = 0.03;
constexpr double kBarrier = 0.03;
constexpr double kBlockSize = 0.008;   // For each doubling away from the best block size.
constexpr double kPartialBytes = 0.8;  // For the bytes of column partials over those of the inputs.
constexpr double kLaunchBytes = 1e6;   // A launch's latency counts as so many more bytes of input.
constexpr double kPersistence = 0.05;  // For blocks that are not short-lived.
constexpr double kLoneRow = 0.015;     // For a short-lived block that fills its tables for one row.

// A kernel with sums has registers for few warps. If its instructions limit it, it needs all of
// those to hide their latencies. These two are from an H200.
constexpr int kBusyInstructions = 9;    // So many for each byte of input are that limit.
constexpr double kBusyRegisters = 0.3;  // The weight for the share of unused registers.

class Search {
 public:
  Search(const Problem& problem, const Device& device, const ResidentClusters& resident_clusters)
      : problem_(problem), device_(device), resident_clusters_(resident_clusters) {}

  // Tries every number of lanes and every block size, for a row in that many parts.
  void try_parts(int64_t parts, bool clustered) {
    const int64_t threads = ceil_div(threads_for(problem_), parts);
    if (threads > kMaxThreads || parts > INT_MAX) return;
    const int most_lanes = std::min<int>(std::bit_ceil<unsigned>(threads), 32);
    for (int lanes = most_lanes; lanes == most_lanes || (lanes >= 8 && parts == 1); lanes /= 2) {
      Choice choice = {lanes, static_cast<int>(ceil_div(threads, lanes)), 1,
                       static_cast<int>(parts), clustered};
      const int per_row = choice.lanes * choice.segments;
      if (problem_.lanes != 0 && lanes != problem_.lanes) continue;
      if (choice.segments > lanes || (parts > 1 && per_row < kMinPartThreads)) continue;
      for (; choice.rows_per_block * per_row <= (parts > 1 ? per_row : kMaxThreads);
           ++choice.rows_per_block) {
        const bool is_allowed =
            problem_.rows_per_block == 0 || problem_.rows_per_block == choice.rows_per_block;
        if (is_allowed && choice.rows_per_block * per_row % 32 == 0) consider(choice);
      }
    }
  }

  // Tries every block size for a row in pieces. The warps of a block work on different rows.
  void try_pieces() {
    const int pieces = count_pieces(problem_.shape.width);
    for (int rows = 1; rows <= kMaxThreads / 32; ++rows) consider({32, 1, rows, pieces, false});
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
    const int64_t short_chunks = ceil_div(steps, short_life(*plan));
    const bool is_short_lived = problem_.sums == 0 && side_by_side >= (choice.clustered ? 4 : 2) &&
                                short_chunks * chunk_blocks >= kShortLivedWaves * resident &&
                                short_chunks <= INT_MAX / chunk_blocks;
    choice.chunks = is_short_lived ? short_chunks : even_chunks(steps, chunk_blocks, resident);
    choice.interleaved = !is_short_lived;
    plan = lay_out(problem_, device_, choice);
    if (!plan) return;
    const double cost = cost_of(*plan, resident);
    if (!best || cost < least_) best = plan, least_ = cost;
  }

  // The share of a row's threads that have elements.
  double useful_lanes(const Plan& plan) const {
    return static_cast<double>(threads_for(problem_)) / plan.threads_per_row / plan.parts;
  }

  // The rows that a short-lived block's threads take. They must pay for the block's start, which
  // takes more rows where a kernel is close to being limited by its instructions.
  int short_life(const Plan& plan) const {
    const bool is_light = problem_.row_bytes <= 2;
    const bool starts_dearly = useful_lanes(plan) < 0.95 || (is_light && plan.rows_per_block == 1);
    return (is_light || plan.variant.vector_size == 8 ? 2 : 1) * (starts_dearly ? 2 : 1) *
           problem_.start_rows;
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
    const double idle_registers = 1 - running * plan.threads() * useful / problem_.resident_threads;
    const double row_slots = blocks / plan.parts * plan.rows_per_block * plan.iterations;
    const bool is_busy = problem_.sums > 0 && problem_.instructions >= kBusyInstructions * bytes;
    return kIdleLanes * (1 / useful - 1) * 2 / bytes + (row_slots / rows - 1) * 2 / bytes +
           kIdleRegisters * idle_registers * idle_registers +
           kBusyRegisters * idle_registers * is_busy + kIdleChip * std::max(1 - running, 0.0) +
           kCluster * plan.clustered + kBarrier * (plan.segments > 1) +
           kBlockSize * std::abs(std::log2(1.0 * plan.threads() / problem_.best_block_threads)) +
           kPartialBytes * problem_.sums * 8 * blocks / plan.parts /
               (rows * bytes + kLaunchBytes / plan.shape.width) +
           (plan.interleaved ? kPersistence : kLoneRow / plan.rows_per_block);
  }

  const Problem& problem_;
  const Device& device_;
  const ResidentClusters& resident_clusters_;
  double least_ = 0;
};

}  // namespace

int resident_blocks(const Problem& problem, const Device& device, const Plan& plan) {
  return std::min({problem.resident_threads / plan.threads(), kMaxResidentBlocks,
                   (device.shared_bytes + kReservedBytes) / (plan.shared_bytes + kReservedBytes)});
}

std::optional<Plan> make_plan(const Problem& problem, const Device& device,
                              const ResidentClusters& resident_clusters) {
  Search search(problem, device, resident_clusters);
  if (problem.in_pieces) {
    search.try_pieces();
    return search.best;
  }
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
