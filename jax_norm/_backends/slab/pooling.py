"""Prints what a slab kernel does with windows. src/device/region/windows.cuh has the rest."""

import math
from collections.abc import Iterable, Iterator

from jax_norm._backends.codegen.buffers import Role
from jax_norm._backends.codegen.expressions import type_of
from jax_norm._backends.codegen.maps import type_and_map
from jax_norm._backends.slab.spec import SlabSpec
from jax_norm._region.windows import WINNERS

_LOADED_BYTES = 144  # A thread keeps so much of a window's inputs in flight, in its registers.


def definition(spec: SlabSpec) -> Iterator[str]:
    if spec.windows:
        axes = (f"WindowAxis{{{', '.join(map(str, axis))}}}" for axis in spec.windows.axes)
        yield f"using W = Windows<{spec.channels}, {', '.join(axes)}>;"


def needs(spec: SlabSpec) -> dict[str, int]:
    """Returns the attributes by which the handler checks x's shape against the windows."""
    if not spec.windows:
        return {}
    sizes = spec.windows.positions, spec.windows.count, spec.channels
    return dict(zip(("image_positions", "image_windows", "channels"), sizes, strict=True))


def gradient_call(spec: SlabSpec, method: str, number: int, *args: str) -> str:
    """Returns the call of a method on a pooled gradient, and on any winners."""
    winners = spec.number_of(WINNERS) if spec.windows and spec.windows.is_max else -1
    kind = type_of(spec.buffers[number].dtype)
    return f"{method}<{kind}, W>({number}, {winners}, {', '.join(args)});"


def pass_over_windows(spec: SlabSpec, at_each_tap: Iterable[str]) -> Iterator[str]:
    """Yields forward's second pass. Those lines read the arrays `loaded`, and add to `pooled`."""
    assert spec.windows is not None
    names = {spec.program.nodes[number].param for number in spec.passes[1]}
    inputs = {n: buffer for n, buffer in spec.with_role(Role.INPUT).items() if buffer.name in names}
    tap_bytes = sum(spec.vector_size * buffer.dtype.itemsize for buffer in inputs.values())
    batches = math.ceil(spec.windows.taps / max(_LOADED_BYTES // max(tap_bytes, 1), 1))
    batch = math.ceil(spec.windows.taps / batches)
    each_tap = [
        "#pragma unroll",
        f"for (int t = 0; t < {batch}; ++t) {{",
        "const auto tap = W::tap_of(window, first + t, walk.first_channel);",
        "if (first + t >= W::kTaps || !tap.exists) continue;",
    ]
    yield "each_window<W>(walk, [&](uint32_t window) {"
    yield f"{'WindowMax' if spec.windows.is_max else 'WindowSum'}<V> pooled;"
    yield from ["#pragma unroll 1", f"for (int first = 0; first < W::kTaps; first += {batch}) {{"]
    for number, buffer in inputs.items():
        yield f"Vector<{type_of(buffer.dtype)}, V> loaded{number}[{batch}];"
    for opening, is_aligned in (("if (fusion().aligned) {", "true"), ("} else {", "false")):
        yield from [opening, *each_tap]
        for number in inputs:
            how = type_and_map(spec.buffers, number)
            yield f"loaded{number}[t] = load_elements<{how}>({number}, tap.offset, {is_aligned});"
        yield "}"
    yield from ["}", *each_tap, "const Place at(tap.offset, 0, 0);", *at_each_tap, "}", "}"]
    yield "const auto result = W::result_of(window, walk.first_channel);"
    for number, buffer in spec.with_role(Role.POOLED_OUTPUT).items():
        if buffer.name == WINNERS:
            yield f"write_winners({number}, result, pooled);"
        else:
            yield f"write_pooled<{type_of(buffer.dtype)}>({number}, result, pooled.values);"
    yield "});"
