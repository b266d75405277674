// The two passes over a slab: their loops, and the copies that feed them.
#pragma once

#include "device/parts/reduce.cuh"
#include "device/slab/vector_place.cuh"
#include "device/slab/walk.cuh"

namespace jax_norm::slab {

// Starts a walk's first tiles on their way to L2.
template <class Op>
__device__ void prefetch(const Plan& plan, const Walk& walk, const Op& op) {
  Cursor at = walk.start;
#pragma unroll 1
  for (int t = 0; t < min(plan.ahead, walk.tiles); ++t) {
    // A ragged plane's last vector may lie past the array's end.
    if (!Op::kRagged || at.inner * Op::kVectorSize < plan.shape.inner) op.prefetch_to_l2(at.offset);
    at.advance<Op::kPlanar>(plan.next_tile);
  }
}

// The same for the start of a launch. There even a loop's branch costs measurable time, and more
// than two tiles would delay the copies that follow.
template <class Op>
__device__ void prefetch_two(const Plan& plan, const Walk& walk, const Op& op) {
  Cursor at = walk.start;
  if (walk.tiles > 0) op.prefetch_to_l2(at.offset);
  at.advance<Op::kPlanar>(plan.next_tile);
  if (walk.tiles > 1) op.prefetch_to_l2(at.offset);
}

// Streams a walk's tiles through shared memory, forwards and then backwards.
//
// The first tiles are pinned, and the others pass through a ring that follows them in memory. Going
// backwards, the second pass finds the last tiles still in L2. It ends with the pinned ones.
template <class Op, bool kShortLived = false>
class Passes {
 public:
  __device__ Passes(const Plan& plan, const Walk& walk, Op& op, const char* shared)
      : plan_(plan), walk_(walk), op_(op), shared_(address_of(shared)) {}

  __device__ void start_first() {
    fetching_ = walk_.start;
    fetch_tile_ = plan_.pinned_start;
    op_.specialize_start([&](auto fusion) __attribute__((always_inline)) {
#pragma unroll 4
      for (int t = 0; t < kDepth; ++t) {
        fetch_forwards(fusion, t, t < plan_.pinned ? last_use() : later_use());
      }
    });
  }

  __device__ void finish_first() {
    op_.specialize_first([&](auto fusion) __attribute__((always_inline)) {
      Cursor at = walk_.start;
      int tile = plan_.pinned_start, t = 0;
      if constexpr (kHasOwnLoops) {
        // While the copies go to pinned tiles, there is nothing to test.
        const int end = fusion.aligned ? min(plan_.pinned, walk_.tiles) - kDepth : 0;
        auto aligned = fusion;
        aligned.aligned = true;
#pragma unroll 1
        for (; t < end; ++t) {
          await_copies<kDepth - 1>();
          op_.accumulate(fusion, shared_ + tile, place_of(at), t, /*carries=*/true);
          op_.fetch(aligned, shared_ + tile + kDepth * plan_.tile_bytes, place_of(fetching_),
                    last_use());
          commit_copies();
          tile += plan_.tile_bytes;
          at.advance<Op::kPlanar>(plan_.next_tile);
          fetching_.advance<Op::kPlanar>(plan_.next_tile);
        }
        if (t > 0) fetch_tile_ = tile + kDepth * plan_.tile_bytes;
      }
      const auto run = [&](int end, CachePolicy policy) __attribute__((always_inline)) {
#pragma unroll 1
        for (; t < end; ++t) {
          await_copies<kDepth - 1>();
          op_.accumulate(fusion, shared_ + tile, place_of(at), t, kHasOwnLoops && t < plan_.pinned);
          at.advance<Op::kPlanar>(plan_.next_tile);
          tile = after(tile);
          fetch_forwards(fusion, t + kDepth, policy);
        }
      };
      if constexpr (kHasOwnLoops) {
        run(walk_.tiles, later_use());
      } else {
#pragma unroll 1
        for (int part = 0; part < 2; ++part) {
          run(part == 0 ? min(plan_.pinned - kDepth, walk_.tiles) : walk_.tiles,
              part == 0 ? last_use() : later_use());
        }
      }
    });
  }

  __device__ void start_second() {
    fetching_ = end();
    if (plan_.pinned == plan_.tiles && plan_.late_tile_bytes == 0) return;
    op_.specialize_start([&](auto fusion) __attribute__((always_inline)) {
#pragma unroll 4
      for (int i = 1; i <= kDepth; ++i) fetch_backwards(fusion, plan_.tiles - i);
    });
  }

