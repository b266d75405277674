"""Writes the values of a jaxpr as polynomials around one array, x.

A value that no rule can follow becomes an operand: an array about which nothing is assumed. That is
always true, so a missing rule can lose a norm but cannot make a wrong one.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal

from jax_norm._region.arrays import arithmetic_for, is_symbolic
from jax_norm._region.elementwise import TABLE, Edge
from jax_norm._region.from_jaxpr import COMPUTED, FLOATS, has_default_accuracy, name_of
from jax_norm._rewrite import annotations
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.recognise import algebra, indexing
from jax_norm._rewrite.recognise.algebra import (
    Element,
    Function,
    Moment,
    Operand,
    Over,
    Polynomial,
    Stacked,
)
from jax_norm._rewrite.recognise.indexing import Move, NotProved
from jax_norm._rewrite.steps import dtype, shape, size

_SUMS = ("reduce_sum", "psum", "psum_invariant")

# These only rearrange or round their one input.
VIEWS = frozenset(["reshape", "squeeze", "broadcast_in_dim", "tile", "transpose"]) | {
    "convert_element_type",
    "copy",
    "pvary",
}

_ON_BOOLEANS = frozenset(
    ["eq", "ne", "lt", "le", "gt", "ge", "is_finite", "select_n", "broadcast_in_dim", "reshape"]
)

# It looks back through at most so many equations, which keeps the search linear.
_MAX_DEPTH = 32

# Arithmetic on constants, such as jnp.var's count.
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "div": np.divide,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "convert_element_type": lambda a: a,
}


class Values:
    """The polynomials of variables, which it works out on demand.

    Attributes:
      operands: The variables that the `Operand` atoms number.
      derived: The equation of each variable whose polynomial has x or a moment in it.
      obstacles: The equations on such variables that no rule could follow, and why.
    """

    def __init__(self, graph: Graph, x: Any) -> None:
        self.graph, self.x = graph, x
        self.operands: list[Any] = []
        self.derived: dict[Any, JaxprEqn] = {}
        self.obstacles: dict[JaxprEqn, str] = {}
        self._known = {x: algebra.of(Element(indexing.whole(size(x))))}
        source = graph.producer(x)
        self._start = graph.position(source) if source else ()

    def of(self, var: Any, depth: int = _MAX_DEPTH) -> Polynomial:
        if isinstance(var, Literal):
            is_number = not shape(var) and np.isrealobj(var.val)
            return (
                algebra.constant(np.asarray(var.val, dtype(var))) if is_number else self._new(var)
            )
        if var not in self._known:
            self._known[var] = self._derive(var, depth)
        return self._known[var]

    def _new(self, var: Any) -> Polynomial:
        self.operands.append(var)
        return algebra.of(Operand(indexing.whole(size(var)), len(self.operands) - 1))

    def _derive(self, var: Any, depth: int) -> Polynomial:
        eqn = self.graph.producer(var)
        if eqn is None or not depth:
            return self._new(var)
        if are_equal(self.graph, var, self.x):
            return self._known[self.x]
        name = name_of(eqn)
        is_before_x = self.graph.position(eqn) < self._start and size(var) > 1
        if not has_rule(eqn) or (is_before_x and name not in VIEWS) or not has_numbers(eqn):
            if any(self._is_derived(source) for source in eqn.invars):
                self.obstacles[eqn] = ""
            return self._new(var)

        args = [self.of(source, depth - 1) for source in eqn.invars]
        is_derived = any(algebra.has(arg, Element, Moment) for arg in args)
        try:
            if is_derived:
                value = self._apply(eqn, var, args)
                self.derived[var] = eqn
                return value
            return self._apply_to_others(eqn, var, args)
        except NotProved as error:
            if is_derived:
                self.obstacles[eqn] = str(error)
            return self._new(var)

    def _is_derived(self, var: Any) -> bool:
        return not isinstance(var, Literal) and var in self.derived

    def _apply(self, eqn: JaxprEqn, var: Any, args: list[Polynomial]) -> Polynomial:
        is_large = size(var) >= size(self.x)
        if annotations.is_annotation(eqn) and is_large:  # `annotations` takes those that can move.
            raise NotProved
        # The norm computes in x's arithmetic, and a cast to FP8 or an integer is no mere rounding.
        floats = [
            v for v in (*eqn.invars, var) if dtype(v) in COMPUTED[arithmetic_for(dtype(self.x))]
        ]
        is_exponent = name_of(eqn) == "pow"
        others = [v for v in (*eqn.invars[: 1 if is_exponent else None], var) if v not in floats]
        if any(dtype(v) != np.bool_ for v in others) or (
            others and name_of(eqn) not in _ON_BOOLEANS
        ):
            raise NotProved(f"it has a step in {dtype(others[0])}")
        return _RULES[name_of(eqn)](eqn, var, args)

    def _apply_to_others(self, eqn: JaxprEqn, var: Any, args: list[Polynomial]) -> Polynomial:
        """Follows views and constants. Other arithmetic without x stays as it is."""
        name, numbers = name_of(eqn), [*map(algebra.as_constant, args)]
        is_whole_number = np.issubdtype(dtype(var), np.integer) and name in ("div", "pow")
        if None not in numbers and name in _FOLDS and not is_whole_number:
            with np.errstate(all="ignore"):
                value = _FOLDS[name](*np.array(numbers, np.float64))
                return algebra.constant(np.asarray(value).astype(dtype(var)))
        if name not in VIEWS:
            raise NotProved
        (source,) = eqn.invars
        if numbers[0] is not None:
            return args[0]
        is_small = size(source) < size(self.x) or not shape(source)
        if not (is_small and dtype(source) in FLOATS and dtype(var) in FLOATS):
            raise NotProved
        if is_rounding(eqn):  # Its result becomes an operand.
            raise NotProved
        return _RULES[name](eqn, var, args)


def are_equal(graph: Graph, a: Any, b: Any, depth: int = 4) -> bool:
    """Returns whether two variables are one, or the same few steps on the same inputs."""
    if isinstance(a, Literal) and isinstance(b, Literal):
        return a.aval == b.aval and np.array_equal(a.val, b.val)
    one, other = graph.producer(a), graph.producer(b)
    if a is b or not (depth and one and other and one.primitive is other.primitive):
        return a is b
    if not has_rule(one) or one.params != other.params or len(one.invars) != len(other.invars):
        return False
    pairs = zip(one.invars, other.invars, strict=True)
    is_same_result = one.outvars.index(a) == other.outvars.index(b)
    return is_same_result and all(are_equal(graph, *pair, depth - 1) for pair in pairs)


def has_rule(eqn: JaxprEqn) -> bool:
    """Returns whether the algebra follows it. A dot_general must only multiply, or sum too."""
    if name_of(eqn) != "dot_general":
        return name_of(eqn) in _RULES
    (contracted, _), (batch, _) = eqn.params["dimension_numbers"]
    has_own_axes = any(len(shape(var)) > len(contracted) + len(batch) for var in eqn.invars)
    return not (contracted and has_own_axes)


def is_rounding(eqn: JaxprEqn) -> bool:
    """Returns whether it is a cast that loses bits."""
    if name_of(eqn) != "convert_element_type":
        return False
    source = dtype(eqn.invars[0])
    return dtype(eqn.outvars[0]) not in (source, arithmetic_for(source), np.float64)


def is_sum(eqn: JaxprEqn) -> bool:
    if name_of(eqn) == "dot_general":
        return has_rule(eqn) and bool(eqn.params["dimension_numbers"][0][0])
    return name_of(eqn) in _SUMS


def has_numbers(eqn: JaxprEqn) -> bool:
    """Returns whether all its arrays hold real numbers, and have known sizes above 0."""
    return all(_is_numbers(var.aval) for var in (*eqn.invars, *eqn.outvars))


@functools.lru_cache(maxsize=1024)
def _is_numbers(aval: Any) -> bool:
    if not isinstance(aval, jax.core.ShapedArray) or not isinstance(aval.dtype, np.dtype):
        return False
    return aval.dtype.kind != "c" and not is_symbolic(aval.shape) and 0 not in aval.shape


def _view(eqn: JaxprEqn, var: Any, args: list[Polynomial]) -> Polynomial:
    old, params = shape(eqn.invars[0]), eqn.params
    if "broadcast_dimensions" in params:
        return algebra.moved(args[0], Move(old, shape(var), tuple(params["broadcast_dimensions"])))
    if "reps" in params:  # A tile is a broadcast along a new axis before each of its own.
        wide = tuple(n for pair in zip(params["reps"], old, strict=True) for n in pair)
        return algebra.moved(args[0], Move(old, wide, tuple(range(1, len(wide), 2))))
    order = params.get("permutation") or (name_of(eqn) == "reshape" and params["dimensions"])
    if not order:
        return args[0]
    axes = tuple(map(int, np.argsort(order)))
    return algebra.moved(args[0], Move(old, tuple(old[axis] for axis in order), axes))


def _mean(p: Polynomial, old: tuple[int, ...], axes: Any, devices: Over) -> Polynomial:
    kept = [axis for axis in range(len(old)) if axis not in axes]
    new = tuple(kept.index(axis) if axis in kept else None for axis in range(len(old)))
    return algebra.averaged(p, Move(old, tuple(old[axis] for axis in kept), new), devices)


def _sum(eqn: JaxprEqn, var: Any, args: list[Polynomial]) -> Polynomial:
    """Returns the polynomial of a sum. Under vmap, a psum has numbers among its axes."""
    index = eqn.outvars.index(var)
    source = eqn.invars[index]
    axes = eqn.params["axes"]
    names = tuple(axis for axis in axes if not isinstance(axis, int | np.integer))
    groups = eqn.params.get("axis_index_groups")
    groups = groups and tuple(map(tuple, groups))
    sizes = cast(ShapedArray, source.aval).sharding.mesh.shape
    devices = math.prod(sizes[n] if n in sizes else jax.lax.axis_size(n) for n in names)
    count = size(source) // size(var) * (len(groups[0]) if groups else devices)
    return algebra.scaled(_mean(args[index], shape(source), axes, Over((), names, groups)), count)


def _dot(eqn: JaxprEqn, var: Any, args: list[Polynomial]) -> Polynomial:
    """Returns a dot_general's polynomial. Its product has the result's axes, then the summed."""
    contracted, batch = eqn.params["dimension_numbers"]
    summed = tuple(shape(eqn.invars[0])[axis] for axis in contracted[0])
    wide, rank, factors = (*shape(var), *summed), len(shape(var)), []
    free = iter(range(len(batch[0]), rank))
    for side, (source, arg) in enumerate(zip(eqn.invars, args, strict=True)):
        new = {axis: i for i, axis in enumerate(batch[side])}
        new |= {axis: rank + i for i, axis in enumerate(contracted[side])}
        axes = tuple(new[a] if a in new else next(free) for a in range(len(shape(source))))
        factors.append(algebra.moved(arg, Move(shape(source), wide, axes)))
    mean = _mean(algebra.multiply(*factors), wide, range(rank, len(wide)), Over())
    return algebra.scaled(mean, math.prod(summed))


def _stack(eqn: JaxprEqn, var: Any, args: list[Polynomial]) -> Polynomial:
    axis = eqn.params["axis" if name_of(eqn) == "stack" else "dimension"]
    new = shape(var)
    if any(size(source) * new[axis] != size(var) for source in eqn.invars) or len(args) < 2:
        raise NotProved
    move = Move((*new[:axis], 1, *new[axis + 1 :]), new, tuple(range(len(new))))
    digit = indexing.Digit(indexing.strides_of(new)[axis], len(args), 1)
    return algebra.of(Stacked((digit,), tuple(algebra.moved(arg, move) for arg in args)))


def _unstack(eqn: JaxprEqn, var: Any, args: list[Polynomial]) -> Polynomial:
    """Takes one part of a stack."""
    old, params = shape(eqn.invars[0]), eqn.params
    if name_of(eqn) == "slice":
        axes = [axis for axis, n in enumerate(shape(var)) if n != old[axis]]
        if len(axes) != 1:
            raise NotProved
        axis, index = axes[0], params["start_indices"][axes[0]]
    else:
        axis, index = params["axis"], eqn.outvars.index(var)
    if size(var) * old[axis] != size(eqn.invars[0]) or len(eqn.outvars) not in (1, old[axis]):
        raise NotProved
    digit = indexing.Digit(indexing.strides_of(old)[axis], old[axis], 1)

    def choose(atom: algebra.Atom) -> Polynomial:
        if isinstance(atom, Stacked) and atom.indexing == (digit,):
            return atom.args[index]
        if axis in indexing.varying_axes(getattr(atom, "indexing", ()), old):
            raise NotProved
        return algebra.of(atom)

    return _mean(algebra.substitute(args[0], choose), old, [axis], Over())


def _elementwise(eqn: JaxprEqn, var: Any, args: list[Polynomial]) -> Polynomial:
    name, new = name_of(eqn), shape(var)
    if not has_default_accuracy(eqn):
        raise NotProved
    args = [
        arg if shape(source) in (new, ()) else _broadcast(arg, shape(source), new)
        for source, arg in zip(eqn.invars, args, strict=True)
    ]
    first, last = args[0], algebra.as_constant(args[-1])
    exponent = {"square": 2, "integer_pow": eqn.params.get("y"), "pow": last}.get(name)
    if name in ("add", "add_any"):
        return algebra.add(*args)
    if name == "sub":
        return algebra.subtract(*args)
    if name == "neg":
        return algebra.scaled(first, -1)
    if exponent == 2 or (name == "mul" and first == args[1]):
        return algebra.power(_without_abs(first), 2)
    if name == "abs" and algebra.has(first, Element):  # Only its square can be part of a norm.
        return algebra.of(Function(name, (first,)))
    if name == "mul":
        return algebra.multiply(*args)
    if name == "div" and last:
        return algebra.scaled(first, 1 / last)
    if name == "div":
        return algebra.multiply(first, _function("integer_pow", args[1:], -1))
    if exponent == 1:
        return first
    if name == "select_n" and (choice := algebra.as_constant(first)) is not None:
        return args[1 + int(choice)]
    if name == "select_n" and len(args) != 3:
        raise NotProved
    if _needs_rounding(eqn, args):
        raise NotProved(f"{name} depends on how its statistics round in {dtype(eqn.invars[0])}")
    key = TABLE[name].param
    return _function(name, args, int(eqn.params[key]) if key else None)


def _needs_rounding(eqn: JaxprEqn, args: list[Polynomial]) -> bool:
    """Returns whether it compares or truncates statistics whose rounding could change its result.

    Kernels do not round statistics. Whether one is negative, or 0 in bfloat16, stays the same.
    """
    row, compared = TABLE[name_of(eqn)], dtype(eqn.invars[0])
    if compared == arithmetic_for(compared) or not (row.edge == Edge.JUMP and row.is_exact):
        return False
    if not any(algebra.has(arg, Moment) for arg in args) or algebra.has(args[0], Element):
        return False
    return not (algebra.ZERO in args[1:] and (compared != np.float16 or name_of(eqn) == "lt"))


def _without_abs(p: Polynomial) -> Polynomial:
    functions = (a for a in algebra.atoms(p) if isinstance(a, Function) and a.op == "abs")
    return next((atom.args[0] for atom in functions if algebra.of(atom) == p), p)


def _broadcast(p: Polynomial, old: tuple[int, ...], new: tuple[int, ...]) -> Polynomial:
    return algebra.moved(p, Move(old, new, tuple(range(len(new)))))


def _function(op: str, args: list[Polynomial], param: int | None) -> Polynomial:
    """Returns the polynomial of a function, whose arguments must be moments and scalars."""
    atoms = [atom for arg in args for atom in algebra.atoms(arg)]
    is_array = any(isinstance(a, Element | Operand | Stacked) and a.indexing for a in atoms)
    if is_array or not any(isinstance(atom, Moment) for atom in atoms):
        raise NotProved
    return algebra.of(Function(op, tuple(args), param))


_RULES: dict[str, Callable[[JaxprEqn, Any, list[Polynomial]], Polynomial]] = {
    **dict.fromkeys({*TABLE, "add_any"} - {"stop_gradient"}, _elementwise),
    **dict.fromkeys((*VIEWS, *annotations.NAMES), _view),
    **dict.fromkeys(_SUMS, _sum),
    **dict.fromkeys(("stack", "concatenate"), _stack),
    **dict.fromkeys(("slice", "split", "unstack"), _unstack),
    "dot_general": _dot,
}
