"""What a region makes of one equation, which is then one of its *steps*."""

import enum
import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_norm._primitive import marker
from jax_norm._region import from_jaxpr, rounding
from jax_norm._region.arrays import FLOAT32, FLOAT64, Shape, is_symbolic
from jax_norm._region.backward import has_backward
from jax_norm._region.from_jaxpr import COMPUTED, FLOATS
from jax_norm._region.geometry import Rows, merged_shape
from jax_norm._region.program import Program
from jax_norm._region.region import Placement, Region
from jax_norm._rewrite.graph import Graph


class StepKind(enum.Enum):
    ELEMENTWISE = enum.auto()
    RESHAPE = enum.auto()
    COLUMNS = enum.auto()  # It takes a row apart, or puts one together, as RoPE does.
    MAXIMUM = enum.auto()
    NORM = enum.auto()  # A layer or RMS norm.
    SLAB_NORM = enum.auto()


class Step(NamedTuple):
    kind: StepKind
    program: Program | None = None  # For an element-wise step, without its roundings.
    marked: Program | None = None  # The same with them. See _region/rounding.py.
    arithmetic: np.dtype | None = None  # That of the regions which can hold it, if not all can.

    def suits(self, arithmetic: np.dtype) -> bool:
        return self.arithmetic is None or self.arithmetic == arithmetic

    def only_op(self) -> str | None:
        """Returns the op of a step that is a single node on its inputs, and otherwise None."""
        nodes = [n for n in self.program.nodes if n.op != "operand"] if self.program else []
        return nodes[0].op if len(nodes) == 1 else None


_KINDS = {
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim"), StepKind.RESHAPE),
    **dict.fromkeys(("slice", "split", "concatenate", "stack"), StepKind.COLUMNS),
    "reduce_max": StepKind.MAXIMUM,
}

_steps: weakref.WeakKeyDictionary[Graph, dict[JaxprEqn, Step | None]] = weakref.WeakKeyDictionary()


def step_of(graph: Graph, eqn: JaxprEqn) -> Step | None:
    """Returns the equation as a step, or None if no region can hold it."""
    known = _steps.setdefault(graph, {})
    if eqn not in known:
        known[eqn] = _step_of(eqn)
    return known[eqn]


def is_reshape(graph: Graph, eqn: JaxprEqn) -> bool:
    return _KINDS.get(eqn.primitive.name) == StepKind.RESHAPE and step_of(graph, eqn) is not None


def _step_of(eqn: JaxprEqn) -> Step | None:
    if from_jaxpr.is_offloaded(eqn):
        return None
    if region := marker.region_of(eqn):
        kind = StepKind.NORM if isinstance(region.geometry, Rows) else StepKind.SLAB_NORM
        return Step(kind, arithmetic=region.computation.arithmetic) if _can_grow(region) else None
    return _ordinary_step(eqn)


def _ordinary_step(eqn: JaxprEqn) -> Step | None:
    kind = _KINDS.get(eqn.primitive.name)
    if kind is None:
        marked = from_jaxpr.program_of(eqn)
        return None if marked is None else _elementwise_step(marked, from_jaxpr.arithmetic_of(eqn))
    if kind == StepKind.RESHAPE:
        keeps_order = len(eqn.invars) == 1 and (
            eqn.primitive.name != "reshape" or eqn.params["dimensions"] is None
        )
        return Step(kind) if keeps_order and size(eqn.invars[0]) == size(eqn.outvars[0]) else None
    return Step(kind)


@functools.lru_cache(maxsize=1024)
def _elementwise_step(marked: Program, arithmetic: np.dtype | None) -> Step | None:
    program = rounding.settled(marked, decides=False)
    return (
        Step(StepKind.ELEMENTWISE, program, marked, arithmetic) if has_backward(program) else None
    )


def _can_grow(region: Region) -> bool:
    """Returns whether a marker's region can become part of a larger one."""
    geometry, shape = region.geometry, region.shape
    gives_y_first = region.gives_output and not region.results[0].is_moment
    if region.reason or region.is_softmax or not gives_y_first or is_symbolic(shape) or 0 in shape:
        return False
    is_simple = len(region.labels) == 1 and not (isinstance(geometry, Rows) and geometry.is_moved)
    is_simple &= all(placement == Placement.of(placement.shape) for _, placement in region.operands)
    return is_simple and all(
        r.is_moment or (r.shape, r.max_axes) == (shape, None) for r in region.results
    )


def shape(var: Any) -> Shape:
    return var.aval.shape


def size(var: Any) -> int:
    return math.prod(var.aval.shape)


def dtype(var: Any) -> Any:
    return var.aval.dtype


def is_weak(var: Any) -> bool:
    return var.aval.weak_type


def split_axes(var: Any) -> dict[int, Any]:
    """Returns the Explicit mesh axes that split each of its axes."""
    return {axis: names for axis, names in enumerate(var.aval.sharding.spec) if names}


def varies_alike(a: Any, b: Any) -> bool:
    """Returns whether the two vary over the same axes of a shard_map."""
    return a.aval.manual_axis_type == b.aval.manual_axis_type


def have_one_type(a: Any, b: Any) -> bool:
    """Returns whether the types are equal, apart from the mesh that a sharding constraint adds."""

    def parts(var: Any) -> tuple[Any, ...]:
        t, split = var.aval, split_axes(var)
        return t.shape, t.dtype, t.weak_type, split, t.manual_axis_type, t.memory_space

    return parts(a) == parts(b)


def rows_shape(region: Region) -> Shape:
    """Returns the shape that a norm has among its neighbours. A row's axes count as one."""
    geometry, shape = region.geometry, region.shape
    return merged_shape(geometry, shape, shape) if isinstance(geometry, Rows) else shape


