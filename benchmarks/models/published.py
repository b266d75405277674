"""Models from the packages `transformers` and `diffusers`, unchanged, with their usual losses.

They have their published widths and random weights, and compute in bfloat16.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.models.training import Training, draw_batch, draw_like

BF16, F32 = jnp.bfloat16, jnp.float32


def _transformers_model(name: str, config: str, **options: Any) -> Any:
    import transformers

    return getattr(transformers, name)(
        getattr(transformers, config)(**options), dtype=BF16, _do_init=False
    )


def _tokens(samples: int, length: int, vocabulary: int) -> np.ndarray:
    return np.random.default_rng(0).integers(vocabulary, size=(samples, length), dtype=np.int32)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(F32), labels)


def llama() -> Training:
    """Four of TinyLlama's layers, on the next token."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4}
    model = _transformers_model("FlaxLlamaForCausalLM", "LlamaConfig", **sizes, **heads)

    def loss(params: Any, _: Any, tokens: jax.Array) -> Any:
        logits = model(tokens[:, :-1], params=params).logits
        return _cross_entropy(logits, tokens[:, 1:]).mean(), {}

    return Training(
        loss, {"params": draw_like(model.params_shape_tree)}, (_tokens(8, 1025, 32000),)
    )


def bert() -> Training:
    """Six of BERT-base's layers, with dropout, on masked tokens."""
    model = _transformers_model("FlaxBertForMaskedLM", "BertConfig", num_hidden_layers=6)

    def loss(params: Any, _: Any, tokens: jax.Array) -> Any:
        key = jax.random.key(tokens[0, 0])
        is_masked = jax.random.bernoulli(key, 0.15, tokens.shape)
        masked = jnp.where(is_masked, 103, tokens)
        logits = model(masked, params=params, dropout_rng=key, train=True).logits
        return _cross_entropy(logits, tokens).mean(where=is_masked), {}

    return Training(
        loss, {"params": draw_like(model.params_shape_tree)}, (_tokens(32, 512, 30522),)
    )


def vit() -> Training:
    """Six of ViT-B/16's layers, on ImageNet's classes."""
    options = {"num_hidden_layers": 6, "num_labels": 1000}
    model = _transformers_model("FlaxViTForImageClassification", "ViTConfig", **options)

    def loss(params: Any, _: Any, images: jax.Array, labels: jax.Array) -> Any:
        return _cross_entropy(model(images, params=params).logits, labels).mean(), {}

    variables = {"params": draw_like(model.params_shape_tree)}
    return Training(loss, variables, draw_batch((128, 3, 224, 224), F32))


def resnet() -> Training:
    """ResNet-50, on ImageNet's classes."""
    model = _transformers_model("FlaxResNetForImageClassification", "ResNetConfig", num_labels=1000)

    def loss(params: Any, state: Any, images: jax.Array, labels: jax.Array) -> Any:
        outputs, state = model(images, params={"params": params, **state}, train=True)
        return _cross_entropy(outputs.logits, labels).mean(), state

    return Training(loss, draw_like(model.params_shape_tree), draw_batch((128, 3, 224, 224), F32))


def unet() -> Training:
    """The first two levels of Stable Diffusion's UNet, on the noise in its latents."""
    import diffusers

    model = diffusers.FlaxUNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        block_out_channels=(320, 640),
        layers_per_block=1,
        cross_attention_dim=768,
        dtype=BF16,
    )

    def loss(params: Any, _: Any, latents: jax.Array, times: jax.Array, text: jax.Array) -> Any:
        noise = jax.random.normal(jax.random.key(times[0]), latents.shape)
        predicted = model.apply({"params": params}, 0.8 * latents + 0.6 * noise, times, text).sample
        return jnp.square(predicted - noise).mean(), {}

    variables = {"params": draw_like(jax.eval_shape(model.init_weights, jax.random.key(0)))}
    batch = *draw_batch((16, 4, 32, 32), F32), draw_batch((16, 77, 768))[0]
    return Training(loss, variables, batch, learning_rate=1e-4)  # At 0.01, SGD is unstable.


PUBLISHED: dict[str, Callable[[], Training]] = {
    "transformers' Llama": llama,
    "transformers' BERT": bert,
    "transformers' ViT": vit,
    "transformers' ResNet": resnet,
    "diffusers' UNet": unet,
}
