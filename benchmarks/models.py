"""Times one SGD step of whole models, with Flax's norms, with ours, and through `accelerate`."""

import argparse
import concurrent.futures
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jax_norm.linen
from benchmarks import timing
from benchmarks.decoder import Decoder
from benchmarks.resnet import ResNet50
from benchmarks.transformer import WIDTH, Transformer

STOCK, BY_HAND, ACCELERATED = "Flax under XLA", "fused by hand", "accelerate"

CLASSES = 1000

# Each model, and the shape of its input.
MODELS: dict[str, tuple[Callable[[bool], nn.Module], tuple[int, ...]]] = {
    "ResNet-50": (ResNet50, (128, 224, 224, 3)),
    "decoder": (Decoder, (8, 32, 32, 4)),
    "transformer": (Transformer, (32, 1024, WIDTH)),
}


def draw_variables(model: nn.Module, inputs: jax.Array) -> Any:
    """With NumPy, because compiling `init` takes longer than the benchmark."""
    rng = np.random.default_rng(0)

    def draw(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key == "kernel":
            is_stacked = like.ndim == 3  # By scan or vmap. No model here has a 1-D convolution.
            fan_in = math.prod(like.shape[is_stacked:-1])
            if path[-2].key.startswith(("query", "key", "value", "DenseGeneral")):
                fan_in = like.shape[0]  # Its other axes are those of the heads.
            return rng.standard_normal(like.shape, np.float32) / math.sqrt(fan_in)
        return np.full(like.shape, path[-1].key.startswith(("scale", "var", "gamma")), np.float32)

    shapes = jax.eval_shape(model.init, jax.random.key(0), inputs)
    return jax.device_put(jax.tree.map_with_path(draw, shapes))


def loss_for(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    """Cross-entropy for logits. Any other output is to match a level that follows its label."""
    if outputs.shape[1:] == (CLASSES,):
        return -jnp.take_along_axis(nn.log_softmax(outputs), labels[:, None], 1).mean()
    return jnp.square(outputs - jnp.expand_dims(labels, range(1, outputs.ndim)) / CLASSES).mean()


def step_of(apply: Callable[..., Any], trains: bool = True) -> Callable[..., Any]:
    """One SGD step, or one forward pass. It returns the new variables and the loss."""

    def step(variables: Any, inputs: jax.Array, labels: jax.Array) -> Any:
        def loss_of(params: Any) -> Any:
            given, rngs = variables | {"params": params}, {"dropout": jax.random.key(labels[0])}
            outputs, state = apply(given, inputs, mutable=["batch_stats"], rngs=rngs)
            return loss_for(outputs, labels), state

        if not trains:
            return variables, loss_of(variables["params"])[0]
        (loss, state), grads = jax.value_and_grad(loss_of, has_aux=True)(variables["params"])
        params = jax.tree.map(lambda p, g: p - 0.01 * g, variables["params"], grads)
        return {"params": params, **state}, loss

    return step


class Trainer:
    def __init__(
        self, model: nn.Module, step: Callable[..., Any], inputs: jax.Array, labels: jax.Array
    ) -> None:
        self.batch = inputs, labels
        self.variables = draw_variables(model, inputs)
        self.step = jax.jit(step, donate_argnums=0).lower(self.variables, *self.batch).compile()
        self.milliseconds: list[float] = []

    def train(self, steps: int) -> float:
        for _ in range(steps):
            self.variables, loss = self.step(self.variables, *self.batch)
        if not math.isfinite(loss):
            raise SystemExit(f"The loss is {loss}. Such a step runs faster than a real one.")
        return float(loss)

    def time(self, steps: int = 20) -> None:
        self.train(2)
        start = time.perf_counter()
        self.train(steps)
        self.milliseconds.append((time.perf_counter() - start) * 1e3 / steps)

    @property
    def scratch_bytes(self) -> int:
        memory = self.step.memory_analysis()
        assert memory is not None
        return memory.temp_size_in_bytes

    def report(self, name: str, baseline: float, first_loss: float) -> None:
        print(
            f"| {name} | {statistics.median(self.milliseconds):.2f} "
            f"| {min(self.milliseconds):.2f} to {max(self.milliseconds):.2f} "
            f"| {baseline / statistics.median(self.milliseconds):.3f} "
            f"| {self.scratch_bytes / 2**30:.3f} | {first_loss:.3f} |"
        )


@functools.cache
def draw_batch(shape: Sequence[int], dtype: Any = jnp.bfloat16) -> tuple[jax.Array, jax.Array]:
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal(shape, np.float32).astype(dtype)
    return jnp.asarray(inputs), jnp.asarray(rng.integers(CLASSES, size=len(inputs)))


def prepare(batch: int | None, name: str, label: str) -> Trainer:
    make, (usual_batch, *shape) = MODELS[name]
    model = make(label == BY_HAND)
    apply = jax_norm.linen.accelerate(model.apply) if label == ACCELERATED else model.apply
    return Trainer(model, step_of(apply), *draw_batch((batch or usual_batch, *shape)))


def prepare_all(
    prepare: Callable[[str, str], Trainer], names: Sequence[str], labels: Sequence[str]
) -> dict[str, dict[str, Trainer]]:
    """The first label compiles first, so that the others reuse the algorithms that XLA picked."""
    trainers: dict[str, dict[str, Trainer]] = {name: {} for name in names}
    for own in (labels[:1], labels[1:]):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            jobs = {key: pool.submit(prepare, *key) for key in itertools.product(names, own)}
        for (name, label), job in jobs.items():
            trainers[name][label] = job.result()
    return trainers


def compare(name: str, trainers: dict[str, Trainer], profile: bool) -> None:
    stock, by_hand, ours = trainers.values()
    if any('target="jax_norm_' not in (t.step.as_text() or "") for t in (by_hand, ours)):
        raise SystemExit("jax_norm's kernels are not in the compiled step.")
    first_losses = {label: trainer.train(1) for label, trainer in trainers.items()}
    for _ in range(5):  # In turns, so that a drift in clocks touches all.
        for trainer in trainers.values():
            trainer.time()

    print(f"\n| {name} | ms a step | range | speedup | scratch GiB | first loss |")
    print("| --- " * 6 + "|")
    for label, trainer in trainers.items():
        trainer.report(label, statistics.median(stock.milliseconds), first_losses[label])
    if profile:
        for kernel, microseconds in timing.totals_by_name(timing.record(lambda: ours.train(1)))[
            :30
        ]:
            print(f"{microseconds:8.0f} us  {kernel[:120]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", type=int, help="instead of each model's usual batch size")
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    arguments = parser.parse_args()
    timing.require_gpu()
    labels = [STOCK, BY_HAND, ACCELERATED]
    trainers = prepare_all(functools.partial(prepare, arguments.batch), arguments.only, labels)
    for name, of_model in trainers.items():
        compare(name, of_model, arguments.profile)


if __name__ == "__main__":
    main()
