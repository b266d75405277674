// The one kernel behind every stage of every slab norm, in both directions.
//
// An Op supplies the arithmetic. Each thread builds one for each slab, and it has:
//   a Variant as its base, Args, Reducer, kDepth, partials
//   fetch, fetch_late, prefetch_to_l2   start copies of the inputs
//   load_channel                        the owner reads its channel's parameters
//   begin, accumulate                   the first pass
//   set_totals, store_totals            the owner takes and writes the merged statistics
//   prepare, apply                      the second pass
#pragma once

#include <cooperative_groups.h>

#include "kernels/slab/channels.cuh"
#include "kernels/slab/launch.h"

namespace jax_norm::slab {

template <class Op>
__global__ void __launch_bounds__(kMaxWarps * 32, 1)
    kernel(const __grid_constant__ typename Op::Args args, const __grid_constant__ Plan plan,
           float2* workspace) {
  extern __shared__ __align__(16) char shared[];
  const bool reduces = plan.stage == Stage::kFused || plan.stage == Stage::kReduce;
  const bool applies = plan.stage == Stage::kFused || plan.stage == Stage::kApply;
  // Neighbouring blocks take neighbouring slabs, which share DRAM pages.
  const int team = blockIdx.x % plan.teams;
  const int member = blockIdx.x / plan.teams;

  for (int round = 0; round < plan.rounds; ++round) {
    const unsigned slab = round * plan.teams + team;
    const Walk walk(plan, slab, member);
    const Channels<Op> channels(plan, walk, member, shared);
    Op op(args, plan, walk.sample);
    Passes<Op> passes(plan, walk, op, shared);

    if (reduces) passes.start_first();
    if (plan.stage == Stage::kApply) passes.start_second(false);
    if (channels.is_owner()) op.load_channel(channels.index());
    op.begin(channels);

    float2 totals = {};
    if (reduces) {
      passes.finish_first();
      if (applies) passes.start_second(true);
#if PREFETCH_AT == 0
      if (round + 1 < plan.rounds) prefetch(plan, Walk(plan, slab + plan.teams, member), op);
#endif
      totals = channels.merge_block(op.partials);
    }

    if (plan.team > 1 && plan.stage != Stage::kApply) {
      // Rounds alternate between two halves: a block may post while others still read.
      float2* by_member =
          workspace + (round % 2 * plan.teams + team) * plan.team * plan.slab_channels;
      if (reduces) channels.post(by_member, totals);
      if (plan.stage == Stage::kReduce) return;
#if PREFETCH_AT == 1
      if (plan.stage == Stage::kFused) {
        auto grid = cooperative_groups::this_grid();
        auto token = grid.barrier_arrive();
        if (round + 1 < plan.rounds) prefetch(plan, Walk(plan, slab + plan.teams, member), op);
        grid.barrier_wait(std::move(token));
      }
#else
      if (plan.stage == Stage::kFused) cooperative_groups::this_grid().sync();
#endif
      totals = channels.merge_team(by_member);
    }

    if (plan.stage != Stage::kApply && channels.is_owner()) {
      op.set_totals(totals);
      if (member == 0) op.store_totals(channels.index());
    }
    if (applies) {
      op.prepare(channels);
      passes.finish_second();
    }
  }
}

template <class Op>
cudaError_t launch(const typename Op::Args& args, const Launch& launch) {
  const Plan& plan = launch.plan;
  // Always the device's limit: host threads that share the kernel must not lower it for each other.
  const cudaError_t error = cudaFuncSetAttribute(
      kernel<Op>, cudaFuncAttributeMaxDynamicSharedMemorySize, launch.shared_limit);
  if (error != cudaSuccess) return error;

  cudaLaunchAttribute attribute = {};
  attribute.id = cudaLaunchAttributeCooperative;
  attribute.val.cooperative = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = plan.blocks();
  config.blockDim = plan.threads();
  config.dynamicSmemBytes = plan.shared_bytes;
  config.stream = launch.stream;
  config.attrs = &attribute;
  config.numAttrs = plan.cooperative() ? 1 : 0;
  return cudaLaunchKernelEx(&config, kernel<Op>, args, plan, static_cast<float2*>(launch.workspace));
}

}  // namespace jax_norm::slab
