// What the row planner is told about a kernel, and how a choice becomes a plan.
// device/row/plan.h defines the terms.
#pragma once

#include <compare>
#include <optional>
#include <tuple>

#include "device/row/plan.h"
#include "host/cuda/device.h"

namespace jax_norm::row {

// The fewest threads in a part, which bounds the workspace. Every Op fits any chip with so few.
constexpr int kMinPartThreads = 64;

constexpr int kMaxSums = 12;

// What the partials of a row are. The values appear in exported programs.
enum class Reduction { kSums, kMoments, kMax };

inline std::strong_ordering operator<=>(const Shape& a, const Shape& b) {
  return std::tie(a.samples, a.rows, a.heads, a.width) <=>
         std::tie(b.samples, b.rows, b.heads, b.width);
}

inline std::strong_ordering operator<=>(const Variant& a, const Variant& b) {
  return std::tie(a.vector_size, a.ragged, a.aligned) <=>
         std::tie(b.vector_size, b.ragged, b.aligned);
}

// What a kernel moves and needs. The planner knows nothing else about its Op.
struct Problem {
  Shape shape;
  Variant variant;
  int buffer_units;      // The shared memory for one row's inputs, in each thread.
  int row_bytes;         // The bytes that those inputs have in each column.
  int tables;            // The parameters, which a block keeps in shared memory as floats.
  int sums;              // The parameter gradients.
  int shared_sums;       // Those of them that accumulate in shared memory rather than in registers.
  int resident_threads;  // The threads that a multiprocessor has registers for.
  int best_block_threads;       // The block size that is fastest if all else is equal.
  int start_rows;               // The rows that a thread needs to pay for the kernel's set-up.
  bool aligned_columns = true;  // Every parameter and parameter gradient starts on a whole vector.
  int reductions = 1;           // The reductions over a row, one after another.
  int paired_columns = 0;
  bool in_pieces = false;
  int lanes = 0;         // Those of a segment, if the kernel was compiled for one number of them.
  int instructions = 0;  // For each element, roughly. It is 0 if that is unknown.
  // For a kernel that works on tiles. See device/region/row_tile.cuh.
  int rows_per_block = 0;  // Those of one layer, or 0 if the planner is free to choose.
  int tile_layers = 1;
  int staged_units = 0;  // The shared memory for a tile's results, in each thread.
  int real_words = 1;    // 2 for doubles, which `shape` counts as two floats each.
  auto operator<=>(const Problem&) const = default;
};

// Where things lie in the workspace, in bytes. It is sized before the device is known.
struct Workspace {
  int64_t sum_bytes;  // The size of one parameter gradient's column partials. These come first.
  int64_t row_partials, row_totals;
  int64_t bytes;
};

Workspace lay_out_workspace(const Shape& shape, int sums, int reductions, int real_words);

// The threads that a whole row needs.
int64_t threads_for(const Problem& problem);

// The pieces that a row of this width has.
int64_t count_pieces(int64_t width);

// The most chunks for whose column partials the workspace has room.
int64_t max_chunks(const Shape& shape);

// Whether parameter gradients are always written by a launch of their own, which reads no operand
// and needs no alignment. Any plan for so many rows has several blocks, and so needs it anyway.
bool always_merges_columns(const Shape& shape);

// Works out the plan for a choice. Returns nothing if that does not fit the problem or the device.
std::optional<Plan> lay_out(const Problem& problem, const Device& device, Choice choice);

// The same plan, with blocks and rows in the opposite order.
Plan reverse(Plan plan);

}  // namespace jax_norm::row