  __device__ void finish_second() {
    op_.specialize_second([&](auto fusion) __attribute__((always_inline)) {
      Cursor at = end();
      int t = plan_.tiles - 1;
      const auto apply = [&](SharedAddress tile) __attribute__((always_inline)) {
        const unsigned busy_lanes =
            Op::needs_busy_lanes(fusion) ? __ballot_sync(kWholeWarp, t < walk_.tiles) : 0;
        if (t < walk_.tiles)
          op_.apply(fusion, tile, late_tile(t), place_of(at), busy_lanes, /*carried=*/false);
        at.retreat<Op::kPlanar>(plan_.next_tile);
      };
      if (!kHasOwnLoops || Op::has_late(fusion)) {
#pragma unroll 1
        for (; t >= 0; --t) {
          await_copies<kDepth - 1>();
          apply(tile(t));
          fetch_backwards(fusion, t - kDepth);
        }
        return;
      }
      const int first_to_fetch = walk_.tiles > 0 ? plan_.pinned + kDepth : plan_.tiles;
#pragma unroll 1
      for (; t >= plan_.pinned; --t) {
        await_copies<kDepth - 1>();
        apply(ring_tile(t));
        if (t >= first_to_fetch) op_.fetch(fusion, ring_tile(t), place_of(fetching_), second_use());
        commit_copies();
        fetching_.retreat<Op::kPlanar>(plan_.next_tile);
      }
      if (!kShortLived) apply_pinned(fusion);
    });
  }

 private:
  static constexpr int kDepth = depth_for(Op::kVectorSize * Op::kElementBytes);

  // With 16-byte vectors, the pinned tiles and the ring get separate loops, which halves the
  // bookkeeping. Narrower vectors are rare, and share one loop to save compile time.
  static constexpr bool kHasOwnLoops = Op::kVectorSize * Op::kElementBytes == 16;

  // Short-lived blocks stream about 2% faster if L2 drops their stores before their loads.
  __device__ static CachePolicy second_use() { return kShortLived ? later_use() : last_use(); }

  // No copy is waited for here, so the order is free, and threads may leave the loop one by one.
  template <class Fusion>
  __device__ __forceinline__ void apply_pinned(Fusion fusion) const {
    Cursor at = walk_.start;
    SharedAddress tile = shared_ + plan_.pinned_start;
#pragma unroll 1
    for (int left = min(plan_.pinned, walk_.tiles); left > 0; --left) {
      op_.apply(fusion, tile, 0, place_of(at), 0, /*carried=*/true);
      tile += plan_.tile_bytes;
      at.advance<Op::kPlanar>(plan_.next_tile);
    }
  }

  template <class Fusion>
  __device__ void fetch_forwards(Fusion fusion, int t, CachePolicy policy) {
    if (t < walk_.tiles) op_.fetch(fusion, shared_ + fetch_tile_, place_of(fetching_), policy);
    commit_copies();
    fetching_.advance<Op::kPlanar>(plan_.next_tile);
    fetch_tile_ = after(fetch_tile_);
  }

  template <class Fusion>
  __device__ void fetch_backwards(Fusion fusion, int t) {
    if (t >= plan_.pinned && t < walk_.tiles) {
      op_.fetch(fusion, ring_tile(t), place_of(fetching_), second_use());
    }
    if (t >= 0 && t < walk_.tiles) {
      op_.fetch_late(fusion, late_tile(t), place_of(fetching_), last_use());
    }
    commit_copies();
    fetching_.retreat<Op::kPlanar>(plan_.next_tile);
  }

  __device__ VectorPlace<Op::kVectorSize, Op::kRagged> place_of(Cursor at) const {
    return {at.offset, at.inner, plan_.shape.inner};
  }

  __device__ Cursor end() const {
    Cursor cursor = walk_.start;
    cursor.advance<Op::kPlanar>(plan_.last_tile);
    return cursor;
  }

  __device__ int after(int tile) const {
    return tile == plan_.ring_last ? plan_.ring_start : tile + plan_.tile_bytes;
  }

  __device__ SharedAddress ring_tile(int t) const {
    return shared_ + plan_.ring_start + ((t - plan_.pinned) & (kDepth - 1)) * plan_.tile_bytes;
  }

  // A pinned tile has a negative place in the ring.
  __device__ SharedAddress tile(int t) const {
    const int place = t - plan_.pinned;
    return shared_ + plan_.ring_start + min(place, place & (kDepth - 1)) * plan_.tile_bytes;
  }

  __device__ SharedAddress late_tile(int t) const {
    return shared_ + plan_.late_start + (t & (kDepth - 1)) * plan_.late_tile_bytes;
  }

  const Plan& plan_;
  const Walk& walk_;
  Op& op_;
  SharedAddress shared_;
  Cursor fetching_;
  int fetch_tile_;
};

}  // namespace jax_norm::slab
