// How the blocks that share a slab send each other their partials, through the workspace.
//
// A reader polls for the partial itself, which takes one trip to L2 where a barrier and a read
// would take four, and no slab waits for another. It cannot deadlock: the launch is cooperative.
//
// Rounds alternate between two sets of slots. A block posts round r + 2 only after it has seen
// everyone's round r + 1, so by then all have read round r. The lowest bit of a partial tells a
// slot's new content from its old. A slot of doubles is two *words* of 64 bits, which arrive
// separately, so each has such a bit.
#pragma once

#include "device/parts/real.cuh"
#include "device/slab/plan.h"

namespace jax_norm::slab {

// The slots for one of a slab's merging warps. They come in *lines* of 32, which the warp reads at
// once: each row of its threads takes one block's partials, and each lane one channel's.
class Mailbox {
 public:
  // `box` numbers the merging warps of all slabs in a round, of which there are `boxes`.
  __device__ Mailbox(const Plan& plan, void* workspace, int box, int boxes, int round)
      : plan_(plan),
        slots_(static_cast<Slot*>(workspace) + ((round & 1) * boxes + box) * plan.lines * 32),
        phase_(round >> 1 & 1) {}

  __device__ void post(int block_in_slab, int lane, Real2 partial) const {
    const int line = plan_.by_warp_rows.quotient(block_in_slab);
    const int row = block_in_slab - line * plan_.warp_rows;
#pragma unroll
    for (int k = 0; k < kRealWords; ++k) {
      const uint2 word = encode(partial, k);
      asm volatile("st.relaxed.gpu.global.u64 [%0], %1;"
                   :
                   : "l"(slots_[line * 32 + row * plan_.lanes + lane] + k),
                     "l"(uint64_t{(word.y & ~1u) | phase_} << 32 | word.x)
                   : "memory");
    }
  }

  // The slot of a slab's first block for that lane, in the mailbox that is `boxes` after this one.
  __device__ int first_slot(int boxes, int lane) const { return boxes * plan_.lines * 32 + lane; }

  // Waits for the first `count` of those slots. The rest give zeros.
  template <int N>
  __device__ void collect(const int (&slots)[N], int count, Real2 (&partials)[N]) const {
    poll(partials, [&](Words(&words)[N]) {
#pragma unroll
      for (int i = 0; i < N; ++i) read<0>(slots_ + slots[i], count - i, words[i]);
    });
  }

  // Waits for this thread's slot in the first `count` lines from `line` on. The rest give zeros.
  template <int N>
  __device__ void collect(int line, int count, Real2 (&partials)[N]) const {
    const Slot* first = slots_ + line * 32 + threadIdx.x % 32;
    poll(partials, [&](Words(&words)[N]) { read_lines<N>(first, count, words); });
  }

 private:
  using Slot = uint64_t[kRealWords];
  using Words = uint2[kRealWords];

  // The lowest bit of a value comes to lie in the word's y.
  __device__ static uint2 encode(Real2 partial, int k) {
    if (!kIsDouble) return {__float_as_uint(partial.x), __float_as_uint(partial.y)};
    const double value = k == 0 ? partial.x : partial.y;
    return make_uint2(__double2hiint(value), __double2loint(value));
  }

  __device__ static Real2 decode(const Words& words) {
    const auto value = [&](int k) -> Real {
      if (kIsDouble)
        return __hiloint2double(words[k % kRealWords].x, words[k % kRealWords].y & ~1u);
      return __uint_as_float(k == 0 ? words[0].x : words[0].y & ~1u);
    };
    return {value(0), value(1)};
  }

  template <int N, class Read>
  __device__ void poll(Real2 (&partials)[N], Read read_all) const {
    Words words[N];
#pragma unroll
    for (int i = 0; i < N * kRealWords; ++i) words[i / kRealWords][i % kRealWords] = {0, phase_};
    uint32_t stale;
    do {
      read_all(words);
      stale = 0;
#pragma unroll
      for (int i = 0; i < N * kRealWords; ++i)
        stale |= words[i / kRealWords][i % kRealWords].y ^ phase_;
      asm volatile("" : "+r"(stale));  // Keeps the loop above at one instruction a slot.
    } while (stale & 1);
#pragma unroll
    for (int i = 0; i < N; ++i) partials[i] = decode(words[i]);
  }

  // With the offset inside the instruction, one address serves all lines.
  template <int kLine>
  __device__ static void read(const Slot* first, int count, Words& words) {
#pragma unroll
    for (int k = 0; k < kRealWords; ++k) {
      asm volatile(
          "{ .reg .pred wanted; .reg .b64 slot; mov.b64 slot, {%0, %1}; setp.gt.s32 wanted, %3, %4;"
          "  @wanted ld.relaxed.gpu.global.b64 slot, [%2 + %5]; mov.b64 {%0, %1}, slot; }"
          : "+r"(words[k].x), "+r"(words[k].y)
          : "l"(*first + k), "r"(count), "n"(kLine), "n"(kLine * 32 * int{sizeof(Slot)})
          : "memory");
    }
  }

  template <int kLines>
  __device__ static void read_lines(const Slot* first, int count, Words* words) {
    if constexpr (kLines > 1) read_lines<kLines - 1>(first, count, words);
    read<kLines - 1>(first, count, words[kLines - 1]);
  }

  const Plan& plan_;
  Slot* slots_;
  uint32_t phase_;
};

}  // namespace jax_norm::slab
