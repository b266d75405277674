"""The description of a region: a list of nodes, each of which computes one value.

All arithmetic has one dtype, float32 or float64, and shapes play no part. So equal layers have
equal programs, which lets them share every cached trace and kernel.

A *row* is what one reduction runs over. For layer norm, RMS norm and softmax, those are the
normalized axes. For batch, group and instance norm, they are the positions of one channel.
"""

import dataclasses
import enum
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from jax_norm._region.arrays import FLOAT64
from jax_norm._region.pairs import Pairing
from jax_norm._region.reductions import REDUCTIONS


class Span(enum.IntEnum):
    """How many different values a node has in one row."""

    CONSTANT = 0  # The same in every row.
    ROW = 1
    PAIR = 2  # One for each pair of columns. See `Pairing`.
    ELEMENT = 3


class Node(NamedTuple):
    """One operation on earlier nodes, which `args` numbers.

    `op` is the name of a primitive in `elementwise.TABLE`, or one of these:

    | op | param | value |
    | --- | --- | --- |
    | operand | its name | an array from outside |
    | constant | a float64's bits, or a bool | that number |
    | inverse_width | | 1 / the number of columns |
    | column | | the element's index in its row |
    | narrow | a dtype's name | the argument, rounded to that dtype |
    | may_round | a dtype's name | the argument, which its author rounded. See rounding.py. |
    | widen | | the argument. It records a cast that loses nothing. |
    | custom | a `Custom` | a function with a derivative rule of its own |
    | row_sum, row_max | | that reduction of the argument over the row |
    | mean, variance | | the same. A mask and its `count` may follow the argument. |
    | count | | for a value and a mask, the number of columns that the mask selects |
    | pooled_mean, pooled_variance | | from a row's mean and variance, that of its pool |
    | pooled_count | | from a row's mean, variance and count, its pool's count |
    | pooled_sum | | the sum of the argument over the pool |
    | inverse_pool | | 1 / the number of rows in a pool |
    | part | 0 or 1 | that part of the row, under the move of the program's `Pairing` |
    | whole | | the third argument, with the first two in the place of those parts |
    | is_kept | a `Dropout` | from the two words of the row's seed, whether the element stays |

    A *pool* is the rows that share their statistics, such as a group's channels. Under a mask,
    `pooled_mean` and `pooled_variance` also take the count and the pooled count.
    """

    op: str
    args: tuple[int, ...] = ()
    param: Hashable = None
    span: Span = Span.CONSTANT
    is_bool: bool = False
    coarse: bool = False  # Its author computed it in bfloat16, so an approximation is exact enough.


POOLS = ("pooled_mean", "pooled_variance", "pooled_count", "pooled_sum")
_SPANS = {
    **dict.fromkeys([*REDUCTIONS, *POOLS], Span.ROW),
    "part": Span.PAIR,
    **dict.fromkeys(("whole", "is_kept", "column"), Span.ELEMENT),
}


@dataclasses.dataclass(frozen=True)
class Program:
    nodes: tuple[Node, ...]
    results: tuple[tuple[str, int], ...]  # Each result's name and node.
    pairing: Pairing | None = None

    @property
    def operands(self) -> dict[str, int]:
        return {str(node.param): i for i, node in enumerate(self.nodes) if node.op == "operand"}

    def exact(self) -> "Program":
        """Returns the program with no node marked coarse, which is the same for every dtype."""
        return dataclasses.replace(self, nodes=tuple(n._replace(coarse=False) for n in self.nodes))

    def only(self, names: Iterable[str]) -> "Program":
        """Returns the program that computes just those results."""
        results = dict(self.results)
        return self.with_results({name: results[name] for name in names})

    def with_results(
        self, results: Mapping[str, int], known: Mapping[int, str] | None = None
    ) -> "Program":
        """Returns the program whose results are these nodes. `known` ones become operands."""
        nodes = list(self.nodes)
        for number, name in (known or {}).items():
            nodes[number] = Node("operand", (), name, nodes[number].span, nodes[number].is_bool)
        return _prune(nodes, results, self.pairing)

    def renamed(self, names: Mapping[str, str]) -> "Program":
        """Returns the program with new names for some of its operands and results."""
        nodes = tuple(
            node._replace(param=names.get(str(node.param), node.param))
            if node.op == "operand"
            else node
            for node in self.nodes
        )
        results = tuple((names.get(name, name), number) for name, number in self.results)
        return Program(nodes, results, self.pairing)

    def nodes_with_op(self, *ops: str) -> list[int]:
        return [number for number, node in enumerate(self.nodes) if node.op in ops]

    def following(self, sources: Iterable[int]) -> set[int]:
        """Returns those nodes, and all that depend on them."""
        found = set(sources)
        for number, node in enumerate(self.nodes):
            if found.intersection(node.args):
                found.add(number)
        return found


