"""Accelerates the methods of a model that is an object, as those of NNX and Equinox are."""

import functools
import inspect
import numbers
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_norm._rewrite.api import Mode

# Given a function of the model and further arguments, those arguments and a mode, it calls the
# rewritten function.
Caller = Callable[[Callable[..., Any], Any, Any, Mode], Any]

_DATA = (jax.Array, np.ndarray, np.generic, numbers.Number, str, bytes)


class _OpaqueResult(Exception):
    """A method returned an object that may hide a copy of a part of the model."""


def with_accelerated_methods(model: Any, framework: str, call: Caller) -> Any:
    """Returns the subclass with accelerated methods, which may already be the model's class."""
    return _subclass(vars(type(model)).get("_unaccelerated", type(model)), framework, call)


def is_one_stock_layer(model: Any, layers_package: str, parts: list[Any], module: type) -> bool:
    """Returns whether the model has none of the user's code, and so no norm but a stock layer."""
    is_stock = type(model).__module__.startswith(layers_package)
    return is_stock and not any(isinstance(part, module) and part is not model for part in parts)


@functools.cache
def _subclass(base: Any, framework: str, call: Caller) -> Any:
    mode = Mode(f"{framework}.accelerate")
    members = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    for name in dir(base):
        member = inspect.getattr_static(base, name)
        if name == "__call__":
            members[name] = _always(base, name, mode, call)
        elif not name.startswith("_") and _is_users_method(member):
            members[name] = _while_tracing(base, name, mode._replace(is_quiet=True), call)
    return _quiet_subclass(base, members | {"_unaccelerated": base})


def _quiet_subclass(base: Any, members: dict[str, Any]) -> Any:
    """Returns a subclass for which only the framework's own `__init_subclass__` has run.

    A user's hook may demand keywords, or enter the class into a registry in its base's place.
    """
    hooks = [c for c in base.__mro__ if "__init_subclass__" in vars(c) and _is_stock(c)]
    if not hooks:
        return type(base)(base.__name__, (_without_hooks(base), base), members)
    # The framework's hook calls the next class's, so a second stop lies right after it.
    later = base.__mro__[base.__mro__.index(hooks[-1]) + 1 :]
    stop = types.new_class("WithoutLaterHooks", (_without_hooks(object), *later))
    subclass = type(base)(base.__name__, (_without_hooks(base), base, stop), members)
    options = {"pytree": base._pytree__is_pytree} if hasattr(base, "_pytree__is_pytree") else {}
    vars(hooks[-1])["__init_subclass__"].__func__(subclass, **options)
    return subclass


def _without_hooks(like: Any) -> type:
    """Returns a new mixin, which keeps the `__init_subclass__` of later bases from running.

    It adds `__dict__` to the same class as `like` does, so that an instance can change its class.
    """
    while like.__dictoffset__:
        like = like.__base__
    return type("WithoutHooks", (like,), {"__init_subclass__": lambda cls, **_: None})


def _is_stock(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith(("flax.", "equinox."))


def _is_users_method(member: Any) -> bool:
    """Returns whether the user wrote the method, even under a decorator such as `jit`."""
    is_method = callable(member) and hasattr(member, "__get__")
    if not is_method or isinstance(member, staticmethod | type):
        return False
    function = inspect.unwrap(member)
    is_lazy = inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function)
    return not (_is_stock(function) or is_lazy)


def _stock_method(base: Any, name: str) -> Callable[..., Any]:
    member = inspect.getattr_static(base, name)
    return lambda self, /, *args, **kwargs: member.__get__(self, base)(*args, **kwargs)


def _always(base: Any, name: str, mode: Mode, call: Caller) -> Any:
    # Containers such as `nnx.Sequential`, and `jit`, read the signature.
    @functools.wraps(getattr(base, name), assigned=("__name__", "__doc__"), updated=())
    def __call__(*args: Any, **kwargs: Any) -> Any:
        return call(_stock_method(base, name), args, kwargs, mode)

    return __call__


def _while_tracing(base: Any, name: str, mode: Mode, call: Caller) -> Any:
    """Rewrites a method only under `jit`. Elsewhere it may print, or branch on values."""
    member, stock = inspect.getattr_static(base, name), _stock_method(base, name)

    def checked(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        if not all(isinstance(leaf, _DATA) for leaf in jax.tree.leaves(result)):
            raise _OpaqueResult
        return result

    @functools.wraps(member, assigned=("__name__", "__doc__"), updated=())
    def method(*args: Any, **kwargs: Any) -> Any:
        is_traced = hasattr(member, "lower") or isinstance(
            jax.lax.iota(np.int8, 1), jax.core.Tracer
        )
        try:
            return call(checked, args, kwargs, mode) if is_traced else stock(*args, **kwargs)
        except _OpaqueResult:
            return stock(*args, **kwargs)

    return method
