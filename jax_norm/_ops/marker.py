"""While `fuse` traces, each public norm leaves one equation that records how it was called.

`fuse` edits those records. A marker turns into the call that it records when it is differentiated,
lowered or run.
"""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jax_norm._ops import path
from jax_norm._ops.sync import Sync
from jax_norm._primitive import debugging, taylor, upcoming
from jax_norm._primitive.kernel import Arrays, Names
from jax_norm._primitive.primitive import drop_unused, jvp_of_moving
from jax_norm._primitive.warning import warn_on_cuda

# The frameworks whose `accelerate` is tracing, with None for `fuse` itself. Norms leave markers
# unless it is empty. It is part of jit's cache key, so a function that was traced without markers
# is traced again.
marking_for = jax.make_user_context(default_value=frozenset())

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ops: dict[Callable[..., Any], "Op"] = {}
_as_region: list[Callable[..., Any]] = []  # See `generates_masked_norms`.


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """A function that a marker can stand for.

    Attributes:
      function: Takes all of its arguments by name, and returns y or a tree whose first leaf is y.
      name: What reports call it.
      feature_option: The argument that says where the channels are, if it has one.
      over_own_axis: For a norm with an `axis_name`: the rule for a vmap over that axis. Given the
        marker, the names of its mapped operands, the axis and the operands, it returns the results
        and their mapped axes.
      is_generated: Whether its kernels are compiled on demand.
    """

    function: Callable[..., Any]
    name: str
    feature_option: str | None = None
    over_own_axis: Callable[..., Any] | None = None
    is_generated: bool = False


@dataclasses.dataclass(frozen=True)
class Norm:
    """The static part of a marker."""

    op: Op
    operands: Names
    options: tuple[tuple[str, Any], ...]
    results: tuple[int, ...] = ()  # The leaves of the function's result that are used. y is 0.
    maps: tuple[frozenset[str], ...] = ()  # The operands of each vmap, from the innermost.
    channels_to: int | None = None  # -1 or 1, if transposes around the call put them on that axis.
    obstacle: str | None = None  # Why it takes the JAX path.
    warning: str | None = None  # Why it could not take more, which a GPU's user should hear.
    fused: tuple[str, ...] = ()
    left_alone: tuple[str, ...] = ()

    def option(self, name: str) -> Any:
        return dict(self.options).get(name)

    @property
    def axis_names(self) -> tuple[Any, ...]:
        names = self.option("axis_name")
        return names if isinstance(names, tuple) else (names,)

    def with_options(self, **changes: Any) -> "Norm":
        return dataclasses.replace(self, options=tuple((dict(self.options) | changes).items()))

    def call(self, arrays: Arrays) -> Any:
        function = _call_transposed if self.channels_to else _call
        run = functools.partial(function, self)
        for mapped in self.maps:
            run = jax.vmap(run, ({name: 0 if name in mapped else None for name in arrays},))
        with marking_for(frozenset()):
            return run(arrays)


