"""Times norms and softmaxes with their neighbours, beside XLA and the memory floor."""

import argparse
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_norm
from benchmarks import jax_peers, timing
from benchmarks.activations import ACTIVATION_TABLES
from benchmarks.moves import MOVES
from benchmarks.regions import GROUPS, TABLES, Region, plain
from benchmarks.timing import print_row

ALL_TABLES = TABLES | {"moves": MOVES} | ACTIVATION_TABLES

_SETS = 3  # Of inputs. Each is several times as large as L2.

_WITHOUT_GRADIENTS = ("mask", "padding", "drop", "angle", "allowed", "label")


def ours(region: Region) -> Callable[..., Any]:
    if region.norm == "softmax":
        return jax_norm.accelerate(xla(region))

    def norm(*arrays: Any, **options: Any) -> jax.Array:
        options |= {"num_groups": GROUPS} if region.norm == "group" else {}
        y = getattr(jax_norm, f"{region.norm}_norm")(*arrays, **options, implementation="cuda")
        return y[0] if region.norm == "batch" else y

    return jax_norm.fuse(functools.partial(region.function, norm))


def xla(region: Region) -> Callable[..., Any]:
    return functools.partial(region.function, plain(region.norm))


def step_of(region: Region, function: Callable[..., Any]) -> Callable[..., Any]:
    """Takes the region's arguments and its results' gradients. It runs backward if there is one."""
    kinds = ("like x", *region.operands)
    moving = [i for i, kind in enumerate(kinds) if kind not in _WITHOUT_GRADIENTS]

    def step(arguments: list[jax.Array], given: Any) -> Any:
        if region.passes[1] is None:
            return function(*arguments)

        def run(moved: dict[int, jax.Array]) -> Any:
            return function(*(moved.get(i, array) for i, array in enumerate(arguments)))

        outputs, pull_back = jax.vjp(run, {i: arguments[i] for i in moving})
        # In a model, other layers lie between the two directions.
        outputs, given = jax.lax.optimization_barrier((outputs, given))
        (gradients,) = pull_back(given)
        return outputs, {i: gradient for i, gradient in gradients.items() if i != region.passed_on}

    return step


def step_types(region: Region) -> Any:
    return region.types(), jax.eval_shape(xla(region), *region.types())


def workload(region: Region, function: Callable[..., Any]) -> timing.Workload:
    tree: Any
    types, tree = jax.tree.flatten(step_types(region))

    def draw(index: int) -> Any:
        seeds = range(index * len(types), (index + 1) * len(types))
        return tree.unflatten(_draw(s, t.shape, t.dtype) for s, t in zip(seeds, types, strict=True))

    return timing.Workload(jax.jit(step_of(region, function)), draw, _SETS, jax.block_until_ready)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    if dtype == jnp.int32:  # Labels, which every vocabulary here has room for.
        return jax.random.randint(jax.random.key(seed), shape, 0, 2**15)
    values = jax.random.normal(jax.random.key(seed), shape)
    return values > -1.28 if dtype == jnp.bool_ else values.astype(dtype)


def report(regions: dict[str, Region], workloads: Any, bytes_a_microsecond: float) -> None:
    print_row("region", "x", "floor", "jax_norm", "XLA", "jax_norm / floor", "XLA / jax_norm")
    print_row(*["---"] * 7)
    ratios = []
    for name, region in regions.items():
        floor = (region.passes[1] or region.passes[0]) * 2 * math.prod(region.shape)
        floor /= bytes_a_microsecond
        own, other = map(timing.kernel_time, workloads[name])
        ratios.append((own / floor, other / own))
        times = (f"{time:.1f}" for time in (floor, own, other))
        print_row(name, "x".join(map(str, region.shape)), *times, *(f"{r:.2f}" for r in ratios[-1]))
    over_floor, speedup = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"\nGeometric means: {over_floor:.2f} times the floor, and {speedup:.2f}x XLA")


def chosen_tables(parser: argparse.ArgumentParser) -> dict[str, dict[str, Region]]:
    parser.add_argument("--only", nargs="+", choices=ALL_TABLES, default=list(ALL_TABLES))
    return {title: ALL_TABLES[title] for title in parser.parse_args().only}


def main() -> None:
    tables = chosen_tables(argparse.ArgumentParser(description=__doc__))
    timing.require_gpu()
    workloads = {
        name: [workload(region, peer(region)) for peer in (ours, xla)]
        for regions in tables.values()
        for name, region in regions.items()
    }
    timing.compile_together([own for pair in workloads.values() for own in pair])
    bytes_a_microsecond = 2 * 2**30 / timing.kernel_time(jax_peers.copy(2**30))
    print(f"Copy rate {bytes_a_microsecond / 1e6:.2f} TB/s. Microseconds.")
    for title, regions in tables.items():
        print(f"\n{title}\n")
        report(regions, workloads, bytes_a_microsecond)


if __name__ == "__main__":
    main()
