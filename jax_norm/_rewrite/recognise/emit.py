"""Computes a proved norm with jax_norm's own functions, which then leave a marker."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_norm._norms.batch import batch_norm
from jax_norm._norms.call import call_norm
from jax_norm._norms.group import group_norm, instance_norm
from jax_norm._norms.row import layer_norm, rms_norm
from jax_norm._region import evaluate, from_jaxpr
from jax_norm._region.arrays import FLOAT64, arithmetic_for
from jax_norm._region.formula import SCALAR, Formula
from jax_norm._region.geometry import Rows
from jax_norm._region.program import Node, Program, numbered
from jax_norm._rewrite.recognise import algebra, indexing, proof
from jax_norm._rewrite.recognise.algebra import Atom, Function, Moment, Operand, Polynomial
from jax_norm._rewrite.recognise.indexing import Indexing, Shape
from jax_norm._rewrite.recognise.plan import Plan, parameter_axes
from jax_norm._rewrite.recognise.proof import MEAN, VARIANCE, Form


@dataclasses.dataclass(frozen=True)
class Replacement:
    """`results` has y's shape and dtype, and then those of each of the `statistics`."""

    form: Form
    plan: Plan
    statistics: tuple[Polynomial, ...]
    results: tuple[tuple[Shape, np.dtype], ...]


def run(replacement: Replacement, x: jax.Array, operands: dict[int, jax.Array]) -> list[jax.Array]:
    form, plan = replacement.form, replacement.plan
    ((shape, dtype), *others), wide = replacement.results, arithmetic_for(x.dtype)

    def parameter(p: Polynomial, axes: Sequence[int]) -> jax.Array:
        def leaf(atom: Any) -> jax.Array:
            return _view(operands[atom.number], atom.indexing, plan.shape, axes)

        return _evaluate(p, leaf, wide)

    has_scale = not algebra.are_equal(form.scale, algebra.constant(1))
    given = {"scale": form.scale if has_scale else algebra.ZERO, "bias": form.bias}
    given = {name: p for name, p in given.items() if p}
    axes = _axes_of_parameters(form, plan) if plan.has_parameters else range(len(plan.shape))
    parameters = {name: parameter(p, axes) for name, p in given.items()}
    x = _view(x, form.x, plan.shape, range(len(plan.shape)))

    norm = functools.partial(_FAMILIES[plan.family], form, plan, x)
    if plan.has_parameters:
        y, *moments = norm(parameters, dtype, operands)
    else:
        y, *moments = norm({}, wide, operands)
        y = y * parameters["scale"] if "scale" in parameters else y
        y = (y + parameters["bias"] if "bias" in parameters else y).astype(dtype)

    def statistic(p: Polynomial, shape: Shape, dtype: np.dtype) -> jax.Array:
        (view,) = {atom.indexing for atom in algebra.atoms(p) if isinstance(atom, Moment)}
        arrays = {MEAN: moments[0], VARIANCE: moments[1]}

        def leaf(atom: Any) -> jax.Array:
            return _view(arrays[atom], view, shape, range(len(shape)))

        return jnp.broadcast_to(_evaluate(proof.with_symbols(p, True), leaf, wide), shape).astype(
            dtype
        )

    pairs = zip(replacement.statistics, others, strict=True)
    return [y.reshape(shape), *(statistic(p, *types) for p, types in pairs)]


def _axes_of_parameters(form: Form, plan: Plan) -> Sequence[int]:
    varying = parameter_axes(form, plan.shape)
    if plan.family == "row":
        return plan.axes if varying <= {*plan.axes} else range(len(plan.shape))
    has_samples = plan.mapped in varying and plan.mapped not in plan.axes
    return (*range(plan.mapped + has_samples), *plan.axes)


def _row(
    form: Form,
    plan: Plan,
    x: jax.Array,
    parameters: dict[str, Any],
    dtype: DTypeLike,
    operands: dict[int, jax.Array],
) -> list[jax.Array]:
    axes = plan.axes
    is_moved = axes[-1] != x.ndim - 1
    if is_moved:
        x, *moved = (
            jnp.moveaxis(array, axes[0], -1) if array.ndim == x.ndim else array
            for array in (x, *parameters.values())
        )
        parameters = dict(zip(parameters, moved, strict=True))
    last = tuple(range(x.ndim - len(axes), x.ndim))
    norm = layer_norm if form.centered else rms_norm
    if form.factor is None:
        y = norm(x, **parameters, axis=last, epsilon=form.epsilon, dtype=dtype)
    else:
        factor, scalars = _factor(form.factor, operands)
        arrays = {"x": x, **parameters, **numbered(scalars, SCALAR)}
        formula = Formula(
            np.dtype(dtype),
            centered=form.centered,
            factor=factor,
            arithmetic=arithmetic_for(x.dtype),
        )
        y = call_norm(norm.__name__, formula, Rows(last), arrays, ("y",), None)["y"]
    return [jnp.moveaxis(y, -1, axes[0]) if is_moved else y]


def _factor(factor: Polynomial, operands: dict[int, jax.Array]) -> tuple[Program, list[jax.Array]]:
    """Returns the factor as a program of the variance and of some scalars, and those scalars."""
    numbers = sorted(atom.number for atom in algebra.atoms(factor) if isinstance(atom, Operand))
    atoms = [VARIANCE, *(Operand((), number) for number in numbers)]

    def function(*values: jax.Array) -> jax.Array:
        return _evaluate(factor, dict(zip(atoms, values, strict=True)).__getitem__, FLOAT64)

    return from_jaxpr.trace(function, [False] * len(atoms)), [
        operands[n].reshape(()) for n in numbers
    ]


