// How a launch divides a norm that reduces over everything but a channel axis: batch, group and
// instance norm. The host makes the plan, and the kernel follows it.
//
// A sample is an (outer, channels, inner) array, and a *position* is an index (outer, inner). A
// *slab* is a few adjacent channels of one sample, at every position. Several blocks may share a
// slab: they reduce it, merge their partial statistics, and go over it again to write the results.
// The slabs are taken in *rounds*, so that those in work can stay on chip between the two passes.
//
// A block moves through its positions a *tile* at a time, which is one vector for each thread. The
// threads of a warp form rows of `lanes` threads. Those in a row have the same position and
// different channels. Where a vector lies within one channel, the warps of a block may form a grid
// too: its *bands* differ in channel, and its *layers* in position. A slab always consists of whole
// *groups*, whose channels share their statistics.
//
// The blocks of a slab take tiles in turn, and live for the whole launch. Where the statistics are
// given, blocks may instead be *short-lived*: each takes a few adjacent tiles and ends, so that
// DRAM is swept in order.
//
// Two methods give whole vectors to arrays of odd sizes. Where inner is 1, a few positions may be
// treated as one, which then has several *copies* of each channel. Their statistics are pooled at
// the end. Otherwise a channel's plane of `inner` elements may be *ragged*: its vectors stay
// aligned in memory, so those at its ends contain *pads*, which belong to the neighbouring planes.
//
// An example: batch norm's forward pass on a bfloat16 x of (128, 28, 28, 128), on 132
// multiprocessors. There is one sample, of outer = 100352, channels = 128 and inner = 1.
//
//   vector  8 channels of one position, which are 16 bytes.
//   row     4 lanes, and so 32 channels. That is a slab, and there are 4 slabs.
//   tile    A warp has 8 rows and a block 16 warps, so a tile is 128 positions of one slab: 8 KB.
//   round   33 blocks share each slab. All 132 run at once, so there is one round.
//   tiles   Block b of a slab takes tiles b, b + 33, b + 66 and so on, up to 24 of them. The first
//           23 stay in shared memory, so the second pass reads only one again.
//
// A vector here spans channels, so there is one band, and each warp is a layer.
#pragma once

#include "device/parts/divisor.h"

namespace jax_norm::slab {

constexpr int kMinWarps = 8;      // Each channel of a vector needs a warp to merge it.
constexpr int kMaxWarps = 16;     // This leaves each thread 128 registers.
constexpr int kPartialBytes = 8;  // A partial statistic is two floats, or twice that in doubles.
constexpr int kTables = 2;        // A table passes per-channel values to all threads of a block.
constexpr int kTableRows = 3;     // The values that a table has for each channel.

// The most blocks in a launch whose blocks post partials. This bounds the workspace.
constexpr int kMaxBlocks = 256;

// Two sets of mailbox slots for one pair of statistics, which is enough for any plan without bands
// on any device. See mailbox.cuh.
constexpr int kWorkspaceBytes = 2 * kMaxBlocks * kMinWarps * 32 * kPartialBytes;

// The tiles in flight, a power of two. A multiprocessor needs about 32 KB in flight to hide DRAM's
// latency.
JAX_NORM_HOST_DEVICE constexpr int depth_for(int vector_bytes) {
  return vector_bytes == 16 ? 4 : vector_bytes == 8 ? 8 : 16;
}

struct Shape {
  int64_t samples, outer, channels, inner;
  bool operator==(const Shape&) const = default;
};

// Which part of the work a launch does.
enum class Mode {
  kFused,   // Reduce, merge and apply.
  kReduce,  // Only reduce. If several blocks share a slab, their partials go to the workspace.
  kMerge,   // Merge those partials.
  kPool,    // Pool the totals that kReduce or kMerge left in the workspace for a channel's copies.
  kApply,   // Apply statistics that are given.
};

// What the planner is free to choose.
struct Choice {
  int lanes;
  int warps;
  int blocks_per_slab;
  int bands = 1;
  bool short_lived = false;
};

// A move by a fixed number of positions.
struct Step {
  int64_t offset;          // The distance in elements.
  int64_t wrapped_offset;  // The distance if the move passes the end of the inner axis.
  int64_t inner;           // The distance along the inner axis, in vectors.
  int64_t inner_to_wrap;   // A move from this vector or a later one passes that axis's end.
};

// A choice, and all that follows from it.
struct Plan : Choice {
  Shape shape;
  Mode mode;
  int vector_size;
  bool planar;  // A vector lies along the inner axis, in one channel, rather than across channels.

  bool ragged;
  bool counts_values;  // Each partial comes with its number of values.
  int copies;
  Divisor by_real_channels, by_slab_channels;

  int group;  // The channels in a group.
  int layers;
  int slab_channels;
  int slabs;
  int slabs_per_round;
  int rounds;
  int side_by_side;  // The blocks that share a multiprocessor.
  int warp_rows;
  int lines;  // The lines of a mailbox. See mailbox.cuh.
  Divisor by_lanes, by_warp_rows, by_slabs_per_round, by_slabs_per_sample, by_inner_vectors;
  Divisor by_bands, by_group;

  // Every thread has `whole_tiles`. Among all rows of threads that work on a slab, the first
  // `extra_rows` have one more.
  int tiles;
  int whole_tiles;
  int extra_rows;
  Step next_tile, last_tile;
  int pinned;  // So many of the first tiles stay in shared memory until the second pass.
  int ahead;   // So many tiles of the next round are prefetched to L2 during the merge.

  // Shared memory holds, in this order: the tables, the partials of a group's channels, a ring of
  // tiles for the *late* inputs, which only the second pass reads, the pinned tiles, and a ring for
  // the other tiles.
  int tile_bytes, late_tile_bytes;
  int fold_start, late_start, pinned_start, ring_start, ring_last;
  int shared_bytes;

  int vector_channels() const { return planar ? 1 : vector_size; }
  int block_rows() const { return layers * warp_rows; }
  int threads() const { return warps * 32; }
  int blocks() const {
    const bool only_merges = mode == Mode::kMerge || mode == Mode::kPool;
    return slabs_per_round * (only_merges ? 1 : blocks_per_slab);
  }
  // Whether blocks send each other partials.
  JAX_NORM_HOST_DEVICE bool posts() const { return blocks_per_slab > 1 || copies > 1; }
  JAX_NORM_HOST_DEVICE bool cooperative() const { return mode == Mode::kFused && posts(); }
};

}  // namespace jax_norm::slab
