"""Prints a spec as an Op for the row skeleton. src/device/region/row_op.cuh has its base class."""

import functools
from collections.abc import Iterator

import numpy as np

from jax_norm._backends.codegen.buffers import Role
from jax_norm._backends.codegen.expressions import Source, literal, type_of
from jax_norm._backends.codegen.maps import gap_clearing, map_definitions, type_and_map
from jax_norm._backends.row.process import before_words, process_lines
from jax_norm._backends.row.schedule import schedule
from jax_norm._backends.row.spec import RowSpec

_KERNEL = "jax_norm::row::kernel<jax_norm::region::Op>"
_SYMBOL = "_ZN8jax_norm3row6kernelINS_6region2OpEEEvNT_4ArgsENS0_4PlanE"

_DTYPES = {
    "float64": "DType::kF64",
    "float32": "DType::kF32",
    "bfloat16": "DType::kBF16",
    "float16": "DType::kF16",
}

_TEMPLATE = """#define JAX_NORM_REAL {real}
#include "device/region/row_op.cuh"

namespace jax_norm::region {{
{maps}

struct Op : RowBase<row::Variant{{{variant}}}, {buffers}, Plans::{plans}, Threads{{{threads}}}> {{
using RowBase::RowBase;
static constexpr int kResidentBlocks = {resident_blocks};
{members}

__device__ __forceinline__ void fetch(const Row& row) const {{
{fetch}
}}

__device__ __forceinline__ void start() const {{
{start}
}}

__device__ __forceinline__ void prepare() const {{
{prepare}
}}

__device__ __forceinline__ void process(const Row& row) {{
{process}
}}

__device__ __forceinline__ void finish() const {{
{finish}
}}
}};

}}
"""


@functools.lru_cache(maxsize=1024)
def source_of(spec: RowSpec) -> Source:
    phases = schedule(spec.program)
    kinds = tuple(exchange.kind for phase in phases for exchange in phase.exchanges)
    pairing, slots = spec.program.pairing, spec.slots
    variant = [spec.vector_size, spec.ragged, True, True, bool(pairing and not pairing.interleaved)]
    sums = list(spec.with_role(Role.SUM))
    in_shared, in_registers = sums[: spec.shared_sums], sums[spec.shared_sums :]
    process = process_lines(spec, phases)
    parts = {
        "maps": map_definitions(spec.buffers),
        "members": [f"Values sum{number} = {{}};" for number in in_registers],
        "fetch": _fetch_tile(spec) if spec.tile else _fetch(spec),
        "start": [*_tables(spec, converts=False), *gap_clearing(spec.buffers)]
        + [f"set_sum({number}, {slots[number]}, Values{{}});" for number in in_shared],
        "prepare": _tables(spec, converts=True),
        "process": _process_tile(spec, process) if spec.tile else process,
        "finish": [
            f"if (!passes_all({len(kinds)})) return;",
            # Sums from registers take the place of the buffers, and so of the last row's words.
            *(before_words(spec) if in_registers else []),
            *(f"set_sum({number}, {slots[number]}, sum{number});" for number in in_registers),
            f"write_sums({sums[0]}, {len(sums)});",
        ]
        if sums
        else [],
    }
    plans = {
        "kPieces": spec.in_pieces,
        "kFlat": spec.flat,
        "kOneBlock": spec.one_block,
        "kAny": True,
    }
    source = _TEMPLATE.format(
        variant=", ".join(map(literal, variant)),
        real=type_of(spec.arithmetic),
        buffers=len(spec.buffers),
        threads=", ".join(map(literal, (spec.lanes, spec.segments, spec.is_full))),
        resident_blocks=spec.resident_blocks,
        plans=next(name for name, holds in plans.items() if holds),
        **{name: "\n".join(lines) for name, lines in parts.items()},
    )
    needs = {
        "is_double": spec.real_words == 2,
        "vector_size": spec.vector_size,
        "buffer_units": spec.buffer_units,
        "shared_sums": spec.shared_sums,
        "paired_columns": pairing.columns if pairing else 0,
        # The planner's weights for the built kernels, forward and backward, suit these too.
        "best_block_threads": 256 if sums else 96,
        "start_rows": spec.start_rows,
        "instructions": spec.instructions,
        "reductions": np.array(() if spec.in_pieces else kinds, np.int64),
        "in_pieces": spec.in_pieces,
        "ragged": spec.ragged,
        "one_block": spec.one_block,
        "flat": spec.flat,
        "lanes": spec.lanes,
        "segments": spec.segments,
        "full_width": spec.lanes * spec.segments * spec.elements * spec.is_full,
    }
    if spec.tile:
        needs["rows_per_layer"], needs["tile_layers"] = spec.tile
        needs["staged_units"] = spec.staged_units
    return Source(source, _KERNEL, _SYMBOL, spec.buffers, needs)


