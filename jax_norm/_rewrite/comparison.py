"""`compare`: times a function with and without `accelerate`."""

import dataclasses
import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._rewrite import api
from jax_norm._runtime import extension

_ROUNDS = 9
_SECONDS_A_ROUND = 0.05  # Each side is called so long in a round, which hides the cost of waiting.


class Side(NamedTuple):
    """One program. `seconds` is the median time of a call, and the next two are its extremes."""

    seconds: float
    fastest: float
    slowest: float
    scratch_bytes: int
    compile_seconds: float  # With tracing and lowering.


class Timing(NamedTuple):
    """`difference` is the largest in any output, and `relative_difference` that over its size."""

    stock: Side
    accelerated: Side
    difference: float
    relative_difference: float

    @property
    def speedup(self) -> float:
        return self.stock.seconds / self.accelerated.seconds


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. `gradient` is None unless it was asked for."""

    forward: Timing
    gradient: Timing | None
    device: str
    remark: str  # Why no kernel ran, if none could.

    def __repr__(self) -> str:
        results = {"Forward": self.forward, "Forward and gradient": self.gradient}
        parts = [_table(title, result) for title, result in results.items() if result]
        return "\n\n".join([f"On {self.device}. {self.remark}".strip(), *parts])


def compare(fn: Callable[..., Any], *args: Any, grad: bool = False, **kwargs: Any) -> Comparison:
    """Times `fn(*args, **kwargs)` under `jit`, as it is and with `accelerate`. Print the result.

    The two run in turns after warming up, on the arrays' own devices. The result has each one's
    time and spread, scratch memory and compile time, and the largest difference in the outputs.

    Args:
      fn: A pure function. If an `accelerate` returned it, that one is used.
      grad: Whether also to time the gradients of all floating-point arguments.
    """
    if not isinstance(grad, bool):
        raise TypeError(f"grad must be True or False, got {grad!r}")
    if any(isinstance(a, jax.ShapeDtypeStruct | jax.core.Tracer) for a in jax.tree.leaves(args)):
        raise TypeError("args must be real arrays, because compare runs fn")
    mode = api.ACCELERATE
    if isinstance(fn, api.Accelerated) and fn._parts()[1].recognises:
        fn, mode = fn._parts()
    stock, arrays = api.with_arrays_apart(fn, args, kwargs, _is_array)
    arrays = jax.device_put(arrays)
    if grad and not any(map(_is_float, arrays.values())):
        raise ValueError("grad=True needs a floating-point array among args")

    sides = [_only_arrays(stock), _only_arrays(api.Accelerated(stock, mode))]
    try:
        forward, outputs = _measure("forward", sides, arrays)
        given = [
            jnp.sin(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype)
            for y in outputs
            if _is_float(y)
        ]
        gradient = (
            _measure("gradient", [*map(_with_gradient, sides)], arrays, given)[0] if grad else None
        )
    finally:
        _show("")
    (device, *_) = next((y.devices() for y in outputs), jax.devices())
    return Comparison(forward, gradient, device.device_kind, _why_no_kernels(device))


def _measure(title: str, functions: list[Callable[..., Any]], *args: Any) -> tuple[Timing, Any]:
    """Returns the measurement, and the first function's outputs."""
    programs, compile_seconds = [], []
    for name, function in zip(("stock", "accelerated"), functions, strict=True):
        _show(f"{title}: compiling the {name} function")
        start = time.perf_counter()
        programs.append(jax.jit(function).lower(*args).compile())
        compile_seconds.append(time.perf_counter() - start)
    before, after = (program(*args) for program in programs)

    def seconds_a_call(program: Any, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            outputs = program(*args)
        jax.block_until_ready(outputs)
        return (time.perf_counter() - start) / calls

    # XLA records a CUDA graph on a program's third run, so warming up takes more than that.
    *_, estimate = (seconds_a_call(program, 4) for program in programs * 2)
    calls = math.ceil(_SECONDS_A_ROUND / estimate)
    times: list[list[float]] = [[], []]
    for number in range(_ROUNDS):
        _show(f"{title}: round {number + 1} of {_ROUNDS}")
        for side in (number % 2, 1 - number % 2):  # Each goes first as often.
            times[side].append(seconds_a_call(programs[side], calls))

    stock, accelerated = (
        Side(statistics.median(rounds), min(rounds), max(rounds), _scratch_bytes(program), seconds)
        for rounds, program, seconds in zip(times, programs, compile_seconds, strict=True)
    )
    differences = np.array([(0, 0), *map(_difference, before, after)]).max(0)
    return Timing(stock, accelerated, *differences.tolist()), before


def _only_arrays(function: Callable[..., Any]) -> Callable[..., list[jax.Array]]:
    return lambda arrays: [y for y in jax.tree.leaves(function(arrays)) if isinstance(y, jax.Array)]


def _with_gradient(function: Callable[..., list[jax.Array]]) -> Callable[..., list[jax.Array]]:
    def run(arrays: dict[int, jax.Array], given: list[jax.Array]) -> list[jax.Array]:
        moving = {key: array for key, array in arrays.items() if _is_float(array)}
        outputs, pull_back = jax.vjp(
            lambda moved: [*filter(_is_float, function(arrays | moved))], moving
        )
        return jax.tree.leaves((outputs, pull_back(given)))

    return run


def _difference(before: jax.Array, after: jax.Array) -> tuple[float, float]:
    """Returns the largest difference, also over the largest value. A lone NaN is infinite."""
    if jnp.issubdtype(before.dtype, jax.dtypes.prng_key):
        before, after = jax.random.key_data(before), jax.random.key_data(after)
    a, b = (
        np.asarray(y).astype(complex if y.dtype.kind == "c" else float) for y in (before, after)
    )
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    largest = np.nan_to_num(np.abs(a[differs] - b[differs]), nan=np.inf, posinf=np.inf).max(
        initial=0
    )
    size = np.abs(a[np.isfinite(a)]).max(initial=0)
    return largest, largest / size if size else largest


def _scratch_bytes(program: Any) -> int:
    return program.memory_analysis().temp_size_in_bytes


def _why_no_kernels(device: Any) -> str:
    if api.is_disabled():
        return f"{api.DISABLE} is set, so both sides are the function as written."
    if device not in extension.local_gpus():
        return "There is no NVIDIA GPU here, so no kernel ran, and these times say nothing of one."
    return extension.why_unavailable() or ""


def _table(title: str, result: Timing) -> str:
    lines = [f"{title:22}{'ms a call':>10}  {'range':20}{'scratch MiB':>12}{'compile s':>11}"]
    for name, side in (("as it is", result.stock), ("with accelerate", result.accelerated)):
        spread = f"{side.fastest * 1e3:.4g} to {side.slowest * 1e3:.4g}"
        lines.append(
            f"  {name:20}{side.seconds * 1e3:10.4g}  {spread:20}"
            f"{side.scratch_bytes / 2**20:12.1f}{side.compile_seconds:11.2f}"
        )
    lines.append(
        f"  Speedup {result.speedup:.2f}x. The outputs differ by at most {result.difference:.1e}, "
        f"or {result.relative_difference:.1e} of an array's largest value."
    )
    return "\n".join(lines)


def _show(progress: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{progress}", end="", file=sys.stderr, flush=True)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _is_float(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
