"""Traces and rewrites a function as `accelerate` would, without running it."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_norm._primitive import partitioning
from jax_norm._rewrite import api
from jax_norm._rewrite.explain.places import Place
from jax_norm._rewrite.explain.report import Report
from jax_norm._rewrite.explain.rows import rows_of
from jax_norm._rewrite.graph import all_eqns
from jax_norm._rewrite.rewrite import rewrite
from jax_norm._rewrite.tracing import trace
from jax_norm._runtime import extension

_UNBOUND = re.compile(r"unbound axis name: (.+?)(\. |\.?$)")


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Returns a printable table of the norms in `accelerate(fn)(*args, **kwargs)`.

    Each row has a norm's shape and dtype, its path on an NVIDIA GPU, what is fused with it, the
    reason where not, the estimated saving, and its place in the model. It needs no GPU, runs
    nothing and changes no state. Arrays may be given as `jax.ShapeDtypeStruct`. If the arguments or
    the function shard an array over several devices, it compiles the function to learn how XLA
    shards each norm.
    """
    call, abstract = api.with_arrays_apart(fn, args, kwargs, _is_abstract)
    if api.is_disabled():
        return Report((), f"{api.DISABLE} is set, so accelerate calls the function as written.")
    leaves = jax.tree.leaves_with_path(api.everything_in_call(fn, args, kwargs))
    return _with_its_axes(functools.partial(_report, call, abstract, leaves))


def _report(call: Callable[..., Any], abstract: Any, leaves: Any, has_free_axes: bool) -> Report:
    """Returns the report. `leaves` has all of the call's with their paths, and `abstract` some."""
    traced = trace(call, api.EXPLAINING, abstract)
    rewritten = rewrite(traced.jaxpr, recognises=True)
    jaxpr, arrays = rewritten.jaxpr, (traced.consts, jax.tree.leaves(abstract))

    names = {id(leaf): _name_of(keys) for keys, leaf in leaves}
    paths = [names.get(id(const), "") for const in traced.consts]
    paths += [_name_of(leaves[index][0]) for index in abstract]
    place = Place((), dict(zip((*jaxpr.constvars, *jaxpr.invars), paths, strict=True)))

    with partitioning.recording() as verdicts:
        if not has_free_axes and any(map(_has_several_devices, _shardings(jaxpr, arrays))):
            run = jax.jit(lambda consts, args: jax.core.eval_jaxpr(jaxpr, consts, *args))
            run.lower(*arrays).compile()
    reason = extension.why_unavailable()
    remark = f"Until this is mended, all take the JAX path: {reason}" if reason else ""
    return Report(tuple(rows_of(rewritten, place, verdicts)), remark)


def _with_its_axes(function: Callable[[bool], Report]) -> Report:
    """Calls the function as a `pmap` over all devices would, if it names an axis that is unbound.

    Its argument says whether it has needed that.
    """
    axes: dict[str, int] = {}
    reports: list[Report] = []
    while not reports:
        try:
            if axes:
                run = lambda: reports.append(function(True))  # noqa: E731
                jax.make_jaxpr(run, axis_env=[*axes.items()])()
            else:
                reports.append(function(False))
        except (NameError, ValueError) as error:  # Our own norms turn the first into the second.
            found = _UNBOUND.search(str(error)) or _UNBOUND.search(str(error.__context__))
            if not found or found[1] in axes:
                raise
            axes[found[1]] = jax.device_count()
    return reports[0]


def _name_of(keys: Any) -> str:
    """Returns a leaf's path inside the model or the argument that holds it."""
    inner = keys[1:] if keys[0].idx == 0 else keys[2:]
    # An NNX variable holds its array under a key of its own.
    return re.sub(r"/\.?(raw_)?value$", "", jax.tree_util.keystr(inner, simple=True, separator="/"))


def _shardings(jaxpr: Any, arrays: Any) -> Iterator[Any]:
    """Yields the arrays' shardings, and all that the equations hold, among their other values."""
    yield from (getattr(array, "sharding", None) for array in jax.tree.leaves(arrays))
    for eqn in all_eqns(jaxpr):
        for value in eqn.params.values():
            yield from value if type(value) is tuple else (value,)


def _has_several_devices(value: Any) -> bool:
    if isinstance(value, NamedSharding) and isinstance(value.mesh, jax.sharding.AbstractMesh):
        return value.mesh.size > 1 and jax.sharding.get_mesh().size > 1
    return isinstance(value, jax.sharding.Sharding) and value.num_devices > 1


def _is_abstract(leaf: Any) -> bool:
    """Returns whether to trace the leaf, as `jit` would. NumPy's arithmetic is out of sight."""
    is_data = isinstance(leaf, np.ndarray) and (
        leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number)
    )
    return is_data or isinstance(leaf, jax.ShapeDtypeStruct)
