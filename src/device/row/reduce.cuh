// Reductions over a row: within a segment, across a row's segments, and across its parts.
//
// Every thread of a row gets the same bits, and the order of additions is fixed.
#pragma once

#include "device/parts/elementwise.cuh"
#include "device/parts/reduce.cuh"
#include "device/row/row.cuh"

namespace jax_norm::row {

// The reducer for a maximum, which is the partial's y. It "adds" partials by taking the larger.
struct MaxOfY {
  __device__ static Real lowest() { return negative_infinity(); }
  __device__ static Real2 to_sum(Real2 partial, Real count, Real) {
    return {0.0f, count > 0.0f ? partial.y : lowest()};
  }
  __device__ static Real2 from_sum(Real2 sum, Real, Real) { return {0.0f, sum.y}; }
};

// Sums over each aligned run of `lanes` threads. `lanes` is a power of two.
template <class Reducer, int N>
__device__ void sum_lanes(Real (&sums)[N], int lanes) {
  const auto step = [&](int distance) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Real other = __shfl_xor_sync(kWholeWarp, sums[i], distance);
      sums[i] = kIsSame<Reducer, MaxOfY> ? maximum(sums[i], other) : sums[i] + other;
    }
  };
  if (lanes >= 8) {
    step(1), step(2), step(4);
    if (lanes >= 16) step(8);
    if (lanes == 32) step(16);
  } else {
    if (lanes >= 2) step(1);
    if (lanes == 4) step(2);
  }
}

// Merges the partials of `count` values on each aligned run of `lanes`, which has `total` values.
template <class Reducer>
__device__ Real2 merge_lanes(Real2 partial, Real count, int lanes, Real total) {
  Real origin = 0.0f;
  if (kIsSame<Reducer, Moments>) origin = __shfl_sync(kWholeWarp, partial.x, 0, lanes);
  const Real2 sum = Reducer::to_sum(partial, count, origin);
  Real sums[2] = {sum.x, sum.y};
  sum_lanes<Reducer>(sums, lanes);
  return Reducer::from_sum({sums[0], sums[1]}, total, origin);
}

// The reducer for a single sum, which is the partial's y. The compiler drops the shuffles of x.
struct SumOfY {
  __device__ static Real2 to_sum(Real2 partial, Real, Real) { return partial; }
  __device__ static Real2 from_sum(Real2 sum, Real, Real) { return {0.0f, sum.y}; }
};

// All threads of a block must make the same calls. Exchanges through shared memory alternate
// between two sets of slots, so that each needs only one barrier.
class RowReduce {
 public:
  template <Variant K>
  __device__ RowReduce(const Plan& plan, const Place& place, const Fragment<K>& fragment)
      : own_columns_(__popc(fragment.valid)), plan_(plan), place_(place) {
    using F = Fragment<K>;
    const auto in_row = [&](int start, int count) {
      return F::kSides * max(min(start + count, fragment.side_columns) - max(start, 0), 0);
    };
    const int span = plan.threads_per_row * kElements / F::kSides;
    part_columns_ = in_row(place.part * span - place.phase, span);
    const int segment_start = fragment.first - (place.thread & (plan.lanes - 1)) * K.vector_size;
    int columns = 0;
#pragma unroll
    for (int k = 0; k < F::kSideVectors; ++k) {
      columns += in_row(segment_start + k * fragment.stride, plan.lanes * K.vector_size);
    }
    segment_columns_ = columns;

    const auto slot = [&](int segment) -> SharedAddress {
      return place.shared + sizeof(Exchange::parts) +
             (place.row_in_block * plan.segments + segment) * sizeof(Partial);
    };
    const int other = threadIdx.x & (plan.segment_span - 1);
    const bool leads = (place.thread & (plan.lanes - 1)) == 0;
    posts_to_ = computed_once(leads ? slot(place.thread >> (31 - __clz(plan.lanes))) : 0);
    reads_from_ = computed_once(other < plan.segments ? slot(other) : 0);
  }

  // Begins to set up a cluster. Call it well before open(), which waits for that.
  __device__ void start() const {
#if __CUDA_ARCH__ >= 900
    if (!plan_.clustered) return;
    if (threadIdx.x == 0) {
#pragma unroll
      for (int set = 0; set < 2; ++set) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier(set)) : "memory");
      }
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#else
    if (plan_.clustered) __trap();  // This code was compiled for a chip without clusters.
