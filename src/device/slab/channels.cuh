// Merges the threads' partials into each channel's totals, and broadcasts per-channel values back.
#pragma once

#include "device/parts/reduce.cuh"
#include "device/slab/mailbox.cuh"
#include "device/slab/walk.cuh"

namespace jax_norm::slab {

// The registers for an Op's values and the partials on their way. From sm_100 on, the rest of the
// kernel takes more.
#if __CUDA_ARCH__ >= 1000
constexpr int kRegistersToShare = 50;
#else
constexpr int kRegistersToShare = 66;
#endif

// One pair of statistics of some of a channel's values.
struct Partial {
  Real2 value;
  Real count;  // Only if the Op counts its values.
};

// Each channel of a vector is merged by one warp of the band. These *merging warps* are counted
// from the band's last, which leaves the block's first warp free to poll the grid's barrier. Each
// thread in a merging warp's first row is the *owner* of one channel: it reads that channel's
// parameters, and writes its statistics.
template <class Op>
class Channels {
  using Reducer = typename Op::Reducer;
  static constexpr int V = Op::kChannels;
  static constexpr int kValuesPerPosition = Op::kVectorSize / V;
  // Pads and masked values must not be counted, so there the threads count their own values.
  // Otherwise every count follows from the plan.
  static constexpr bool kCounts = Op::kCountsValues;
  using PartialMerger = Conditional<kCounts, PairwiseMerger, Merger<Reducer>>;
  // With rows of 8 lanes, 17 lines bring the partials of 68 blocks in one trip to L2. But each
  // takes two registers, of those that the Op leaves.
  static constexpr int kLinesWithRoom = (kRegistersToShare / kRealWords - Op::kValuesKept * V) / 2;
  static constexpr int kLinesAtOnce = kCounts               ? 6 / kRealWords
                                      : kIsDouble           ? 6
                                      : kLinesWithRoom < 3  ? 3
                                      : kLinesWithRoom > 17 ? 17
                                                            : kLinesWithRoom;
  static constexpr int kChannelsAroundFirst =
      16;  // A group recenters after these. See Merger::recenter.

 public:
  __device__ Channels(const Plan& plan, const Walk& walk, char* shared, void* workspace)
      : plan_(plan),
        walk_(walk),
        role_(plan.layers - 1 - walk.layer),
        shared_(shared),
        workspace_(workspace) {}

  __device__ bool has_slab() const { return walk_.channels > 0; }
  __device__ bool merges() const { return role_ < V; }
  __device__ bool in_first_row() const { return merges() && walk_.row_in_warp == 0; }
  __device__ bool is_owner() const { return in_first_row() && channel() < walk_.channels; }

  // The owned channel's index in a (samples, channels) array.
  __device__ int64_t index() const {
    if (V == 1 || plan_.copies == 1) return first_index() + channel();
    return walk_.sample * plan_.by_real_channels.value + real_channel();
  }

  // Merges all threads' partials. Each owner gets the block's. This overwrites the ring.
  __device__ Partial merge_block(const Op& op, int pair) const {
    auto* by_warp = reinterpret_cast<Real2*>(shared_ + plan_.ring_start);
    if (pair > 0 || plan_.pinned < plan_.tiles) __syncthreads();
    auto* counts = reinterpret_cast<Real*>(by_warp + blockDim.x * V);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const int place = (warp() * V + i) * 32 + walk_.merging_thread;
      by_warp[place] = op.partials[pair][i];
      if constexpr (kCounts) counts[place] = op.counts[i];
    }
    __syncthreads();
    if (!merges()) return {};

    const int rows = plan_.layers * plan_.warp_rows;
    const int first_row = walk_.block_in_slab * rows + walk_.row_in_warp;
    const Real fewer = count(plan_.extra_rows, 1), more = fewer + kValuesPerPosition;
    const Real2* own = by_warp + (band() * V + role_) * 32 + threadIdx.x % 32;
    PartialMerger merger(*own);
    constexpr int kAtOnce = V > 1 ? kMinWarps : 4;
#pragma unroll 1
    for (int first = 0; first < plan_.layers; first += kAtOnce) {
#pragma unroll
      for (int layer = first; layer < first + kAtOnce; ++layer) {
        if (V == 1 && layer >= plan_.layers) break;
        const bool has_more = first_row + layer * plan_.warp_rows < plan_.extra_rows;
        const Real2* partial = own + layer * bands() * V * 32;
        merger.add(*partial, kCounts ? counts[partial - by_warp] : has_more ? more : fewer);
      }
    }
    return merge_rows(merger, count(walk_.block_in_slab * rows, rows));
  }