def _batch(
    form: Form,
    plan: Plan,
    x: jax.Array,
    parameters: dict[str, Any],
    dtype: DTypeLike,
    operands: dict[int, jax.Array],
) -> list[jax.Array]:
    def norm(x: jax.Array, parameters: Any) -> list[jax.Array]:
        features = [plan.shape[axis] for axis in plan.axes]
        arrays: dict[str, Any] = {
            name: jnp.broadcast_to(
                p if p.dtype == x.dtype else p.astype(arithmetic_for(x.dtype)), features
            )
            for name, p in parameters.items()
        }
        y, moments = batch_norm(
            x,
            **arrays,
            feature_axes=[axis - plan.mapped for axis in plan.axes],
            axis_name=form.over.axis_names or None,
            axis_index_groups=form.over.axis_index_groups,
            epsilon=form.epsilon,
            dtype=dtype,
        )
        return [y, moments.mean, moments.var]

    return _mapped(norm, plan.mapped, x, parameters)


def _group(
    form: Form,
    plan: Plan,
    x: jax.Array,
    parameters: dict[str, Any],
    dtype: DTypeLike,
    operands: dict[int, jax.Array],
) -> list[jax.Array]:
    channels = plan.shape[plan.axes[0]]
    options: dict[str, Any] = {"epsilon": form.epsilon, "dtype": dtype}
    options["feature_axis"] = plan.axes[0] - plan.mapped

    def norm(x: jax.Array, parameters: Any) -> list[jax.Array]:
        arrays: dict[str, Any] = {
            n: jnp.broadcast_to(p, (*p.shape[:-1], channels)) for n, p in parameters.items()
        }
        if plan.groups == channels:
            return [instance_norm(x, **arrays, **options)]
        return [group_norm(x, **arrays, num_groups=plan.groups, **options)]

    return _mapped(norm, plan.mapped, x, parameters)


_FAMILIES = {"row": _row, "batch": _batch, "group": _group}


def _mapped(norm: Callable[..., Any], count: int, x: jax.Array, parameters: Any) -> Any:
    """Maps over x's first axes. A parameter is a scalar, or has them in full or with size 1."""
    if not count:
        return norm(x, parameters)
    axes = {name: 0 if p.ndim and len(p) > 1 else None for name, p in parameters.items()}
    squeezed = {n: p.squeeze(0) if p.ndim and axes[n] is None else p for n, p in parameters.items()}
    return jax.vmap(functools.partial(_mapped, norm, count - 1), (0, axes))(x, squeezed)


def _evaluate(p: Polynomial, leaf: Callable[[Any], jax.Array], arithmetic: np.dtype) -> jax.Array:
    """Computes p, in that dtype unless it is one array. The order is fixed, for JAX's cache."""

    def value(atom: Atom) -> jax.Array:
        if not isinstance(atom, Function):
            return leaf(atom)
        args = (wide(_evaluate(arg, leaf, arithmetic)) for arg in atom.args)
        return evaluate.apply(Node(atom.op, param=atom.param), *args)

    def wide(array: jax.Array) -> jax.Array:
        return array if array.dtype == bool else array.astype(arithmetic)

    def combine(op: Callable[..., jax.Array], arrays: list[jax.Array]) -> jax.Array:
        return arrays[0] if len(arrays) == 1 else functools.reduce(op, map(wide, arrays))

    def product(monomial: algebra.Monomial, coefficient: float) -> jax.Array:
        factors = [array for atom, n in _in_order(monomial) for array in [value(atom)] * n]
        if not factors or not algebra.is_close(coefficient, 1):
            factors.append(jnp.asarray(coefficient, arithmetic))
        return combine(operator.mul, factors)

    return combine(
        operator.add, [product(*pair) for pair in _in_order(p)] or [jnp.zeros((), arithmetic)]
    )


def _in_order(items: Iterable[Any]) -> list[Any]:
    return sorted(items, key=_text)


def _text(value: Any) -> str:
    """Returns a repr that does not depend on the order of sets."""
    if isinstance(value, Function):
        value = value.op, value.args, value.param
    if isinstance(value, frozenset | tuple):
        parts = (sorted if isinstance(value, frozenset) else list)(map(_text, value))
        return f"({' '.join(parts)})"
    return repr(value)


def _view(array: jax.Array, view: Indexing, shape: Shape, axes: Sequence[int]) -> jax.Array:
    """Returns the view with that indexing and shape, on `axes` alone, with size 1 where it can."""
    by_axis = indexing.by_axis(view, shape)
    digits = [digit for axis in by_axis for digit in axis]
    order = sorted(digits, key=lambda digit: -digit.source)
    if order != digits:
        array = array.reshape([d.size for d in order]).transpose([*map(order.index, digits)])

    # Along an axis that has digits, the array is repeated to fill the gaps.
    pairs = zip(by_axis, indexing.parts_of_axes(view, shape), strict=True)
    parts = [part for axis, its_parts in pairs if axis for part in its_parts]
    sizes, filled = [n if is_digit else 1 for n, is_digit in parts], [n for n, _ in parts]
    if math.prod(filled) != array.size:
        array = jnp.broadcast_to(array.reshape(sizes), filled)
    return array.reshape([shape[axis] if by_axis[axis] else 1 for axis in axes])
