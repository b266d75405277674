"""Chooses the public function that computes a proved norm, and the shape to call it in."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from jax_norm._cost.regions import NOT_LAST
from jax_norm._rewrite.layout import can_turn
from jax_norm._rewrite.recognise import algebra, indexing
from jax_norm._rewrite.recognise.algebra import Operand
from jax_norm._rewrite.recognise.indexing import NotProved, Shape
from jax_norm._rewrite.recognise.proof import Form

# A row norm's scale and bias may vary among rows if each value serves so many elements.
_USES_OF_A_PARAMETER = 8


@dataclasses.dataclass(frozen=True)
class Plan:
    """A call of one of the public norms.

    Attributes:
      shape: x's in the call. It is y's, unless an axis has to be split.
      axes: For "row" the normalized axes, and otherwise those of the channels.
      mapped: The number of leading axes that `vmap` runs over.
      has_parameters: Whether the call takes the scale and the bias. If not, they follow it.
    """

    family: Literal["row", "batch", "group"]
    shape: Shape
    axes: Shape
    mapped: int = 0
    groups: int = 0
    has_parameters: bool = True


class _Axis(NamedTuple):
    """An axis of y, in parts. In `kinds`, N stands for a normalized part and K for a kept one."""

    sizes: Shape
    kinds: str


@functools.lru_cache(maxsize=1024)
def plan_for(form: Form, shape: Shape, gives_moments: bool, is_near_convolution: bool) -> Plan:
    """Raises `NotProved` if no kernel takes the norm. Only batch norm can give its moments."""
    axes = _axes_of(form, shape)
    is_slab = form.centered and form.factor is None
    if gives_moments or form.over.axis_names:
        plans = [*_batch(axes, may_map=True), *_one_sample(axes, form)] if is_slab else []
        reason = "its statistics are also used elsewhere"
        reason = reason if gives_moments else "only batch norm shares statistics between devices"
    else:
        rows, groups = [*_rows(axes)], [*_groups(axes, shape)] if is_slab else []
        # Channels-first group norm also has the shape of a row norm.
        has_parameters = algebra.has(form.scale | form.bias, Operand)
        images = [p for p in groups if _is_image(p, axes, has_parameters or is_near_convolution)]
        moved = [*_moved_rows(axes, shape)] if is_near_convolution else []
        # With channels along several axes, it is more likely a channels-first layer norm.
        batches = [p for p in _batch(axes, may_map=False) if is_slab and _has_one_long_axis(p)]
        plans = [*moved, *batches, *images, *rows, *groups]
        plans += [] if is_near_convolution else _turned_rows(axes, shape)
        reason = f"no kernel for {NOT_LAST}"
    if not plans:
        if form.centered and form.factor is not None and not any(_rows(axes)):
            reason = "only layer and RMS norm take a factor other than rsqrt(variance + epsilon)"
        raise NotProved(reason)
    fitting = (plan for plan in plans if _takes_parameters(plan, form))
    return next(fitting, dataclasses.replace(plans[0], has_parameters=False))


def parameter_axes(form: Form, shape: Shape) -> set[int]:
    """Returns the axes along which the scale or the bias varies."""
    operands = (a for a in algebra.atoms(form.scale | form.bias) if isinstance(a, Operand))
    return {axis for atom in operands for axis in indexing.varying_axes(atom.indexing, shape)}


def _takes_parameters(plan: Plan, form: Form) -> bool:
    try:
        axes = parameter_axes(form, plan.shape)
    except NotProved:
        return False
    if plan.family == "row":
        shared = [size for axis, size in enumerate(plan.shape) if axis not in axes]
        uses = math.prod(shared)
        return axes <= {*plan.axes} or (axes >= {*plan.axes} and uses >= _USES_OF_A_PARAMETER)
    has_samples = plan.family == "group" and plan.axes[0] > plan.mapped
    return axes <= {*range(plan.mapped + has_samples), *plan.axes}


def _axes_of(form: Form, shape: Shape) -> list[_Axis]:
    """Describes each axis. One of size 1 is of the kind before it."""
    axes, last = [], "K"
    for its_parts in indexing.parts_of_axes(form.normalized, shape):
        parts = [(n, "N" if is_digit else "K") for n, is_digit in its_parts if n > 1] or [(1, last)]
        runs = [(kind, [*run]) for kind, run in itertools.groupby(parts, lambda part: part[1])]
        sizes = tuple(math.prod(n for n, _ in run) for _, run in runs)
        axes.append(_Axis(sizes, "".join(kind for kind, _ in runs)))
        last = axes[-1].kinds[-1]
    return axes


def _parts(axes: list[_Axis]) -> tuple[Shape, str]:
    return tuple(n for axis in axes for n in axis.sizes), "".join(axis.kinds for axis in axes)


def _rows(axes: list[_Axis]) -> Iterator[Plan]:
    shape, kinds = _parts(axes)
    if "NK" not in kinds:
        yield Plan("row", shape, tuple(range(kinds.index("N"), len(shape))))


def _moved_rows(axes: list[_Axis], shape: Shape) -> Iterator[Plan]:
    """Plans a norm over the channels of a channels-first image. XLA cancels the transposes."""
    kinds = [axis.kinds for axis in axes]
    if kinds[-3:] == ["N", "K", "K"] and {*kinds[:-3]} <= {"K"}:
        yield Plan("row", shape, (len(shape) - 3,))


def _turned_rows(axes: list[_Axis], shape: Shape) -> Iterator[Plan]:
    """Plans a norm over one axis that is not the last. Its kernel takes the transposes as moves."""
    normalized = [i for i, axis in enumerate(axes) if axis.kinds != "K"]
    if len(normalized) == 1 and axes[normalized[0]].kinds == "N" and can_turn(shape, *normalized):
        yield Plan("row", shape, tuple(normalized))


def _batch(axes: list[_Axis], may_map: bool) -> Iterator[Plan]:
    shape, kinds = _parts(axes)
    first = kinds.index("N")
    features = tuple(axis for axis in range(first, len(shape)) if kinds[axis] == "K")
    mapped = first if any(size > 1 for size in shape[:first]) else 0
    are_adjacent = bool(features) and features[-1] - features[0] + 1 == len(features)
    if are_adjacent and (may_map or (not mapped and len(shape) == len(axes))):
        yield Plan("batch", shape, features, mapped)


def _has_one_long_axis(plan: Plan) -> bool:
    return sum(plan.shape[axis] > 1 for axis in plan.axes) <= 1


def _one_sample(axes: list[_Axis], form: Form) -> Iterator[Plan]:
    """Plans a channels-first batch norm of one sample, with or without an axis for it."""
    shape, kinds = _parts(axes)
    first = kinds.index("N")
    is_one = shape[: first - 1] == (1,) or (first == 1 and form.over.axis_names)
    if first and is_one and "NK" not in kinds:
        yield Plan("batch", shape, (first - 1,))


def _groups(axes: list[_Axis], shape: Shape) -> Iterator[Plan]:
    first = next(i for i, axis in enumerate(axes) if "N" in axis.kinds)
    if [axis.kinds for axis in axes[-3:]] == ["N", "K", "N"] and first:  # y is still in groups.
        yield from _groups(
            [*axes[:-2], _Axis(shape[-2:], "KN")], (*shape[:-2], shape[-2] * shape[-1])
        )
    for channel in dict.fromkeys([len(axes) - 1, max(first - 1, 0), first]):
        samples, channels = min(first, channel), axes[channel]
        others = {axis.kinds for i, axis in enumerate(axes) if i >= samples and i != channel}
        if others == {"N"} and channels.kinds in ("K", "KN", "N") and (samples or not channel):
            groups = 1 if channels.kinds == "N" else channels.sizes[0]
            yield Plan("group", shape, (channel,), max(samples - 1, 0), groups)


def _is_image(plan: Plan, axes: list[_Axis], has_evidence: bool) -> bool:
    (channel,) = plan.axes
    if len(plan.shape) != len(axes):
        return True
    positions = sum(axis.kinds == "N" for i, axis in enumerate(axes) if i != channel)
    return axes[channel].kinds == "KN" or (positions >= 2 and has_evidence)