  __device__ void post(int round, int pair, Partial partial) const {
    if (!in_first_row()) return;
    mailbox(round, pair).post(walk_.block_in_slab, walk_.lane, partial.value);
    if (kCounts)
      mailbox(round, pair, /*for_counts=*/true)
          .post(walk_.block_in_slab, walk_.lane, {partial.count});
  }

  // Merges the partials that the slab's blocks have posted. Each owner gets its channel's totals.
  __device__ Partial merge_blocks(int round, int pair) const {
    if (!merges()) return {};
    const int rows = plan_.layers * plan_.warp_rows;
    const bool is_idle = walk_.row_in_warp >= plan_.warp_rows;
    const int blocks_after = plan_.blocks_per_slab - 1 - walk_.row_in_warp;
    const int lines =
        is_idle || blocks_after < 0 ? 0 : plan_.by_warp_rows.quotient(blocks_after) + 1;
    PartialMerger merger({});
#pragma unroll 1
    for (int line = 0; line < plan_.lines; line += kLinesAtOnce) {
      merger.recenter();
      Real2 partials[kLinesAtOnce], counts[kLinesAtOnce];
      mailbox(round, pair).collect(line, lines - line, partials);
      if (kCounts) mailbox(round, pair, /*for_counts=*/true).collect(line, lines - line, counts);
      if (line == 0) merger = PartialMerger(partials[0]);
#pragma unroll
      for (int i = 0; i < kLinesAtOnce; ++i) {
        if (i % 3 == 0 && line + i >= plan_.lines) break;
        const Real block_in_slab =
            multiply_add(i, plan_.warp_rows, line * plan_.warp_rows + walk_.row_in_warp);
        const Real is_block = __saturatef(plan_.blocks_per_slab - block_in_slab);
        merger.add(partials[i],
                   kCounts ? counts[i].x : is_block * count(block_in_slab * rows, rows));
      }
    }
    return merge_rows(merger, count(0, plan_.blocks_per_slab * rows));
  }

  // A launch with copies has one round, so the next one's slots are free for their totals.
  __device__ void post_totals(int pair, Partial totals) const {
    if (walk_.block_in_slab == 0) post(1, pair, totals);
  }