#endif
  }

  // Call it before the first merge.
  __device__ void open() const {
#if __CUDA_ARCH__ >= 900
    if (plan_.clustered) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
  }

  // Call it after the last merge, because a block must outlive the messages that it sent.
  __device__ void close() const {
#if __CUDA_ARCH__ >= 900
    if (!plan_.clustered) return;
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    open();
#endif
  }

  // Merges the threads' partials, over this block's part of the row.
  template <class Reducer>
  __device__ Real2 merge(Real2 own) {
    own = merge_lanes<Reducer>(own, own_columns_, plan_.lanes, segment_columns_);
    if (plan_.segments == 1) return own;
    segment_set_ ^= sizeof(Exchange::segments[0]);
    if (posts_to_) partial_at(posts_to_ + segment_set_) = {own.x, own.y, segment_columns_, 0.0f};
    __syncthreads();
    Partial other = {};
    if (reads_from_) other = partial_at(reads_from_ + segment_set_);
    return merge_lanes<Reducer>({other.x, other.y}, other.count, plan_.segment_span, part_columns_);
  }

  // The mean of `values` over this block's part of the row, and the sum of squared deviations from
  // it. The values must be 0 where the fragment is not valid.
  template <Variant K>
  __device__ Real2 moments(const Fragment<K>& fragment, const Values& values) {
    // Any of the thread's own elements is a safe origin: the cancellation is bounded by their
    // count.
    constexpr int V = K.vector_size;
    Real origin = values[0];
    if constexpr (K.ragged) {
#pragma unroll
      for (int i = 1; i < V; ++i) origin = fragment.first + i == 0 ? values[i] : origin;
    }
    Values deviations;
    each_element([&](int i) { deviations[i] = values[i] - (fragment.has(i) ? origin : 0.0f); });
    const Real2 sums = {sum_of([&](int i) { return deviations[i]; }),
                        sum_of([&](int i) { return deviations[i] * deviations[i]; })};
    return merge<Moments>(Moments::from_sum(sums, own_columns_, origin));
  }

  // The whole row's totals. measure() must return this part's, from merge(). In Mode::kReduce the
  // result is meaningless.
  template <class Reducer, Variant K, class Measure>
  __device__ __forceinline__ Real2 totals(const Pass& pass, const Row<K>& row, Measure measure) {
    if (pass.mode == Mode::kApply) {
      const float2 totals = row.read_floats(pass.totals);  // Only a built kernel has them there.
      return {totals.x, totals.y};
    }
    const Real2 own = measure();
    if (plan_.parts == 1) return own;
    const Partial partial = {own.x, own.y, part_columns_, 0.0f};
    if (pass.mode == Mode::kReduce) {
      if (row.exists && place_.thread == 0) {
        pass.partials[row.index * plan_.parts + place_.part] = partial;
      }
      return own;
    }
    const SharedAddress slots = gather(partial);
    const int part = threadIdx.x % kMaxCluster;
    Partial other = {};
    if (part < plan_.parts) other = partial_at(slots + part * sizeof(Partial));
    return merge_lanes<Reducer>({other.x, other.y}, other.count, kMaxCluster, plan_.float_width);
  }

 private:
  struct Exchange {
    Partial parts[2][kMaxCluster];
    Partial segments[2][kMaxThreads / 8];
    uint64_t barriers[2];
  };
  static_assert(sizeof(Exchange) <= kExchangeBytes);

  __device__ static Partial& partial_at(SharedAddress address) {
    return *static_cast<Partial*>(__cvta_shared_to_generic(address));
  }

  __device__ SharedAddress barrier(int set) const {
    return place_.shared + sizeof(Exchange::parts) + sizeof(Exchange::segments) +
           set * sizeof(uint64_t);
  }

  // Sends this block's partial to every block of the cluster, and waits for theirs. A cluster
  // barrier would also wait for each thread's earlier stores to global memory.
  //
  // A set of slots is reused two exchanges later. By then its writer has received the exchange in
  // between from every block. A block sends that after a merge(), whose barrier all of its threads
  // reach only after they have read the set.
  __device__ SharedAddress gather(Partial partial) {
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
#pragma unroll
      for (int unit = 0; unit < kRealWords; ++unit) {
        const float4 bits = reinterpret_cast<const float4*>(&partial)[unit];
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
            "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(in_peer(slot + unit * kUnitBytes)),
            "f"(bits.x), "f"(bits.y), "f"(bits.z), "f"(bits.w), "r"(in_peer(barrier(set)))
            : "memory");
      }
    }
    // Other blocks wrote the slots, so the wait must acquire at the cluster's scope.
    for (int arrived = 0; !arrived;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
          "selp.b32 %0, 1, 0, p; }"
          : "=r"(arrived)
          : "r"(barrier(set)), "r"(rows_gathered_ >> 1 & 1)
          : "memory");
    }
#else
    __trap();
#endif
    ++rows_gathered_;
    return place_.shared + set * sizeof(Exchange::parts[0]);
  }

  Real own_columns_;
  const Plan& plan_;
  const Place& place_;
  Real segment_columns_, part_columns_;
  SharedAddress posts_to_, reads_from_;  // The slots for segments' partials, or 0 for none.
  unsigned segment_set_ = 0, rows_gathered_ = 0;
};

}  // namespace jax_norm::row
