"""Rewrites a call that writes to its arguments, as an NNX model's call does.

NNX lets an object change only under the trace that made it, and a rewrite starts its own trace.
So the call runs on copies, and each copy that it changed is then written into its original.

NNX's own transforms do the same, but they rebuild every object, changed or not. That would break a
model that `jax.jit` closes over or that threads share, and lose writes to plain lists and dicts.
"""

import collections
import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import errors, nnx

from jax_norm._primitive import marker
from jax_norm._rewrite import api

# From an object's id to the object and its counterpart. Holding the object keeps its id unique.
_Pairs = dict[int, tuple[Any, Any]]

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_VALUE = object()  # The key of a variable's value, beside its metadata.


@dataclasses.dataclass(eq=False)
class _Gap:
    """Stands for a leaf that the call has made, until the rewritten function has computed it."""

    is_reference: bool


def call_rewritten(function: Callable[..., Any], args: Any, kwargs: Any, mode: api.Mode) -> Any:
    """Calls the rewritten function, and carries out every write to the arguments."""
    originals: _Pairs = {}
    changed: list[Any] = []  # The originals of the copies that the call has changed.
    outcome: list[Any] = []  # The result and their new contents, with a `_Gap` for each leaf.
    gaps: list[_Gap] = []

    def run_on_copies() -> list[Any]:
        """Returns the leaves. Nothing else that belongs to the trace outlives this function."""
        copies: _Pairs = {}
        copied_args, copied_kwargs = _copy((args, kwargs), copies)
        before = [(old, new, _contents(new)) for old, new in copies.values() if new is not old]
        result = function(*copied_args, **copied_kwargs)
        written = [(old, new) for old, new, was in before if _differ(was, _contents(new))]
        leaves: list[Any] = []

        def take_out(leaf: Any) -> Any:
            if leaf is None or isinstance(leaf, str | int | float):
                return leaf
            gaps.append(_Gap(isinstance(leaf, jax.Ref)))
            # A reference cannot leave the trace that made it, but its value can.
            leaves.append(leaf[...] if isinstance(leaf, jax.Ref) else leaf)
            return gaps[-1]

        gaps.clear()
        originals.update({id(old): (old, old) for old, _ in copies.values()})
        changed[:] = (old for old, _ in written)
        back = {id(new): (new, old) for old, new in copies.values()}
        outcome[:] = _copy([result, *(_contents(new) for _, new in written)], back, take_out)
        return leaves

    leaves = api.run(run_on_copies, mode)
    for gap, leaf in zip(gaps, leaves, strict=True):
        originals[id(gap)] = gap, jax.new_ref(leaf) if gap.is_reference else leaf
    result, *new_contents = _copy(outcome, originals)
    # `explain` changes no state, so there a model from outside its trace just stays as it is.
    is_explaining = api.EXPLAINING in marker.marking_for.value
    for original, contents in zip(changed, new_contents, strict=True):
        with contextlib.suppress(*[errors.TraceContextError] * is_explaining):
            if isinstance(original, nnx.Pytree):
                _check_writable(original)
            _fill(original, contents)
    return result


def _copy(node: Any, pairs: _Pairs, on_leaf: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """Returns a deep copy that belongs to the current trace, and keeps sharing and cycles.

    An object in `pairs` is replaced by its counterpart. Leaves, such as arrays, are not copied.
    """
    if id(node) in pairs:
        return pairs[id(node)][1]

    def copy_child(child: Any) -> Any:
        return _copy(child, pairs, on_leaf)

    new: object
    if _is_variable(node):
        new = node.from_metadata(node.get_raw_value(), dict(node.get_metadata()))
    elif isinstance(node, nnx.Pytree):
        new = object.__new__(type(node))
    elif type(node) in (list, *_DICTS):
        new = copy.copy(node)
    elif jax.tree_util.all_leaves([node]):
        pairs[id(node)] = node, on_leaf(node)
        return pairs[id(node)][1]
    else:  # This includes a module's record of its trace, which starts afresh when it is rebuilt.
        new = jax.tree.map(copy_child, node, is_leaf=lambda child: child is not node)
    pairs[id(node)] = node, new
    _fill(new, {key: copy_child(child) for key, child in _contents(node).items()})
    return new


def _contents(node: Any) -> dict[Any, Any]:
    """Returns all that a call can change in this object itself."""
    if _is_variable(node):
        return {_VALUE: node.get_raw_value(), **node.get_metadata()}
    if type(node) is list:
        return dict(enumerate(node))
    return dict(node if type(node) in _DICTS else getattr(node, "__dict__", {}))


def _fill(node: Any, contents: dict[Any, Any]) -> None:
    """Undoes `_contents`."""
    if _is_variable(node):
        node.set_raw_value(contents[_VALUE])
        node.set_metadata({key: value for key, value in contents.items() if key is not _VALUE})
    elif type(node) is list:
        node[:] = contents.values()
    elif type(node) in _DICTS:
        node.clear()
        node.update(contents)
    elif hasattr(node, "__dict__"):
        object.__setattr__(node, "__dict__", contents)
        for name, value in contents.items() if isinstance(node, nnx.Pytree) else ():
            # NNX adds a new attribute to the state if it is an array, but not if it is traced.
            if isinstance(value, jax.Array) and nnx.is_data(value):
                setattr(node, name, nnx.data(value))


def _differ(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    return [*old] != [*new] or any(old[key] is not new[key] for key in old)


def _is_variable(node: Any) -> bool:
    """Returns whether it is a variable other than a hijax one, whose writes JAX itself traces."""
    return issubclass(type(node), nnx.Variable)


def _check_writable(module: nnx.Pytree) -> None:
    """Raises as the stock call does, if a transform around the call closed over the module."""
    name = type(module).__name__
    module._check_valid_context(lambda: f"Cannot mutate '{name}' from different trace level")
