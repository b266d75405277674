"""The arrays that hold a program's values in another shape than x's, such as bits."""

import abc
import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._region.arrays import Arrays, Names, Shape, is_symbolic
from jax_norm._region.windows import WINNERS, Windows

TILE_ROWS, TILE_CHANNELS = 8, 64


def columns_with_phase(width: int) -> int:
    """Returns the floats that a row's threads span, since it may start inside a vector of 4."""
    return width + 4 - math.gcd(width, 4)


class Packing(abc.ABC):
    """Each method takes the array's name, or x's shape, or both."""

    def value_names(self, name: str) -> Names:
        """Returns the program's names for the values in the array."""
        return (name,)

    @abc.abstractmethod
    def shape(self, x_shape: Shape) -> Shape: ...

    @abc.abstractmethod
    def pack(self, name: str, values: Arrays, x_shape: Shape) -> jax.Array: ...

    @abc.abstractmethod
    def unpack(self, name: str, arrays: Arrays, x_shape: Shape) -> Arrays: ...


@dataclasses.dataclass(frozen=True)
class Pieces(Packing):
    """A value for each piece of a row, which one warp takes: 512 floats or 256 doubles."""

    real_words: int

    def shape(self, x_shape: Shape) -> Shape:
        return (*x_shape[:-1], math.ceil(columns_with_phase(x_shape[-1] * self.real_words) / 512))

    def pack(self, name: str, values: Arrays, x_shape: Shape) -> jax.Array:
        return jnp.broadcast_to(values[name], x_shape)[..., : self.shape(x_shape)[-1]]

    def unpack(self, name: str, arrays: Arrays, x_shape: Shape) -> Arrays:
        raise NotImplementedError("only plain JAX reads the totals of pieces")


@dataclasses.dataclass(frozen=True)
class Stack(Packing):
    """A few values for each row, side by side in the place of its columns."""

    names: Names

    def value_names(self, name: str) -> Names:
        return self.names

    def shape(self, x_shape: Shape) -> Shape:
        return (*x_shape[:-1], len(self.names))

    def pack(self, name: str, values: Arrays, x_shape: Shape) -> jax.Array:
        columns = [jnp.broadcast_to(values[each], (*x_shape[:-1], 1)) for each in self.names]
        return jnp.concatenate(columns, -1)

    def unpack(self, name: str, arrays: Arrays, x_shape: Shape) -> Arrays:
        return dict(zip(self.names, jnp.split(arrays[name], len(self.names), -1), strict=True))


@dataclasses.dataclass(frozen=True)
class Pooled(Packing):
    """A value for each window: a pooled result, its gradient, or the `WINNERS` of a maximum.

    Attributes:
      dtype_before: That of the array that was pooled.
    """

    windows: Windows
    dtype_before: np.dtype

    def shape(self, x_shape: Shape) -> Shape:
        return self.windows.pooled_shape(x_shape)

    def pack(self, name: str, values: Arrays, x_shape: Shape) -> jax.Array:
        reduce = self.windows.winners if name == WINNERS else self.windows.pool
        return reduce(jnp.broadcast_to(values[name], x_shape))

    def unpack(self, name: str, arrays: Arrays, x_shape: Shape) -> Arrays:
        if name == WINNERS:
            return {}
        return {name: self.windows.spread(arrays[name], arrays.get(WINNERS), x_shape)}


