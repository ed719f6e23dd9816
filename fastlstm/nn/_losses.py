"""Losses. Each returns its weighted mean and the gradient of that mean."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import _fastlstm
from fastlstm._core import runtime
from fastlstm._core.checks import array_checks
from fastlstm._core.checks.array_checks import Array


def softmax(logits: ArrayLike) -> Array:
    """Probabilities along the last axis."""
    array = _validate_logits(logits)
    exponentials: Array = np.exp(array - array.max(-1, keepdims=True))
    exponentials /= exponentials.sum(-1, keepdims=True)
    return exponentials


def cross_entropy(
    logits: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None
) -> tuple[float, Array]:
    """The mean of -log softmax(logits)[target], and its gradient in the shape of `logits`.

    Args:
        logits: (..., classes).
        targets: (...) class indices. A negative or NaN target is missing, and is ignored.
        weights: Shaped like `targets`, or like their leading axes.
    """
    scores = _validate_logits(logits)
    class_count = scores.shape[-1]
    labels = array_checks.as_real_array("targets", targets)
    array_checks.check_shape(
        "targets", labels, scores.shape[:-1], "", "Pass one class index per target."
    )
    is_present = labels >= 0
    labels = array_checks.validate_indices(
        "targets", np.where(is_present, labels, 0), class_count - 1, "classes - 1"
    )
    losses, gradient = _fastlstm.cross_entropy(
        runtime.isa,
        array_checks.as_contiguous(scores, scores.dtype).reshape(-1, class_count),
        labels.ravel(),
        _normalize_weights(weights, is_present, scores.dtype).ravel(),
    )
    return float(losses.sum(dtype=np.float64)), gradient.reshape(scores.shape)


def squared_error(
    predictions: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None
) -> tuple[float, Array]:
    """The mean of (prediction - target)², and its gradient in the shape of `predictions`.

    Args:
        predictions: Any shape.
        targets: The same shape. A NaN target is missing, and is ignored.
        weights: Shaped like `targets`, or like their leading axes.
    """
    predicted_values = array_checks.as_float_array("predictions", predictions)
    target_values = array_checks.as_real_array("targets", targets)
    array_checks.check_shape(
        "targets",
        target_values,
        predicted_values.shape,
        "",
        "It must have the shape of predictions.",
    )
    target_weights = _normalize_weights(weights, ~np.isnan(target_values), predicted_values.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        errors = np.subtract(predicted_values, target_values, dtype=predicted_values.dtype)
        errors = np.where(target_weights > 0, errors, 0)
        weighted_errors = target_weights * errors
        loss = float((weighted_errors * errors).sum(dtype=np.float64))
        return loss, np.asarray(2 * weighted_errors, predicted_values.dtype)


def _validate_logits(logits: ArrayLike) -> Array:
    array = array_checks.as_float_array("logits", logits)
    if not (array.ndim and array.shape[-1]):
        raise ValueError(f"logits has shape {array.shape}, expected (..., classes).")
    return array


def _normalize_weights(weights: ArrayLike | None, is_present: Array, dtype: DTypeLike) -> Array:
    """Returns each target's weight in the mean. They sum to 1, unless all are 0."""
    if weights is None:
        return np.multiply(is_present, 1 / max(int(np.count_nonzero(is_present)), 1), dtype=dtype)
    array = array_checks.as_real_array("weights", weights)
    if array.shape != is_present.shape[: array.ndim]:
        raise ValueError(
            f"weights has shape {array.shape}, expected {is_present.shape} or its leading axes."
        )
    if (is_invalid := ~(np.isfinite(array) & (array >= 0))).any():
        raise ValueError(f"weights holds {array[is_invalid][0]}, expected finite values >= 0.")
    broadcast_shape = array.shape + (1,) * (is_present.ndim - array.ndim)
    target_weights = is_present * array.reshape(broadcast_shape).astype(float)
    return np.asarray(target_weights / (target_weights.sum() or 1), dtype)
