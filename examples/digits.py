"""Trains a small ResNet on scikit-learn's handwritten digits, on every local device.

The model is plain Flax, with a stock norm and a hand-written one. `accelerate` takes both.
"""

import argparse
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jax_norm

BATCH = 64


class RMSNorm(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


class ResNet(nn.Module):
    axis_name: str | None = None  # With several devices, statistics come from the whole batch.

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        conv = functools.partial(nn.Conv, kernel_size=(3, 3), use_bias=False)
        norm = functools.partial(nn.BatchNorm, not train, momentum=0.9, axis_name=self.axis_name)
        for width, stride in ((16, 1), (32, 2)):
            x = nn.relu(norm()(conv(width, strides=stride)(x)))
            y = nn.gelu(RMSNorm()(conv(width)(x)))
            x = nn.relu(norm()(conv(width)(y)) + x)
        return nn.Dense(10)(x.mean((1, 2)))


def train(images: np.ndarray, labels: np.ndarray, epochs: int) -> Any:
    devices = jax.local_device_count()
    per_device = max(BATCH // devices, 1)
    steps = len(images) // (devices * per_device)
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, epochs * steps))
    model = ResNet("devices" if devices > 1 else None)
    apply = jax_norm.accelerate(model.apply)  # The only change to the model.

    @jax.pmap
    def start(images: jax.Array) -> Any:
        variables = model.init(jax.random.key(0), images, train=True)
        return variables, optimizer.init(variables["params"])

    @functools.partial(jax.pmap, axis_name="devices")
    def step(state: Any, images: jax.Array, labels: jax.Array) -> Any:
        variables, optimizer_state = state

        def loss_of(params: Any) -> Any:
            given = variables | {"params": params}
            logits, stats = apply(given, images, train=True, mutable=["batch_stats"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), stats

        (loss, stats), grads = jax.value_and_grad(loss_of, has_aux=True)(variables["params"])
        loss, grads = jax.lax.pmean((loss, grads), "devices")
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        params = optax.apply_updates(variables["params"], updates)
        return ({"params": params, **stats}, optimizer_state), loss

    first = np.arange(devices * per_device).reshape(devices, per_device)
    state = start(images[first])
    variables = jax.tree.map(lambda copies: copies[0], jax.device_get(state[0]))
    print(jax_norm.explain(ResNet().apply, variables, images[first[0]], train=True, mutable=True))
    program = step.lower(state, images[first], labels[first]).as_text()
    path = "CUDA kernels" if "@jax_norm_" in program else "JAX path"
    print(f"Here the norms run on the {path}, on {devices} x {jax.devices()[0].device_kind}.")

    rng = np.random.default_rng(0)
    with trange(epochs, unit="epoch") as progress:
        for _ in progress:
            order = rng.permutation(len(images))[: steps * first.size]
            for batch in order.reshape(steps, *first.shape):
                state, loss = step(state, images[batch], labels[batch])
                loss.block_until_ready()
            progress.set_postfix(loss=f"{np.mean(jax.device_get(loss)):.3f}")
    return jax.tree.map(lambda copies: copies[0], jax.device_get(state[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")

    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, labels, test_size=0.25, random_state=0, stratify=labels
    )
    variables = train(train_images, train_labels, epochs)
    logits = jax.jit(functools.partial(ResNet().apply, train=False))(variables, test_images)
    accuracy = np.mean(np.argmax(jax.device_get(logits), -1) == test_labels)
    print(f"Held-out accuracy: {accuracy:.1%} of {len(test_labels)} images")


if __name__ == "__main__":
    main()