  // Merges the posted totals of a channel's copies. Each owner gets the real channel's.
  __device__ Partial pool_copies(int pair) const {
    if (V == 1 || !is_owner()) return {};
    const Mailbox own = mailbox(1, pair);
    int slots[V];
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const int copy = real_channel() + i * plan_.by_real_channels.value;
      const int slab = plan_.by_slab_channels.quotient(copy);
      const int in_slab = copy - slab * plan_.slab_channels;
      const int slabs_after = slab - plan_.by_slab_channels.quotient(walk_.slab_channel);
      slots[i] = own.first_slot(slabs_after * V + in_slab % V - role_, in_slab / V);
    }
    Real2 totals[V], counts[V];
    own.collect(slots, plan_.copies, totals);
    if (kCounts) mailbox(1, pair, /*for_counts=*/true).collect(slots, plan_.copies, counts);
    PartialMerger merger(totals[0]);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      merger.add(totals[i], kCounts ? counts[i].x : i < plan_.copies ? plan_.shape.outer : 0);
    }
    return {merger.result(), merger.count()};
  }

  // Merges the owners' partials over each group, with equal weights. All threads must call it.
  template <class GroupReducer>
  __device__ Real2 fold(Real2 owned) const {
    // Groups lie an odd number of partials apart, which avoids bank conflicts.
    const int number = plan_.by_group.quotient(channel());
    Real2* group =
        reinterpret_cast<Real2*>(shared_ + plan_.fold_start) + number * (plan_.group | 1);
    if (is_owner()) group[channel() - number * plan_.group] = owned;
    __syncthreads();
    if (!is_owner()) return {};
    Merger<GroupReducer> merger(*group);
#pragma unroll 4
    for (int i = 0; i < min(plan_.group, kChannelsAroundFirst); ++i) merger.add(group[i], 1.0f);
    if (plan_.group <= kChannelsAroundFirst) return merger.result();
    merger.recenter();
#pragma unroll 4
    for (int i = kChannelsAroundFirst; i < plan_.group; ++i) merger.add(group[i], 1.0f);
    return merger.result();
  }

  // Gives each thread, for each channel of its vector, the values that the channel's owner holds.
  // Each call in a round takes a table of its own, so that one barrier is enough.
  template <int kTable, int kRows>
  __device__ void broadcast(const Real (&owned)[kRows], Real (&values)[kRows][V]) const {
    broadcast<kTable>(owned, values, [] { __syncthreads(); });
  }

  // The same with the caller's barrier, which can take a vote on the way.
  template <int kTable, int kRows, class Barrier>
  __device__ void broadcast(const Real (&owned)[kRows], Real (&values)[kRows][V],
                            Barrier barrier) const {
    static_assert(kTable < kTables && kRows <= kTableRows);
    struct alignas(V == 1 ? sizeof(Real) : 16) Entry {
      Real values[V];
    };
    const int entries = 32 * bands();
    Entry* table =
        reinterpret_cast<Entry*>(shared_) + kTable * kTableRows * entries + band() * plan_.lanes;
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      if (in_first_row()) table[k * entries + walk_.lane].values[role_] = owned[k];
    }
    barrier();
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const Entry entry = table[k * entries + walk_.walking_lane];
#pragma unroll
      for (int i = 0; i < V; ++i) values[k][i] = entry.values[i];
    }
  }

 private:
  __device__ static int warp() { return threadIdx.x / 32; }
  __device__ int bands() const { return V == 1 ? plan_.bands : 1; }
  __device__ int band() const { return V == 1 ? walk_.band : 0; }
  __device__ int column() const { return band() * plan_.lanes + walk_.lane; }

  // The owned channel's index in the slab.
  __device__ int channel() const { return column() * V + computed_here(role_); }

  __device__ int64_t first_index() const {
    return walk_.sample * plan_.shape.channels + walk_.slab_channel;
  }

  __device__ int real_channel() const {
    return plan_.by_real_channels.remainder(walk_.slab_channel + channel());
  }

  __device__ Mailbox mailbox(int round, int pair, bool for_counts = false) const {
    const int boxes = plan_.slabs_per_round * bands() * V;
    return {plan_, static_cast<char*>(workspace_) + pair * kWorkspaceBytes,
            (walk_.slab_in_round * bands() + band()) * V + role_ + for_counts * boxes,
            boxes * (1 + kCounts), round};
  }

  // How many values of one channel are read by `rows` adjacent rows of threads, from row `first`
  // on. Rows are numbered across all blocks of the slab.
  __device__ Real count(Real first, Real rows) const {
    const Real extra = clamped(plan_.extra_rows - first, rows);
    return multiply_add(plan_.whole_tiles, rows, extra) * kValuesPerPosition;
  }

  // Merges a merging warp's rows. The first row gets each lane's total.
  __device__ Partial merge_rows(const Merger<Reducer>& own, Real count) const {
    const Real2 partial = own.result();
    const Real origin = __shfl_sync(kWholeWarp, partial.x, walk_.lane);
    const bool is_idle = walk_.row_in_warp >= plan_.warp_rows;
    const Real2 sum = is_idle ? Real2{} : Reducer::to_sum(partial, own.count(), origin);
    return {Reducer::from_sum(sum_warp_rows(sum, plan_.lanes), count, origin)};
  }

  __device__ Partial merge_rows(const PairwiseMerger& own, Real) const {
    PairwiseMerger rows({});
    rows.add(own.result(), own.count());
#pragma unroll 1
    for (int distance = plan_.lanes; distance < 32; distance *= 2) rows.add_lane_above(distance);
    return {rows.result(), rows.count()};
  }

  const Plan& plan_;
  const Walk& walk_;
  int role_;
  char* shared_;
  void* workspace_;
};

}  // namespace jax_norm::slab
