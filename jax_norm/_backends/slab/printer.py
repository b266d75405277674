"""Prints a spec as an Op for the slab skeleton. src/device/region/slab_op.cuh has its base class.

Node 7 is the variable v7. If it has one value for each channel, the channel's owner computes it,
and the passes find it in a table that the owners have filled.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence

from jax_norm._backends.codegen.buffers import Role
from jax_norm._backends.codegen.expressions import Source, expression, literal, type_of, unrounded
from jax_norm._backends.codegen.maps import gap_clearing, map_definitions, type_and_map
from jax_norm._backends.slab import pooling
from jax_norm._backends.slab.carry import SPARE_BYTES, Carried, choose_carried
from jax_norm._backends.slab.spec import STREAMED, SlabSpec
from jax_norm._region.program import POOLS, Span

_KERNEL = "jax_norm::slab::kernel<jax_norm::region::Op>"
_SYMBOL = "_ZN8jax_norm4slab6kernelINS_6region2OpEEEvNT_4ArgsENS0_4PlanEPv"

_TABLE_ROWS = 3  # As in src/device/slab/plan.h.

_OF_SIZE = {2: "bfloat16", 4: "float", 8: "double"}

# How a channel's owner gets each reduction's total. {} is its place among the program's reductions.
_REDUCTIONS = {"row_sum": "sum({})", "mean": "mean()", "variance": "variance()", "count": "count()"}

_TEMPLATE = """#define JAX_NORM_REAL {real}
#include "device/region/slab_op.cuh"

