"""A case in PyTorch: compiled, and on Liger's kernels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.layers.cases import DROPOUT_RATE, Case
from benchmarks.timing import Workload, count_sets

# From (scale, bias or None, x, any residual) to the outputs.
Layer = Callable[..., tuple[Any, ...]]


def compiled(case: Case, backward: bool) -> Workload:
    torch.compiler.reset()  # Each case gets code for its own shape, never a fallback.
    return _workload(case, torch.compile(_layer(case), fullgraph=True, dynamic=False), backward)


def liger(case: Case, backward: bool) -> Workload | None:
    """None, where Liger has no kernel."""
    from liger_kernel.transformers import functional

    def layer(scale: Any, bias: Any, x: Any, residual: Any = None) -> Any:
        if case.norm == "layer":
            return (functional.liger_layer_norm(x, scale, bias, 1e-5),)
        if case.add:
            return functional.liger_fused_add_rms_norm(x, residual, scale, 1e-5)
        return (functional.liger_rms_norm(x, scale, 1e-5),)

    has_kernel = case.norm == "rms" or (case.norm == "layer" and not case.add)
    return _workload(case, layer, backward) if has_kernel and not case.dropout else None


def _layer(case: Case) -> Layer:
    mean, var = (torch.rand(case.shape[case.axis], device="cuda") + 0.5 for _ in range(2))

    def batch(scale: Any, bias: Any, x: Any, residual: Any = None) -> Any:
        y = F.batch_norm(x, mean, var, scale, bias, training=True)
        y = y if residual is None else y + residual
        return (getattr(F, case.activation)(y) if case.activation else y,)

    def row(scale: Any, bias: Any, x: Any, residual: Any = None) -> Any:
        x = F.dropout(x, DROPOUT_RATE) if case.dropout else x
        x = x if residual is None else x + residual
        if case.norm == "layer":
            return (F.layer_norm(x, scale.shape, scale, bias, 1e-5), x)[: case.outputs]
        return (F.rms_norm(x, scale.shape, scale, 1e-5), x)[: case.outputs]

    def group(scale: Any, bias: Any, x: Any) -> Any:
        y = F.group_norm(x, case.groups, scale, bias)
        return (getattr(F, case.activation)(y) if case.activation else y,)

    layers: dict[str, Layer] = {"batch": batch, "group": group}
    return layers.get(case.norm, row)


def _workload(case: Case, layer: Layer, backward: bool) -> Workload:
    dtype = getattr(torch, case.dtype)

    def parameter(low: float) -> Any:
        values = torch.rand(case.shape[case.axis], device="cuda") + low
        return (values if case.norm == "batch" else values.to(dtype)).requires_grad_(backward)

    def normal() -> Any:
        # PyTorch's shapes are channels-first, and its strides say what lies in memory.
        array = torch.randn(case.shape, device="cuda", dtype=dtype)
        return array.movedim(case.axis, 1).requires_grad_(backward)

    def both(given: Any, *inputs: Any) -> Any:
        return torch.autograd.grad(layer(*inputs), [a for a in inputs if a is not None], given)

    params = [parameter(0.5), None if case.norm == "rms" else parameter(-0.5)]

    def draw(_: int) -> list[Any]:
        given = [[normal().detach() for _ in range(case.outputs)] for _ in range(backward)]
        return given + params + [normal() for _ in range(1 + case.add)]

    sets = count_sets((1 + case.add + backward * case.outputs) * case.nbytes)
    return Workload(both if backward else layer, draw, sets, lambda _: torch.cuda.synchronize())
