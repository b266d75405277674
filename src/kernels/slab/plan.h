// Launch plans for norms that reduce over everything but a channel axis. No CUDA call is made here.
//
// A sample is an (outer, channels, inner) array. A *slab* is a few adjacent channels of one sample,
// at every *position* (outer, inner). A *team* of blocks shares a slab: it reduces the slab, meets
// at a barrier, and rewrites it. Teams work side by side, and take further slabs in *rounds*, so
// that what is in work at one time can stay on chip between the two passes.
//
// A block moves through its positions a *tile* at a time: one pack of elements for each thread.
// A warp is rows of `lanes` threads. The threads of a row share a position and differ in channel.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace jax_norm::slab {

constexpr int kMaxWarps = 16;   // Leaves 128 registers a thread.
constexpr int kMaxBlocks = 256;  // Of a launch with teams. Bounds the workspace on any device.

struct Shape {
  int64_t samples, outer, channels, inner;
  auto operator<=>(const Shape&) const = default;
};

enum class Stage {
  kFused,   // Reduce, grid barrier, apply.
  kReduce,  // Reduce. A team of several blocks leaves its partials in the workspace.
  kMerge,   // Merge those partials.
  kApply,   // Apply statistics that are given.
};

// What a kernel reads and writes.
struct Problem {
  Shape shape;
  int pack;           // Elements that a thread moves at once.
  int depth;          // Tiles in flight: a power of two.
  int element_bytes;  // Of the narrowest activation-sized array.
  int kept_bytes;     // Shared memory a thread and tile, for the inputs that both passes read.
  int late_bytes;     // The same for the inputs that only the second pass reads.
  int written_bytes;  // Of output, a thread and tile.
  auto operator<=>(const Problem&) const = default;
};

struct Device {
  int multiprocessors;
  int shared_bytes;  // The most that one block can have.
  int64_t l2_bytes;
  auto operator<=>(const Device&) const = default;
};

// A move by some number of positions.
struct Step {
  int64_t offset;          // In elements.
  int64_t wrapped_offset;  // The same, where the move passes the end of the inner axis.
  int64_t inner;           // In packs along the inner axis.
  int64_t inner_to_wrap;   // From here on along that axis, it does pass the end.
};

struct Plan {
  Shape shape;
  Stage stage;
  int pack;
  bool planar;  // A pack lies along the inner axis, in one channel, rather than across channels.

  // The division of work.
  int lanes;
  int warps;
  int team;
  int teams;
  int rounds;
  int slab_channels;
  int slabs_per_sample;
  int slabs;
  int crew;  // Threads that merge one channel's partials.

  // The walk. Every thread has `whole_tiles`, and the team's first `extra_rows` rows one more.
  int warp_rows;
  int tiles;
  int whole_tiles;
  int extra_rows;
  int64_t inner_packs;
  Step next_tile, last_tile;

  // Shared memory: scratch for merges, the late inputs' ring, their ring, and the pinned tiles.
  int pinned;  // The first tiles, which stay until the second pass.
  int ahead;   // Tiles of the next round to pull into L2 while waiting at the barrier.
  int tile_bytes, late_tile_bytes;
  int late_start, kept_start;
  int shared_bytes;

  int threads() const { return warps * 32; }
  int blocks() const { return stage == Stage::kMerge ? teams : teams * team; }
  bool cooperative() const { return stage == Stage::kFused && team > 1; }
};

// 16 bytes of the widest array where sizes and addresses allow that, and one element otherwise.
int choose_pack(const Shape& shape, int widest_element_bytes, bool aligned);

// Shared memory that one thread needs for a pack.
constexpr int slot_bytes(int pack_bytes) { return pack_bytes < 4 ? 4 : pack_bytes; }

// Enough for any plan on any device.
int64_t workspace_bytes(int64_t channels);

// Nothing if the problem has more slabs than a grid has blocks, or the device is too small.
std::optional<Plan> make_plan(const Problem& problem, const Device& device, Stage stage);

struct Choice { int lanes, warps, team; };
std::optional<Plan> lay_out(const Problem& problem, const Device& device, Stage stage, Choice);

}  // namespace jax_norm::slab
