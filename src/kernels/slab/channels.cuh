// Traffic between the threads that walk a slab and the threads that own its channels.
#pragma once

#include "kernels/parts/reduce.cuh"
#include "kernels/slab/walk.cuh"

namespace jax_norm::slab {

// Each channel of a slab has a crew of adjacent threads that merge its partials, and the first of
// them owns it: it reads the channel's parameters, and writes its statistics.
template <class Op>
class Channels {
  using Reducer = typename Op::Reducer;
  static constexpr int V = Op::kChannels;
  static constexpr int kValuesPerPosition = Op::kPack / V;

 public:
  __device__ Channels(const Plan& plan, const Walk& walk, int member, char* scratch)
      : plan_(plan),
        walk_(walk),
        member_(member),
        channel_(threadIdx.x / plan.crew),
        scratch_(scratch) {}

  __device__ bool is_owner() const { return in_crew() && (threadIdx.x & (plan_.crew - 1)) == 0; }

  // Of the owned channel, in a (samples, channels) array.
  __device__ int64_t index() const {
    return walk_.sample * plan_.shape.channels + walk_.slab_channel + channel_;
  }

  // From every thread's partials to the block's, for the crew's channel.
  __device__ float2 merge_block(float2 (&partials)[V]) const {
    const int warp = threadIdx.x / 32;
    const int first_warp = member_ * plan_.warps;
    const int rows = plan_.warp_rows;
    const float warp_count = count(first_warp + warp, rows);
    const bool in_first_row = threadIdx.x % 32 < plan_.lanes;
    auto* by_warp = reinterpret_cast<float2*>(scratch_);
    float2* mine = by_warp + warp * plan_.slab_channels;

    const float own_count = static_cast<float>(walk_.tiles) * kValuesPerPosition;
    merge_warp_rows<Reducer>(partials, plan_.lanes, own_count, warp_count);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (in_first_row) mine[walk_.lane * V + i] = partials[i];
    }
    __syncthreads();
    return merge_list<Reducer>(
        in_crew() ? plan_.warps : 0, plan_.crew, count(member_, plan_.warps * rows),
        [&](int w) { return by_warp[w * plan_.slab_channels + channel_]; },
        [&](int w) { return count(first_warp + w, rows); });
  }

  // `by_member` is the team's part of the workspace.
  __device__ void post(float2* by_member, float2 partial) const {
    if (is_owner()) by_member[member_ * plan_.slab_channels + channel_] = partial;
  }

  __device__ float2 merge_team(const float2* by_member) const {
    const int rows = plan_.warps * plan_.warp_rows;
    return merge_list<Reducer>(
        in_crew() ? plan_.team : 0, plan_.crew, count(0, plan_.team * rows),
        [&](int m) { return __ldcg(by_member + m * plan_.slab_channels + channel_); },
        [&](int m) { return count(m, rows); });
  }

  // Gives each thread, for each channel of its pack, the values that the channel's owner holds.
  template <int K>
  __device__ void spread(const float (&owned)[K], float (&values)[K][V]) const {
    auto* table = reinterpret_cast<float*>(scratch_);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (is_owner()) table[k * plan_.slab_channels + channel_] = owned[k];
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < K; ++k) {
      struct alignas(V == 1 ? 4 : 16) Row {
        float values[V];
      };
      const Row row = reinterpret_cast<const Row*>(table + k * plan_.slab_channels)[walk_.lane];
#pragma unroll
      for (int i = 0; i < V; ++i) values[k][i] = row.values[i];
    }
  }

 private:
  __device__ bool in_crew() const { return channel_ < walk_.channels; }

  // The values of one channel that the team's `index`-th run of `rows` rows sees.
  __device__ float count(int index, int rows) const {
    return positions_of(plan_, index * rows, rows) * kValuesPerPosition;
  }

  const Plan& plan_;
  const Walk& walk_;
  int member_;
  int channel_;
  char* scratch_;
};

}  // namespace jax_norm::slab
