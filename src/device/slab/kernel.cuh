// The skeleton of every slab kernel, in both directions. plan.h defines the terms.
//
// The skeleton decides which elements a thread visits, and merges the statistics. An Op supplies
// the arithmetic. It derives from a Variant, and has:
//
//   Args                  The kernel's argument, which holds the arrays.
//   Reducer               How partial statistics merge. See parts/reduce.cuh.
//   kPairs, partials      The statistics come in pairs. For each pair, the thread has a partial for
//                         each channel of its vector.
//   kCountsValues, counts Whether the thread counts the values in its partials, and their numbers.
//   kValuesKept           For each channel of its vector, the values that a thread keeps in
//                         registers from the first pass to the second.
//   Op(args, plan, walk)  Each thread makes one Op for each slab.
//
//   fusion()              A small value that says what is fused, and whether all inputs are
//                         `aligned`. The hooks in the loops receive it.
//   specialize_start(loop), specialize_first(loop), specialize_second(loop)
//                         Call loop(fusion()), with a constant where that makes it faster. The loop
//                         is that of a pass's first copies, or of the pass itself.
//   has_late(fusion)      Whether some input is only read by the second pass.
//   needs_busy_lanes(fusion)
//                         Whether apply() shuffles, and so must know which lanes take part. Only an
//                         Op with a late input may.
//
//   fetch(), fetch_late() Start copying one vector of each input into a tile.
//   prefetch_to_l2()      Prefetches the inputs that fetch() will copy.
//   load_channel()        In a channel's owner, loads its parameters. See channels.cuh.
//   begin()               Runs before the first pass.
//   accumulate()          The first pass: adds one vector to `partials`. If it `carries`, the tile
//                         stays on chip, and it may overwrite an input with a value for apply().
//   set_totals(), store_totals()
//                         In a channel's owner, take and write the merged statistics.
//   prepare()             Runs before the second pass.
//   apply()               The second pass: writes one vector of each result. `carried` says whether
//                         accumulate() was told so for this tile. It is false beside a late input.
//   kOwnFirstPass, first_pass(walk), kOwnSecondPass, second_pass(walk)
//                         An Op may make a whole pass by itself, and then gets no tiles for it.
#pragma once

#include "device/parts/grid_barrier.cuh"
#include "device/slab/channels.cuh"
#include "device/slab/passes.cuh"

namespace jax_norm::slab {

template <class Op>
__global__ void __launch_bounds__(kMaxWarps * 32, 1)
    kernel(const __grid_constant__ typename Op::Args args, const __grid_constant__ Plan plan,
           void* workspace) {
  extern __shared__ __align__(16) char shared[];
  const bool reduces = plan.mode == Mode::kFused || plan.mode == Mode::kReduce;
  const bool applies = plan.mode == Mode::kFused || plan.mode == Mode::kApply;
  const bool merges_across_blocks = plan.cooperative();

  const auto each_pair = [](auto action) __attribute__((always_inline)) {
#pragma unroll
    for (int pair = 0; pair < Op::kPairs; ++pair) action(pair);
  };

  // Setting up takes two microseconds, in which DRAM can already work.
  if constexpr (!Op::kRagged) {
    const Walk walk(plan, 0, !Op::kPlanar);
    prefetch_two(plan, walk, Op(args, plan, walk));
  }

  // The workspace arrives uninitialised. Each block marks its mailbox slots as old, by posting as
  // if in rounds -2 and -1. No block reads a slot until all blocks have done that.
  GridBarrier all_marked;
  if (merges_across_blocks) {
    const Walk walk(plan, 0, !Op::kPlanar);
    const Channels<Op> channels(plan, walk, shared, workspace);
    each_pair([&](int pair) {
      channels.post(-2, pair, {});
      channels.post(-1, pair, {});
    });
    all_marked.arrive();
  }

#pragma unroll 1
  for (int round = 0; round < plan.rounds; ++round) {
    const Walk walk(plan, round, !Op::kPlanar);
    const Channels<Op> channels(plan, walk, shared, workspace);
    Op op(args, plan, walk);
    Passes<Op> passes(plan, walk, op, shared);

    // Loads return in order, so the few parameters are requested before the tiles.
    if (channels.is_owner()) op.load_channel(channels.index());
    if (reduces && !Op::kOwnFirstPass) passes.start_first();
    if (plan.mode == Mode::kApply && !Op::kOwnSecondPass) passes.start_second();
    op.begin(channels);

    Partial totals[Op::kPairs] = {};
    if (reduces) {
      if constexpr (Op::kOwnFirstPass) {
        op.first_pass(walk);
      } else {
        passes.finish_first();
      }
      each_pair([&](int pair) {
        totals[pair] = channels.merge_block(op, pair);
        if (plan.blocks_per_slab > 1) channels.post(round, pair, totals[pair]);
      });
    }
    if (plan.mode == Mode::kFused) {
      if (round + 1 < plan.rounds) prefetch(plan, Walk(plan, round + 1, !Op::kPlanar), op);
      if (merges_across_blocks && round == 0) {
        all_marked.wait();
      } else {
        __syncthreads();  // Either way, the ring is free again.
      }
      if (!Op::kOwnSecondPass) passes.start_second();
    }
    if (plan.blocks_per_slab > 1 && plan.mode != Mode::kApply && plan.mode != Mode::kPool) {
      if (plan.mode == Mode::kReduce) return;
      each_pair([&](int pair) { totals[pair] = channels.merge_blocks(round, pair); });
    }
    if (!Op::kPlanar && plan.copies > 1 && plan.mode != Mode::kApply) {
      if (plan.mode != Mode::kPool) {
        each_pair([&](int pair) { channels.post_totals(pair, totals[pair]); });
      }
      if (plan.mode == Mode::kReduce || plan.mode == Mode::kMerge) return;
      each_pair([&](int pair) { totals[pair] = channels.pool_copies(pair); });
    }

    if (plan.mode != Mode::kApply) {
      op.set_totals(channels, totals);
      if (channels.is_owner() && walk.block_in_slab == 0) op.store_totals(channels.index());
    }
    if (applies) {
      op.prepare(channels);
      if constexpr (Op::kOwnSecondPass) {
        op.second_pass(walk);
      } else {
        passes.finish_second();
      }
    }
  }
}

// Mode::kApply alone, for short-lived blocks. It starts sooner and needs fewer registers, so that
// enough blocks share a multiprocessor to hide each other's starts.
template <class Op>
__global__ void __launch_bounds__(kMinWarps * 32, Op::kPlanar ? 4 : 3)
    apply_kernel(const __grid_constant__ typename Op::Args args,
                 const __grid_constant__ Plan plan) {
  extern __shared__ __align__(16) char shared[];
  const Walk walk(plan, 0, !Op::kPlanar, /*short_lived=*/true);
  const Channels<Op> channels(plan, walk, shared, nullptr);
  Op op(args, plan, walk);
  Passes<Op, /*kShortLived=*/true> passes(plan, walk, op, shared);
  if (channels.is_owner()) op.load_channel(channels.index());
  passes.start_second();
  op.begin(channels);
  op.prepare(channels);
  passes.finish_second();
}

}  // namespace jax_norm::slab
