"""Prints a generated kernel's work on one row: the body of its Op's `process`.

Node 7 is the variable v7, or v7_0 and v7_1 in a loop over pairs. If later phases need it, it is
also stored in the array a7.
"""

from collections.abc import Iterator

from jax_norm._backends.codegen.buffers import Role
from jax_norm._backends.codegen.expressions import expression, literal, type_of, unrounded
from jax_norm._backends.codegen.maps import type_and_map
from jax_norm._backends.row.schedule import Exchange, ExchangeKind, Phase
from jax_norm._backends.row.spec import RowSpec
from jax_norm._region.dropout import SEEDS, Dropout
from jax_norm._region.program import Span
from jax_norm._region.softmax import exponential_in

_Lines = tuple[list[str], list[str], list[str]]  # Before, in and after a phase's loop.

# The lines that make a thread's part, and the method that merges all parts.
_ExchangeCode = tuple[_Lines, str]


def process_lines(spec: RowSpec, phases: list[Phase]) -> Iterator[str]:
    return _Process(spec).lines(phases)


def before_words(spec: RowSpec) -> list[str]:
    """Returns the lines that must come before a row's words are read or overwritten."""
    return ["__syncwarp();"] if spec.with_role(Role.WORD) else []


class _Process:
    """Prints the work on one row."""

    def __init__(self, spec: RowSpec) -> None:
        self.spec, self.nodes = spec, spec.program.nodes
        self.results = dict(spec.program.results)
        self.exchanges = 0
        self.kept: frozenset[int] = frozenset()
        # The index of each element that one step of a loop works on.
        self.steps, self.elements = spec.elements, ["i"]
        if pairing := spec.program.pairing:
            self.steps //= 2
            self.elements = (
                ["2 * i", "2 * i + 1"] if pairing.interleaved else ["i", f"i + {self.steps}"]
            )

    def lines(self, phases: list[Phase]) -> Iterator[str]:
        yield from before_words(self.spec)
        arrays = sorted(set().union(*(phase.kept for phase in phases)))
        yield from (f"Values a{number};" for number in arrays)
        for phase in phases:
            yield from self._phase(phase)
            self.kept = phase.kept

    def _phase(self, phase: Phase) -> Iterator[str]:
        for number in phase.nodes:
            if self.nodes[number].span <= Span.ROW:
                yield self._define(number, 0)
        first = self.exchanges
        exchanges = dict(enumerate(phase.exchanges, first))
        self.exchanges += len(exchanges)
        yield from (f"Real2 total{index};" for index in exchanges)

        before: list[str] = []
        inside: list[str] = []
        after: list[str] = []
        for number in phase.nodes:
            node = self.nodes[number]
            if node.span > Span.ROW:
                before += [self._read(number)] if node.op == "operand" else []
                if self._divides_once(number):
                    may_be_tiny = literal(self._may_be_subnormal(node.args[1]))
                    before.append(
                        f"const SharedDivisor<{may_be_tiny}> divisor{number}(v{node.args[1]});"
                    )
                if isinstance(node.param, Dropout):
                    before.append(self._draw_mask(number, node.param))
                sides = range(len(self.elements) if node.span == Span.ELEMENT else 1)
                inside += [self._define(number, side) for side in sides]
        for number in sorted(phase.kept - self.kept):
            inside += self._each(f"a{number}[{{i}}] = {{v}};", number)
        uses = [self._write(name) for name in phase.results]
        uses += [self._reduce(index, exchange) for index, exchange in exchanges.items()]
        for start, step, end in uses:
            before, inside, after = before + start, inside + step, after + end
        loop = ["#pragma unroll", f"for (int i = 0; i < {self.steps}; ++i) {{", *inside, "}"]
        if labels := [self._label_of(n) for n in phase.nodes if self._label_of(n) is not None]:
            near = " || ".join(f"is_near(row, v{label})" for label in labels)
            loop = [
                *(f"if ({near}) {{", "constexpr bool kNear = true;", *loop),
                *("} else {", "constexpr bool kNear = false;", *loop, "}"),
            ]
        yield from ["{", *before, *(loop if inside else []), *after, "}"]

        for index, exchange in exchanges.items():
            # A single sum or maximum is in y, as is a variance.
            for i, number in enumerate(reversed(exchange.nodes)):
                is_x = (
                    self.nodes[number].op == "mean"
                    if exchange.kind == ExchangeKind.MOMENTS
                    else i == 1
                )
                yield f"const Real v{number} = total{index}.{'x' if is_x else 'y'};"

    def _name(self, number: int, side: int) -> str:
        node = self.nodes[number]
        if number in self.kept:
            element = f"a{number}[{self.elements[side]}]"
            return f"({element} != 0.0f)" if node.is_bool else element
        has_sides = node.span == Span.ELEMENT and len(self.elements) > 1
        return f"v{number}_{side}" if has_sides else f"v{number}"

    def _divides_once(self, number: int) -> bool:
        """Returns whether the node divides every element of a row by the same value."""
        node = self.nodes[number]
        return node.op == "div" and self.nodes[node.args[1]].span <= Span.ROW < node.span

    def _may_be_subnormal(self, number: int) -> bool:
        """Returns False for a sum of fast exponentials, each of which is 0 or normal."""
        node = self.nodes[number]
        power = exponential_in(self.nodes, node.args[0]) if node.op == "row_sum" else None
        return not (power and power.coarse)

    def _label_of(self, number: int) -> int | None:
        """Returns the label, if the node tests for one in a row that spans several blocks.

        Few of those blocks have the label. The others run a copy of the loop without the test.
        """
        node = self.nodes[number]
        if node.op != "eq" or self.spec.one_block:
            return None
        label, column = sorted(node.args, key=lambda arg: self.nodes[arg].span)
        is_test = self.nodes[column].op == "column" and self.nodes[label].span <= Span.ROW
        return label if is_test else None

    def _draw_mask(self, number: int, dropout: Dropout) -> str:
        low, high = self.nodes[number].args
        args = f"row, {dropout.branch}, {{v{low}, v{high}}}, {dropout.threshold}u"
        return f"const row::Flags kept{number} = kept_by_dropout({args});"

    def _each(self, statement: str, number: int) -> list[str]:
        """Repeats a statement for each element of a step, with its index {i} and its value {v}."""
        sides = enumerate(self.elements)
        return [statement.format(i=i, v=self._name(number, side)) for side, i in sides]

    def _read(self, operand: int) -> str:
        number = self.spec.number_of(self.nodes[operand].param)
        buffer, slot = self.spec.buffers[number], self.spec.slots.get(number)
        call = {
            Role.INPUT: f"read_elements<{type_of(buffer.dtype)}>(row, {slot}",
            Role.TABLE: f"read_table({slot}",
            Role.POSITION: f"read_position<{type_of(buffer.dtype)}, {buffer.runs}>(row, {number}",
        }[buffer.role]
        if buffer.turned:
            call = f"tile.read<{type_of(buffer.dtype)}>(layer, {slot}"
        return f"Values in{operand}; {call}, in{operand});"

    def _define(self, number: int, side: int) -> str:
        node = self.nodes[number]
        kind = "bool" if node.is_bool else "uint32_t" if node.param in SEEDS else "Real"
        return f"const {kind} {self._name(number, side)} = {self._expression(number, side)};"

    def _expression(self, number: int, side: int) -> str:
        node, element = self.nodes[number], self.elements[side]
        args = [self._name(arg, side) for arg in node.args]
        match node.op:
            case "operand" if node.span == Span.ROW:
                buffer = self.spec.number_of(node.param)
                kind = type_of(self.spec.buffers[buffer].dtype)
                return f"read_word<{kind}>(row, {self.spec.slots[buffer]})"
            case "operand":
                return f"in{number}[{element}]"
            case "narrow" if number in self.spec.table_roundings.values():
                return args[0]
            case "part":
                return self._name(node.args[0], int(node.param == 1))
            case "whole" if self.spec.pairs_all:
                return args[side]
            case "whole":
                return f"is_paired(row, {element}) ? {args[side]} : {args[2]}"
            case "div" if self._divides_once(number):
                return f"divisor{number}.quotient({args[0]})"
            case "eq" if self._label_of(number) is not None:
                return f"kNear && {expression(node, args, self.spec.arithmetic)}"
            case "sub" if self.nodes[node.args[1]].span == Span.ROW < node.span:
                # Fused with a product before it, a large value would differ from its own maximum.
                return f"difference({args[0]}, {args[1]})"
            case "is_kept":
                return f"kept{number} >> {element} & 1"
            case "column":
                return f"column(row, {element})"
        return expression(node, args, self.spec.arithmetic)

    def _write(self, name: str) -> _Lines:
        """Returns the lines that write a result."""
        number, value = self.spec.number_of(name), self.results[name]
        buffer, slot = self.spec.buffers[number], self.spec.slots.get(number)
        if buffer.role == Role.WORD_OUTPUT:
            return [], [], [f"write_word(row, {number}, v{value});"]
        if buffer.role == Role.SUM and slot is not None and slot >= self.spec.shared_sums:
            return [], self._each(f"if (row.exists) sum{number}[{{i}}] += {{v}};", value), []
        if value not in self.kept:
            value = unrounded(self.nodes, value, buffer.dtype)
        how = type_and_map(self.spec.buffers, number)
        store = f"write_elements<{how}>(row, {number}, out{number});"
        if buffer.turned:
            store = f"tile.stage<{type_of(buffer.dtype)}>(layer, {slot}, out{number});"
        if buffer.role == Role.SUM:
            store = f"if (row.exists) add_to_sum({number}, {slot}, out{number});"
        return [f"Values out{number};"], self._each(f"out{number}[{{i}}] = {{v}};", value), [store]

    def _reduce(self, index: int, exchange: Exchange) -> _Lines:
        """Returns the lines that make an exchange."""
        part, args = f"part{index}", [self.nodes[number].args[0] for number in exchange.nodes]
        (start, step, end), method = _EXCHANGE_CODE[exchange.kind](self, part, args)
        stops = f"stops_at({index})" + " || never()" * bool(self.spec.with_role(Role.SUM))
        end += [f"total{index} = {method}(row, {index}, {part});", f"if ({stops}) return;"]
        return start, step, end

    def _sums(self, part: str, args: list[int]) -> _ExchangeCode:
        start, step, end = [f"Real2 {part} = {{}};"], [], []
        for field, arg in zip("yx", reversed(args), strict=False):
            if exponential_in(self.nodes, arg) is None:
                step += self._each(f"if (row.fragment.has({{i}})) {part}.{field} += {{v}};", arg)
            else:  # One of these may dwarf the others, and each addition after it would round.
                start.append(f"Values {part}{field};")
                step += self._each(f"{part}{field}[{{i}}] = {{v}};", arg)
                end.append(f"{part}.{field} = row.fragment.sum_as_tree({part}{field});")
        return (start, step, end), f"reduce<{'Sums' if len(args) == 2 else 'SumOfY'}>"

    def _moments(self, part: str, args: list[int]) -> _ExchangeCode:
        name = self.nodes[args[0]].param if self.nodes[args[0]].op == "operand" else None
        is_input = name and self.spec.buffers[self.spec.number_of(name)].role == Role.INPUT
        value = "{v}" if is_input else "row.fragment.has({i}) ? {v} : 0.0f"
        return (
            [f"Values {part};"],
            self._each(f"{part}[{{i}}] = {value};", args[0]),
            [],
        ), "moments"

    def _max(self, part: str, args: list[int]) -> _ExchangeCode:
        update = f"if (row.fragment.has({{i}})) {part}.y = maximum({part}.y, {{v}});"
        start = f"Real2 {part} = {{0.0f, MaxOfY::lowest()}};"
        return ([start], self._each(update, args[0]), []), "reduce<MaxOfY>"


# Each takes the name for a thread's part of the exchange, and the nodes that it reduces.
_EXCHANGE_CODE = {
    ExchangeKind.SUMS: _Process._sums,
    ExchangeKind.MOMENTS: _Process._moments,
    ExchangeKind.MAX: _Process._max,
}
