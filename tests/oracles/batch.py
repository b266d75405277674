"""Batch norm in NumPy float64, and the comparison with it that most tests share."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np

import jax_norm

f32, bf16, f16 = jnp.float32, jnp.bfloat16, jnp.float16


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple
    axes: tuple = (-1,)
    dtype: type = f32
    activation: str | None = None
    residual: bool = False
    parameters: tuple = ("scale", "bias")
    parameter_dtype: type = f32
    out_dtype: type | None = None
    frozen: bool = False
    epsilon: float = 1e-5

    def __str__(self):
        words = ["x".join(map(str, self.shape)), f"axes{','.join(map(str, self.axes))}"]
        words += [np.dtype(d).name for d in (self.dtype, self.out_dtype) if d]
        words += ["add"] * self.residual + [self.activation or "linear"] + ["frozen"] * self.frozen
        return "-".join(words)

    @property
    def reduced(self):
        rank = len(self.shape)
        return tuple(i for i in range(rank) if i not in self.axes and i - rank not in self.axes)

    @property
    def feature_shape(self):
        return tuple(size for i, size in enumerate(self.shape) if i not in self.reduced)

    def draw(self, seed=0):
        """Inputs by name. Every channel has a mean and a spread of its own."""
        rng = np.random.default_rng(seed)
        features = self.feature_shape
        spread, centre = rng.uniform(0.5, 2, features), rng.normal(0, 2, features)
        x = rng.standard_normal(self.shape, np.float32) * self.spread(spread) + self.spread(centre)
        inputs = {"x": x.astype(self.dtype)}
        for name in self.parameters:
            inputs[name] = np.asarray(rng.normal(size=features)).astype(self.parameter_dtype)
        if self.residual:
            inputs["residual"] = rng.normal(size=self.shape).astype(self.out_dtype or self.dtype)
        if self.frozen:
            inputs["mean"] = np.asarray(centre + rng.normal(0, 0.1, features), f32)
            inputs["var"] = np.asarray(spread**2, f32)
        return inputs

    def spread(self, per_feature):
        return np.expand_dims(per_feature, self.reduced)

    def function(self, implementation, **more):
        """jax_norm's version, from inputs by name to outputs by name."""
        options = dict(feature_axes=self.axes, activation=self.activation, epsilon=self.epsilon)
        options |= dict(dtype=self.out_dtype, implementation=implementation, **more)

        def run(inputs):
            if self.frozen:
                return {"y": jax_norm.batch_norm_inference(**inputs, **options)}
            y, moments = jax_norm.batch_norm(**inputs, **options)
            return {"y": y, "mean": moments.mean, "var": moments.var}

        return run

    def formula(self):
        """The same in plain JAX, for transforms."""

        def run(inputs):
            def spread(name):
                return jnp.expand_dims(inputs[name], self.reduced)

            x = inputs["x"]
            moments = (
                {} if self.frozen else {"mean": x.mean(self.reduced), "var": x.var(self.reduced)}
            )
            inputs = inputs | moments
            z = (x - spread("mean")) / jnp.sqrt(spread("var") + self.epsilon) * spread("scale")
            z = z + spread("bias") + inputs.get("residual", 0)
            return {"y": getattr(jax.nn, self.activation)(z), **moments}

        return run

    def expect(self, inputs, mask=True, seed=1):
        """Outputs, random gradients for them, and the inputs' gradients that follow."""
        given = {name: np.asarray(value, np.float64) for name, value in inputs.items()}
        x = given["x"]
        weight = np.broadcast_to(mask, x.shape).astype(np.float64)
        weight /= np.maximum(weight.sum(self.reduced, keepdims=True), 1)
        mean = given["mean"] if self.frozen else (weight * x).sum(self.reduced)
        centered = x - self.spread(mean)
        var = given["var"] if self.frozen else (weight * centered**2).sum(self.reduced)
        inverse_std = (var + self.epsilon) ** -0.5
        gain = given.get("scale", 1) * inverse_std
        bias = self.spread(given["bias"]) if "bias" in given else 0
        z = centered * self.spread(gain) + bias + given.get("residual", 0)

        rng = np.random.default_rng(seed)
        dy = np.asarray(rng.standard_normal(x.shape, np.float32))
        y, slope = activated(z, self.activation)
        if self.activation == "relu":
            dy[(z != 0) & (abs(z) < 1e-3)] = 0  # Rounding decides these signs.
        outputs, given_gradients = {"y": y}, {"y": dy.astype(self.out_dtype or self.dtype)}

        g = given_gradients["y"].astype(np.float64) * slope
        dbias, dscale = g.sum(self.reduced), (g * centered).sum(self.reduced) * inverse_std
        dmean, dvar = -gain * dbias, -0.5 * gain * inverse_std * dscale
        dx = g * self.spread(gain)
        if not self.frozen:
            outputs |= {"mean": mean, "var": var}
            given_gradients |= {
                k: np.asarray(rng.normal(size=mean.shape), f32) for k in ("mean", "var")
            }
            dx = dx + weight * self.spread(dmean + given_gradients["mean"])
            dx = dx + weight * 2 * centered * self.spread(dvar + given_gradients["var"])
        gradients = dict(x=dx, scale=dscale, bias=dbias, residual=g, mean=dmean, var=dvar)
        return outputs, given_gradients, {name: gradients[name] for name in inputs}


