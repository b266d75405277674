"""What the row skeleton promises and limits, for its built and generated kernels alike."""

import math
from collections.abc import Mapping

from jax_norm._backends.task import Shaped
from jax_norm._region.arrays import Names, Shape
from jax_norm._runtime import extension

# The kernels index a row's columns in 32 bits, with room for a block's last step.
_MAX_WIDTH = 2**31 - 2**16


def exceeded_width(width: int, real_words: int = 1) -> str | None:
    most = _MAX_WIDTH // real_words
    return f"x with more than {most} elements in a row" if width > most else None


def sums_written_last(shape: Shape, results: Mapping[str, Shaped], real_words: int = 1) -> Names:
    """Returns the results that are sums over all rows, if a launch of its own adds those up."""
    native, (*rows, width) = extension.require().row, shape
    if not native.always_merges_columns(native.Shape(1, math.prod(rows), 1, width * real_words)):
        return ()
    return tuple(
        n for n, array in results.items() if array.shape[-1] == math.prod(array.shape) == width
    )
