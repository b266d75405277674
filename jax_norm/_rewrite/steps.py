"""What a region makes of one equation, which is then one of its *steps*."""

import enum
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_norm._ops import marker
from jax_norm._ops.row import any_factor
from jax_norm._ops.row import ops as rows
from jax_norm._ops.row.request import first_of_last_axes
from jax_norm._primitive.kernel import is_symbolic
from jax_norm._region import from_jaxpr, rounding
from jax_norm._region.backward import has_backward
from jax_norm._region.from_jaxpr import FLOATS
from jax_norm._region.program import Program
from jax_norm._rewrite import slabs
from jax_norm._rewrite.graph import Graph

Shape = tuple[int, ...]

# The row norms, and whether each subtracts the mean.
CENTERED = {
    marker.op_of(rows.layer_norm): True,
    marker.op_of(rows.add_layer_norm): True,
    marker.op_of(rows.rms_norm): False,
    marker.op_of(rows.add_rms_norm): False,
    **{op: centered for centered, op in any_factor.OPS.items()},
}


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()
    RESHAPE = enum.auto()
    COLUMNS = enum.auto()  # It takes a row apart, or puts one together, as RoPE does.
    MAXIMUM = enum.auto()
    NORM = enum.auto()  # A layer or RMS norm.
    SLAB_NORM = enum.auto()


class Step(NamedTuple):
    kind: Kind
    program: Program | None = None  # For an element-wise step, without its roundings.
    marked: Program | None = None  # The same with them. See _region/rounding.py.

    def only_op(self) -> str | None:
        """The op of a step that is a single node on its inputs."""
        nodes = [n for n in self.program.nodes if n.op != "operand"] if self.program else []
        return nodes[0].op if len(nodes) == 1 else None


_KINDS = {
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim"), Kind.RESHAPE),
    **dict.fromkeys(("slice", "split", "concatenate", "stack"), Kind.COLUMNS),
    "reduce_max": Kind.MAXIMUM,
}

_steps: weakref.WeakKeyDictionary[Graph, dict[JaxprEqn, Step | None]] = weakref.WeakKeyDictionary()


def step_of(graph: Graph, eqn: JaxprEqn) -> Step | None:
    """None, if no region can hold the equation."""
    known = _steps.setdefault(graph, {})
    if eqn not in known:
        known[eqn] = _step_of(eqn)
    return known[eqn]


def _step_of(eqn: JaxprEqn) -> Step | None:
    if from_jaxpr.is_offloaded(eqn):
        return None
    if eqn.primitive is marker.primitive:
        is_row = eqn.params["norm"].op in CENTERED
        return Step(Kind.NORM if is_row else Kind.SLAB_NORM) if _has_program(eqn) else None
    kind = _KINDS.get(eqn.primitive.name)
    if kind is None:
        marked = from_jaxpr.program_of(eqn)
        program = marked and rounding.settled(marked, decides=False)
        return (
            Step(Kind.ELEMENTWISE, program, marked) if program and has_backward(program) else None
        )
    if kind == Kind.RESHAPE:
        keeps_order = len(eqn.invars) == 1 and (
            eqn.primitive.name != "reshape" or eqn.params["dimensions"] is None
        )
        return Step(kind) if keeps_order and size(eqn.invars[0]) == size(eqn.outvars[0]) else None
    return Step(kind)


def _has_program(eqn: JaxprEqn) -> bool:
    norm = eqn.params["norm"]
    if (
        norm.op not in (*CENTERED, *slabs.NORMS)
        or norm.obstacle
        or norm.channels_to
        or norm.results[0] != 0
    ):
        return False
    if norm.op in slabs.BATCH_NORMS and norm.maps and split_axes(eqn.outvars[0]):
        return False  # Its moments would have to be sharded too.
    has_dropout = "dropout_key" in norm.operands
    return not is_symbolic(shape(eqn.outvars[0])) and size(eqn.outvars[0]) > 0 and not has_dropout


def shape(var: Any) -> Shape:
    return var.aval.shape


def size(var: Any) -> int:
    return math.prod(var.aval.shape)


def dtype(var: Any) -> Any:
    return var.aval.dtype


def split_axes(var: Any) -> dict[int, Any]:
    """The Explicit mesh axes that split each of its axes."""
    return {axis: names for axis, names in enumerate(var.aval.sharding.spec) if names}


def have_one_type(a: Any, b: Any) -> bool:
    """A sharding constraint adds its mesh to a type, which alone makes no difference."""

    def parts(var: Any) -> tuple[Any, ...]:
        own, split = var.aval, split_axes(var)
        return own.shape, own.dtype, own.weak_type, split, own.manual_axis_type, own.memory_space

    return parts(a) == parts(b)


