"""Each family's values and gradients in NumPy's long double, which is wider than float64."""

import numpy as np

WIDE = np.longdouble


def norm(kind, x, scale, bias, given, groups=None, epsilon=1e-5):
    """Returns y and the gradients of x, scale and bias. x is (samples, positions, channels)."""
    x, scale, bias, given = (np.asarray(array, WIDE) for array in (x, scale, bias, given))
    grouped = (*x.shape[:2], groups or x.shape[2], -1)
    axes = {"batch": (0, 1), "group": (1, 3), "instance": (1,)}.get(kind, (2, 3))

    def mean(values):
        means = values.reshape(grouped).mean(axes, keepdims=True)
        return np.broadcast_to(means, values.reshape(grouped).shape).reshape(x.shape)

    def centered(values):
        return values if kind == "rms" else values - mean(values)

    inverse_std = 1 / np.sqrt(mean(centered(x) ** 2) + WIDE(epsilon))
    normalized, scaled = centered(x) * inverse_std, given * scale
    dx = (centered(scaled) - normalized * mean(scaled * normalized)) * inverse_std
    return normalized * scale + bias, dx, (given * normalized).sum((0, 1)), given.sum((0, 1))


def softmax(x, given):
    x, given = np.asarray(x, WIDE), np.asarray(given, WIDE)
    powers = np.exp(x - x.max(-1, keepdims=True))
    weights = powers / powers.sum(-1, keepdims=True)
    return weights, weights * (given - (weights * given).sum(-1, keepdims=True))


def cross_entropy(x, labels, given):
    weights, _ = softmax(x, x)
    is_label = np.arange(x.shape[-1]) == labels[..., None]
    return -np.log((weights * is_label).sum(-1)), (weights - is_label) * given[..., None]


def assert_within(tolerance, actual, expected):
    """The errors are relative to each array's largest value."""
    for index, (own, right) in enumerate(zip(actual, expected, strict=True)):
        assert (own.dtype, own.shape) == (np.float64, right.shape)
        error = np.abs(np.asarray(own, WIDE) - right).max() / np.abs(right).max()
        assert error <= tolerance, f"array {index} is off by {error:.1e}"
