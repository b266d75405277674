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

from jax_norm._ops.batch.ops import batch_norm
from jax_norm._ops.group.ops import group_norm, instance_norm
from jax_norm._ops.row import any_factor
from jax_norm._ops.row.ops import layer_norm, rms_norm
from jax_norm._region import evaluate, from_jaxpr
from jax_norm._region.program import Node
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
    (shape, dtype), *others = replacement.results

    def parameter(p: Polynomial, axes: Sequence[int]) -> jax.Array:
        def leaf(atom: Any) -> jax.Array:
            return _view(operands[atom.number], atom.indexing, plan.shape, axes)

        return _evaluate(p, leaf)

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
        y, *moments = norm({}, jnp.float32, operands)
        y = y * parameters["scale"] if "scale" in parameters else y
        y = (y + parameters["bias"] if "bias" in parameters else y).astype(dtype)

    def statistic(p: Polynomial, shape: Shape, dtype: np.dtype) -> jax.Array:
        (own,) = {atom.indexing for atom in algebra.atoms(p) if isinstance(atom, Moment)}
        arrays = {MEAN: moments[0], VARIANCE: moments[1]}

        def leaf(atom: Any) -> jax.Array:
            return _view(arrays[atom], own, shape, range(len(shape)))

        return jnp.broadcast_to(_evaluate(proof.with_symbols(p, True), leaf), shape).astype(dtype)

    pairs = zip(replacement.statistics, others, strict=True)
    return [y.reshape(shape), *(statistic(p, *own) for p, own in pairs)]


def _axes_of_parameters(form: Form, plan: Plan) -> Sequence[int]:
    varying = parameter_axes(form, plan.shape)
    if plan.family == "row":
        return plan.axes if varying <= {*plan.axes} else range(len(plan.shape))
    has_samples = plan.mapped in varying and plan.mapped not in plan.axes
    return (*range(plan.mapped + has_samples), *plan.axes)


def _row(
    form: Form, plan: Plan, x: jax.Array, parameters: Any, dtype: Any, operands: Any
) -> list[jax.Array]:
    axes = plan.axes
    is_moved = axes[-1] != x.ndim - 1
    if is_moved:
        x, *moved = (
            jnp.moveaxis(array, axes[0], -1) if array.ndim == x.ndim else array
            for array in (x, *parameters.values())
        )
        parameters = dict(zip(parameters, moved, strict=True))
    options = {"axis": tuple(range(-len(axes), 0)), "dtype": dtype}
    if form.factor is None:
        norm = layer_norm if form.centered else rms_norm
        y = norm(x, **parameters, epsilon=form.epsilon, **options)
    else:
        numbers = sorted(a.number for a in algebra.atoms(form.factor) if isinstance(a, Operand))

        def factor(*values: jax.Array) -> jax.Array:
            atoms = [VARIANCE, *(Operand((), number) for number in numbers)]
            assert form.factor is not None
            return _evaluate(form.factor, dict(zip(atoms, values, strict=True)).__getitem__)

        program = from_jaxpr.trace(factor, [False] * (1 + len(numbers)))
        scalars = [operands[number].reshape(()) for number in numbers]
        y = any_factor.mark(x, form.centered, program, scalars, **parameters, **options)
    return [jnp.moveaxis(y, -1, axes[0]) if is_moved else y]


def _batch(
    form: Form, plan: Plan, x: jax.Array, parameters: Any, dtype: Any, operands: Any
) -> list[jax.Array]:
    def norm(x: jax.Array, parameters: Any) -> list[jax.Array]:
        features = [plan.shape[axis] for axis in plan.axes]
        own: dict[str, Any] = {
            name: jnp.broadcast_to(p if p.dtype == x.dtype else p.astype(jnp.float32), features)
            for name, p in parameters.items()
        }
        y, moments = batch_norm(
            x,
            **own,
            feature_axes=[axis - plan.mapped for axis in plan.axes],
            axis_name=form.over.axis_names or None,
            axis_index_groups=form.over.axis_index_groups,
            epsilon=form.epsilon,
            dtype=dtype,
        )
        return [y, moments.mean, moments.var]

    return _mapped(norm, plan.mapped, x, parameters)


