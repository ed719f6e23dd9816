"""Activations, clipping and standardization, each with its backward function.

A backward function takes the gradient `d` of the result, and returns that of x.
"""

from collections.abc import Callable

import numpy as np

from fastlstm._core.activation_names import Activation
from fastlstm._core.checks.array_checks import Array

LAYER_NORM_EPSILON = 1e-5


def sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-x)))


def clip(x: Array, bound: float | None) -> Array:
    return x if bound is None else np.clip(x, -bound, bound)


def clip_backward(d: Array, x: Array, bound: float | None) -> Array:
    return d if bound is None else d * (abs(x) <= bound)


def activate(activation: Activation, x: Array, bound: float | None = None) -> Array:
    """Applies the activation to x, after clipping x to the bound."""
    name, alpha, beta = activation
    return _FUNCTIONS[name](clip(x, bound), alpha, beta)


def activate_backward(
    activation: Activation, d: Array, x: Array, y: Array, bound: float | None = None
) -> Array:
    """y is the result of `activate`."""
    name, alpha, beta = activation
    return clip_backward(d * _DERIVATIVES[name](clip(x, bound), y, alpha, beta), x, bound)


def standardize(x: Array) -> tuple[Array, Array]:
    """Returns x with mean 0 and variance 1 in each row, and the inverse standard deviations."""
    inverse_std = 1 / np.sqrt(x.var(-1, keepdims=True) + LAYER_NORM_EPSILON)
    return (x - x.mean(-1, keepdims=True)) * inverse_std, inverse_std


def standardize_backward(d: Array, y: Array, inverse_std: Array) -> Array:
    mean_term = d.mean(-1, keepdims=True)
    variance_term = y * (d * y).mean(-1, keepdims=True)
    return np.asarray((d - mean_term - variance_term) * inverse_std)


# a and b are the activation's constants, alpha and beta.
_FUNCTIONS: dict[str, Callable[[Array, float, float], Array]] = {
    "identity": lambda x, a, b: x,
    "sigmoid": lambda x, a, b: sigmoid(x),
    "tanh": lambda x, a, b: np.tanh(x),
    "relu": lambda x, a, b: np.maximum(x, 0),
    "affine": lambda x, a, b: a * x + b,
    "leaky_relu": lambda x, a, b: np.where(x < 0, a * x, x),
    "thresholded_relu": lambda x, a, b: np.where(x <= a, 0, x),
    "scaled_tanh": lambda x, a, b: a * np.tanh(b * x),
    "hard_sigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "elu": lambda x, a, b: np.where(x < 0, a * np.expm1(np.minimum(x, 0)), x),
    "softsign": lambda x, a, b: x / (1 + abs(x)),
    "softplus": lambda x, a, b: np.logaddexp(x, 0),
}
# The derivatives at x, where the value is y.
_DERIVATIVES: dict[str, Callable[[Array, Array, float, float], Array | float]] = {
    "identity": lambda x, y, a, b: 1.0,
    "sigmoid": lambda x, y, a, b: y * (1 - y),
    "tanh": lambda x, y, a, b: 1 - y * y,
    "relu": lambda x, y, a, b: x > 0,
    "affine": lambda x, y, a, b: a,
    "leaky_relu": lambda x, y, a, b: np.where(x < 0, a, np.ones_like(x)),
    "thresholded_relu": lambda x, y, a, b: x > a,
    "scaled_tanh": lambda x, y, a, b: a * b * (1 - np.tanh(b * x) ** 2),
    "hard_sigmoid": lambda x, y, a, b: np.where((y > 0) & (y < 1), a, 0 * y),
    "elu": lambda x, y, a, b: np.where(x < 0, y + a, 1),
    "softsign": lambda x, y, a, b: (1 + abs(x)) ** -2,
    "softplus": lambda x, y, a, b: sigmoid(x),
}