class _Bits(Packing):
    """A bool for each element of a slab's x. In a byte, the first element is the lowest bit."""

    @abc.abstractmethod
    def _in_runs(self, x_shape: Shape) -> Shape:
        """Returns x's shape with a last axis of elements that start on a whole byte."""

    def pack(self, name: str, values: Arrays, x_shape: Shape) -> jax.Array:
        runs = jnp.broadcast_to(values[name], x_shape).reshape(self._in_runs(x_shape))
        return jnp.packbits(runs, axis=-1, bitorder="little").reshape(self.shape(x_shape))

    def unpack(self, name: str, arrays: Arrays, x_shape: Shape) -> Arrays:
        *leading, count = self._in_runs(x_shape)
        runs = arrays[name].reshape(*leading, (count + 7) // 8)
        bits = jnp.unpackbits(runs, axis=-1, count=count, bitorder="little")
        return {name: bits.reshape(x_shape) != 0}


@dataclasses.dataclass(frozen=True)
class VectorBits(_Bits):
    """A byte for each of a generated kernel's vectors, which have `size` elements."""

    size: int

    def shape(self, x_shape: Shape) -> Shape:
        shape = [*x_shape]
        shape[vector_axis(x_shape)] //= self.size
        return tuple(shape)

    def _in_runs(self, x_shape: Shape) -> Shape:
        return (*self.shape(x_shape)[: vector_axis(x_shape) % len(x_shape) + 1], self.size)


@dataclasses.dataclass(frozen=True)
class DenseBits(_Bits):
    """The built kernels' bits, all on the last axis. See src/device/batch_norm/args.h."""

    is_tiled: bool

    @classmethod
    def best_for(cls, x_shape: Shape, devices: int) -> "DenseBits":
        """Returns tiles if each shard has whole ones. It allows for at least 16 devices."""
        batch, outer, channels, inner = x_shape[-4:]
        has_whole_rows = batch * outer % (math.lcm(16, devices) * TILE_ROWS) == 0
        has_whole_tiles = has_whole_rows and channels % TILE_CHANNELS == 0
        return cls(has_whole_tiles and inner == 1 and TILE_CHANNELS < channels < 2**24)

    def shape(self, x_shape: Shape) -> Shape:
        return (*x_shape[:-4], 1, 1, 1, (math.prod(x_shape[-4:]) + 7) // 8)

    def can_split(self, x_shape: Shape, shard: Shape) -> bool:
        """Returns whether each such shard of x has a run of whole bytes and tiles."""
        batch, outer, *_ = shard[-4:]
        is_adjacent = outer == x_shape[-3] or batch == 1
        has_whole_tiles = not self.is_tiled or batch * outer % TILE_ROWS == 0
        is_whole = shard[-4:] == x_shape[-4:]
        return is_whole or (is_adjacent and has_whole_tiles and math.prod(shard[-4:]) % 8 == 0)

    def pack(self, name: str, values: Arrays, x_shape: Shape) -> jax.Array:
        flat = super().pack(name, values, x_shape)
        return self._swap(flat, TILE_ROWS, x_shape[-2] // TILE_CHANNELS)

    def unpack(self, name: str, arrays: Arrays, x_shape: Shape) -> Arrays:
        flat = self._swap(arrays[name], x_shape[-2] // TILE_CHANNELS, TILE_ROWS)
        return super().unpack(name, {name: flat}, x_shape)

    def _in_runs(self, x_shape: Shape) -> Shape:
        """Packs rows of whole bytes one by one, so that sharded channels exchange only bytes."""
        *mapped, batch, outer, channels, inner = x_shape
        if not is_symbolic(x_shape) and channels * inner % 8 == 0:
            return (*mapped, batch * outer, channels * inner)
        return (*mapped, 1, batch * outer * channels * inner)

    def _swap(self, array: jax.Array, major: int, minor: int) -> jax.Array:
        """Turns the flat order into the tiled one, or back."""
        if not self.is_tiled:
            return array
        count = array.shape[-1] * 8 // (major * minor * TILE_CHANNELS)
        tiles = array.reshape(*array.shape[:-1], count, major, minor, TILE_CHANNELS // 8)
        return tiles.swapaxes(-3, -2).reshape(array.shape)


def vector_axis(x_shape: Shape) -> int:
    """Returns the axis of a slab's x along which the kernel's vectors lie."""
    return -1 if x_shape[-1] > 1 else -2
