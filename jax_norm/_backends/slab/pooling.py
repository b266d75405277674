"""Prints what a slab kernel does with windows. src/device/region/windows.cuh has the rest."""

import math
from collections.abc import Iterable, Iterator

from jax_norm._backends.codegen.buffers import Role
from jax_norm._backends.codegen.expressions import literal, type_of
from jax_norm._backends.codegen.maps import type_and_map
from jax_norm._backends.slab.spec import SlabSpec
from jax_norm._region.windows import WINNERS

_LOADED_BYTES = 144  # A thread keeps so much of its inputs in flight, in its registers.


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


def pass_over_windows(spec: SlabSpec, at_each_tap: Iterable[str]) -> Iterator[str]:
    """Yields forward's second pass. Those lines read the arrays `loaded`, and add to `pooled`."""
    windows = spec.windows
    assert windows is not None
    yield "each_window<W, false>(walk, [&](uint32_t window) {"
    yield f"{'WindowMax' if windows.is_max else 'WindowSum'}<V> pooled;"
    yield from _each_tap(spec, spec.passes[1], "W", windows.taps, at_each_tap)
    yield "const auto result = W::result_of(window, walk.first_channel);"
    for number, buffer in spec.with_role(Role.POOLED_OUTPUT).items():
        if buffer.name == WINNERS:
            yield f"write_winners({number}, result, pooled);"
        else:
            yield f"write_pooled<{type_of(buffer.dtype)}>({number}, result, pooled.values);"
    yield "});"


def pass_over_cells(spec: SlabSpec, is_first: bool, at_each_tap: Iterable[str]) -> Iterator[str]:
    """Yields one of backward's passes. Those lines read the arrays `loaded`, and `gradient`."""
    assert spec.windows is not None
    windows, inputs = spec.windows, spec.with_role(Role.POOLED)
    number = next(number for number, buffer in inputs.items() if buffer.name != WINNERS)
    winners = spec.number_of(WINNERS) if windows.is_max else number
    yield f"each_window<W::Cells, {literal(is_first)}>(walk, [&](uint32_t window) {{"
    kind = type_of(inputs[number].dtype)
    yield f"CellGradient<{kind}, V, W, {literal(windows.is_max)}> gradient;"
    args = f"{number}, {winners}, window, walk.first_channel, kAligned, gradient"
    yield from _aligned_or_not([f"load_gradient({args});"])
    taps = math.prod(axis.stride for axis in windows.axes)
    yield from _each_tap(spec, spec.passes[not is_first], "W::Cells", taps, at_each_tap)
    yield "});"


def read_loaded(spec: SlabSpec, number: int, name: str) -> tuple[str, str]:
    """Returns the line that gives a tap's vector, and the expression for its element i."""
    buffer = spec.buffers[number]
    if buffer.role == Role.BITS:
        return "", f"loaded{number}[t] >> i & 1"
    if buffer.role == Role.POOLED:
        return f"Values {name}; gradient.at(first + t, {name});", f"{name}[i]"
    call = f"widen<{type_of(buffer.dtype)}>(loaded{number}[t].words, {name});"
    return f"Values {name}; {call}", f"{name}[i]"


def _each_tap(
    spec: SlabSpec, nodes: list[int], windows: str, taps: int, lines: Iterable[str]
) -> Iterator[str]:
    """Loads those nodes' inputs for a batch of taps at a time, and runs the lines for each tap."""
    names = {spec.program.nodes[number].param for number in nodes}
    inputs = {n: b for n, b in spec.with_role(Role.INPUT, Role.BITS).items() if b.name in names}
    tap_bytes = sum(max(spec.elements(n) * b.dtype.itemsize, 4) for n, b in inputs.items())
    batch = math.ceil(taps / math.ceil(taps / max(_LOADED_BYTES // max(tap_bytes, 1), 1)))
    loop = [
        "#pragma unroll",
        f"for (int t = 0; t < {batch}; ++t) {{",
        f"const auto tap = {windows}::tap_of(window, first + t, walk.first_channel);",
        f"if (first + t >= {taps} || !tap.exists) continue;",
    ]
    loads = []
    yield from ["#pragma unroll 1", f"for (int first = 0; first < {taps}; first += {batch}) {{"]
    for number, buffer in inputs.items():
        if buffer.role == Role.BITS:
            kind, call = "unsigned", f"load_bits({number}, tap.offset)"
        else:
            kind, how = f"Vector<{type_of(buffer.dtype)}, V>", type_and_map(spec.buffers, number)
            call = f"load_elements<{how}>({number}, tap.offset, kAligned)"
        yield f"{kind} loaded{number}[{batch}];"
        loads.append(f"loaded{number}[t] = {call};")
    yield from _aligned_or_not([*loop, *loads, "}"])
    yield from [*loop, "const Place at(tap.offset, 0, 0);", *lines, "}", "}"]


def _aligned_or_not(lines: list[str]) -> list[str]:
    both = (
        ["{", f"constexpr bool kAligned = {value};", *lines, "}"] for value in ("true", "false")
    )
    return ["if (fusion().aligned)", *next(both), "else", *next(both)]
