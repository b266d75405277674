"""One SGD step of a model, and its wall time."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models.zoo import Entry, Norms

CLASSES = 1000


class Training(NamedTuple):
    """`loss(params, state, *batch)` gives the loss and the new state.

    Attributes:
      variables: "params", and the state under any other keys.
      trains: Whether a step also takes the gradient.
    """

    loss: Callable[..., Any]
    variables: Any
    batch: Sequence[Any]
    trains: bool = True
    learning_rate: float = 0.01


def draw_like(shapes: Any) -> Any:
    """Draws variables with NumPy, because compiling `init` takes longer than the benchmark."""
    rng = np.random.default_rng(0)

    def draw(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
        name = path[-1].key
        if name == "embedding":
            return 0.02 * rng.standard_normal(like.shape, np.float32)
        if name == "kernel":
            is_stacked = like.ndim == 3  # By scan or vmap. No model here has a 1-D convolution.
            fan_in = math.prod(like.shape[is_stacked:-1])
            if path[-2].key.startswith(("query", "key", "value", "DenseGeneral")):
                fan_in = like.shape[0]  # Its other axes are those of the heads.
            return rng.standard_normal(like.shape, np.float32) / math.sqrt(fan_in)
        return np.full(like.shape, name.startswith(("scale", "var", "gamma", "weight")), np.float32)

    return jax.tree.map_with_path(draw, shapes)


def draw_batch(shape: Sequence[int], dtype: Any = jnp.bfloat16) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal(shape, np.float32).astype(dtype)
    return inputs, rng.integers(CLASSES, size=len(inputs)).astype(np.int32)


def loss_of(apply: Callable[..., Any], params: Any, state: Any, inputs: Any, labels: Any) -> Any:
    """Cross-entropy for logits. Any other output is to match a level that follows its label."""
    rngs = {"dropout": jax.random.key(labels[0])}
    y, state = apply({"params": params, **state}, inputs, mutable=["batch_stats"], rngs=rngs)
    if y.shape[1:] == (CLASSES,):
        return -jnp.take_along_axis(nn.log_softmax(y), labels[:, None], 1).mean(), state
    return jnp.square(y - jnp.expand_dims(labels, range(1, y.ndim)) / CLASSES).mean(), state


def training_of(entry: Entry) -> Training:
    model, batch = entry.model(Norms(entry.train)), draw_batch(entry.shape, entry.dtype)
    variables = draw_like(jax.eval_shape(model.init, jax.random.key(0), batch[0]))
    return Training(functools.partial(loss_of, model.apply), variables, batch, entry.train)


def step_of(
    loss: Callable[..., Any], trains: bool = True, learning_rate: float = 0.01
) -> Callable[..., Any]:
    """One SGD step, or one forward pass. It returns the new variables and the loss."""

    def step(variables: Any, *batch: jax.Array) -> Any:
        state = {key: value for key, value in variables.items() if key != "params"}
        if not trains:
            return variables, loss(variables["params"], state, *batch)[0]
        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(
            variables["params"], state, *batch
        )
        params = jax.tree.map(lambda p, g: p - learning_rate * g, variables["params"], gradients)
        return {"params": params, **state}, value

    return step


class Trainer:
    def __init__(self, training: Training, wrap: Callable[..., Any]) -> None:
        self.name = wrap.__name__
        self.variables, self.batch = jax.device_put((training.variables, training.batch))
        step = step_of(wrap(training.loss), training.trains, training.learning_rate)
        self.step = jax.jit(step, donate_argnums=0).lower(self.variables, *self.batch).compile()

    def train(self, steps: int) -> float:
        for _ in range(steps):
            self.variables, loss = self.step(self.variables, *self.batch)
        if not math.isfinite(loss):
            raise ArithmeticError(
                f"{self.name}: the loss is {loss}, which flatters the step's time."
            )
        return float(loss)

    def milliseconds(self, steps: int) -> float:
        self.train(2)
        start = time.perf_counter()
        self.train(steps)
        return (time.perf_counter() - start) * 1e3 / steps

    @property
    def scratch_bytes(self) -> int:
        memory = self.step.memory_analysis()
        assert memory is not None
        return memory.temp_size_in_bytes
