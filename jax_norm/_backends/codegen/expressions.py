"""CUDA source for element-wise nodes. Only numbers and this package's fixed names reach it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_norm._backends.codegen.buffers import Buffer
from jax_norm._region.elementwise import TABLE
from jax_norm._region.program import Node, value_of

_TYPES = {
    "float64": "double",
    "float32": "float",
    "uint32": "uint32_t",
    "bool": "bool8",
}  # The others have NumPy's names.


class Source(NamedTuple):
    """A printed Op.

    Attributes:
      kernel: The instance of a skeleton that runs it.
      symbol: That function's name in the compiled code.
      needs: The attributes that tell its handler what it was compiled for.
    """

    code: str
    kernel: str
    symbol: str
    buffers: tuple[Buffer, ...]
    needs: Mapping[str, Any]


def type_of(dtype: np.dtype) -> str:
    return _TYPES.get(dtype.name, dtype.name)


def literal(value: Any) -> str:
    return str(value).lower()


def expression(node: Node, args: Sequence[str], arithmetic: np.dtype) -> str:
    match node.op:
        case "constant" if node.is_bool:
            return literal(node.param)
        case "constant" if arithmetic == np.float64:
            return f"__longlong_as_double({node.param}ul)"
        case "constant":
            bits = int(np.float32(value_of(node)).view(np.uint32))
            # ptxas would turn a select of -0 and 1 into one of 0 and 1.
            return "-0.0f * inverse_width()" if bits == 1 << 31 else f"__uint_as_float({bits}u)"
        case "inverse_width" | "inverse_pool":
            return f"{node.op}()"
        case "widen":
            return args[0]
        case "narrow":
            return f"rounded<{type_of(np.dtype(str(node.param)))}>({args[0]})"
    row = TABLE[node.op]
    return ((node.coarse and arithmetic == np.float32 and row.coarse_code) or row.code).format(
        *args, param=node.param
    )


def unrounded(nodes: Sequence[Node], number: int, dtype: np.dtype) -> int:
    """Returns the node to store for this one. The store itself rounds, two elements at a time."""
    node = nodes[number]
    return node.args[0] if (node.op, node.param) == ("narrow", dtype.name) else number
