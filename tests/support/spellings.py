"""How JAX projects spell their norms, and code that only looks like one.

x is (4, 6, 8, 64), bfloat16 or float32; scale and bias are float32 (64,). A kernel should take each
of SPELLINGS. LOOK_ALIKES need only keep their values and gradients. Where epsilon goes shows only
on small inputs.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

F32 = jnp.float32


def _mean(x, axes=-1):
    return jnp.mean(x, axes, keepdims=True)


def _flax_moments(wide, axes):
    mean, power = wide.mean(axes), lax.square(wide).mean(axes)
    return mean, jnp.maximum(0.0, power - lax.square(mean))


def _flax_apply(x, mean, var, axes, scale, bias):
    mean, var = jnp.expand_dims(mean, axes), jnp.expand_dims(var, axes)
    y = (x - mean) * (lax.rsqrt(var + 1e-5) * scale.reshape(1, 1, 1, -1))
    return (y + bias.reshape(1, 1, 1, -1)).astype(x.dtype)


def gemma_rms(x, scale, bias):
    """Gemma: no upcast, so the square and the statistic are rounded to x's dtype; 1 + scale."""
    return x * lax.rsqrt(_mean(jnp.square(x)) + 1e-6) * (1 + jnp.expand_dims(scale, (0, 1, 2)))


def maxtext_rms(x, scale, bias):
    """MaxText: rounds, then applies the scale, plus an offset of zero, by einsum."""
    wide = x.astype(F32)
    y = (wide * lax.rsqrt(_mean(lax.square(wide)) + 1e-6)).astype(x.dtype)
    return jnp.einsum("...d,d->...d", y, (scale + 0.0).astype(x.dtype))


def transformers_llama_rms(x, scale, bias):
    """Transformers' Flax Llama: jnp.power, and a division whose numerator is upcast again."""
    return scale * (x / jnp.sqrt(_mean(jnp.power(x.astype(F32), 2)) + 1e-6)).astype(x.dtype)


def openpi_adaptive_rms(x, scale, bias):
    """openpi: reciprocal of a root, then a scale and a shift per sample, split from one array."""
    y = x * jnp.reciprocal(jnp.sqrt(_mean(jnp.square(x.astype(F32))) + 1e-6))
    per_sample = jnp.outer(jnp.linspace(0.5, 1.0, len(x)), jnp.concatenate([scale, bias])).astype(
        x.dtype
    )
    gain, shift = jnp.split(per_sample[:, None, None], 2, -1)
    return (y * (1 + gain) + shift).astype(x.dtype)


def haiku_rms(x, scale, bias):
    """Haiku: x meets the scale first, and the statistic is broadcast to full size before epsilon
    and rsqrt.
    """
    gain, power = (
        jnp.broadcast_to(scale.astype(x.dtype), x.shape),
        jnp.broadcast_to(_mean(jnp.square(x)), x.shape),
    )
    return x * gain * lax.rsqrt(power + 1e-5)


def constrained_rms(x, scale, bias):
    """A sum over the count, a power of -0.5, and a sharding constraint before the scale."""
    wide, mesh = x.astype(F32), jax.sharding.Mesh(jax.devices()[:1], ("data",))
    y = wide * (jnp.sum(wide**2, -1) / x.shape[-1] + 1e-6)[..., None] ** -0.5
    return (lax.with_sharding_constraint(y, jax.NamedSharding(mesh, jax.P("data"))) * scale).astype(
        x.dtype
    )


def l2_heads(x, scale, bias):
    """Flax's _l2_normalize, as a QK norm on heads of 16: a sum where RMS has a mean, and no
    parameters.
    """
    q = x.reshape(*x.shape[:-1], -1, 16)
    return q * lax.rsqrt(jnp.sum(q * q, -1, keepdims=True) + 1e-6)


def flax_layer(x, scale, bias):
    """Flax: clamped fast variance, axes dropped and put back, the scale folded into the rsqrt."""
    return _flax_apply(x, *_flax_moments(x.astype(F32), -1), -1, scale, bias)


def dreamer_layer(x, scale, bias):
    """DreamerV3: checkpoint_name on the mean square and on the variance."""
    wide = x.astype(F32)
    mean, power = _mean(wide), checkpoint_name(_mean(jnp.square(wide)), "statistic")
    var = checkpoint_name(jnp.maximum(0, power - jnp.square(mean)), "statistic")
    return ((wide - mean) * (lax.rsqrt(var + 1e-4) * scale) + bias).astype(x.dtype)


def equinox_layer(x, scale, bias):
    """Equinox: one row under vmap, with a clamp on jnp.var."""

    def row(v):
        mean, inv = _mean(v, None), lax.rsqrt(jnp.maximum(0.0, jnp.var(v, keepdims=True)) + 1e-5)
        return scale * ((v - mean) * inv) + bias

    return jax.vmap(jax.vmap(jax.vmap(row)))(x.astype(F32)).astype(x.dtype)


def standardize_layer(x, scale, bias):
    """jax.nn.standardize, as Haliax calls it: epsilon is an operand of the inner jit."""
    return jax.nn.standardize(x, -1, epsilon=1e-5) * scale + bias


def std_plus_epsilon_layer(x, scale, bias):
    """Common in small projects: epsilon is added to the deviation, outside the root."""
    return scale * (x - _mean(x)) / (jnp.std(x, -1, keepdims=True) + 1e-5) + bias


