"""Estimates a region's time on the kernels and under XLA, forward and backward together.

An estimate is made of named terms. Each is an amount that is counted here, times a coefficient that
the GPU's profile has under the same name. docs/performance.md describes the model.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from jax_norm._cost.profile import Gpu, Profile
from jax_norm._cost.work import RowSizes, SlabSizes, Work
from jax_norm._runtime import extension

# A row kernel's thread has so many 32-bit words of a row, and its smallest block so many threads.
_THREAD_WORDS, _BLOCK_THREADS = 16, 96

# A wider row needs a cluster of blocks, and one that is wider still is read twice.
_BLOCK_WORDS, _CLUSTER_WORDS = 4096, 65536

# The slab planner's estimate assumes that each multiprocessor gets so many bytes a microsecond.
_PLANNERS_RATE = 22e3

_NEVER = 1e12  # The microseconds of a call that has no plan.

_WARP, _SECTOR_BYTES = 32, 32

# From these sizes on, XLA spreads a sum over two launches: that of a parameter's gradient, of any
# other column, and of a row.
_LONG_GRADIENT, _LONG_COLUMN, _LONG_ROW = 2**9, 2**12, 2**14

_FULL_GPU = 2**22  # A launch takes longer to fill and drain the GPU, up to so many elements.


class Terms(NamedTuple):
    """The amounts that one path's time depends on.

    Attributes:
      path: "xla", "rows" or "slabs".
      delays: What the GPU waits for. Most are counts, whose coefficients are microseconds.
      memory: Bytes, as microseconds at DRAM's peak rate.
      arithmetic: Instructions or threads, as microseconds at the peak rate of instructions.
      float64: The microseconds by which float64 slows the instructions. It needs no coefficient.
    """

    path: str
    delays: Mapping[str, float]
    memory: Mapping[str, float]
    arithmetic: Mapping[str, float]
    float64: float

    def microseconds(self, profile: Profile) -> float:
        coefficients = profile.coefficients[self.path]
        delays, memory, arithmetic = (
            sum(coefficients[name] * amount for name, amount in amounts.items())
            for amounts in (self.delays, self.memory, self.arithmetic)
        )
        # Memory and arithmetic overlap, but not perfectly.
        return delays + math.hypot(memory, arithmetic + self.float64)


def on_xla(work: Work, gpu: Gpu) -> Terms:
    """XLA fuses all that it can into each reduction, and makes one more pass for the results."""
    sizes = work.sizes
    if isinstance(sizes, SlabSizes):
        values, sharing_rows, narrowness = sizes.outer * sizes.inner * sizes.group, 0, 0.0
        column = sizes.outer if sizes.group < sizes.channels else 1
        has_sums = sizes.has_parameters and sizes.samples > 1  # Otherwise they are its reductions.
        sharers = sizes.samples * sizes.outer * sizes.inner * has_sums
    else:
        values, column = sizes.width, 1
        sharers = sharing_rows = sizes.rows * bool(sizes.tables)
        narrowness = max(_WARP / sizes.width - 1, 0) * bool(sizes.tables)
    reductions = sum(direction.stages for direction in work.directions) + work.is_centered
    delays = {
        "launches": 2,
        "reductions": reductions * _depth(values, 4 * _LONG_ROW),
        "column_reductions": reductions * _depth(column, _LONG_COLUMN),
        "long_reductions": reductions * (values > (_LONG_COLUMN if column > 1 else _LONG_ROW)),
        "parameter_sums": (1 + work.is_centered) * _depth(sharers, _LONG_COLUMN),
        "long_parameter_sums": sharing_rows > _LONG_GRADIENT,
    }
    memory = {
        "bytes": work.bytes,
        "moved_bytes": work.moved + work.turned + work.copied,
        "pooled_bytes": work.taps * work.itemsize,
        "narrow_parameter_sums": narrowness,
    }
    arithmetic = {"reduced_words": reductions * work.real_words, "instructions": work.instructions}
    return _terms("xla", work, gpu, delays, memory, arithmetic)


def on_kernels(work: Work, gpu: Gpu) -> Terms:
    if isinstance(work.sizes, RowSizes):
        return _on_rows(work, work.sizes, gpu)
    rows = work.sizes.as_rows() if work.as_rows else None
    return _on_rows(work, rows, gpu) if rows else _on_slabs(work, work.sizes, gpu)


def _on_rows(work: Work, sizes: RowSizes, gpu: Gpu) -> Terms:
    words, has_tables = sizes.width * work.real_words, bool(sizes.tables)
    is_ragged, is_narrow = words % 4 != 0, words <= 32  # A ragged row starts inside a vector.
    needed = math.ceil((words + 3 * is_ragged) / _THREAD_WORDS)
    threads = (
        _WARP * math.ceil(needed / _WARP) if needed > _WARP else 2 ** (needed - 1).bit_length()
    )
    thread_bytes = min(sizes.width, _THREAD_WORDS // work.real_words) * work.itemsize
    is_loss = work.directions[0].written == 0  # It is summed in pieces, however wide its rows are.
    is_read_twice = words > _CLUSTER_WORDS and not is_loss
    delays = {
        "launches": 2 + work.copied / work.itemsize,
        "filling": _depth(work.elements, _FULL_GPU) ** 4,
        "merge_launch": has_tables and sizes.rows * needed > _BLOCK_THREADS,
        "ragged_start": is_ragged,
        "half_vectors": work.itemsize == 2 and words % 8 == 4,
        "wide_tables": has_tables * min(words / _CLUSTER_WORDS, 1),
        "narrow_type_in_clusters": has_tables and words > _BLOCK_WORDS and work.itemsize == 2,
        "spread_parameters": has_tables and sizes.spreads,
    }
    memory = {
        "bytes": work.bytes + work.turned,
        "copied_bytes": work.copied,
        "bytes_read_twice": work.read * is_read_twice,
        # In a narrow row a thread's elements are adjacent, so a warp's loads scatter.
        "scattered_bytes": work.bytes * is_narrow * max(thread_bytes / 16 - 1, 0),
        "table_bytes": 4 * sizes.tables / sizes.rows,  # Their gradients are summed in float32.
    }
    share = threads / sizes.width * (0.6 if is_loss else 1)  # A loss makes 3 of a norm's 5 moves.
    arithmetic = {
        "threads": share,
        "ragged_threads": share * is_ragged * (1 + has_tables),
        "narrow_threads_with_tables": share * is_narrow * (sizes.tables > 1),
    }
    return _terms("rows", work, gpu, delays, memory, arithmetic)


def _on_slabs(work: Work, sizes: SlabSizes, gpu: Gpu) -> Terms:
    # The split kernels read x again, and XLA pools each channel's statistics between them.
    is_split = not fits_a_block(sizes.group, sizes.inner, 4 * work.real_words)
    planned, waves, vector = _planned(work, sizes._replace(group=1) if is_split else sizes, gpu)
    # Short planes waste loads where they end inside a sector.
    has_short_planes = sizes.inner > 1 and sizes.inner * work.itemsize % _SECTOR_BYTES != 0
    delays = {
        "launches": 2 + (sizes.has_parameters and sizes.samples > 1) + work.copied / work.itemsize,
        "planned": planned,
        "planned_without_vectors": planned * (vector == 1),
        "waves": waves,
        "groups": sizes.group > 1,
        "ragged_start": sizes.inner > 1 and sizes.inner % vector != 0,
        "split": is_split,
    }
    memory = {
        "further_bytes": 2 * work.copied + work.read * is_split,
        "short_plane_bytes": work.bytes * has_short_planes * min(_SECTOR_BYTES / sizes.inner, 1),
        "pooled_bytes": work.taps * work.itemsize,
    }
    return _terms("slabs", work, gpu, delays, memory, {"instructions": work.instructions})


def fits_a_block(group: int, inner: int, real_bytes: int = 4) -> bool:
    """Returns whether a block's threads span a group's channels, in any dtype."""
    return group <= 256 if inner > 1 else math.lcm(group, 16 // real_bytes) <= 512 // real_bytes


def _terms(
    path: str,
    work: Work,
    gpu: Gpu,
    delays: Mapping[str, float],
    memory: Mapping[str, float],
    arithmetic: Mapping[str, float],
) -> Terms:
    """`memory` and `arithmetic` have the amounts for one element of x."""
    byte = work.elements / gpu.bytes_per_microsecond
    instruction = work.elements / gpu.instructions_per_microsecond
    return Terms(
        path,
        delays,
        {name: amount * byte for name, amount in memory.items()},
        {name: amount * instruction for name, amount in arithmetic.items()},
        work.is_float64 * (gpu.float64_slowdown - 1) * work.instructions * instruction,
    )


def _depth(count: int, most: int) -> float:
    """Returns the depth of a tree that sums so many values, as a share of that for the `most`."""
    return math.log(min(max(count, 1), most), most)


@functools.lru_cache(maxsize=1024)
def _planned(work: Work, sizes: SlabSizes, gpu: Gpu) -> tuple[float, int, int]:
    """Returns the slab planner's own estimate, the waves of its plans, and a vector's size."""
    native = extension.register()
    if isinstance(native, str):  # Lowering will say that there are no kernels.
        return 0, 0, 1
    slab, device = native.slab, native.Device(gpu.multiprocessors, gpu.shared_bytes, gpu.l2_bytes)
    vectors = slab.choose_vectorization(slab.Shape(*sizes[:4]), work.itemsize, True)
    size, microseconds, waves = vectors.vector_size, 0.0, 0
    for read, written, *_ in work.directions:
        moved = round(read * max(size, 4 / work.itemsize)), 0, round(written * size)
        problem = slab.Problem(
            vectors.shape, size, work.itemsize, *moved, False, sizes.group, vectors.copies
        )
        problem.real_words = work.real_words
        fused = slab.make_plan(problem, device, slab.Mode.FUSED)
        split = (slab.make_plan(problem, device, m) for m in (slab.Mode.REDUCE, slab.Mode.APPLY))
        for plan in [fused] if fused else split:  # As the handler chooses.
            if plan is None:
                return _NEVER, 0, size
            microseconds += slab.estimate(problem, device, plan)
            waves += slab.count_waves(device, plan)
    speed = gpu.bytes_per_microsecond / (_PLANNERS_RATE * gpu.multiprocessors)
    return microseconds / speed, waves, size
