// What the generated kernels in programs saved by 0.2.0 expect of the host. It only has checks.
//
// Such a program holds a kernel's machine code, but gets its plan and arguments from today's
// handler. If a check here fails, those kernels would misread them, so undo the change: never edit
// a number in this file. A plan may gain fields at its end, and then only its size changes here.
#include <cstddef>
#include <type_traits>

#include "device/region/args.h"
#include "host/region/role.h"
#include "host/row/layout.h"

// The plans have a base class, for which offsetof is only conditionally supported.
#pragma GCC diagnostic ignored "-Winvalid-offsetof"

#define FIELD(Struct, name, Type, offset) \
  static_assert(std::is_same_v<decltype(Struct::name), Type> && offsetof(Struct, name) == offset)

namespace jax_norm::region {
namespace {

template <class... Enum>
constexpr bool count_from_zero(Enum... values) {
  int next = 0;
  return ((static_cast<int>(values) == next++) && ...);
}

static_assert(kAbiVersion == 1);

static_assert(count_from_zero(DType::kF32, DType::kBF16, DType::kF16));
static_assert(count_from_zero(row::Reduction::kSums, row::Reduction::kMoments,
                              row::Reduction::kMax));
static_assert(count_from_zero(slab::Mode::kFused, slab::Mode::kReduce, slab::Mode::kMerge,
                              slab::Mode::kPool, slab::Mode::kApply));
static_assert(count_from_zero(kUnused, kInput, kTable, kPosition, kWord, kOutput, kWordOutput, kSum,
                              kRepeated, kBits, kBitsOutput));

static_assert(row::kElements == 16 && row::kMaxThreads == 512 && row::kMaxCluster == 8);
static_assert(row::kUnitBytes == 16 && row::kUnitStride == 512 && row::kFloatUnits == 4);
static_assert(row::kExchangeBytes == 2560 && row::kMinPartThreads == 64 && row::kMaxSums >= 12);
static_assert(slab::kMinWarps == 8 && slab::kMaxWarps == 16 && slab::kPartialBytes == 8);
static_assert(slab::kTables == 2 && slab::kTableRows == 3 && slab::kMaxBlocks == 256);
static_assert(slab::depth_for(16) == 4 && slab::depth_for(8) == 8 && slab::depth_for(4) == 16 &&
              slab::depth_for(2) == 16);
static_assert(slab::kWorkspaceBytes == 1 << 20 && kTotalsBytes == 16 && kMaxBuffers >= 40);
static_assert(slab_workspace_bytes(3, 1000) == (3 << 20) + 48'000);
static_assert(Divisor::of(7).multiplier == 613'566'757 && Divisor::of(7).shift == 3);

static_assert(sizeof(Divisor) == 12);
FIELD(Divisor, value, uint32_t, 0);
FIELD(Divisor, multiplier, uint32_t, 4);
FIELD(Divisor, shift, uint32_t, 8);

static_assert(sizeof(row::Shape) == 32);
FIELD(row::Shape, samples, int64_t, 0);
FIELD(row::Shape, rows, int64_t, 8);
FIELD(row::Shape, heads, int64_t, 16);
FIELD(row::Shape, width, int64_t, 24);

static_assert(sizeof(row::Variant) == 8);
FIELD(row::Variant, vector_size, int, 0);
FIELD(row::Variant, ragged, bool, 4);
FIELD(row::Variant, aligned, bool, 5);
FIELD(row::Variant, checks_alignment, bool, 6);
FIELD(row::Variant, pairs_halves, bool, 7);

static_assert(sizeof(row::Plan) == 224);
FIELD(row::Plan, lanes, int, 0);
FIELD(row::Plan, segments, int, 4);
FIELD(row::Plan, rows_per_block, int, 8);
FIELD(row::Plan, parts, int, 12);
FIELD(row::Plan, clustered, bool, 16);
FIELD(row::Plan, chunks, int, 20);
FIELD(row::Plan, interleaved, bool, 24);
FIELD(row::Plan, shape, row::Shape, 32);
FIELD(row::Plan, variant, row::Variant, 64);
FIELD(row::Plan, vector_columns, bool, 72);
FIELD(row::Plan, threads_per_row, int, 76);
FIELD(row::Plan, segment_span, int, 80);
FIELD(row::Plan, row_sets, int, 84);
FIELD(row::Plan, by_threads_per_row, Divisor, 88);
FIELD(row::Plan, by_parts, Divisor, 100);
FIELD(row::Plan, by_row_sets, Divisor, 112);
FIELD(row::Plan, by_chunks, Divisor, 124);
FIELD(row::Plan, by_heads, Divisor, 136);
FIELD(row::Plan, iterations, int, 148);
FIELD(row::Plan, sample_rows, int64_t, 152);
FIELD(row::Plan, chunk_step, int64_t, 160);
FIELD(row::Plan, step, int64_t, 168);
FIELD(row::Plan, offset_step, int64_t, 176);
FIELD(row::Plan, reversed, bool, 184);
FIELD(row::Plan, paired_columns, int, 188);
FIELD(row::Plan, float_width, float, 192);
FIELD(row::Plan, inverse_width, float, 196);
FIELD(row::Plan, table_bytes, int, 200);
FIELD(row::Plan, warps_start, int, 204);
FIELD(row::Plan, warp_bytes, int, 208);
FIELD(row::Plan, buffers_start, int, 212);
FIELD(row::Plan, buffer_bytes, int, 216);
FIELD(row::Plan, shared_bytes, int, 220);

static_assert(sizeof(row::Array) == 16);
FIELD(row::Array, data, void*, 0);
FIELD(row::Array, dtype, DType, 8);
FIELD(row::Array, slot, int, 12);

static_assert(sizeof(row::Partial) == 16);
FIELD(row::Partial, x, float, 0);
FIELD(row::Partial, y, float, 4);
FIELD(row::Partial, count, float, 8);
FIELD(row::Partial, unused, float, 12);

static_assert(sizeof(slab::Shape) == 32);
FIELD(slab::Shape, samples, int64_t, 0);
FIELD(slab::Shape, outer, int64_t, 8);
FIELD(slab::Shape, channels, int64_t, 16);
FIELD(slab::Shape, inner, int64_t, 24);

static_assert(sizeof(slab::Step) == 32);
FIELD(slab::Step, offset, int64_t, 0);
FIELD(slab::Step, wrapped_offset, int64_t, 8);
FIELD(slab::Step, inner, int64_t, 16);
FIELD(slab::Step, inner_to_wrap, int64_t, 24);

static_assert(sizeof(slab::Plan) == 336);
FIELD(slab::Plan, lanes, int, 0);
FIELD(slab::Plan, warps, int, 4);
FIELD(slab::Plan, blocks_per_slab, int, 8);
FIELD(slab::Plan, bands, int, 12);
FIELD(slab::Plan, short_lived, bool, 16);
FIELD(slab::Plan, shape, slab::Shape, 24);
FIELD(slab::Plan, mode, slab::Mode, 56);
FIELD(slab::Plan, vector_size, int, 60);
FIELD(slab::Plan, planar, bool, 64);
FIELD(slab::Plan, ragged, bool, 65);
FIELD(slab::Plan, counts_values, bool, 66);
FIELD(slab::Plan, copies, int, 68);
FIELD(slab::Plan, by_real_channels, Divisor, 72);
FIELD(slab::Plan, by_slab_channels, Divisor, 84);
FIELD(slab::Plan, group, int, 96);
FIELD(slab::Plan, layers, int, 100);
FIELD(slab::Plan, slab_channels, int, 104);
FIELD(slab::Plan, slabs, int, 108);
FIELD(slab::Plan, slabs_per_round, int, 112);
FIELD(slab::Plan, rounds, int, 116);
FIELD(slab::Plan, side_by_side, int, 120);
FIELD(slab::Plan, warp_rows, int, 124);
FIELD(slab::Plan, lines, int, 128);
FIELD(slab::Plan, by_lanes, Divisor, 132);
FIELD(slab::Plan, by_warp_rows, Divisor, 144);
FIELD(slab::Plan, by_slabs_per_round, Divisor, 156);
FIELD(slab::Plan, by_slabs_per_sample, Divisor, 168);
FIELD(slab::Plan, by_inner_vectors, Divisor, 180);
FIELD(slab::Plan, by_bands, Divisor, 192);
FIELD(slab::Plan, by_group, Divisor, 204);
FIELD(slab::Plan, tiles, int, 216);
FIELD(slab::Plan, whole_tiles, int, 220);
FIELD(slab::Plan, extra_rows, int, 224);
FIELD(slab::Plan, next_tile, slab::Step, 232);
FIELD(slab::Plan, last_tile, slab::Step, 264);
FIELD(slab::Plan, pinned, int, 296);
FIELD(slab::Plan, ahead, int, 300);
FIELD(slab::Plan, tile_bytes, int, 304);
FIELD(slab::Plan, late_tile_bytes, int, 308);
FIELD(slab::Plan, fold_start, int, 312);
FIELD(slab::Plan, late_start, int, 316);
FIELD(slab::Plan, pinned_start, int, 320);
FIELD(slab::Plan, ring_start, int, 324);
FIELD(slab::Plan, ring_last, int, 328);
FIELD(slab::Plan, shared_bytes, int, 332);

static_assert(sizeof(RowIndex) == 48);
FIELD(RowIndex, repeat, Divisor[2], 0);
FIELD(RowIndex, period, Divisor[2], 24);

static_assert(sizeof(Buffer) == 64);
FIELD(Buffer, array, row::Array, 0);
FIELD(Buffer, rows, RowIndex, 16);

static_assert(sizeof(RowArgs<1>) == 96);
FIELD(RowArgs<1>, reduction, int, 0);
FIELD(RowArgs<1>, partials, row::Partial*, 8);
FIELD(RowArgs<1>, totals, float const*, 16);
FIELD(RowArgs<1>, all_rows, int64_t, 24);
FIELD(RowArgs<1>, buffers, Buffer[1], 32);

static_assert(sizeof(SlabArgs<1>) == 88);
FIELD(SlabArgs<1>, inverse_width, float, 0);
FIELD(SlabArgs<1>, inverse_group, float, 4);
FIELD(SlabArgs<1>, aligned, bool, 8);
FIELD(SlabArgs<1>, totals, void*, 16);
FIELD(SlabArgs<1>, buffers, Buffer[1], 24);

}  // namespace
}  // namespace jax_norm::region