def convnext_layer(x, scale, bias):
    """ConvNeXt's channels-first form, as its PyTorch source has it: axis 1, with the mean
    subtracted twice.
    """
    x = x.reshape(len(x), -1, *x.shape[1:3])
    mean = _mean(x, 1)
    return (
        scale[:, None, None] * ((x - mean) / jnp.sqrt(_mean((x - mean) ** 2, 1) + 1e-6))
        + bias[:, None, None]
    )


def flax_batch(x, scale, bias):
    """Flax's BatchNorm in training."""
    mean, var = _flax_moments(x.astype(F32), (0, 1, 2))
    return _flax_apply(x, mean, var, (0, 1, 2), scale, bias), mean, var


def keras_batch(x, scale, bias):
    """Keras: x is never centred, as the mean goes into the shift. Its older layer and group norms
    did the same.
    """
    wide, axes, row = x.astype(F32), (0, 1, 2), (1, 1, 1, -1)
    mean, var = _mean(wide, axes).squeeze(axes), jnp.var(wide, axes, keepdims=True).squeeze(axes)
    gain = lax.rsqrt(var.reshape(row) + 1e-3) * scale.reshape(row)
    return (
        (wide * gain + (-mean.reshape(row) * gain + bias.reshape(row))).astype(x.dtype),
        mean,
        var,
    )


def flax_group(x, scale, bias):
    """Flax's GroupNorm: only the statistics see the groups, and are repeated for the channels."""
    mean, var = _flax_moments(x.reshape(*x.shape[:-1], 16, -1).astype(F32), (1, 2, 4))
    return _flax_apply(x, jnp.repeat(mean, 4, -1), jnp.repeat(var, 4, -1), (1, 2), scale, bias)


def bit_group(x, scale, bias):
    """big_vision's BiT: an RMS norm of the centred groups, reshaped back before the scale."""
    groups = x.reshape(*x.shape[:-1], 8, -1)
    centred = groups - _mean(groups, (1, 2, 4))
    y = (centred / jnp.sqrt(_mean(jnp.square(centred), (1, 2, 4)) + 1e-5)).reshape(x.shape)
    return y * scale.reshape(1, 1, 1, -1) + bias.reshape(1, 1, 1, -1)


def haiku_instance(x, scale, bias):
    """Haiku's LayerNorm over the spatial axes, which is its InstanceNorm: all in x's dtype."""
    mean, var = _mean(x, (1, 2)), jnp.var(x, (1, 2), keepdims=True)
    return scale.astype(x.dtype) * lax.rsqrt(var + jnp.asarray(1e-5, x.dtype)) * (
        x - mean
    ) + bias.astype(x.dtype)


def frozen_statistic(x, scale, bias):
    """No gradient flows through the mean square."""
    return x * lax.rsqrt(lax.stop_gradient(_mean(x * x)) + 1e-6) * scale


def uncentred_numerator(x, scale, bias):
    """Keras's LayerNormalization(rms_scaling=True): the variance is centred and the numerator is
    not.
    """
    wide = x.astype(F32)
    return (wide * lax.rsqrt(jnp.var(wide, -1, keepdims=True) + 1e-3) * scale).astype(x.dtype)


def mixed_axes(x, scale, bias):
    """The mean is over one axis and the variance over two."""
    return (x - _mean(x)) * lax.rsqrt(_mean(jnp.square(x - _mean(x)), (2, 3)) + 1e-5) * scale + bias


def wrong_count(x, scale, bias):
    """The sum of 64 values is divided by 48 to centre them."""
    centred = x - jnp.sum(x, -1, keepdims=True) / 48
    return centred * lax.rsqrt(jnp.sum(centred**2, -1, keepdims=True) / 48 + 1e-5) * scale + bias


def wrong_axis(x, scale, bias):
    """On square matrices, each row's statistic divides a column."""
    x = x.reshape(-1, 64, 64)
    return x * lax.rsqrt(jnp.mean(x**2, -1) + 1e-6)[:, None, :] * scale


def shared_intermediates(x, scale, bias):
    """A layer norm whose centred input and inverse deviation are also results."""
    centred = x - _mean(x)
    inv = lax.rsqrt(_mean(centred**2) + 1e-5)
    return centred * inv * scale + bias, centred, inv


def softmax(x, scale, bias):
    """Subtracts one row statistic and divides by another."""
    return jax.nn.softmax(x, -1) * scale + bias


def own_derivative(x, scale, bias):
    """The rsqrt has a custom_jvp that is not its true derivative."""
    damped = jax.custom_jvp(lambda v: lax.rsqrt(v))
    damped.defjvps(lambda tangent, out, v: -0.1 * tangent * out / v)
    return x * damped(_mean(x * x) + 1e-6) * scale


def floored_l2(x, scale, bias):
    """Keras's ops.normalize: epsilon is a floor under the sum, here high enough to bind."""
    return x * lax.rsqrt(jnp.maximum(jnp.sum(jnp.square(x), -1, keepdims=True), 1024.0))


SPELLINGS = [
    gemma_rms,
    maxtext_rms,
    transformers_llama_rms,
    openpi_adaptive_rms,
    haiku_rms,
    constrained_rms,
    l2_heads,
    flax_layer,
    dreamer_layer,
    equinox_layer,
    standardize_layer,
    std_plus_epsilon_layer,
    flax_batch,
    keras_batch,
    flax_group,
    bit_group,
    haiku_instance,
]
LOOK_ALIKES = [
    frozen_statistic,
    uncentred_numerator,
    mixed_axes,
    wrong_count,
    wrong_axis,
    shared_intermediates,
    softmax,
    own_derivative,
    floored_l2,
    convnext_layer,
]  # The last is a norm, and a kernel's only where that needs no copy.
