// The base of every generated Op for row/kernel.cuh. It has the loads, stores and reductions, so
// that jax_norm/_backends/row/printer.py has to print little more than the arithmetic.
//
// `buffer` is an array's number in the arguments, and `slot` is its place in shared memory.
#pragma once

#include "device/parts/bytes.cuh"
#include "device/region/args.h"
#include "device/region/moves.cuh"
#include "device/region/row_tile.cuh"
#include "device/row/dropout.cuh"
#include "device/row/kernel.cuh"

namespace jax_norm::region {

using row::each_element;
using row::MaxOfY;
using row::SumOfY;
using row::Values;

// What the generator knows about every plan that a kernel will get. The handler checks it.
enum class Plans {
  kAny,
  kOneBlock,  // A row has one part.
  kFlat,      // Also, a sample has one row set.
  kPieces,    // Each warp reduces a piece of a row, as if that were the whole row.
};

// The threads of a row, or of a piece. With no `lanes`, they are the planner's choice.
struct Threads {
  int lanes, segments;
  bool are_full;  // Each has all its elements in the row.
};

template <row::Variant K, int kBuffers, Plans kPlans, Threads kThreads>
class RowBase {
 public:
  using Args = RowArgs<kBuffers>;
  using Row = row::Row<K>;
  using Index = int;
  static constexpr row::Variant kVariant = K;

  __device__ RowBase(const Args& args, const row::Context<K>& context)
      : args_(args), context_(context) {}

  __device__ static row::Plan view(const row::Plan& given) {
    row::Plan plan = kPlans == Plans::kFlat ? given.flat() : given;
    plan.shape.width /= kRealWords;
    plan.offset_step /= kRealWords;
    plan.float_width /= kRealWords;
    if constexpr (kThreads.lanes != 0) {
      constexpr int kCount = kThreads.lanes * kThreads.segments;
      constexpr Divisor kByCount = Divisor::of(kCount);
      constexpr uint32_t kMultiplier = kByCount.multiplier, kShift = kByCount.shift;
      plan.lanes = kThreads.lanes;
      plan.segments = kThreads.segments;
      plan.segment_span = 1 << (32 - __clz(plan.segments - 1));
      plan.threads_per_row = kCount;
      plan.by_threads_per_row = {kCount, kMultiplier, kShift};
      if (kThreads.are_full) plan.shape.width = kCount * row::kElements;
    }
    if (kPlans == Plans::kOneBlock || kPlans == Plans::kFlat) {
      plan.parts = 1;
      plan.by_parts = {1, 0, 0};
    }
    if (kPlans != Plans::kAny) plan.clustered = plan.reversed = false;
    return plan;
  }

 protected:
  // Inputs of x's size go through the row's buffer.

  // Whether all of them, and all arrays that are read by position, start on a whole vector.
  __device__ bool are_aligned() const { return context_.plan.variant.aligned; }

  template <class T, class Map = InOrder>
  __device__ void fetch_elements(const Row& row, int buffer, int slot) const {
    const auto from = pointer_to<T, Map>(args_.buffers + buffer, row.offset);
    row.fragment.template fetch<T>(row.buffer + slot, from, row.valid(), later_use());
  }

  // Slices that start inside a vector are rare, so this is written to be small rather than fast.
  template <class T, class Map = InOrder>
  __device__ void fetch_unaligned(const Row& row, int buffer, int slot) const {
    const auto from = pointer_to<T, Map>(args_.buffers + buffer, row.offset - row.fragment.first);
#pragma unroll 1
    for (int byte = 0; byte < row::kElements * sizeof(T); ++byte) {
      const int i = byte / sizeof(T);
      const auto* element = reinterpret_cast<const uint8_t*>(from + row.fragment.column(i));
      auto* unit =
          reinterpret_cast<uint8_t*>(&row::unit_at(row.buffer + slot, byte / row::kUnitBytes));
      unit[byte % row::kUnitBytes] = row.valid() >> i & 1 ? element[byte % sizeof(T)] : 0;
    }
  }

  // Elements outside the row are 0.
  template <class T>
  __device__ void read_elements(const Row& row, int slot, Values& values) const {
    row::read_units<T>(row.buffer + slot, values);
    row.fragment.clear_foreign(values);
  }

  template <class T, class Map = InOrder>
  __device__ void write_elements(const Row& row, int buffer, const Values& values) const {
    const auto to = pointer_to<T, Map>(args_.buffers + buffer, row.offset);
    if (row.exists) row.fragment.template write<T>(to, row.fragment.valid, values);
  }