def marked(**traits: Any) -> Callable[[_Function], _Function]:
    """Decorates a public norm. `traits` are the attributes of its `Op`.

    The arguments that are annotated as arrays become the marker's operands.
    """

    def decorate(function: _Function) -> _Function:
        op, signature = Op(function, function.__name__, **traits), inspect.signature(function)
        hints = typing.get_type_hints(function)
        array_names = {name for name, hint in hints.items() if jax.Array in typing.get_args(hint)}

        @functools.wraps(function)
        def public(*args: Any, **kwargs: Any) -> Any:
            if not marking_for.value and not _waits_for_vmap(function, args, kwargs):
                return function(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return mark(op, bound.arguments, array_names)

        _ops[public] = op
        return cast(_Function, public)

    return decorate


def _waits_for_vmap(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    """Returns whether a call runs on kernels, and shares its statistics over an axis of vmap.

    It then leaves a marker even outside `fuse`. Otherwise JAX could trace the collectives in its
    derivative rule after that vmap has returned, when the axis has no name any more.
    """
    if kwargs.get("axis_name") is None or debugging.is_under_float_checks():
        return False
    sync = Sync.create(kwargs["axis_name"], None)
    if not sync or not sync.mapped_axes or kwargs.get("mask") is not None:
        return False
    with path.recording(weighs=True) as choices:
        jax.eval_shape(lambda: function(*args, **kwargs))
    return choices[0].reason is None


def op_of(public: Callable[..., Any]) -> Op:
    return _ops[public]


def marking(framework: str | None = None) -> Any:
    """A context in which norms leave markers."""
    return marking_for(marking_for.value | {framework})


def mark(op: Op, given: dict[str, Any], array_names: set[str]) -> Any:
    """Leaves the marker of a call with those arguments."""
    # Tracing the call also checks its arguments.
    with marking_for(frozenset()), path.recording(weighs=False) as choices:
        tree: Any = jax.tree.structure(jax.eval_shape(lambda: op.function(**given)))
    arrays = {n: jnp.asarray(v) for n, v in given.items() if n in array_names and v is not None}
    options = tuple((n, _frozen(v)) for n, v in given.items() if n not in arrays)
    norm = Norm(
        op, tuple(arrays), options, tuple(range(tree.num_leaves)), obstacle=choices[0].reason
    )
    return tree.unflatten(primitive.bind(*arrays.values(), norm=norm))


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
    return tuple(map(_frozen, value)) if is_sequence else value


def _call(norm: Norm, arrays: Arrays) -> Any:
    return norm.op.function(**dict(norm.options) | arrays)


def _call_transposed(norm: Norm, arrays: Arrays) -> Any:
    x, option = arrays["x"], norm.op.feature_option or "axis"  # A row norm's channels are its row.
    axis = int(np.ravel(norm.option(option))[0]) % x.ndim
    target = norm.channels_to
    assert target is not None
    extra = int(axis == 0)  # With the channels first, x is a single sample, and gets a batch axis.

    def move(array: jax.Array) -> jax.Array:
        return jax.lax.broadcast_to_rank(jnp.moveaxis(array, axis, target), x.ndim + extra)

    tree: Any
    moved = {name: move(array) if array.ndim == x.ndim else array for name, array in arrays.items()}
    (y, *rest), tree = jax.tree.flatten(_call(norm.with_options(**{option: target}), moved))
    return tree.unflatten([jnp.moveaxis(y.squeeze(0) if extra else y, target, axis), *rest])


def generates_masked_norms(function: _Function) -> _Function:
    """Registers the rewriter's function for a masked norm that no `fuse` has reached.

    Given the marker and its operands' types, it returns a region's marker and the places of that's
    operands among the norm's, or None.
    """
    _as_region.append(function)
    return function


def expand(*arrays: jax.Array, norm: Norm) -> list[jax.Array]:
    """Makes the call that a marker records, and returns its used results."""
    if "mask" not in norm.operands or norm.obstacle:
        return _run(*arrays, norm=norm)
    (as_region,) = _as_region
    if found := as_region(norm, [*map(jax.typeof, arrays)]):
        region, places = found
        return _run(*(arrays[place] for place in places), norm=region)
    if norm.option("implementation") == "cuda":
        raise ValueError("implementation='cuda' has no kernel for this norm with a mask")
    return _run(*arrays, norm=norm)


def _run(*arrays: jax.Array, norm: Norm) -> list[jax.Array]:
    with path.recording(weighs=False):  # The rewriter has decided.
        leaves = jax.tree.leaves(norm.call(dict(zip(norm.operands, arrays, strict=True))))
    first, *rest = (leaves[index] for index in norm.results)
    return [warn_on_cuda(first, norm.warning) if norm.warning else first, *rest]


def trace_what_is_used(norm: Norm, arrays: Sequence[Any]) -> tuple[Any, Any]:
    """The jaxpr that a marker stands for, and its constants."""
    closed = jax.make_jaxpr(functools.partial(expand, norm=norm))(*arrays)
    return pe.dce_jaxpr(closed.jaxpr, True, instantiate=True)[0], closed.consts


def _expand_what_is_used(*arrays: jax.Array, norm: Norm) -> list[jax.Array]:
    return jax.core.eval_jaxpr(*trace_what_is_used(norm, arrays), *arrays)


def _foresee(norm: Norm, types: tuple[Any, ...]) -> None:
    if norm.op.is_generated and not norm.option("axis_name"):  # Later, that axis is unbound.
        upcoming.note(_note_kernels, norm, tuple((t.shape, t.dtype) for t in types))


def _note_kernels(_: Any, norm: Norm, types: tuple[Any, ...]) -> None:
    """Removing the dead code of the marker's call notes the kernel in it."""
    trace_what_is_used(norm, [jax.ShapeDtypeStruct(*pair) for pair in types])


def _result_types(*types: Any, norm: Norm) -> Any:
    return jax.make_jaxpr(functools.partial(_run, norm=norm))(*types).out_avals


def _jvp(arrays: Sequence[jax.Array], tangents: Sequence[Any], *, norm: Norm) -> Any:
    return jvp_of_moving(functools.partial(expand, norm=norm), arrays, tangents)


def _transpose(cotangents: Sequence[Any], *arrays: Any, norm: Norm) -> list[Any]:
    """The norm is linear in the undefined operands, so its gradient is the same at any point."""
    linear = {
        i: ad.zeros_like_aval(a.aval) for i, a in enumerate(arrays) if ad.is_undefined_primal(a)
    }

    def run(moved: dict[int, jax.Array]) -> list[jax.Array]:
        return expand(*(moved.get(i, array) for i, array in enumerate(arrays)), norm=norm)

    (gradients,) = jax.vjp(run, linear)[1]([*map(ad.instantiate_zeros, cotangents)])
    return [gradients.get(i) for i in range(len(arrays))]


def _batch(axis: Any, arrays: Sequence[jax.Array], dims: Sequence[Any], *, norm: Norm) -> Any:
    mapped = frozenset(n for n, dim in zip(norm.operands, dims, strict=True) if dim is not None)
    arrays = [
        array if dim is None else jnp.moveaxis(array, dim, 0)
        for array, dim in zip(arrays, dims, strict=True)
    ]
    if norm.op.over_own_axis and axis.name in norm.axis_names:
        return norm.op.over_own_axis(norm, mapped, axis, arrays)
    if mapped:
        norm = dataclasses.replace(norm, maps=(*norm.maps, mapped))
    return primitive.bind(*arrays, norm=norm), [0 if mapped else None] * len(norm.results)


class _Marker(jax.extend.core.Primitive):
    def bind(self, *args: Any, **params: Any) -> Any:
        debugging.warn_if_hidden_from_checkify()
        return super().bind(*args, **params)


primitive = _Marker("jax_norm")
primitive.multiple_results = True
primitive.def_impl(expand)
primitive.def_abstract_eval(_result_types)
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
taylor.define_as(primitive, expand)
batching.fancy_primitive_batchers[primitive] = _batch
pe.dce_rules[primitive] = functools.partial(drop_unused, "norm", _foresee)
mlir.register_lowering(primitive, mlir.lower_fun(_expand_what_is_used, multiple_results=True))