def _group(
    form: Form, plan: Plan, x: jax.Array, parameters: Any, dtype: Any, operands: Any
) -> list[jax.Array]:
    channels = plan.shape[plan.axes[0]]
    options: dict[str, Any] = {"epsilon": form.epsilon, "dtype": dtype}
    options["feature_axis"] = plan.axes[0] - plan.mapped

    def norm(x: jax.Array, parameters: Any) -> list[jax.Array]:
        own: Any = {
            n: jnp.broadcast_to(p, (*p.shape[:-1], channels)) for n, p in parameters.items()
        }
        if plan.groups == channels:
            return [instance_norm(x, **own, **options)]
        return [group_norm(x, **own, num_groups=plan.groups, **options)]

    return _mapped(norm, plan.mapped, x, parameters)


_FAMILIES = {"row": _row, "batch": _batch, "group": _group}


def _mapped(norm: Callable[..., Any], count: int, x: jax.Array, parameters: Any) -> Any:
    """Maps over x's first axes. A parameter is a scalar, or has them in full or with size 1."""
    if not count:
        return norm(x, parameters)
    axes = {name: 0 if p.ndim and len(p) > 1 else None for name, p in parameters.items()}
    own = {n: p.squeeze(0) if p.ndim and axes[n] is None else p for n, p in parameters.items()}
    return jax.vmap(functools.partial(_mapped, norm, count - 1), (0, axes))(x, own)


def _evaluate(p: Polynomial, leaf: Callable[[Any], jax.Array]) -> jax.Array:
    """In float32, unless it is just one array. The order is fixed, for JAX's persistent cache."""

    def value(atom: Atom) -> jax.Array:
        if not isinstance(atom, Function):
            return leaf(atom)
        args = (wide(_evaluate(arg, leaf)) for arg in atom.args)
        return evaluate.apply(Node(atom.op, param=atom.param), *args)

    def wide(array: jax.Array) -> jax.Array:
        return array if array.dtype == bool else array.astype(jnp.float32)

    def combine(op: Callable[..., jax.Array], arrays: list[jax.Array]) -> jax.Array:
        return arrays[0] if len(arrays) == 1 else functools.reduce(op, map(wide, arrays))

    def product(monomial: algebra.Monomial, coefficient: float) -> jax.Array:
        factors = [array for atom, n in _in_order(monomial) for array in [value(atom)] * n]
        if not factors or not algebra.is_close(coefficient, 1):
            factors.append(jnp.float32(coefficient))
        return combine(operator.mul, factors)

    return combine(operator.add, [product(*pair) for pair in _in_order(p)] or [jnp.float32(0)])


def _in_order(items: Iterable[Any]) -> list[Any]:
    return sorted(items, key=_text)


def _text(value: Any) -> str:
    """A repr that does not depend on the order of sets."""
    if isinstance(value, Function):
        value = value.op, value.args, value.param
    if isinstance(value, frozenset | tuple):
        parts = (sorted if isinstance(value, frozenset) else list)(map(_text, value))
        return f"({' '.join(parts)})"
    return repr(value)


def _view(array: jax.Array, own: Indexing, shape: Shape, axes: Sequence[int]) -> jax.Array:
    """The view with that indexing and shape. It keeps only `axes`, with size 1 where it can."""
    by_axis = indexing.by_axis(own, shape)
    digits = [digit for axis in by_axis for digit in axis]
    order = sorted(digits, key=lambda digit: -digit.source)
    if order != digits:
        array = array.reshape([d.size for d in order]).transpose([*map(order.index, digits)])

    # Along an axis that has digits, the array is repeated to fill the gaps.
    pairs = zip(by_axis, indexing.parts_of_axes(own, shape), strict=True)
    parts = [part for axis, its_parts in pairs if axis for part in its_parts]
    sizes, filled = [n if is_digit else 1 for n, is_digit in parts], [n for n, _ in parts]
    if math.prod(filled) != array.size:
        array = jnp.broadcast_to(array.reshape(sizes), filled)
    return array.reshape([shape[axis] if by_axis[axis] else 1 for axis in axes])
