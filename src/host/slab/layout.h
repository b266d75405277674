// What the slab planner is told about a kernel, and how a choice becomes a plan.
// device/slab/plan.h defines the terms.
#pragma once

#include <compare>
#include <optional>
#include <tuple>

#include "device/slab/plan.h"
#include "host/cuda/device.h"

namespace jax_norm::slab {

// Short-lived blocks run a kernel of their own, which is only built for the commonest vectors.
constexpr bool has_apply_kernel(int vector_bytes, bool ragged) {
  return vector_bytes == 16 && !ragged;
}

// The shared memory that one thread needs for a vector.
constexpr int slot_bytes(int vector_bytes) { return vector_bytes < 4 ? 4 : vector_bytes; }

inline std::strong_ordering operator<=>(const Shape& a, const Shape& b) {
  return std::tie(a.samples, a.outer, a.channels, a.inner) <=>
         std::tie(b.samples, b.outer, b.channels, b.inner);
}

// What a kernel reads and writes. The planner knows nothing else about its Op.
struct Problem {
  Shape shape;
  int vector_size;
  int element_bytes;  // The size of an element in the narrowest array that is as large as x.
  // These three are for one thread and one tile.
  int kept_bytes;      // Shared memory for the inputs that both passes read.
  int late_bytes;      // Shared memory for the inputs that only the second pass reads.
  int written_bytes;   // Results.
  bool has_flat_mask;  // It moves a bit mask that is not tiled, and so in runs of a few bytes.
  int group = 1;       // The channels in a group.
  int copies = 1;      // `shape` counts the copies as channels.
  bool counts_values = false;  // Each partial comes with its number of values.
  bool is_generated = false;   // A generated Op has no kernel for short-lived blocks.
  bool may_cooperate = true;   // Blocks may wait for each other.
  int real_words = 1;          // 2 if it computes in double.
  auto operator<=>(const Problem&) const = default;
};

// Works out the plan for a choice. Returns nothing if the choice does not fit the device.
std::optional<Plan> lay_out(const Problem& problem, const Device& device, Mode mode, Choice choice);

}  // namespace jax_norm::slab
