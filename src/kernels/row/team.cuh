// Sums over a row: within a warp, across a team's groups, and across a row's parts.
//
// Every thread of a team gets the same bits, and the order of additions is fixed.
#pragma once

#include "kernels/parts/reduce.cuh"
#include "kernels/row/launch.h"
#include "kernels/row/walk.cuh"

namespace jax_norm::row {

// Over each aligned run of `lanes`, a power of two.
template <int N>
__device__ void sum_lanes(float (&sums)[N], int lanes) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance >= lanes) break;
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += __shfl_xor_sync(kWholeWarp, sums[i], distance);
  }
}

// Merges a row's partials on each aligned run of `lanes`.
template <class Reducer>
__device__ float2 merge_parts(const PartPartial* partials, int parts, int lanes, float width) {
  const float origin = partials[0].x;
  float2 sum = {};
#pragma unroll 1
  for (int part = threadIdx.x & (lanes - 1); part < parts; part += lanes) {
    const PartPartial partial = partials[part];
    sum += Reducer::to_sum({partial.x, partial.y}, partial.z, origin);
  }
  float sums[2] = {sum.x, sum.y};
  sum_lanes(sums, lanes);
  return Reducer::from_sum({sums[0], sums[1]}, width, origin);
}

// Every thread of a block makes the same calls. Exchanges alternate between two sets of slots, so
// that each needs one barrier.
class Team {
 public:
  __device__ Team(const Plan& plan, const Place& place) : plan_(plan), place_(place) {
    const int span = plan.team_threads * kElements;
    const int start = place.part * span - place.phase;
    columns = max(min(start + span, static_cast<int>(plan.shape.width)) - max(start, 0), 0);
    inverse_columns = plan.parts == 1 ? plan.inverse_width : 1.0f / fmaxf(columns, 1.0f);
#if __CUDA_ARCH__ >= 900
    if (!plan.clustered) return;
    if (threadIdx.x < 2) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier(threadIdx.x)) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
  }

  // Before the first sum.
  __device__ void open() const {
#if __CUDA_ARCH__ >= 900
    if (plan_.clustered) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
  }

  // After the last. A block must outlive the messages that it sent.
  __device__ void close() const {
#if __CUDA_ARCH__ >= 900
    if (!plan_.clustered) return;
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    open();
#endif
  }

  // Over this block's part of the row.
  template <int N>
  __device__ void sum(float (&sums)[N]) {
    sum_lanes(sums, plan_.lanes);
    if (plan_.groups == 1) return;
    float (*slots)[2] = exchange().groups[sums_made_++ & 1] + place_.team * plan_.groups;
    if ((place_.thread & (plan_.lanes - 1)) == 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) slots[place_.thread >> (31 - __clz(plan_.lanes))][i] = sums[i];
    }
    __syncthreads();
    const int group = threadIdx.x & (plan_.group_span - 1);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = group < plan_.groups ? slots[group][i] : 0.0f;
    sum_lanes(sums, plan_.group_span);
  }

  // The whole row's totals, given a function for this part's. In Stage::kReduce there are none yet.
  template <class Reducer, Variant K, class Measure>
  __device__ __forceinline__ float2 totals(const Pass& pass, const Row<K>& row, Measure measure) {
    if (pass.stage == Stage::kApply) return row.read_floats(pass.totals);
    const float2 own = measure();
    if (plan_.parts == 1) return own;
    const PartPartial partial = {own.x, own.y, columns, 0.0f};
    if (pass.stage == Stage::kReduce) {
      if (row.exists && place_.thread == 0) {
        pass.partials[row.index * plan_.parts + place_.part] = partial;
      }
      return own;
    }
    return merge_parts<Reducer>(gather(partial), plan_.parts, kMaxCluster, plan_.shape.width);
  }

  float columns, inverse_columns;  // Of this part.

 private:
  struct Exchange {
    PartPartial parts[2][kMaxCluster];
    float groups[2][kMaxThreads / 8][2];
    uint64_t barriers[2];
  };
  static_assert(sizeof(Exchange) <= kExchangeBytes);

  __device__ static Exchange& exchange() {
    extern __shared__ uint4 memory[];
    return *reinterpret_cast<Exchange*>(memory);
  }

  __device__ SharedAddress barrier(int set) const {
    return place_.shared + offsetof(Exchange, barriers) + set * sizeof(uint64_t);
  }

  // Sends this block's partial to every block of the cluster, and waits for theirs. A cluster
  // barrier would also wait for each thread's earlier stores to global memory.
  //
  // A set is free again two rows later: its writer has by then had the row between from every
  // block, and a block sends that after a sum(), which all of its threads reach after reading.
  __device__ const PartPartial* gather(PartPartial partial) {
    const int set = rows_gathered_ & 1;
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier(set)),
                   "r"(plan_.parts * static_cast<int>(sizeof(partial)))
                   : "memory");
    }
    if (threadIdx.x < plan_.parts) {
      const auto in_peer = [](SharedAddress address) {
        asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(threadIdx.x));
        return address;
      };
      const SharedAddress slot =
          place_.shared + (set * kMaxCluster + place_.part) * sizeof(partial);
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
          "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(in_peer(slot)),
          "f"(partial.x), "f"(partial.y), "f"(partial.z), "f"(partial.w), "r"(in_peer(barrier(set)))
          : "memory");
    }
    for (int arrived = 0; !arrived;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          "selp.b32 %0, 1, 0, p; }"
          : "=r"(arrived)
          : "r"(barrier(set)), "r"(rows_gathered_ >> 1 & 1)
          : "memory");
    }
#endif
    ++rows_gathered_;
    return exchange().parts[set];
  }

  const Plan& plan_;
  const Place& place_;
  unsigned sums_made_ = 0, rows_gathered_ = 0;
};

}  // namespace jax_norm::row
