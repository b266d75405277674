"""While `fuse` traces, each public norm leaves one equation that records how it was called.

`fuse` edits those records. A marker turns into the call that it records when it is differentiated,
lowered or run.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jax_norm._core import path
from jax_norm._core.kernel import Arrays, Names
from jax_norm._core.primitive import drop_unused, jvp_of_moving

# Who is tracing, and whose layers they switch. It is part of jit's cache key, so that a function
# which was traced without it is traced again.
tracers = jax.make_user_context(default_value=frozenset())

_ARRAYS = frozenset(
    [
        "x",
        "scale",
        "bias",
        "mean",
        "var",
        "mask",
        "residual",
        "pre_bias",
        "post_scale",
        "post_bias",
        "dropout_key",
        "row_scale",
        "layer_scale",
        "parallel_x",
        "parallel_scale",
        "parallel_bias",
    ]
)
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Norm:
    """The static part of a marker."""

    function: Callable[..., Any]
    operands: Names
    options: tuple[tuple[str, Any], ...]
    results: tuple[int, ...] = ()  # The leaves of the function's result that are used. y is 0.
    maps: tuple[frozenset[str], ...] = ()  # The operands of each vmap, from the innermost.
    channels_last: bool = False  # Transposes around the call, for XLA to cancel.
    obstacle: str | None = None  # Why it takes the JAX path.
    fused: tuple[str, ...] = ()
    left_alone: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.function.__name__.removesuffix("_with_shortcut")

    @property
    def feature_option(self) -> str:
        return "feature_axes" if self.name.startswith("batch") else "feature_axis"

    def option(self, name: str) -> Any:
        return dict(self.options).get(name)

    def with_options(self, **changes: Any) -> "Norm":
        return dataclasses.replace(self, options=tuple((dict(self.options) | changes).items()))

    def call(self, arrays: Arrays) -> Any:
        function = _call_channels_last if self.channels_last else _call
        run = functools.partial(function, self)
        for mapped in self.maps:
            run = jax.vmap(run, ({name: 0 if name in mapped else None for name in arrays},))
        with tracers(frozenset()):
            return run(arrays)


def marked(function: _Function) -> _Function:
    """Decorates a public norm."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        if not tracers.value:
            return function(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        # This also checks the arguments.
        with tracers(frozenset()), path.recording() as obstacles:
            tree: Any = jax.tree.structure(jax.eval_shape(lambda: function(**given)))
        arrays = {n: jnp.asarray(v) for n, v in given.items() if n in _ARRAYS and v is not None}
        options = tuple((n, _frozen(v)) for n, v in given.items() if n not in arrays)
        results = tuple(range(tree.num_leaves))
        norm = Norm(function, tuple(arrays), options, results, obstacle=obstacles[0])
        return tree.unflatten(primitive.bind(*arrays.values(), norm=norm))

    return cast(_Function, public)


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
    return tuple(map(_frozen, value)) if is_sequence else value


def _call(norm: Norm, arrays: Arrays) -> Any:
    return norm.function(**dict(norm.options) | arrays)


def _call_channels_last(norm: Norm, arrays: Arrays) -> Any:
    x = arrays["x"]
    axis = int(np.ravel(norm.option(norm.feature_option))[0]) % x.ndim
    extra = int(axis == 0 and norm.feature_option == "feature_axis")  # A lone sample's batch axis.

    def move(array: jax.Array) -> jax.Array:
        return jax.lax.broadcast_to_rank(jnp.moveaxis(array, axis, -1), x.ndim + extra)

    tree: Any
    moved = {name: move(array) if array.ndim == x.ndim else array for name, array in arrays.items()}
    (y, *rest), tree = jax.tree.flatten(
        _call(norm.with_options(**{norm.feature_option: -1}), moved)
    )
    return tree.unflatten([jnp.moveaxis(y.squeeze(0) if extra else y, -1, axis), *rest])


def _expand(*arrays: jax.Array, norm: Norm) -> list[jax.Array]:
    leaves = jax.tree.leaves(norm.call(dict(zip(norm.operands, arrays, strict=True))))
    return [leaves[index] for index in norm.results]


def trace_what_is_used(norm: Norm, arrays: Sequence[Any]) -> tuple[Any, Any]:
    """The jaxpr that a marker stands for, and its constants."""
    closed = jax.make_jaxpr(functools.partial(_expand, norm=norm))(*arrays)
    return pe.dce_jaxpr(closed.jaxpr, True, instantiate=True)[0], closed.consts


def _expand_what_is_used(*arrays: jax.Array, norm: Norm) -> list[jax.Array]:
    return jax.core.eval_jaxpr(*trace_what_is_used(norm, arrays), *arrays)


def _result_types(*types: Any, norm: Norm) -> Any:
    return jax.make_jaxpr(functools.partial(_expand, norm=norm))(*types).out_avals


def _jvp(arrays: Sequence[jax.Array], tangents: Sequence[Any], *, norm: Norm) -> Any:
    return jvp_of_moving(functools.partial(_expand, norm=norm), arrays, tangents)


def _batch(axis: Any, arrays: Sequence[jax.Array], dims: Sequence[Any], *, norm: Norm) -> Any:
    mapped = frozenset(n for n, dim in zip(norm.operands, dims, strict=True) if dim is not None)
    names = norm.option("axis_name")
    names = names if isinstance(names, tuple) else (names,)
    arrays = [
        array if dim is None else jnp.moveaxis(array, dim, 0)
        for array, dim in zip(arrays, dims, strict=True)
    ]
    if axis.name in names:
        return _share_statistics(axis, arrays, mapped, norm, names)
    if mapped:
        norm = dataclasses.replace(norm, maps=(*norm.maps, mapped))
    return primitive.bind(*arrays, norm=norm), [0 if mapped else None] * len(norm.results)


def _share_statistics(
    axis: Any, arrays: list[jax.Array], mapped: frozenset[str], norm: Norm, names: tuple[Any, ...]
) -> Any:
    """Batch norm over vmap's own axis, which is then just one more axis to reduce."""
    is_whole = mapped == {"x", "residual"}.intersection(norm.operands)
    if is_whole and not (norm.maps or norm.option("axis_index_groups") or norm.obstacle):
        rank = arrays[0].ndim - 1
        whole = norm.with_options(
            feature_axes=tuple(int(a) % rank + 1 for a in np.ravel(norm.option("feature_axes"))),
            axis_name=tuple(name for name in names if name != axis.name),
        )
        return primitive.bind(*arrays, norm=whole), [None if i else 0 for i in norm.results]

    dims = [0 if name in mapped else None for name in norm.operands]
    out = [None if i and not norm.option("axis_index_groups") else 0 for i in norm.results]
    run = functools.partial(_expand, norm=norm)
    return jax.vmap(run, tuple(dims), out, axis.name, axis.size)(*arrays), out


primitive = jax.extend.core.Primitive("jax_norm")
primitive.multiple_results = True
primitive.def_impl(_expand)
primitive.def_abstract_eval(_result_types)
ad.primitive_jvps[primitive] = _jvp
batching.fancy_primitive_batchers[primitive] = _batch
pe.dce_rules[primitive] = functools.partial(drop_unused, "norm")
mlir.register_lowering(primitive, mlir.lower_fun(_expand_what_is_used, multiple_results=True))
