"""A case in PyTorch, eager and compiled."""

from typing import Any

import torch

from benchmarks.cases import Case
from benchmarks.timing import Workload, count_sets


def eager(case: Case, backward: bool) -> Workload:
    return _workload(case, backward, compiled=False)


def compiled(case: Case, backward: bool) -> Workload:
    torch.compiler.reset()  # Each case gets code for its own shape, never a fallback.
    return _workload(case, backward, compiled=True)


def _workload(case: Case, backward: bool, compiled: bool) -> Workload:
    scale, bias, mean, var = (
        torch.rand(case.shape[case.axis], device="cuda") + 0.5 for _ in range(4)
    )
    params = [p.requires_grad_(backward) for p in (scale, bias - 1)]

    def layer(scale: Any, bias: Any, x: Any, residual: Any = None) -> Any:
        y = torch.nn.functional.batch_norm(x, mean, var, scale, bias, training=True)
        y = y if residual is None else y + residual
        return torch.relu(y) if case.relu else y

    forward = torch.compile(layer, fullgraph=True, dynamic=False) if compiled else layer

    def both(dy: Any, *inputs: Any) -> Any:
        return torch.autograd.grad(forward(*inputs), inputs, dy)

    def normal() -> Any:
        # PyTorch's shapes are channels-first, and its strides say what lies in memory.
        array = torch.randn(case.shape, device="cuda", dtype=getattr(torch, case.dtype))
        return array.movedim(case.axis, 1).requires_grad_(backward)

    sets = [
        [normal().detach()] * backward + params + [normal() for _ in range(1 + case.add)]
        for _ in range(count_sets((1 + case.add + backward) * case.nbytes))
    ]
    return Workload(both if backward else forward, sets, lambda _: torch.cuda.synchronize())
