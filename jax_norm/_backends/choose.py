"""Gives a region to the built kernels if they cover it, and otherwise to generated ones."""

import functools

import numpy as np

from jax_norm._backends.backend import Assignment
from jax_norm._backends.built import rows, slabs
from jax_norm._backends.built.reading import read
from jax_norm._backends.row.backend import GeneratedRows
from jax_norm._backends.slab.backend import GeneratedSlabs
from jax_norm._region.geometry import runs_on_rows
from jax_norm._region.region import Region


@functools.lru_cache(maxsize=1024)
def assign(region: Region, dtypes: tuple[np.dtype, ...]) -> Assignment:
    """Returns the back end for a region whose operands have these dtypes."""
    is_row = runs_on_rows(region.geometry)
    reading = None if region.is_softmax or region.is_final else read(region, dtypes)
    if reading and (built := (rows if is_row else slabs).take(region, reading)):
        return built
    names = {name: name for name, _ in region.computation.dtypes}
    return Assignment(
        GeneratedRows() if is_row else GeneratedSlabs(), region.computation, dict, names
    )
