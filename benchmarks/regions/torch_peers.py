"""The softmax regions in PyTorch: compiled, and on Liger's kernels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.regions.neighbours import SOFTMAXES
from benchmarks.timing import Workload

_SETS = 3


def _masked(scores: Any, allowed: Any) -> Any:
    return torch.where(allowed, scores, -2e38).softmax(-1).bfloat16()


def _loss(x: Any, labels: Any) -> Any:
    return F.cross_entropy(x.float(), labels, reduction="none")


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "scale, mask (Qwen3)": lambda x, allowed: _masked(x.float() * 0.088, allowed),
    "soft cap, mask (Gemma 2)": lambda x, allowed: _masked((x.float() / 50).tanh() * 50, allowed),
    "pair bias (AlphaFold)": lambda x, bias: (x.float() + bias).softmax(-1).bfloat16(),
    "196 tokens (ViT)": lambda x: x.softmax(-1),
    "dropout after (BERT)": lambda x, keep: torch.where(keep, x.softmax(-1) / 0.9, 0),
    "cross-entropy (Optax)": _loss,
    "z-loss, 152k classes": lambda x, labels: (
        _loss(x, labels) + 1e-4 * x.float().logsumexp(-1) ** 2
    ),
    "log-softmax times one-hot": _loss,
}


def compiled(name: str) -> Workload:
    return _workload(name, torch.compile(_FUNCTIONS[name], fullgraph=True, dynamic=False))


def liger(name: str) -> Workload | None:
    """None, where Liger has no kernel. Its loss overwrites the logits with their gradient."""
    from liger_kernel.transformers import functional

    def loss(x: Any, labels: Any) -> Any:
        z_loss = 1e-4 * name.startswith("z-loss")
        return functional.liger_cross_entropy(x, labels, reduction="none", lse_square_scale=z_loss)

    operands = SOFTMAXES[name].operands
    if not operands:
        return _workload(name, functional.liger_softmax)
    return _workload(name, loss) if operands == ("label",) else None


def _workload(name: str, function: Callable[..., Any]) -> Workload:
    region = SOFTMAXES[name]

    def array(like: Any) -> Any:
        if like.dtype == "int32":
            return torch.randint(2**15, like.shape, device="cuda")
        values = torch.randn(like.shape, device="cuda", dtype=torch.bfloat16)
        return values > -1.28 if like.dtype == bool else values.requires_grad_()

    def draw(_: int) -> list[Any]:
        x, *others = map(array, region.types())
        is_loss = region.operands == ("label",)
        given = torch.randn_like(x[..., 0], dtype=torch.float32) if is_loss else torch.randn_like(x)
        return [given, x, *others]

    def step(given: Any, *inputs: Any) -> Any:
        y = function(*inputs)
        return torch.autograd.grad(y, [a for a in inputs if a.requires_grad], given.to(y.dtype))

    return Workload(step, draw, _SETS, lambda _: torch.cuda.synchronize())


PEERS: dict[str, Callable[[str], Workload | None]] = {"torch.compile": compiled, "Liger": liger}