def activated(z, activation):
    """And the slope."""
    if activation == "silu":
        sigmoid = 0.5 + 0.5 * np.tanh(z / 2)
        return z * sigmoid, sigmoid + z * sigmoid * (1 - sigmoid)
    return (np.maximum(z, 0), z > 0) if activation else (z, 1)


def pull_back(function, inputs, gradients):
    outputs, vjp = jax.vjp(function, inputs)
    return outputs, vjp(gradients)[0]


def assert_close(actual, expected, tolerance=1e-5, name="", least_size=1):
    """Allows one rounding to actual's dtype, plus `tolerance` of the largest expected value."""
    if isinstance(expected, tuple):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_close(actual[key], expected[key], tolerance, f"{name} {key}")
        return
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, name
    size = np.abs(expected[np.isfinite(expected)]).max(initial=least_size)
    rounding = float(jnp.finfo(actual.dtype).eps) / 2
    np.testing.assert_allclose(
        np.asarray(actual, np.float64), expected, rtol=rounding, atol=tolerance * size, err_msg=name
    )


def check(case, implementation, inputs=None, *, function=None, tolerance=1e-5, **more):
    """Compares outputs and every gradient with float64, and returns them."""
    inputs = case.draw() if inputs is None else inputs
    function = function or case.function(implementation, **more)
    outputs, given, gradients = case.expect(inputs, more.get("mask", True))
    actual = jax.jit(lambda *arrays: pull_back(function, *arrays))(inputs, given)
    assert_close(actual[0], outputs, tolerance, "output")
    terms = np.prod([case.shape[axis] for axis in case.reduced])
    for name, expected in gradients.items():
        # A sum of random terms may come out small by chance, and its rounding errors do not.
        typical = 1 if expected.shape == case.shape else max(1, np.sqrt(terms))
        assert_close(actual[1][name], expected, tolerance, f"gradient of {name}", typical)
    assert actual[0]["y"].dtype == (case.out_dtype or case.dtype)
    assert all(actual[1][name].dtype == inputs[name].dtype for name in inputs)
    return actual


def random_case(seed, max_elements=40_000):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    channels = pick(1, 3, 4, 8, 12, 24, 37, 64, 72, 128, 192, 200, 520)
    inner = pick((), (), (), (2,), (5,), (7, 7), (12,), (19, 19), (8, 8), (1000,))
    room = max(4, max_elements // (channels * int(np.prod(inner))))
    dtype, out_dtype = pick(*[(d, None) for d in (f32, bf16, f16)] * 2, (bf16, f32), (f32, f16))
    rows = int(rng.integers(max(4, room // 8), room + 1))
    return Case(
        (rows // 128 * 128 or rows if pick(False, True) else rows, channels, *inner),
        axes=(1,),
        dtype=dtype,
        out_dtype=out_dtype,
        activation=pick(None, "relu", "relu", "silu"),
        residual=pick(False, True),
        parameters=pick(("scale", "bias"), ("scale", "bias"), ("scale",), ("bias",), ()),
        parameter_dtype=pick(f32, dtype),
        frozen=pick(False, False, False, True),
        # Among very few values, their rounding can decide the result.
        epsilon=1e-5 if rows * np.prod(inner) > 8 else 0.1,
    )


def lower_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def custom_calls(function, *args):
    """Our calls in the CUDA lowering, in order: (name, operand names, result names)."""
    pattern = r'@jax_norm_[a-z]+_(\w+)\(.*operands = "([^"]*)".*?results = "([^"]*) workspace"'
    found = re.findall(pattern, lower_for_cuda(function, *args))
    return [(name, {*operands.split()}, {*results.split()}) for name, operands, results in found]
