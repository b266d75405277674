// How a launch divides a norm that reduces over each row: layer and RMS norm. The host makes the
// plan, and the kernel follows it.
//
// x is a (samples, rows, heads, width) array, and parameters are (samples, heads, width). A row is
// held in registers, 16 elements in each of `threads_per_row` threads. That may be anything from
// one thread to a whole block, and consists of *segments*, each of which lies within one warp. A
// wider row is cut into *parts*, one for each block. Those blocks form a cluster, or else the row
// is *streamed*: one launch reduces the parts, and another writes the results. A kernel that only
// reduces may instead take its rows in *pieces*: parts of one warp, which each write their own
// totals.
//
// Threads move vectors that are aligned in memory, whatever the width is. So a row may start inside
// a vector, and that offset is its *phase*. A *row set* is the rows of one sample that have the
// same head and phase, and a block takes a *chunk* of one row set. So a thread always has the same
// columns, and can keep their parameters and the sums for those parameters' gradients.
//
// A thread's inputs are copied ahead into shared memory, where it has two *buffers* of one row
// each. Shared memory is handed out in *units* of 16 bytes for each thread.
//
// A kernel that computes in double holds half as many elements in the same bytes. So the host plans
// for a row of twice as many floats, and the kernel halves the width again.
#pragma once

#include "device/parts/divisor.h"

namespace jax_norm::row {

constexpr int kElements = 16 / kRealWords;  // The elements of a row that one thread holds.
constexpr int kMaxThreads = 512;            // This leaves each thread 128 registers.
constexpr int kMaxCluster = 8;  // The largest cluster that every chip with clusters allows.

// The same unit of a warp's threads lies side by side, which avoids bank conflicts.
constexpr int kUnitBytes = 16;
constexpr int kUnitStride = 32 * kUnitBytes;
constexpr int kFloatUnits =
    kElements * sizeof(Real) / kUnitBytes;  // For a thread's elements as Reals.
// reduce.cuh has so much at the start of shared memory.
constexpr int kExchangeBytes = 2560 * kRealWords;

struct Shape {
  int64_t samples, rows, heads, width;
  int64_t all_rows() const { return samples * rows * heads; }
  bool operator==(const Shape&) const = default;
};

// How a kernel moves its elements. It is fixed when the kernel is compiled.
struct Variant {
  int vector_size;      // 8 if no array has 32-bit elements and the width is a multiple of 8, or
                        // else 4.
  bool ragged;          // Rows may have a phase, and parameters need not be aligned.
  bool aligned = true;  // If not, an array starts inside a vector, and elements move one at a time.
  bool checks_alignment = false;  // The plan says at run time whether parameters are aligned.
  bool pairs_halves = false;      // See Fragment.
  bool operator==(const Variant&) const = default;
};

// What the planner is free to choose.
struct Choice {
  int lanes;  // The threads in a segment: a power of two up to 32, and at least `segments`.
  int segments;
  int rows_per_block;  // The rows that a block works on at one time.
  int parts;
  bool clustered;
  int chunks;        // The chunks of each row set.
  bool interleaved;  // Chunks take rows in turn, rather than each a run of adjacent rows.
};

// A choice, and all that follows from it.
struct Plan : Choice {
  Shape shape;
  Variant variant;
  bool vector_columns;  // Parameters and their gradients can move in whole vectors.
  int threads_per_row;  // For a row in several parts, the threads in each.
  int segment_span;     // `segments`, rounded up to a power of two.
  int row_sets;         // The row sets of each sample.
  Divisor by_threads_per_row, by_parts, by_row_sets, by_chunks, by_heads;
  int iterations;       // The most rows that a thread works on.
  int64_t sample_rows;  // Rows times heads.
  int64_t chunk_step;   // The rows of x from one chunk's first row to the next chunk's.
  int64_t step;         // The rows of x from one of a thread's rows to its next.
  int64_t offset_step;  // `step` in elements.
  bool reversed;        // Blocks and rows are taken from the last to the first.
  int paired_columns;   // For a variant that pairs halves.
  float float_width, inverse_width;

  // Shared memory holds the exchange and then the parameters' tables. After those, each warp has
  // its column sums and its buffers.
  int table_bytes, warps_start, warp_bytes, buffers_start, buffer_bytes;
  int shared_bytes;

  // This plan, with constants in the place of what is known for one row set a sample, in one
  // launch.
  JAX_NORM_HOST_DEVICE Plan flat() const {
    Plan plan = *this;
    plan.shape.heads = plan.row_sets = 1;
    plan.by_row_sets = plan.by_heads = {1, 0, 0};
    plan.reversed = false;
    return plan;
  }

  int threads() const { return rows_per_block * threads_per_row; }
  int64_t blocks() const { return shape.samples * row_sets * chunks * parts; }
  JAX_NORM_HOST_DEVICE bool streamed() const { return parts > 1 && !clustered; }
  // The partial sums behind each element of a parameter's gradient. A single one is the result.
  int64_t column_partials() const { return int64_t{chunks} * row_sets / shape.heads; }
};

}  // namespace jax_norm::row