def _tables(spec: RowSpec, converts: bool) -> Iterator[str]:
    for number, buffer in spec.with_role(Role.TABLE).items():
        narrow = spec.table_roundings.get(buffer.name)
        rounding = (
            "Real" if narrow is None else type_of(np.dtype(str(spec.program.nodes[narrow].param)))
        )
        method = (
            f"convert_table<{buffer.runs}, {rounding}>"
            if converts
            else f"fetch_table<{buffer.runs}>"
        )
        yield f"{method}({number}, {_DTYPES[buffer.dtype.name]}, {spec.slots[number]});"


def _fetch(spec: RowSpec) -> Iterator[str]:
    yield from before_words(spec)
    for number, buffer in spec.with_role(Role.WORD).items():
        method = f"fetch_word<{type_of(buffer.dtype)}, {int(buffer.every_row)}, {buffer.runs}>"
        yield f"{method}(row, {number}, {spec.slots[number]});"
    for opening, method in (("if (are_aligned()) {", "elements"), ("} else {", "unaligned")):
        yield opening
        for number in sorted(spec.with_role(Role.INPUT).keys() - spec.turned(Role.INPUT)):
            how = type_and_map(spec.buffers, number)
            yield f"fetch_{method}<{how}>(row, {number}, {spec.slots[number]});"
    yield "}"


def _tile(spec: RowSpec) -> str:
    assert spec.tile is not None
    sizes = spec.lanes * spec.segments, *spec.tile, spec.layer_bytes
    return f"const auto tile = tile_from<TileShape{{{', '.join(map(str, sizes))}}}>(row);"


def _each_layer(lines: Iterator[str]) -> list[str]:
    return ["tile.each_layer([&](const Row& row, int layer) {", *lines, "});"]


def _fetch_tile(spec: RowSpec) -> Iterator[str]:
    yield _tile(spec)
    for number in spec.turned(Role.INPUT):
        args = f"parts_of({number}), {spec.slots[number]}, are_aligned()"
        yield f"tile.fetch<{type_and_map(spec.buffers, number)}>({args});"
    yield from _each_layer(_fetch(spec))


def _process_tile(spec: RowSpec, of_a_row: Iterator[str]) -> Iterator[str]:
    inputs, outputs = spec.turned(Role.INPUT), spec.turned(Role.OUTPUT)
    yield _tile(spec)
    for number, buffer in inputs.items():
        yield f"tile.turn_input<{type_of(buffer.dtype)}>({spec.slots[number]});"
    yield from ["__syncthreads();"] * bool(inputs)
    yield from _each_layer(of_a_row)
    yield from ["__syncthreads();"] * bool(outputs)
    for number in outputs:
        how = type_and_map(spec.buffers, number)
        yield f"tile.write<{how}>(parts_of({number}), {spec.slots[number]});"
    # A thread's neighbours in its warp have read from its buffer, which it is about to fill again.
    yield "__syncthreads();" if outputs else "__syncwarp();"
