"""Takes traced arrays out of objects that are no pytrees, such as dataclasses, and puts others in.

Only the objects that lead to such an array are copied. All others keep their identity.
"""

import collections
import copy
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core


class Uncopyable(Exception):
    """A traced array lies in an object that cannot be copied, such as a closure."""


def take_apart(objects: list[Any], arrays: list[jax.Array]) -> Callable[[Iterator[Any]], list[Any]]:
    """Appends the current trace's arrays in the objects to `arrays`.

    Returns a function that builds the objects again from as many other arrays. It holds no tracer.
    """
    tracers, holders, others = _search(objects)
    if not tracers:
        return lambda _: objects
    if any(isinstance(holder, types.FunctionType) for holder in holders):  # deepcopy shares those.
        raise Uncopyable
    arrays += tracers
    gaps = [object() for _ in tracers]
    try:
        hollow = copy.deepcopy(objects, others | dict(zip(map(id, tracers), gaps, strict=True)))
    except TypeError as error:
        raise Uncopyable from error
    return lambda new: copy.deepcopy(hollow, others | {id(gap): next(new) for gap in gaps})


def _search(objects: list[Any]) -> tuple[list[Any], list[Any], dict[int, Any]]:
    """Returns the current trace's arrays, the objects that lead to them, and the others by id."""
    found: dict[int, Any] = {id(objects): objects}
    order: list[Any] = [objects]
    parents = collections.defaultdict(list)
    for parent in order:
        for child in _referents(parent):
            parents[id(child)].append(parent)
            if id(child) not in found:
                found[id(child)] = child
                order.append(child)

    with jax.extend.core.take_current_trace() as trace:
        tracers = [node for node in order if _is_tracer(node) and node._trace is trace]
    leading = [found.pop(id(tracer)) for tracer in tracers]
    for child in leading:
        leading += [found.pop(id(parent)) for parent in parents[id(child)] if id(parent) in found]
    return tracers, leading[len(tracers) :], found


def _referents(node: Any) -> list[Any]:
    """Returns what an object holds, apart from the classes and globals of its program."""
    if _is_tracer(node) or issubclass(type(node), type | types.ModuleType):
        return []
    if type(node) is types.FunctionType:
        return [node.__closure__, node.__defaults__, node.__kwdefaults__, node.__dict__]
    return gc.get_referents(node)


def _is_tracer(node: Any) -> bool:
    return issubclass(type(node), jax.core.Tracer)
