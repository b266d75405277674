"""The cost model's estimates of what a norm takes on the kernels, and under XLA.

Times are microseconds for forward and backward together, from bytes and launches. They are fitted
to an H100, and every GPU gets the same choices. docs/performance.md describes the model.
"""

import dataclasses
import functools
import math

from jax_norm._runtime import extension

_BYTES_PER_MICROSECOND = 3e6
_H100 = 132, 227 << 10, 50 << 20  # Multiprocessors, shared memory, L2.

LAUNCH = 2.0

# XLA needs about four short launches for a norm of plain rows, and otherwise about eight.
_FEW_LAUNCHES, _MANY_LAUNCHES = 5.5, 11.0

# XLA reduces up to so many values in a plain loop, which needs no launch of its own.
_LOOPED_VALUES = 32

# XLA sums a column of up to so many rows in one short launch.
_SHORT_COLUMN = 512

# A row kernel's thread has so many elements, and its smallest block so many threads.
_THREAD_ELEMENTS, _BLOCK_THREADS = 16, 96

# A wider row needs a cluster of blocks, and one that is wider still is read twice.
_BLOCK_WIDTH, _CLUSTER_WIDTH = 4096, 65536

_SMALL_SOFTMAX, _NARROW_SOFTMAX = 2**22, 32


@dataclasses.dataclass(frozen=True)
class SlabSizes:
    """A batch, group or instance norm of (samples, outer, channels, inner)."""

    shape: tuple[int, ...]
    itemsize: int
    group: int
    has_parameters: bool

    def repeated(self, times: int) -> "SlabSizes":
        return dataclasses.replace(self, shape=(times * self.shape[0], *self.shape[1:]))

    def on_xla(self) -> float:
        samples, outer, channels, inner = self.shape
        values, is_rows = outer * inner * self.group, outer == 1 or self.group == channels
        is_simple = values <= _LOOPED_VALUES or (is_rows and not self.has_parameters)
        is_short = outer * inner <= 8 or (values <= _SHORT_COLUMN and not self.has_parameters)
        launches = _FEW_LAUNCHES if is_simple else _MANY_LAUNCHES - LAUNCH * (is_rows or is_short)
        if samples == 1 and values <= 2 * _LOOPED_VALUES:
            launches = min(launches, _MANY_LAUNCHES - LAUNCH / 2)  # Some of them often merge.
        return launches + _xla_over_floor(values, self.itemsize, centered=True) * self._floor

    def on_kernels(self) -> float:
        samples, _, channels, inner = self.shape
        if not fits_a_block(self.group, inner):
            # The split kernels read more, and XLA pools each channel's statistics between them.
            pooling = _MANY_LAUNCHES + _floor(16 * samples * channels)
            return 1.3 * _fused_slabs(self.shape, self.itemsize, 1) + pooling
        total = _fused_slabs(self.shape, self.itemsize, self.group) + 0.1 * self._floor
        if inner == 1:
            return total + 1.0 * (channels % 4 != 0) + 0.01 * self.group
        # A large group splits each warp's loads among many planes. Short planes waste them, and
        # more so where they end inside a sector of 32 bytes.
        total += (LAUNCH + self.group * (0.04 + 0.004 * self._floor)) * (self.group > 1)
        total += (1.4 + 0.1 * self._floor) * (inner < 16)
        total += min(24 / inner, 0.6) * self._floor * (inner * self.itemsize % 32 != 0)
        return total + 0.6 * (samples > 1 and self.has_parameters)  # XLA sums their gradients.

    def as_rows(self) -> "RowSizes | None":
        """Returns the same norm on the row kernels, if each group's elements are adjacent."""
        samples, outer, channels, inner = self.shape
        if outer > 1 and self.group < channels:
            return None
        groups = channels // self.group
        width, tables = outer * self.group * inner, groups * self.has_parameters
        return RowSizes(
            samples * groups, width, self.itemsize, True, tables, spreads=outer * inner > 1
        )

    @property
    def _floor(self) -> float:
        return _floor(math.prod(self.shape) * self.itemsize)


