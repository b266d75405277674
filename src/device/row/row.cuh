// A thread's place in the plan, and its view of one row.
#pragma once

#include "device/row/arrays.h"
#include "device/row/fragment.cuh"

namespace jax_norm::row {

// Which piece of the plan a thread has.
struct Place {
  int part, row_set, chunk, sample, head;
  int row_in_block;  // Which of the block's concurrent rows the thread works on.
  int thread;        // The thread's index among those that share that row.
  int64_t first_in_set;
  int phase;
  SharedAddress shared;
  SharedAddress own;  // The thread's first unit.

  // `phases` is the size of a vector if rows are ragged, and otherwise 1.
  __device__ Place(const Plan& plan, int phases) {
    extern __shared__ uint4 memory[];
    int rest = plan.reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const auto take = [&](const Divisor& by) {
      const int digit = by.remainder(rest);
      rest = by.quotient(rest);
      return digit;
    };
    part = take(plan.by_parts);
    if (plan.reversed) part = plan.parts - 1 - part;
    row_set = take(plan.by_row_sets);
    chunk = take(plan.by_chunks);
    sample = rest;
    head = plan.by_heads.remainder(row_set);
    row_in_block = plan.by_threads_per_row.quotient(threadIdx.x);
    thread = threadIdx.x - row_in_block * plan.threads_per_row;
    first_in_set = sample * plan.sample_rows + row_set;
    phase = first_in_set * plan.shape.width & (phases - 1);
    shared = address_of(memory);
    own = unit_of(plan, threadIdx.x);
  }

  __device__ SharedAddress unit_of(const Plan& plan, unsigned block_thread) const {
    return shared + plan.warps_start + block_thread / 32 * plan.warp_bytes +
           block_thread % 32 * kUnitBytes;
  }
};

// A single pass runs about 1% faster with no hint. Only a second pass has anything in L2 to
// protect.
__device__ inline CachePolicy policy_for(Mode mode) {
  return mode == Mode::kApply ? last_use() : later_use();
}

// A row, as one thread sees it.
template <Variant K>
struct Row {
  static constexpr bool kMayBeFloat = K.vector_size == 4;

  const Fragment<K>& fragment;
  int64_t index;         // The row's index among all of x's rows.
  int64_t offset;        // The offset of the thread's first element in x.
  bool exists;           // Past its last row, a thread still takes part in its block's barriers.
  SharedAddress buffer;  // Where the row's inputs arrive.

  __device__ Flags valid() const { return exists ? fragment.valid : 0; }

  __device__ void fetch(const Array& array, CachePolicy policy) const {
    if (!array.data) return;
    with_type<kMayBeFloat>(array.dtype, [&]<class T>(T) {
      const T* from = static_cast<T*>(array.data) + offset;
      if constexpr (K.aligned) {
        fragment.template fetch<T>(buffer + array.slot, from, valid(), policy);
      } else {
        fragment.load(buffer + array.slot, from, valid());
      }
    });
  }

  __device__ void fetch(const PerRow& values) const {
    if (!values.data) return;
    const auto* words = static_cast<const uint32_t*>(values.data);
    if (values.words == 1) {
      copy_async<4>(buffer + values.slot, words + index, exists ? 4 : 0);
    } else if constexpr (K.aligned) {
      copy_async<8>(buffer + values.slot, words + 2 * index, exists ? 8 : 0);
    } else {
      copy_async<4>(buffer + values.slot, words + 2 * index, exists ? 4 : 0);
      copy_async<4>(buffer + values.slot + 4, words + 2 * index + 1, exists ? 4 : 0);
    }
  }

  // Elements that are not valid() are 0.
  __device__ void read(const Array& array, Values& values) const {
    with_type<kMayBeFloat>(array.dtype,
                           [&]<class T>(T) { read_units<T>(buffer + array.slot, values); });
    fragment.clear_foreign(values);
  }

  __device__ uint2 read_words(const PerRow& values) const {
    uint2 words;
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words.x), "=r"(words.y)
                 : "r"(buffer + values.slot));
    return words;
  }

  __device__ float2 read_floats(const PerRow& values) const {
    const uint2 words = read_words(values);
    return {__uint_as_float(words.x), __uint_as_float(words.y)};
  }

  __device__ void write(const Array& array, const Values& values) const {
    if (!array.data || !exists) return;
    with_type<kMayBeFloat>(array.dtype, [&]<class T>(T) {
      fragment.template write<T>(static_cast<T*>(array.data) + offset, fragment.valid, values);
    });
  }
};

}  // namespace jax_norm::row
