"""Times norms and softmaxes with their neighbours, beside XLA and the memory floor."""

import argparse
import functools
import importlib
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_norm
from benchmarks import timing, workers
from benchmarks.regions.activations import ACTIVATION_TABLES
from benchmarks.regions.moves import MOVES
from benchmarks.regions.neighbours import FLOAT64, GROUPS, TABLES, Region, plain
from jax_norm._cost.decision import Estimate
from jax_norm._primitive import marker
from jax_norm._rewrite.graph import all_eqns
from jax_norm._rewrite.weigh import estimate_of

ALL_TABLES = TABLES | {"moves": MOVES, "float64": FLOAT64} | ACTIVATION_TABLES
REGIONS = {name: region for table in ALL_TABLES.values() for name, region in table.items()}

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


def workload(name: str, side: Callable[[Region], Callable[..., Any]]) -> timing.Workload:
    region = REGIONS[name]
    in_its_precision = jax.enable_x64(region.dtype == jnp.float64)
    tree: Any
    types, tree = jax.tree.flatten(in_its_precision(step_types)(region))

    def draw(index: int) -> Any:
        seeds = range(index * len(types), (index + 1) * len(types))
        return tree.unflatten(_draw(s, t.shape, t.dtype) for s, t in zip(seeds, types, strict=True))

    step = jax.jit(step_of(region, side(region)))
    return timing.Workload(in_its_precision(step), in_its_precision(draw), _SETS)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    if dtype == jnp.int32:  # Labels, which every vocabulary here has room for.
        return jax.random.randint(jax.random.key(seed), shape, 0, 2**15)
    values = jax.random.normal(jax.random.key(seed), shape)
    return values > -1.28 if dtype == jnp.bool_ else values.astype(dtype)


def estimate(region: Region) -> Estimate:
    """Returns the cost model's, which is always for both directions."""
    with jax.enable_x64(region.dtype == jnp.float64):
        eqns = all_eqns(jax.make_jaxpr(ours(region))(*region.types()).jaxpr)
        return Estimate(
            *np.sum([estimate_of(e) for e in eqns if e.primitive is marker.primitive], 0)
        )


def report_estimates(times: dict[Any, float], names: list[str]) -> None:
    measured = {name: (times[name, "jax_norm"], times[name, "XLA"]) for name in names}
    ratios = [np.divide(estimate(REGIONS[name]), measured[name]) for name in names]
    ours, theirs = np.exp(np.abs(np.log(ratios)).mean(0)) - 1
    print(
        f"\nIn geometric mean over {len(names)} regions, the cost model's estimates are off by "
        f"{ours:.0%} for jax_norm, and by {theirs:.0%} for XLA."
    )


def report(regions: dict[str, Region], times: dict[Any, float], peers: list[str]) -> None:
    peers = [peer for peer in peers if any((name, peer) in times for name in regions)]
    timing.print_header("region", "x", "floor", *peers, "jax_norm / floor", "XLA / jax_norm")
    ratios = []
    for name, region in regions.items():
        floor = region.bytes_moved / timing.COPIED_BYTES * times["copy"]
        ratios.append(
            (times[name, "jax_norm"] / floor, times[name, "XLA"] / times[name, "jax_norm"])
        )
        cells = [f"{times[name, peer]:.1f}" if (name, peer) in times else "-" for peer in peers]
        shape = "x".join(map(str, region.shape))
        timing.print_row(name, shape, f"{floor:.1f}", *cells, *(f"{r:.2f}" for r in ratios[-1]))
    over_floor, speedup = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"\nGeometric means: {over_floor:.2f} times the floor, and {speedup:.2f}x XLA")


def main(options: argparse.Namespace) -> None:
    timing.require_gpu()
    tables = timing.chosen(ALL_TABLES, options.only)
    peers: dict[str, Callable[[str], timing.Workload | None]] = {
        title: functools.partial(workload, side=side)
        for title, side in (("jax_norm", ours), ("XLA", xla))
    }
    names = [name for regions in tables.values() for name in regions]
    builders: dict[Any, Callable[[], timing.Workload | None]] = {
        (name, title): functools.partial(peer, name)
        for title, peer in peers.items()
        for name in names
    }
    if "softmaxes" in tables and all(map(importlib.util.find_spec, ("torch", "liger_kernel"))):
        torch_peers = importlib.import_module("benchmarks.regions.torch_peers")
        for title, peer in torch_peers.PEERS.items():
            peers[title] = peer
            builders |= {
                (name, title): functools.partial(peer, name) for name in tables["softmaxes"]
            }
    times = workers.time_workloads(builders | {"copy": timing.copying})
    print(f"Copy rate {timing.COPIED_BYTES / times['copy'] / 1e6:.2f} TB/s. Microseconds.")
    for title, regions in tables.items():
        print(f"\n{title}\n")
        report(regions, times, [*peers])
    if both_ways := [name for name in names if REGIONS[name].passes[1] is not None]:
        report_estimates(times, both_ways)