@dataclasses.dataclass(frozen=True)
class RowSizes:
    """A layer or RMS norm.

    Attributes:
      tables: The number of different rows that the scale and bias have, or 0 without them.
      spreads: Whether XLA must first repeat each channel's parameters along those rows.
    """

    rows: int
    width: int
    itemsize: int
    centered: bool
    tables: int
    spreads: bool = False

    def repeated(self, times: int) -> "RowSizes":
        return dataclasses.replace(self, rows=times * self.rows)

    def on_xla(self) -> float:
        launches = _FEW_LAUNCHES + (4.5 if self.centered else 1.5) * bool(self.tables)
        if not self.centered and self.tables and self.rows > _SHORT_COLUMN:
            launches += 3 * (self.width > 16)
        elif not self.centered and self.width <= _LOOPED_VALUES:
            launches -= LAUNCH
        return launches + _xla_over_floor(self.width, self.itemsize, self.centered) * self._floor

    def on_kernels(self) -> float:
        is_ragged, is_narrow = self.width % 4 != 0, self.width <= 32  # Ragged rows split vectors.
        has_half_vectors = self.itemsize == 2 and self.width % 8 == 4
        is_wide, is_read_twice = self.width > _BLOCK_WIDTH, self.width > _CLUSTER_WIDTH
        threads = self.rows * math.ceil((self.width + 3 * is_ragged) / _THREAD_ELEMENTS)
        launches = 4.8 + 2.2 * has_half_vectors + 7 * is_ragged + 1.5 * is_wide + 7 * is_read_twice

        # In a narrow row a thread's elements are adjacent, so a warp's loads scatter.
        scattered = is_narrow * max(min(self.width, _THREAD_ELEMENTS) * self.itemsize / 16 - 1, 0)
        microseconds_per_thread = (150e-6 if is_narrow else 95e-6) if is_ragged else 35e-6
        microseconds_per_thread += 30e-6 * (has_half_vectors and self.width > _THREAD_ELEMENTS)
        microseconds_per_thread *= 1 + is_read_twice
        over_floor = 1.1 + 0.3 * scattered + 0.12 * (is_ragged and is_wide) + 0.8 * is_read_twice
        total = launches + max(over_floor * self._floor, threads * microseconds_per_thread)
        if not self.tables:
            return total

        # The parameters' gradients need a further launch if several blocks add to them.
        total += 1.0 + LAUNCH * (threads > _BLOCK_THREADS) + 2 * is_ragged + 8 * self.spreads
        total += is_narrow * threads * (20e-6 + 100e-6 * is_ragged + 75e-6 * (self.tables > 1))
        total += (2 + 1e-4 * min(self.width, _CLUSTER_WIDTH)) * (is_wide and self.itemsize == 2)
        # Each table has blocks of its own, and is written, read and summed in float32.
        return total + self.tables * 4e-3 + _floor(40 * self.tables * self.width)

    @property
    def _floor(self) -> float:
        return _floor(self.rows * self.width * self.itemsize)


@dataclasses.dataclass(frozen=True)
class SoftmaxSizes:
    """A softmax, or a loss that is made of one."""

    rows: int
    width: int

    def repeated(self, times: int) -> "SoftmaxSizes":
        return dataclasses.replace(self, rows=times * self.rows)

    def suits_xla(self) -> bool:
        """Returns whether XLA's further passes find x in L2, or its rows are short."""
        return self.rows * self.width <= _SMALL_SOFTMAX or self.width <= _NARROW_SOFTMAX


def fits_a_block(group: int, inner: int, real_bytes: int = 4) -> bool:
    """Returns whether a block's threads span a group's channels, in any dtype."""
    return group <= 256 if inner > 1 else math.lcm(group, 16 // real_bytes) <= 512 // real_bytes


def _floor(x_bytes: int) -> float:
    """Returns the least time for forward and backward, which move x's size five times."""
    return 5 * x_bytes / _BYTES_PER_MICROSECOND


def _xla_over_floor(values: int, itemsize: int, centered: bool) -> float:
    """Returns the least that XLA was seen to need, where so many values share statistics."""
    if values <= 64 and not centered:
        return 2.0
    if values <= 64:
        return 3.0 if values % 4 and itemsize == 2 else 2.3
    return (1.85 if centered else 1.45) + (0.3 + 0.2 * (values % 4 != 0)) * (itemsize == 2)


@functools.lru_cache(maxsize=1024)
def _fused_slabs(shape: tuple[int, ...], itemsize: int, group: int) -> float:
    """Returns the launch planner's estimate, to which each wave of slabs adds its latency."""
    native = extension.register()
    if isinstance(native, str):  # Lowering will say that there are no kernels.
        return 0
    slab, device = native.slab, native.Device(*_H100)
    vectors = slab.choose_vectorization(slab.Shape(*shape), itemsize, True)
    size = vectors.vector_size
    total = 3.5 + 3.5 * (shape[-1] > 1 and shape[-1] % size != 0)  # Ragged planes start slowly.
    for inputs in (1, 2):
        moved = inputs * max(size * itemsize, 4), 0, size * itemsize
        problem = slab.Problem(vectors.shape, size, itemsize, *moved, False, group, vectors.copies)
        plan = slab.make_plan(problem, device, slab.Mode.FUSED)
        if plan is None:
            return math.inf
        total += 0.75 * slab.estimate(problem, device, plan) + 2 * slab.count_waves(device, plan)
    return total
