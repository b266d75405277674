// Which elements of a slab a thread visits. plan.h defines the terms.
#pragma once

#include "device/parts/async_copy.cuh"
#include "device/slab/plan.h"

namespace jax_norm::slab {

// A position in a slab, which can be moved without a division.
struct Cursor {
  int64_t offset;  // In elements, from the start of the array.
  int64_t inner;   // In vectors, along the inner axis. Only a planar walk needs it.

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

// One thread's path through one slab.
struct Walk {
  int round, slab_in_round, block_in_slab;
  int sample;
  int64_t slab_channel;  // The slab's first channel.
  int channels;  // The slab's channels. A sample's last slab may have fewer, and a missing one 0.
  int layer, band;
  int row_in_warp, lane;  // The thread's place in its warp when it merges partials.
  // In a planar walk, neighbouring threads must read neighbouring positions, so the warp is
  // transposed. `walking_lane` is the lane whose channel the thread reads, and `merging_thread` is
  // the thread of the warp that has this place when merging.
  int walking_lane, merging_thread;
  int tiles;  // The tiles that hold a vector for this thread.
  Cursor start;
  int first_outer, first_channel;  // The low 32 bits of the first element's indices.

  // Pass constants for the last two. `across` says that a vector lies across channels, in which
  // case there is one band.
  __device__ Walk(const Plan& plan, int round, bool across, bool short_lived = false)
      : round(round) {
    const unsigned thread = computed_here(threadIdx.x);
    // Neighbouring blocks take neighbouring slabs, which share DRAM pages.
    slab_in_round = plan.by_slabs_per_round.remainder(blockIdx.x);
    block_in_slab = plan.by_slabs_per_round.quotient(blockIdx.x);
    // Short-lived blocks start at the end, which a first pass has left in L2.
    if (short_lived) block_in_slab = plan.blocks_per_slab - 1 - block_in_slab;
    const int slab = round * plan.slabs_per_round + slab_in_round;
    const Shape& shape = plan.shape;
    sample = plan.by_slabs_per_sample.quotient(slab);
    slab_channel = int64_t{plan.by_slabs_per_sample.remainder(slab)} * plan.slab_channels;
    channels =
        slab < plan.slabs ? min(shape.channels - slab_channel, int64_t{plan.slab_channels}) : 0;

    row_in_warp = plan.by_lanes.quotient(thread % 32);
    lane = plan.by_lanes.remainder(thread % 32);
    const bool planar = !across && plan.planar;
    layer = across ? thread / 32 : plan.by_bands.quotient(thread / 32);
    band = across ? 0 : plan.by_bands.remainder(thread / 32);
    int walking_row = row_in_warp;
    walking_lane = lane;
    if (planar && row_in_warp < plan.warp_rows) {
      walking_row = plan.by_warp_rows.remainder(thread % 32);
      walking_lane = plan.by_warp_rows.quotient(thread % 32);
    }
    merging_thread = walking_row * plan.lanes + walking_lane;
    const int row = (block_in_slab * plan.layers + layer) * plan.warp_rows + walking_row;
    const int channel = (band * plan.lanes + walking_lane) * (planar ? 1 : plan.vector_size);
    const bool idle = channel >= channels || row_in_warp >= plan.warp_rows;
    tiles = idle ? 0 : plan.whole_tiles + (row < plan.extra_rows);

    const int rows_before = block_in_slab * plan.layers * plan.warp_rows;
    const int position =
        short_lived ? row + rows_before * (plan.whole_tiles - 1) + min(rows_before, plan.extra_rows)
                    : row;

    // Channels-last arrays are walked from their end, which the layer before has left in L2.
    const int64_t own_outer =
        across ? shape.outer - 1 - position : plan.by_inner_vectors.quotient(position);
    const int64_t outer = sample * shape.outer + own_outer;
    first_outer = own_outer;
    first_channel = slab_channel + channel;
    start.inner = across ? 0 : plan.by_inner_vectors.remainder(position);
    start.offset = (outer * shape.channels + slab_channel + channel) * (across ? 1 : shape.inner) +
                   start.inner * plan.vector_size;
  }
};

}  // namespace jax_norm::slab
