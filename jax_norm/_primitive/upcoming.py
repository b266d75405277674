"""The calls that are about to be lowered, so that their kernels can compile side by side.

JAX lowers one equation at a time, and a custom call needs its code at once. But just before that,
JAX removes dead code, which shows each call to its dead-code rule. Those rules note the calls here,
and the first generated kernel that is lowered starts compiling all of them. A note that turns out
to be wrong or missing costs only time.
"""

import collections
import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from typing import Any

_CAPACITY = 256

_notes: collections.OrderedDict[tuple[Any, ...], None] = collections.OrderedDict()
_is_ignoring = contextvars.ContextVar("is_ignoring", default=False)


def note(start: Callable[..., None], *args: Hashable) -> None:
    """Notes a call of `start(context, *args)`, for the context of the next lowering for CUDA."""
    if not _is_ignoring.get():
        _notes[start, *args] = None
    if len(_notes) > _CAPACITY:
        _pop()


@contextlib.contextmanager
def ignoring() -> Iterator[None]:
    """Takes no notes meanwhile. It is for dead code removal that no lowering follows."""
    token = _is_ignoring.set(True)
    try:
        yield
    finally:
        _is_ignoring.reset(token)


def start_all(context: Any) -> None:
    """Makes the noted calls. With no context, it only forgets them."""
    while entry := _pop():  # Starting one call may note more.
        start, *args = entry
        if context is not None:
            # A note may come from another program, whose named axes or settings are gone by now.
            # If a call of this program has a fault, lowering that call reports it.
            with contextlib.suppress(Exception):
                start(context, *args)


def _pop() -> tuple[Any, ...] | None:
    with contextlib.suppress(KeyError):
        return _notes.popitem(last=False)[0]
    return None