def normalized_axes(eqn: JaxprEqn) -> tuple[Shape, Shape]:
    """A row norm's shape of x as its function sees it, inside any vmap, and its axes in that."""
    norm = eqn.params["norm"]
    own = shape(eqn.outvars[0])[len(norm.maps) :]
    axis = -1 if norm.option("axis") is None else norm.option("axis")
    return own, tuple(sorted(int(a) % len(own) for a in np.ravel(axis)))


def rows_shape(eqn: JaxprEqn) -> Shape:
    """The shape of a norm's y. A row norm's normalized axes count as one."""
    if eqn.params["norm"].op not in CENTERED:
        return shape(eqn.outvars[0])
    whole, first = shape(eqn.outvars[0]), first_of_last_axes(*normalized_axes(eqn))
    assert first is not None
    first += len(eqn.params["norm"].maps)
    return (*whole[:first], math.prod(whole[first:]))


def input_axes(eqn: JaxprEqn, index: int) -> Sequence[int]:
    """For each axis of one of a step's inputs, the axis of the step's output that it lies along."""
    rank, own_rank = len(shape(eqn.outvars[0])), len(shape(eqn.invars[index]))
    if eqn.primitive is not marker.primitive:
        return range(rank - own_rank, rank)
    norm = eqn.params["norm"]
    name = norm.operands[index]
    mapped = [i for i, names in enumerate(reversed(norm.maps)) if name in names]
    own_rank -= len(mapped)
    if name == "mask" or own_rank == rank - len(norm.maps):
        return [*mapped, *range(rank - own_rank, rank)]
    if norm.op in slabs.NORMS:
        return [*mapped, *slabs.parameter_axes(eqn, own_rank)]
    _, axes = normalized_axes(eqn)
    if own_rank > len(axes):
        return [*mapped, *range(rank - own_rank, rank)]
    return [*mapped, *(len(norm.maps) + axis for axis in axes[len(axes) - own_rank :])]


def behind(graph: Graph, var: Any, axes: Sequence[int], target: Shape) -> tuple[Any, Shape]:
    """The array that an input was broadcast from, and its shape with the target's rank.

    `axes` says where the input lies in the target. A smaller array's casts are passed over too,
    and `roundings_between` lists those that its reader must repeat.
    """
    while (eqn := graph.producer(var)) is not None and len(eqn.invars) == 1:
        (source,), name = eqn.invars, eqn.primitive.name
        is_small = size(source) < math.prod(target) or not shape(source)
        if name == "broadcast_in_dim" and is_small:
            axes = [axes[axis] for axis in eqn.params["broadcast_dimensions"]]
        elif (
            name != "convert_element_type"
            or not is_small
            or dtype(var) not in FLOATS
            or (dtype(source) not in FLOATS and not is_constant(source))
        ):
            break
        var = source
    sizes = dict(zip(axes, shape(var), strict=True))
    return var, tuple(sizes.get(axis, 1) for axis in range(len(target)))


def roundings_between(graph: Graph, source: Any, var: Any) -> list[np.dtype]:
    """Returns the dtypes that `source` is rounded to in turn, where it is `behind` var."""
    dtypes: list[np.dtype] = []
    while var is not source:
        eqn: Any = graph.producer(var)
        if dtype(var) not in (dtype(eqn.invars[0]), np.float32):
            dtypes.insert(0, dtype(var))
        var = eqn.invars[0]
    return dtypes


def source_of(graph: Graph, eqn: JaxprEqn, index: int) -> tuple[Any, Shape]:
    """`behind`, for one of a step's inputs."""
    return behind(graph, eqn.invars[index], input_axes(eqn, index), shape(eqn.outvars[0]))


def is_constant(var: Any) -> bool:
    return isinstance(var, Literal) and not shape(var)


def regroup(view: Shape, source: Shape, target: Shape) -> tuple[Shape, Shape] | None:
    """How an array that broadcasts to `source` follows a reshape of that to `target`.

    Returns the shape that it must first be broadcast to, and its new shape. Returns None if it
    would have to grow to the whole size.
    """
    filled, new = list(view), [1] * len(target)
    i = j = 0
    while i < len(source) and j < len(target):
        # The shortest runs of axes, from i and from j, that have the same size.
        end, own_end = i + 1, j + 1
        while math.prod(source[i:end]) != math.prod(target[j:own_end]):
            is_less = math.prod(source[i:end]) < math.prod(target[j:own_end])
            end, own_end = end + is_less, own_end + (not is_less)
        if math.prod(view[i:end]) > 1:
            filled[i:end], new[j:own_end] = source[i:end], target[j:own_end]
        i, j = end, own_end
    has_grown_whole = math.prod(view) < math.prod(filled) == math.prod(source)
    return None if has_grown_whole else (tuple(filled), tuple(new))


def label(eqn: JaxprEqn) -> str:
    """What `explain` calls an element-wise step."""
    if eqn.primitive.name == "convert_element_type":
        return "cast"
    inner = from_jaxpr.inner_jaxprs(eqn)
    return (inner[0].debug_info.func_name if inner else eqn.primitive.name).strip("_")