namespace jax_norm::region {{
{maps}

struct Op : SlabBase<slab::Variant<{variant}>, {base}> {{
using SlabBase::SlabBase;
static constexpr int kValuesKept = {values_kept};
static constexpr bool kOwnFirstPass = {has_cells}, kOwnSecondPass = {has_windows};
{members}

__device__ static bool has_late(Fusion) {{ return {has_late}; }}

__device__ void fetch(Fusion fusion, SharedAddress tile, Place at, CachePolicy policy) const {{
{fetch}
}}

__device__ void fetch_late(Fusion fusion, SharedAddress tile, Place at, CachePolicy policy) const {{
{fetch_late}
}}

__device__ void prefetch_to_l2(int64_t offset) const {{
{prefetch}
}}

__device__ void load_channel(int64_t index) {{
load_totals(index);
{load}
}}

template <class Channels>
__device__ void begin(const Channels& channels) {{
{begin}
}}

__device__ void accumulate(Fusion, SharedAddress tile, Place at, int tiles_before, bool carries) {{
{accumulate}
}}

template <class Channels>
__device__ void set_totals(const Channels& channels, const Totals& totals) {{
keep(totals);
{set_totals}
}}

template <class Channels>
__device__ void prepare(const Channels& channels) {{
{prepare}
}}

__device__ void apply(Fusion, SharedAddress tile, SharedAddress late_tile, Place at,
                      unsigned, bool carried) const {{
{apply}
}}

__device__ __forceinline__ void first_pass(const slab::Walk& walk) {{
{first_pass}
}}

__device__ __forceinline__ void second_pass(const slab::Walk& walk) const {{
{second_pass}
}}
}};

}}
"""


@functools.lru_cache(maxsize=1024)
def source_of(spec: SlabSpec) -> Source:
    op, element = _Op(spec), _OF_SIZE[spec.widest_input_bytes]
    first, second = map(spec.per_channel, spec.passes)
    begin = [*op.derive(waiting=False), *op.share(0, first), *gap_clearing(spec.buffers)]
    derive = [*op.derive(waiting=True)]
    prepare = [*derive, *op.share(1, [number for number in second if number not in first])]
    parts: dict[str, Iterable[str]] = dict.fromkeys(
        ("accumulate", "apply", "first_pass", "second_pass"), ()
    )
    parts |= {
        "maps": [*map_definitions(spec.buffers), *pooling.definition(spec)],
        "fetch": op.fetch(late=False),
        "fetch_late": op.fetch(late=True),
        "prefetch": op.prefetch(),
        "load": op.load(),
        "begin": begin,
        "first_pass" if spec.has_cells else "accumulate": op.first_pass() if spec.pairs else [],
        "set_totals": [] if spec.applies else derive,
        "prepare": prepare if spec.applies else [],
        "second_pass" if spec.windows else "apply": op.second_pass() if spec.applies else [],
        "members": op.members,
    }
    variant = element, element, spec.vector_size, spec.planar or spec.vector_size == 1, spec.ragged
    reducer = "Sums" if spec.sums else "Moments"
    base = len(spec.buffers), reducer, max(spec.pairs, 1), literal(spec.counts_values)
    code = _TEMPLATE.format(
        variant=", ".join(map(literal, variant)),
        real=type_of(spec.arithmetic),
        base=", ".join(map(str, base)),
        values_kept=len(first),
        has_cells=literal(spec.has_cells),
        has_windows=literal(bool(spec.windows)),
        has_late=literal(bool(spec.slots(late=True)[0])),
        **{name: "\n".join(lines) for name, lines in parts.items()},
    )
    names = (
        "vector_size",
        "widest_input_bytes",
        "pairs",
        "counts_values",
        "planar",
        "ragged",
        "applies",
    )
    needs = {name: getattr(spec, name) for name in names} | pooling.needs(spec)
    spare_bytes = SPARE_BYTES if op.carried and op.carried.needs_spare else 0
    needs["is_double"] = spec.real_words == 2
    needs["kept_bytes"] = spec.slots(late=False)[1] + spare_bytes
    needs["late_bytes"] = spec.slots(late=True)[1]
    return Source(code, _KERNEL, _SYMBOL, spec.buffers, needs)


class _Op:
    def __init__(self, spec: SlabSpec) -> None:
        self.spec, self.nodes = spec, spec.program.nodes
        self.owned = [number for number, node in enumerate(self.nodes) if node.span <= Span.ROW]
        self.members = [f"{self._kind(number)} v{number} = 0;" for number in self.owned]
        self.carried = choose_carried(spec)
        self.shared: dict[int, str] = {}  # How a pass reads each value that an owner has shared.

    # What a channel's owner does.

    def load(self) -> Iterator[str]:
        for number, buffer in self.spec.with_role(Role.WORD).items():
            operand = self.spec.program.operands[buffer.name]
            how = f"{type_of(buffer.dtype)}, {literal(buffer.every_row)}, {buffer.runs}"
            yield f"v{operand} = read_word<{how}>({number}, index);"

    def derive(self, waiting: bool) -> Iterator[str]:
        """Computes and writes the values that wait for the first pass, or else the others."""
        spec = self.spec
        ready = [number for number in self.owned if (number in spec.waiting) == waiting]
        pools = [number for number in ready if self.nodes[number].op in POOLS]
        after = spec.program.following(pools)
        yield from self._assign([number for number in ready if number not in after])
        yield from self._pool(pools)
        yield from self._assign([n for n in ready if n in after and n not in pools])
        results = dict(spec.program.results)
        for number, buffer in spec.with_role(Role.WORD_OUTPUT).items():
            if (value := results[buffer.name]) in ready:
                yield f"write_word<{type_of(buffer.dtype)}>({number}, channels, v{value});"

    def share(self, table: int, numbers: list[int]) -> Iterator[str]:
        for start in range(0, len(numbers), _TABLE_ROWS):
            rows, name = numbers[start : start + _TABLE_ROWS], f"table{table}_{start}"
            self.members.append(f"Real {name}[{len(rows)}][kChannels];")
            self.shared |= {n: f"{name}[{row}][channel_of(i)]" for row, n in enumerate(rows)}
            values = ", ".join(f"static_cast<Real>(v{number})" for number in rows)
            yield from ["__syncthreads();"] * bool(start)
            yield f"channels.template broadcast<{table}>({{{values}}}, {name});"

    def _assign(self, numbers: list[int]) -> Iterator[str]:
        for number in numbers:
            node = self.nodes[number]
            if node.op in _REDUCTIONS:
                index = self.spec.reductions.index(number)
                yield f"v{number} = {_REDUCTIONS[node.op].format(index)};"
            elif node.op != "operand":
                args = [f"v{arg}" for arg in node.args]
                yield f"v{number} = {expression(node, args, self.spec.arithmetic)};"

    def _pool(self, pools: list[int]) -> Iterator[str]:
        """Prints the pools. A kernel pools only a group's channels, and only with equal counts."""

        def fold(reducer: str, args: list[int], results: str) -> str:
            pair = f"channels.template fold<{reducer}>({{v{args[0]}, v{args[-1]}}})"
            return f"{{ __syncthreads(); const Real2 pooled = {pair}; {results} }}"

        sums = [number for number in pools if self.nodes[number].op == "pooled_sum"]
        for pair in (sums[start : start + 2] for start in range(0, len(sums), 2)):
            args = [self.nodes[number].args[0] for number in pair]
            yield fold("Sums", args, f"v{pair[0]} = pooled.x; v{pair[-1]} = pooled.y;")
        if pools and not sums:
            mean, variance, *count = self.nodes[pools[0]].args[:3]
            values = {"pooled_mean": "pooled.x", "pooled_variance": "pooled.y * inverse_pool()"}
            if count:
                values["pooled_count"] = f"rint(v{count[0]} / inverse_pool())"
            results = " ".join(f"v{number} = {values[self.nodes[number].op]};" for number in pools)
            yield fold("Moments", [mean, variance], results)

    # What every thread does.

    def fetch(self, late: bool) -> Iterator[str]:
        policy = "later_use()" if self.spec.pools else "policy"  # No tile serves the windows.
        for number, slot in self.spec.slots(late)[0].items():
            yield f"fetch_{self._method(number)}(fusion, {number}, {slot}, tile, at, {policy});"

    def prefetch(self) -> Iterator[str]:
        for number in self.spec.with_role(Role.INPUT):
            if not self.spec.is_late(number):
                yield f"prefetch_{self._method(number)}({number}, offset);"

    def first_pass(self) -> Iterator[str]:
        spec, before, after = self.spec, [], []
        if spec.sums:
            terms = enumerate(self._name(self.nodes[number].args[0]) for number in spec.sums)
            step = [f"add_to_sum({index}, at, i, {term});" for index, term in terms]
        else:
            value, *mask = map(self._name, self.nodes[spec.reductions[0]].args[:2])
            step = [f"values[i] = {value};", f"selected[i] = {' && '.join(['at.has(i)', *mask])};"]
            before.append("Values values; bool selected[V];")
            after.append("add_to_moments(values, selected, tiles_before);")
        if self.carried:
            before.append("Values to_carry;")
            step.append(f"to_carry[i] = v{self.carried.node};")
            after.append(f"if (carries) {self._write_carried(self.carried)}")
        loop = self._loop(spec.passes[0], step, writes=not spec.applies, at_taps=spec.has_cells)
        yield from (
            pooling.pass_over_cells(spec, True, loop)
            if spec.has_cells
            else [*before, *loop, *after]
        )

    def second_pass(self) -> Iterator[str]:
        spec, nodes = self.spec, self.spec.passes[1]
        if self.carried:
            short = self._loop(self.carried.second_pass, reads_carried=True)
            yield from ["if (carried) {", *short, "return; }"]
        if spec.pools:
            # The winners are of the same values, and may be all that a recomputation needs.
            value = self._name(spec.outputs[min(spec.with_role(Role.POOLED_OUTPUT))])
            loop = self._loop(nodes, [f"taps[i] = {value};"], at_taps=True)
            yield from pooling.pass_over_windows(
                spec, ["Values taps;", *loop, "pooled.add(first + t, taps);"]
            )
        elif spec.has_cells:
            yield from pooling.pass_over_cells(spec, False, self._loop(nodes, at_taps=True))
        else:
            yield from self._loop(nodes)

    def _loop(
        self,
        numbers: list[int],
        step: Sequence[str] = (),
        writes: bool = True,
        reads_carried: bool = False,
        at_taps: bool = False,
    ) -> Iterator[str]:
        """Computes those nodes for each element of a vector, followed by the lines of `step`."""
        read = functools.partial(pooling.read_loaded, self.spec) if at_taps else self._read
        reads = {
            n: read(self.spec.number_of(self.nodes[n].param), f"in{n}")
            for n in numbers
            if self.nodes[n].op == "operand" and self.nodes[n].span > Span.ROW
        }
        if self.carried and reads_carried:
            reads[self.carried.node] = self._read_carried(self.carried)
        before, inside, after = [], [], []
        for number in numbers:
            node = self.nodes[number]
            if node.span <= Span.ROW:
                continue
            if number in reads:
                line, value = reads[number]
                before.append(line)
            else:
                value = expression(node, [*map(self._name, node.args)], self.spec.arithmetic)
            inside.append(f"const {self._kind(number)} v{number} = {value};")
        for number, result in self.spec.outputs.items() if writes else ():
            buffer, out = self.spec.buffers[number], f"out{number}"
            if buffer.role == Role.POOLED_OUTPUT:
                continue
            if buffer.role == Role.BITS_OUTPUT:
                before.append(f"unsigned {out} = 0;")
                inside.append(f"{out} |= {self._name(result)} ? 1u << i : 0u;")
            else:
                before.append(f"Values {out};")
                exact = unrounded(self.nodes, result, buffer.dtype)
                if self.nodes[result].span > Span.ROW and exact in numbers:  # Not if it is carried.
                    result = exact
                inside.append(f"{out}[i] = {self._name(result)};")
            after.append(f"write_{self._method(number)}({number}, at, {out});")
        yield from [*before, "#pragma unroll", "for (int i = 0; i < V; ++i) {"]
        yield from [*inside, *step, "}", *after]

    def _write_carried(self, carried: Carried) -> str:
        if carried.needs_spare:
            return f"{self._carried_vector(carried)}.write(tile, to_carry);"
        slot = self.spec.slots(late=False)[0][carried.buffer]
        return f"carry<{type_of(self.spec.buffers[carried.buffer].dtype)}>({slot}, tile, to_carry);"

    def _read_carried(self, carried: Carried) -> tuple[str, str]:
        if carried.needs_spare:
            return f"Values kept; {self._carried_vector(carried)}.read(tile, kept);", "kept[i]"
        return self._read(carried.buffer, "kept")

    def _carried_vector(self, carried: Carried) -> str:
        slots, end = self.spec.slots(late=False)
        return f"slab::CarriedVector({slots[carried.buffer]}, {end})"

    def _read(self, number: int, name: str) -> tuple[str, str]:
        """Returns the line that reads a buffer's vector, and the expression for its element i."""
        buffer = self.spec.buffers[number]
        assert buffer.role in STREAMED
        if buffer.is_steady:
            call = f"read_steady<{type_of(buffer.dtype)}, {buffer.runs}>({number}, at, {name});"
            return f"Values {name}; {call}", f"{name}[i]"
        is_late = self.spec.is_late(number)
        place = f"{self.spec.slots(is_late)[0][number]}, {'late_tile' if is_late else 'tile'}, at"
        call = f"read_{self._method(number)}({number}, {place}"
        if buffer.role == Role.BITS:
            return f"const unsigned {name} = {call});", f"{name} >> i & 1"
        return f"Values {name}; {call}, {name});", f"{name}[i]"

    def _method(self, number: int) -> str:
        buffer = self.spec.buffers[number]
        if buffer.role in (Role.BITS, Role.BITS_OUTPUT):
            return "bits"
        if buffer.role in (Role.INPUT, Role.OUTPUT):
            return f"elements<{type_and_map(self.spec.buffers, number)}>"
        return f"position<{type_of(buffer.dtype)}, {self.spec.elements(number)}, {buffer.runs}>"

    def _kind(self, number: int) -> str:
        return "bool" if self.nodes[number].is_bool else "Real"

    def _name(self, number: int) -> str:
        name = self.shared.get(number, f"v{number}")
        return f"({name} != 0.0f)" if number in self.shared and self.nodes[number].is_bool else name
