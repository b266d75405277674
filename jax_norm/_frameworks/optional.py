"""Imports of the frameworks, which are optional."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing(extra: str, distribution: str, module: str) -> Iterator[None]:
    """Guards the imports of `jax_norm.<module>`, and names the extra for a missing framework."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != extra:
            raise
        raise ImportError(
            f"jax_norm.{module} needs {extra.capitalize()}: install jax_norm with its `{extra}` "
            f"extra, or `pip install {distribution}`"
        ) from error