  // The tile of a kernel with turned arrays, which moves those itself.
  template <TileShape kShape>
  __device__ RowTile<K, kShape> tile_from(const Row& first) const {
    return {context_.plan, context_.place, first, static_cast<int>(args_.all_rows)};
  }

  __device__ const Buffer* parts_of(int buffer) const { return args_.buffers + buffer; }

  template <class T, uint32_t... kSizes>
  __device__ void clear_gap(int buffer) const {
    clear_blocks<T, kSizes...>(args_.buffers[buffer]);
  }

  // Arrays with one Real for each row, or for several rows, or else one word of a seed. A segment's
  // first thread copies them for all, because copies of one address by a whole warp run one after
  // another. So a
  // __syncwarp() must come before a row's fetches, and before its reads.

  template <class T, bool kEveryRow, int kRuns>
  __device__ void fetch_word(const Row& row, int buffer, int slot) const {
    if (lane() != 0) return;
    const RowIndex& rows = args_.buffers[buffer].rows;
    const int64_t index = kEveryRow ? row.index : rows.template of<kRuns>(row.index);
    copy_async<sizeof(T)>(row.buffer + slot, data<T>(buffer) + index, row.exists ? sizeof(T) : 0);
  }

  template <class T>
  __device__ T read_word(const Row& row, int slot) const {
    const SharedAddress address = row.buffer + slot - lane() * row::kUnitBytes;
    return *static_cast<const T*>(__cvta_shared_to_generic(address));
  }

  __device__ void write_word(const Row& row, int buffer, Real value) const {
    const row::Place& place = context_.place;
    if (!row.exists || place.thread != 0) return;
    if (kPlans == Plans::kPieces) {
      data<Real>(buffer)[row.index * context_.plan.parts + place.part] = value;
    } else if (place.part == 0) {
      data<Real>(buffer)[row.index] = value;
    }
  }

  // Which of the thread's elements dropout keeps.
  __device__ static row::Flags kept_by_dropout(const Row& row, int branch, uint2 seed,
                                               uint32_t threshold) {
    return row::kept_in_fragment(row.fragment, branch, seed, threshold);
  }

  // An array that is the same in all of a block's rows becomes a table in shared memory.

  template <int kRuns>
  __device__ void fetch_table(int buffer, DType dtype, int slot) const {
    tables_of<kRuns>(buffer).fetch(table(buffer, dtype, slot));
  }

  // It also rounds the values to a `Rounding`, which spares each row that work.
  template <int kRuns, class Rounding>
  __device__ void convert_table(int buffer, DType dtype, int slot) const {
    tables_of<kRuns>(buffer).template convert<Rounding>(table(buffer, dtype, slot), 0.0f);
  }

  __device__ void read_table(int slot, Values& values) const {
    context_.tables.read({.slot = slot}, values);
  }

  // Any other array that is smaller than x, such as RoPE's sines, is read by position through L1.
  // Neighbouring rows often share it, and the compiler drops the loads of unused elements.
  template <class T, int kRuns>
  __device__ void read_position(const Row& row, int buffer, Values& values) const {
    const row::Fragment<K>& fragment = row.fragment;
    const int64_t index = args_.buffers[buffer].rows.template of<kRuns>(row.index);
    const T* from = data<T>(buffer) + index * context_.plan.shape.width;
    if constexpr (K.ragged) {
      each_element(
          [&](int i) { values[i] = fragment.has(i) ? to_real(from[fragment.column(i)]) : 0.0f; });
      return;
    }
    // The two ways meet before the conversion, so that a mask's bytes never become floats.
    constexpr int kAtOnce = sizeof(T) * K.vector_size > 16 ? 16 / sizeof(T) : K.vector_size;
    constexpr int kPieceBytes = sizeof(T) < 4 ? sizeof(T) : 4, kPieces = sizeof(T) / kPieceBytes;
    using Bits = BitsOf<kAtOnce * sizeof(T)>;
    alignas(16) uint32_t words[row::kElements * sizeof(T) / 4] = {};
    if (are_aligned()) {
#pragma unroll
      for (int i = 0; i < row::kElements; i += kAtOnce) {
        const int column = fragment.has(i) ? fragment.column(i) : 0;
        reinterpret_cast<Bits&>(words[i * sizeof(T) / 4]) =
            __ldg(reinterpret_cast<const Bits*>(from + column));
      }
    } else {
      each_element([&](int i) {
        const auto* pieces =
            reinterpret_cast<const BitsOf<kPieceBytes>*>(from + fragment.column(i));
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) {
          const uint32_t bits = fragment.has(i) ? pieces[piece] : 0;
          words[i * sizeof(T) / 4 + piece] |= bits << i * sizeof(T) % 4 * 8;
        }
      });
    }
    widen<T>(words, values);
  }

