"""Bad input gets an error that names the argument, while tracing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.batch import bf16, f16, f32

import jax_norm

X, FEATURES = np.ones((4, 3, 8), f32), np.ones(8, f32)

EVERY_NORM = [
    (dict(x=X.astype(int)), TypeError, "x must be float32, .* got int"),
    (dict(x=X.astype(np.complex64)), TypeError, "x must be float32, .* got complex64"),
    (dict(x="text"), TypeError, "x must be an array"),
    (dict(scale=np.ones(8, int)), TypeError, "scale must be float32"),
    (dict(activation="gelu"), ValueError, "activation must be None, 'relu' or 'silu', got 'gelu'"),
    (dict(activation=jax.nn.softmax), ValueError, "activation must be an element-wise function"),
    (dict(epsilon=-1e-5), ValueError, "epsilon must be finite and not negative"),
    (dict(epsilon=float("nan")), ValueError, "epsilon must be finite"),
    (dict(epsilon="small"), TypeError, "epsilon must be a number"),
    (dict(epsilon=None), TypeError, "epsilon must be a number"),
    (dict(dtype=jnp.int32), TypeError, "dtype must be float32"),
    (dict(dtype="half-ish"), TypeError, "dtype must be float32"),
    (dict(implementation="triton"), ValueError, "implementation must be None, 'cuda' or 'xla'"),
]
RESIDUAL = [
    (dict(residual=X[:1]), ValueError, r"residual must have the shape of x, \(4, 3, 8\)"),
    (dict(residual=X.astype(int)), TypeError, "residual must be float32"),
]
BATCH = [
    *EVERY_NORM,
    *RESIDUAL,
    (dict(scale=np.ones(3, f32)), ValueError, r"scale must have the shape .*\(8,\), got \(3,\)"),
    (dict(bias=np.ones((1, 8), f32)), ValueError, r"bias must have the shape .* got \(1, 8\)"),
    (dict(x=X.astype(bf16), bias=FEATURES.astype(f16)), TypeError, "bias .* bfloat16, got float16"),
    (dict(feature_axes=3), ValueError, r"feature_axes must be in \[-3, 3\)"),
    (dict(feature_axes=(2, -1)), ValueError, "feature_axes must not repeat"),
    (dict(feature_axes=1.0), TypeError, "feature_axes must be an int"),
]
TRAINING = [
    (dict(mask=np.ones((4, 3))), ValueError, r"mask must broadcast to x's shape, \(4, 3, 8\)"),
    (dict(mask=np.ones((1, 4, 3, 8))), ValueError, "mask must broadcast"),
    (dict(axis_name="nowhere"), ValueError, "axis_name must name an axis .* 'nowhere'"),
    (dict(axis_index_groups=[[0]]), ValueError, "axis_index_groups needs an axis_name"),
    (dict(feature_axes=(0, 2), implementation="cuda"), ValueError, "no kernel for feature_axes"),
]
INFERENCE = [
    (dict(mean=np.ones(3, f32)), ValueError, "mean must have the shape"),
    (dict(var=np.ones(8, int)), TypeError, "var must be float32"),
    (dict(var=None), TypeError, "var must be an array"),
]
KEY = np.zeros(2, np.uint32)
ROWS = [
    (dict(x=np.float32(1)), ValueError, "x must have an axis to normalize"),
    (dict(scale=np.ones(3, f32)), ValueError, r"scale must broadcast to .*\(8,\), got \(3,\)"),
    (dict(bias=np.ones((2, 1, 8), f32)), ValueError, r"bias must broadcast to x's shape"),
    (dict(scale=np.ones((2, 4, 3, 8), f32)), ValueError, r"scale must broadcast to x's shape"),
    (dict(scale_offset="one"), TypeError, "scale_offset must be a number"),
    (dict(scale_offset=float("inf")), ValueError, "scale_offset must be finite"),
]
ROWS_ALONE = [
    (dict(axis=3), ValueError, r"axis must be in \[-3, 3\)"),
    (dict(axis=1, implementation="cuda"), ValueError, "no kernel for an axis that is not among"),
    (dict(mask=np.ones((4, 3))), ValueError, "mask must broadcast"),
]
ROWS_ADDED = [
    (dict(parallel_x=X[:1]), ValueError, "parallel_x must have the shape of x"),
    (dict(dropout_rate=1, dropout_key=KEY), ValueError, r"dropout_rate must be in \[0, 1\)"),
    (dict(dropout_rate=-0.1, dropout_key=KEY), ValueError, r"dropout_rate must be in \[0, 1\)"),
    (dict(dropout_rate=0.1), ValueError, "dropout_rate is above 0, so dropout_key must be given"),
    (dict(parallel_x=X, parallel_dropout_rate=0.1), ValueError, "parallel_dropout_rate is above"),
    (dict(parallel_dropout_rate=0.1), ValueError, "parallel_dropout_rate needs parallel_x"),
    (dict(dropout_rate=0.1, dropout_key=0), TypeError, "dropout_key must be a PRNG key"),
    (dict(dropout_key=np.stack([KEY] * 3)), ValueError, r"dropout_key must be one key.* \(3,\)"),
    (dict(row_scale=np.ones((4, 3), f32)), ValueError, r"row_scale must broadcast.*\(4, 3, 1\)"),
    (dict(layer_scale=np.ones(3, f32)), ValueError, "layer_scale must broadcast"),
    (dict(residual_dtype=int), TypeError, "residual_dtype must be float32"),
]


@pytest.mark.parametrize("norm", [jax_norm.layer_norm, jax_norm.rms_norm])
@pytest.mark.parametrize(("arguments", "error", "message"), EVERY_NORM + ROWS + ROWS_ALONE)
def test_row_norms(norm, arguments, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: norm(**{"x": X} | arguments))


@pytest.mark.parametrize("norm", [jax_norm.add_layer_norm, jax_norm.add_rms_norm])
@pytest.mark.parametrize(
    ("arguments", "error", "message"), EVERY_NORM + RESIDUAL + ROWS + ROWS_ADDED
)
def test_added_row_norms(norm, arguments, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: norm(**{"x": X, "residual": X} | arguments))


GROUPS = [
    (dict(num_groups=3), ValueError, "num_groups must divide x's 8 channels, got 3"),
    (dict(num_groups=0), ValueError, "num_groups must be at least 1"),
    (dict(num_groups=None), TypeError, "num_groups must be a static int"),
    (dict(num_groups=2.0), TypeError, "num_groups must be a static int"),
    (dict(scale=np.ones(2, f32)), ValueError, r"scale must .* x's 8 channels.* got \(2,\)"),
    (dict(pre_bias=np.ones((3, 8), f32)), ValueError, r"pre_bias must .*\(4, 8\).* got \(3, 8\)"),
    (dict(post_scale=X), ValueError, "post_scale must have the shape"),
    (dict(feature_axis=3), ValueError, r"feature_axis must be in \[-3, 3\)"),
    (dict(feature_axis=(1, 2)), TypeError, "feature_axis must be an int"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), EVERY_NORM + GROUPS)
def test_group_norm(arguments, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jax_norm.group_norm(**{"x": X, "num_groups": 2} | arguments))


@pytest.mark.parametrize(("arguments", "error", "message"), BATCH + TRAINING)
def test_batch_norm(arguments, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jax_norm.batch_norm(**{"x": X} | arguments))


@pytest.mark.parametrize(("arguments", "error", "message"), BATCH + INFERENCE)
def test_batch_norm_inference(arguments, error, message):
    arguments = dict(x=X, mean=FEATURES, var=FEATURES) | arguments
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jax_norm.batch_norm_inference(**arguments))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(mean=np.ones(3, f32)), ValueError, "mean must have the shape of moments.mean"),
        (dict(var=np.ones(8, int)), TypeError, "var must be float32"),
        (dict(moments=(FEATURES, FEATURES)), TypeError, "moments must be a jax_norm.Moments"),
        (dict(momentum=1.5), ValueError, r"momentum must be in \[0, 1\]"),
    ],
)
def test_update_running_stats(arguments, error, message):
    moments = jax_norm.Moments(FEATURES, FEATURES, FEATURES)
    arguments = dict(mean=FEATURES, var=FEATURES, moments=moments, momentum=0.9) | arguments
    with pytest.raises(error, match=message):
        jax_norm.update_running_stats(**arguments)


@pytest.mark.parametrize("groups", [[[0, 1, 2], [3]], [[0, 1]], [[0, 1], [1, 2]], [0, 1, 2, 3], 4])
def test_axis_index_groups(groups):
    def norm(x):
        return jax_norm.batch_norm(x, axis_name="i", axis_index_groups=groups)

    with pytest.raises(ValueError, match="axis_index_groups must split the indices 0 to 3"):
        jax.vmap(norm, axis_name="i")(X)


def test_traced_epsilon():
    with pytest.raises(TypeError, match="epsilon must be a static number"):
        jax.jit(lambda epsilon: jax_norm.batch_norm(X, epsilon=epsilon))(1e-5)


def test_cuda_on_the_cpu():
    with pytest.raises(ValueError, match=r"implementation='cuda' needs an NVIDIA GPU, .* cpu"):
        jax_norm.batch_norm(X, implementation="cuda")
