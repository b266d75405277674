#include "kernels/row/planner.h"

#include <algorithm>
#include <bit>

namespace jax_norm::row {
namespace {

constexpr int kReservedBytes = 1024;  // Of shared memory, by the driver for each block.

// Shapes a team of at least `threads`.
void form_team(Choice& choice, int threads) {
  choice.lanes = std::min<int>(std::bit_ceil<unsigned>(threads), 32);
  choice.groups = ceil_div(threads, choice.lanes);
}

}  // namespace

int resident_blocks(const Problem& problem, const Device& device, const Plan& plan) {
  const int threads = kMaxThreads * full_blocks(problem.variant.lean, problem.backward);
  return std::min({threads / plan.threads(), 16,
                   (device.shared_bytes + kReservedBytes) / (plan.shared_bytes + kReservedBytes)});
}

std::optional<Plan> make_plan(const Problem& problem, const Device& device,
                              const ResidentClusters& resident_clusters) {
  const Shape& shape = problem.shape;
  const int64_t needed = threads_for(problem);
  const int64_t strands = strands_for(shape);
  const int64_t rows = ceil_div(shape.rows * shape.heads, strands);
  Choice choice = {.teams = 1, .depth = 2, .chunks = 1, .interleaved = true};
  std::optional<Plan> plan;
  int64_t resident = 0;
  for (int parts = 1; parts <= (device.has_clusters ? kMaxCluster : 1) && !resident; ++parts) {
    if (needed > parts * kMaxThreads) continue;
    form_team(choice, ceil_div(needed, parts));
    choice.parts = parts;
    choice.clustered = parts > 1;
    const int team = choice.lanes * choice.groups;
    for (int teams = parts > 1 ? 1 : std::max(256 / team, 1); teams >= 1 && !plan; teams /= 2) {
      choice.teams = teams;
      plan = lay_out(problem, device, choice);
    }
    if (!plan) continue;
    resident = parts > 1 ? resident_clusters(*plan) * parts
                         : resident_blocks(problem, device, *plan) * device.multiprocessors;
    if (!resident) plan.reset();
  }
  for (int threads = 256; !plan && threads >= kMinPartThreads; threads /= 2) {
    if (needed > int64_t{threads} << 24) return std::nullopt;
    choice.parts = ceil_div(needed, threads);
    choice.clustered = false;
    choice.teams = 1;
    form_team(choice, ceil_div(needed, choice.parts));
    plan = lay_out(problem, device, choice);
    if (plan) resident = resident_blocks(problem, device, *plan) * device.multiprocessors;
  }
  if (!plan) return plan;
  const int64_t most =
      std::min(ceil_div(rows, choice.teams), problem.sums ? max_chunks(shape) : rows);
  choice.chunks = std::clamp<int64_t>(resident / plan->blocks(), 1, most);
  return lay_out(problem, device, choice);
}

}  // namespace jax_norm::row