  // Column sums, which are the gradients of the arrays that rows share.

  __device__ void set_sum(int buffer, int slot, const Values& values) const {
    context_.sums.set(sum(buffer, slot), values);
  }

  __device__ void add_to_sum(int buffer, int slot, const Values& terms) const {
    context_.sums.add(sum(buffer, slot), [&](int i) { return terms[i]; });
  }

  // Sum number k must be the buffer `first + k`.
  __device__ void write_sums(int first, int count) const {
#pragma unroll 1
    for (int slot = 0; slot < count; ++slot) context_.sums.fold(sum(first + slot, slot));
    __syncthreads();
#pragma unroll 1
    for (int slot = 0; slot < count; ++slot) context_.sums.write(sum(first + slot, slot));
  }

  // Reductions over the row.

  // Whether this launch only reduces the parts of streamed rows, and stops at that reduction.
  __device__ bool stops_at(int reduction) const {
    return is_streamed() && args_.reduction == reduction;
  }

  // It is false, but only at run time. ptxas moves no work up across a branch on it. Otherwise it
  // would start on the next phase while it waits for a reduction, until it has to spill.
  __device__ bool never() const { return context_.plan.inverse_width < 0.0f; }

  // Whether it gets past all of that many reductions.
  __device__ bool passes_all(int reductions) const {
    return !is_streamed() || args_.reduction == reductions;
  }

  // Merges the threads' partials.
  template <class Reducer>
  __device__ __forceinline__ Real2 reduce(const Row& row, int reduction, Real2 own) const {
    return totals<Reducer>(row, reduction,
                           [&] { return context_.reduce.template merge<Reducer>(own); });
  }

  // The mean and the variance of `values`, which must be 0 outside the row.
  __device__ __forceinline__ Real2 moments(const Row& row, int reduction,
                                           const Values& values) const {
    const Real2 sums = totals<Moments>(
        row, reduction, [&] { return context_.reduce.moments(row.fragment, values); });
    return {sums.x, sums.y * inverse_width()};
  }

  __device__ Real inverse_width() const {
    return kIsDouble ? Real{1} / context_.plan.shape.width : context_.plan.inverse_width;
  }

  // An element's column. A float holds it exactly in rows of up to 2^24 elements.
  __device__ static Real column(const Row& row, int element) {
    const int within = element % K.vector_size;
    return static_cast<Real>(row.fragment.column(element - within)) + within;
  }

  // Whether that column may be one of the thread's. It is for a wide row's label, which few have.
  __device__ static bool is_near(const Row& row, Real label) {
    return column(row, 0) <= label && label <= column(row, row::kElements - 1);
  }

  __device__ bool is_paired(const Row& row, int element) const {
    return row.fragment.column(element) < context_.plan.paired_columns;
  }

 private:
  __device__ int lane() const { return threadIdx.x & (context_.plan.lanes - 1); }

  __device__ bool is_streamed() const { return kPlans == Plans::kAny && context_.plan.streamed(); }

  template <class T>
  __device__ T* data(int buffer) const {
    return static_cast<T*>(args_.buffers[buffer].array.data);
  }

  __device__ row::Array table(int buffer, DType dtype, int slot) const {
    __builtin_assume(data<void>(buffer) != nullptr);
    return {data<void>(buffer), dtype, slot};
  }

  template <int kRuns>
  __device__ row::Tables<K> tables_of(int buffer) const {
    const int64_t index =
        args_.buffers[buffer].rows.template of<kRuns>(context_.place.first_in_set);
    return context_.tables.starting_at(index * context_.plan.shape.width);
  }

  __device__ row::Array sum(int buffer, int slot) const {
    return {data<void>(buffer), args_.buffers[buffer].array.dtype, slot};
  }

  template <class Reducer, class Measure>
  __device__ __forceinline__ Real2 totals(const Row& row, int reduction, Measure measure) const {
    if (kPlans == Plans::kPieces) return measure();
    if (is_streamed() && reduction < args_.reduction) {
      const auto* totals = reinterpret_cast<const Real2*>(args_.totals);
      return row.exists ? totals[reduction * args_.all_rows + row.index] : Real2{};
    }
    const row::Pass pass = {is_streamed() ? row::Mode::kReduce : row::Mode::kFused, args_.partials};
    return context_.reduce.template totals<Reducer>(pass, row, measure);
  }

  const Args& args_;
  const row::Context<K> context_;
};

}  // namespace jax_norm::region
