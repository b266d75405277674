"""Pools the statistics of rows, in plain JAX."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_norm._region import moments
from jax_norm._region.moments import Moments
from jax_norm._region.sync import Sync


@dataclasses.dataclass(frozen=True)
class Pool:
    """The rows that share statistics: a group's channels, or a channel's samples and devices."""

    group: int = 1
    across_samples: bool = False
    sync: Sync | None = None

    def size(self, shape: tuple[int, ...]) -> int:
        return self._local_size(shape) * (self.sync.size if self.sync else 1)

    def moments(self, local: Moments, is_masked: bool) -> Moments:
        if self.group > 1 or self.across_samples:
            size = None if is_masked else self._local_size(local.mean.shape)
            local = merge(local, lambda *arrays: [*map(self._local_sum, arrays)], size)
        if not self.sync:
            return local
        count = jnp.broadcast_to(local.count, local.mean.shape)
        return self.sync.merge(local._replace(count=count))

    def sums(self, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        sums = [*map(self._local_sum, arrays)]
        return jnp.unstack(self.sync.psum(jnp.stack(sums))) if self.sync else sums

    def _local_size(self, shape: tuple[int, ...]) -> int:
        return self.group * math.prod(shape[-4:-3] * self.across_samples)

    def _local_sum(self, array: jax.Array) -> jax.Array:
        if self.across_samples:
            return array.sum(-4, keepdims=True)
        groups = array.reshape(*array.shape[:-2], array.shape[-2] // self.group, self.group)
        return jnp.broadcast_to(groups.sum(-1, keepdims=True), groups.shape).reshape(array.shape)


def merge(parts: Moments, add_up: Callable[..., Sequence[jax.Array]], size: int | None) -> Moments:
    """Returns a whole's moments. `size` is its number of parts, or None if their counts differ.

    `add_up(*arrays)` gives each array's sum over the parts.
    """
    (count,) = [parts.count * size] if size else add_up(parts.count)
    weight = 1 / size if size else parts.count / jnp.maximum(count, 1)
    mean, var = moments.pool(parts.mean, parts.var, lambda *xs: add_up(*(weight * x for x in xs)))
    return Moments(mean, var, count)
