"""Gives a `custom_partitioning` callback a name that is the same in every process.

JAX names a callback by its address, so a program that has one never hits the persistent cache.
JAX's flag that leaves those names out of the cache's key holds for the whole process, and would
give other people's programs one key where only their callbacks differ.

This module alone uses a private name of JAX's: the table in which XLA looks callbacks up.
"""

from typing import Any

from jax._src.custom_partitioning import _sharding_callbacks
from jax.extend.mlir import ir
from jax.interpreters import mlir


def rename(ctx: mlir.LoweringRuleContext, custom_call: Any, name: str) -> None:
    """Renames the callback of that operation. All callbacks of one name must do the same."""
    address = custom_call.attributes["backend_config"].value
    callback = _sharding_callbacks.setdefault(name.encode(), _sharding_callbacks[address.encode()])
    ctx.module_context.add_keepalive(callback)  # The table's references are weak.
    custom_call.attributes["backend_config"] = ir.StringAttr.get(name)