@dataclasses.dataclass(frozen=True)
class Custom:
    """One result of a `jax.custom_jvp` function, which `index` numbers.

    `value` has the operands "0", "1", ... and the results "y0", "y1", ... `rule` also has the
    operands' tangents "t0", "t1", ... and the results', "dy0", "dy1", ... Inside a rule, a `Custom`
    without one is the function itself.
    """

    value: Program
    rule: Program | None
    index: int = 0


class Builder:
    """Makes a program. Each method returns a node's number, and equal nodes are made only once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def operand(self, name: str, span: Span = Span.ELEMENT, is_bool: bool = False) -> int:
        return self.add(Node("operand", (), name, span, is_bool))

    def constant(self, value: Any, dtype: np.dtype = FLOAT64) -> int:
        """Adds a bool, or a number as that dtype has it. The arithmetic may round it further."""
        if np.asarray(value).dtype == bool:
            return self.add(Node("constant", (), bool(value), is_bool=True))
        with np.errstate(over="ignore"):  # Bits, unlike floats, tell -0 from 0 and equal a NaN.
            return self.add(
                Node("constant", (), int(np.float64(dtype.type(value)).view(np.uint64)))
            )

    def apply(
        self, op: str, *args: int, param: Any = None, is_bool: bool = False, coarse: bool = False
    ) -> int:
        first = self.nodes[args[0]] if args else None
        if first and first.op == "whole" and op == "part":
            return first.args[param]
        if op == "sub" and self.nodes[args[1]] == Node("constant", (), 0):  # Those are 0.0's bits.
            return args[0]
        if first and (first.op, first.param) == (op, param) and op == "narrow":
            return args[0]
        if first and first.op == "constant" and op == "narrow":
            with np.errstate(over="ignore"):
                return self.constant(value_of(first).astype(param))
        span = _SPANS.get(op, max((self.nodes[arg].span for arg in args), default=Span.CONSTANT))
        args = tuple(sorted(args)) if op in ("add", "mul") else args
        return self.add(Node(op, args, param, span, is_bool, coarse))

    def as_number(self, flag: int) -> int:
        """Adds a bool as 0 or 1."""
        return self.apply("select_n", flag, self.constant(0), self.constant(1))

    def copy(self, node: Node, args: Sequence[int], coarse: bool = False) -> int:
        """Adds a node of another program, on other arguments."""
        if not node.args:
            return self.add(node)
        coarse |= node.coarse
        return self.apply(node.op, *args, param=node.param, is_bool=node.is_bool, coarse=coarse)

    def inline(
        self,
        program: Program,
        operands: Mapping[str, int],
        coarse: bool = False,
        keep_rules: bool = True,
    ) -> dict[str, int]:
        """Adds a program's nodes, and returns its results. Operands that are not given stay such.

        Without `keep_rules`, each custom function becomes the nodes of its value.
        """
        new: list[int] = []
        for node in program.nodes:
            args = [new[arg] for arg in node.args]
            if node.op == "operand" and node.param in operands:
                new.append(operands[str(node.param)])
            elif isinstance(node.param, Custom) and not keep_rules:
                values = self.inline(node.param.value, numbered(args), coarse | node.coarse)
                new.append(values[f"y{node.param.index}"])
            else:
                new.append(self.copy(node, args, coarse))
        return {name: new[number] for name, number in program.results}

    def finish(self, results: Mapping[str, int], pairing: Pairing | None = None) -> Program:
        return _prune(self.nodes, results, pairing)


def numbered(values: Iterable[Any], prefix: str = "") -> dict[str, Any]:
    """Names arguments "0", "1", and so on."""
    return {f"{prefix}{i}": value for i, value in enumerate(values)}


def value_of(constant: Node) -> np.bool_ | np.float64:
    bits = np.uint64(cast(int, constant.param))
    return np.bool_(bits) if constant.is_bool else bits.view(np.float64)


def needed_for(
    nodes: Sequence[Node], results: Iterable[int], known: Iterable[int] = ()
) -> set[int]:
    """Returns the nodes that the results depend on, not looking behind those that are `known`."""
    needed, known, pending = set(), set(known), list(results)
    while pending:
        if (number := pending.pop()) not in needed:
            needed.add(number)
            pending.extend(() if number in known else nodes[number].args)
    return needed


def without_rules(program: Program) -> Program:
    """Returns the program with each custom function inlined, for one that is only evaluated."""
    builder = Builder()
    return builder.finish(builder.inline(program, {}, keep_rules=False), program.pairing)


def _prune(nodes: Sequence[Node], results: Mapping[str, int], pairing: Pairing | None) -> Program:
    new = {old: i for i, old in enumerate(sorted(needed_for(nodes, results.values())))}
    kept = tuple(nodes)
    if len(new) < len(nodes):
        kept = tuple(nodes[n]._replace(args=tuple(new[a] for a in nodes[n].args)) for n in new)
    has_pairs = any(node.op in ("part", "whole") for node in kept)
    named = tuple((name, new[number]) for name, number in results.items())
    return Program(kept, named, pairing if has_pairs else None)