def shape_of_step(eqn: JaxprEqn) -> Shape:
    """Returns the shape that a step's inputs broadcast to."""
    region = marker.region_of(eqn)
    return region.shape if region else shape(eqn.outvars[0])


def _input_axes(eqn: JaxprEqn, index: int) -> Sequence[int | None]:
    """Returns the axis of the step's output for each axis of an input, or None if any does."""
    sizes, rank = shape(eqn.invars[index]), len(shape_of_step(eqn))
    if eqn.primitive.name == "broadcast_in_dim":
        return eqn.params["broadcast_dimensions"]
    if (region := marker.region_of(eqn)) is None:
        return range(rank - len(sizes), rank)
    places = (axis for axis, n in enumerate(region.operands[index][1].shape) if n != 1)
    return [None if n == 1 else next(places) for n in sizes]


def view_of(eqn: JaxprEqn, index: int) -> Shape:
    """Returns the shape of one of a step's inputs, with the step's rank."""
    sizes = dict(zip(_input_axes(eqn, index), shape(eqn.invars[index]), strict=True))
    return tuple(sizes.get(axis, 1) for axis in range(len(shape_of_step(eqn))))


def strip_broadcasts(
    graph: Graph, var: Any, axes: Sequence[int | None], target: Shape
) -> tuple[Any, Shape]:
    """Returns the array that an input was broadcast from, and its shape with the target's rank.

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
            or (dtype(source) not in (*COMPUTED[FLOAT32], dtype(var)) and not is_constant(source))
        ):
            break
        var = source
    sizes = dict(zip(axes, shape(var), strict=True))
    return var, tuple(sizes.get(axis, 1) for axis in range(len(target)))


def roundings_between(graph: Graph, source: Any, var: Any) -> list[np.dtype]:
    """Returns the dtypes that `source` is rounded to in turn, on its way to var."""
    dtypes: list[np.dtype] = []
    while var is not source:
        eqn = graph.producer(var)
        assert eqn is not None
        if dtype(var) not in (dtype(eqn.invars[0]), FLOAT64):
            dtypes.insert(0, dtype(var))
        var = eqn.invars[0]
    return dtypes


def source_of(graph: Graph, eqn: JaxprEqn, index: int) -> tuple[Any, Shape]:
    """Returns `strip_broadcasts` of one of a step's inputs."""
    return strip_broadcasts(graph, eqn.invars[index], _input_axes(eqn, index), shape_of_step(eqn))


def is_constant(var: Any) -> bool:
    return isinstance(var, Literal) and not shape(var)


def value_of_constant(literal: Any) -> np.ndarray:
    return np.asarray(literal.val).astype(dtype(literal))


@functools.lru_cache(maxsize=1024)
def regroup(view: Shape, source: Shape, target: Shape) -> tuple[Shape, Shape] | None:
    """Returns how an array that broadcasts to `source` follows a reshape of that to `target`.

    That is the shape that it must first be broadcast to, and its new shape. It is None if the array
    would have to grow to the whole size.
    """
    filled, new = list(view), [1] * len(target)
    i = j = 0
    while i < len(source) and j < len(target):
        # The shortest runs of axes, from i and from j, that have the same size.
        end, target_end = i + 1, j + 1
        while math.prod(source[i:end]) != math.prod(target[j:target_end]):
            is_less = math.prod(source[i:end]) < math.prod(target[j:target_end])
            end, target_end = end + is_less, target_end + (not is_less)
        if math.prod(view[i:end]) > 1:
            filled[i:end], new[j:target_end] = source[i:end], target[j:target_end]
        i, j = end, target_end
    has_grown_whole = math.prod(view) < math.prod(filled) == math.prod(source)
    return None if has_grown_whole else (tuple(filled), tuple(new))


def label(eqn: JaxprEqn) -> str:
    """Returns the name of the function that the equation calls, or else its primitive's."""
    if eqn.primitive.name == "convert_element_type":
        return "cast"
    inner = from_jaxpr.inner_jaxprs(eqn)
    return (inner[0].debug_info.func_name if inner else eqn.primitive.name).strip("_")


def is_unsized(var: Any) -> bool:
    """Returns whether the array is empty, or has a size that is not known yet."""
    return is_symbolic(shape(var)) or 0 in shape(var)


def is_index(graph: Graph, var: Any, axis: int) -> bool:
    """Returns whether each element of the array is its own index along that axis, exactly."""
    while (eqn := graph.producer(var)) is not None:
        name, kind, count = eqn.primitive.name, dtype(var), shape(var)[axis]
        is_integer = jnp.issubdtype(kind, jnp.integer)
        if not (jnp.iinfo(kind).max >= count - 1 if is_integer else kind in (FLOAT32, FLOAT64)):
            return False
        if name == "iota":
            return eqn.params["dimension"] == axis
        if name == "broadcast_in_dim" and axis in eqn.params["broadcast_dimensions"]:
            axis, var = eqn.params["broadcast_dimensions"].index(axis), eqn.invars[0]
        elif name in ("convert_element_type", "pvary"):
            var = eqn.invars[0]
        elif name == "select_n" and _is_if_negative(graph, *eqn.invars[:2]):  # As indexing wraps.
            var = eqn.invars[1]
        else:
            return False
        if shape(var)[axis] != count:
            return False
    return False


def _is_if_negative(graph: Graph, flag: Any, var: Any) -> bool:
    eqn = graph.producer(flag)
    if eqn is None or eqn.primitive.name != "lt" or eqn.invars[0] is not var:
        return False
    return is_constant(eqn.invars[1]) and bool(value_of_constant(eqn.invars[1]) == 0)
