// Which elements a thread visits, and the two passes over them.
#pragma once

#include "kernels/parts/staging.cuh"
#include "kernels/slab/plan.h"

namespace jax_norm::slab {

__device__ inline uint64_t l2_policy(bool again) {
  uint64_t first = 0, keep = 0;
#if HINTS
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
#if HINTS == 2
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(keep));
#else
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(keep));
#endif
#endif
  return again ? keep : first;
}

// A place in a slab, moved without division.
struct Cursor {
  int64_t offset;  // In elements, from the start of the array.
  int64_t inner;   // In packs, along the inner axis. Only a planar walk needs it.

  template <bool kPlanar>
  __device__ void advance(const Step& step) {
    const bool wraps = kPlanar && inner >= step.inner_to_wrap;
    offset += wraps ? step.wrapped_offset : step.offset;
    inner += wraps ? -step.inner_to_wrap : step.inner;
  }

  template <bool kPlanar>
  __device__ void retreat(const Step& step) {
    const bool wraps = kPlanar && inner < step.inner;
    offset -= wraps ? step.wrapped_offset : step.offset;
    inner -= wraps ? -step.inner_to_wrap : step.inner;
  }
};

// The positions that `rows` adjacent rows of a team visit, from row `first` on.
__device__ inline float positions_of(const Plan& plan, int first, int rows) {
  return static_cast<float>(plan.whole_tiles) * rows + min(max(plan.extra_rows - first, 0), rows);
}

// One thread's share of one slab.
struct Walk {
  int sample;
  int64_t slab_channel;  // The slab's first.
  int channels;          // Of the slab: fewer in a sample's last, and none past the last slab.
  int lane;              // In the row.
  int tiles;             // That hold a pack for this thread.
  Cursor start;

  __device__ Walk(const Plan& plan, unsigned slab, int member) {
    const Shape& shape = plan.shape;
    sample = slab / plan.slabs_per_sample;
    slab_channel = int64_t{slab % plan.slabs_per_sample} * plan.slab_channels;
    channels = slab < plan.slabs ? min(shape.channels - slab_channel, int64_t{plan.slab_channels}) : 0;

    lane = threadIdx.x % 32 % plan.lanes;
    const int row_in_warp = threadIdx.x % 32 / plan.lanes;
    const unsigned row = (member * plan.warps + threadIdx.x / 32) * plan.warp_rows + row_in_warp;
    const int channel = plan.planar ? lane : lane * plan.pack;
    const bool idle = channel >= channels || row_in_warp >= plan.warp_rows;
    tiles = idle ? 0 : plan.whole_tiles + (row < plan.extra_rows);

    const int64_t outer = row < plan.inner_packs ? 0 : row / static_cast<unsigned>(plan.inner_packs);
    start.inner = row - outer * plan.inner_packs;
    start.offset = ((sample * shape.outer + outer) * shape.channels + slab_channel + channel) * shape.inner +
                   start.inner * plan.pack;
  }
};

// Starts a walk's first tiles on their way to L2.
template <class Op>
__device__ void prefetch(const Plan& plan, const Walk& walk, const Op& op) {
  Cursor at = walk.start;
#pragma unroll 1
  for (int t = 0; t < min(plan.ahead, walk.tiles); ++t) {
    op.prefetch_to_l2(at.offset);
    at.advance<Op::kPlanar>(plan.next_tile);
  }
}

// Streams a walk's tiles through shared memory, forwards and then backwards.
//
// The first tiles are pinned, and the others pass through a ring. Going backwards, the second pass
// finds the last tiles still in the ring, those before them in L2, and ends on the pinned ones.
template <class Op>
class Passes {
 public:
  __device__ Passes(const Plan& plan, const Walk& walk, Op& op, const char* shared)
      : plan_(plan), walk_(walk), op_(op), shared_(address_of(shared)) {}

  __device__ void start_first() {
    fetching_ = walk_.start;
#pragma unroll 1
    for (int t = 0; t < kDepth; ++t) fetch_forwards(t);
  }

  __device__ void finish_first() {
    Cursor at = walk_.start;
#pragma unroll 1
    for (int t = 0; t < plan_.tiles; ++t) {
      await_copies<kDepth - 1>();
      if (t < walk_.tiles) op_.accumulate(tile(t), at.offset, t);
      at.advance<Op::kPlanar>(plan_.next_tile);
      fetch_forwards(t + kDepth);
    }
  }

  __device__ void start_second(bool after_first) {
    fetching_ = end();
#pragma unroll 1
    for (int i = 1; i <= kDepth; ++i) fetch_backwards(plan_.tiles - i, after_first);
  }

  __device__ void finish_second() {
    Cursor at = end();
#pragma unroll 1
    for (int t = plan_.tiles - 1; t >= 0; --t) {
      await_copies<kDepth - 1>();
      const unsigned busy_lanes = __ballot_sync(0xffffffffu, t < walk_.tiles);
      if (t < walk_.tiles) op_.apply(tile(t), late_tile(t), at.offset, busy_lanes);
      at.retreat<Op::kPlanar>(plan_.next_tile);
      fetch_backwards(t - kDepth, t - kDepth < plan_.pinned);
    }
  }

 private:
  static constexpr int kDepth = Op::kDepth;

  __device__ void fetch_forwards(int t) {
    if (t < walk_.tiles) op_.fetch(tile(t), fetching_.offset, l2_policy(t >= plan_.pinned && t < plan_.tiles - kDepth));
    commit_copies();
    fetching_.advance<Op::kPlanar>(plan_.next_tile);
  }

  __device__ void fetch_backwards(int t, bool on_chip) {
    if (t >= 0 && t < walk_.tiles) {
      if (!on_chip) op_.fetch(tile(t), fetching_.offset, l2_policy(false));
      op_.fetch_late(late_tile(t), fetching_.offset, l2_policy(false));
    }
    commit_copies();
    fetching_.retreat<Op::kPlanar>(plan_.next_tile);
  }

  __device__ Cursor end() const {
    Cursor cursor = walk_.start;
    cursor.advance<Op::kPlanar>(plan_.last_tile);
    return cursor;
  }

  __device__ int in_ring(int t) const { return t & (kDepth - 1); }

  __device__ SharedAddress tile(int t) const {
    const int place = t < plan_.pinned ? kDepth + t : in_ring(t);
    return shared_ + plan_.kept_start + place * plan_.tile_bytes;
  }

  __device__ SharedAddress late_tile(int t) const {
    return shared_ + plan_.late_start + in_ring(t) * plan_.late_tile_bytes;
  }

  const Plan& plan_;
  const Walk& walk_;
  Op& op_;
  SharedAddress shared_;
  Cursor fetching_;
};

}  // namespace jax_norm::slab
