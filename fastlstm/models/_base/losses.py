"""The loss of a batch: cross-entropy for class indices, and the Huber loss for floats."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastlstm import nn
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._base.batches import Batch


class Loss(NamedTuple):
    mean: float
    gradient: Array
    target_count: int  # Without the missing ones


def compute_loss(y: Array, batch: Batch) -> Loss:
    if batch.targets.dtype.kind == "i":
        mean, gradient = nn.cross_entropy(y, batch.targets, batch.weights)
        is_present = batch.targets >= 0
    else:
        mean, gradient = _compute_huber_loss(y, batch)
        is_present = ~np.isnan(batch.targets)
    if batch.weights is not None:  # Scales the loss by the batch's mean sample weight.
        mean_weight = float(batch.weights.mean())
        mean *= mean_weight
        gradient *= mean_weight
    return Loss(mean, gradient, int(np.count_nonzero(is_present)))


def _compute_huber_loss(y: Array, batch: Batch) -> tuple[float, Array]:
    """The squared error up to `batch.huber_delta`, and its tangent beyond that."""
    with np.errstate(
        over="ignore", invalid="ignore"
    ):  # The trainer reports a y that is not finite.
        errors = y - batch.targets
        if not (np.abs(errors) > batch.huber_delta).any():
            return nn.squared_error(y, batch.targets, batch.weights)
        clipped_errors = errors.clip(-batch.huber_delta, batch.huber_delta).astype(y.dtype)
        zero_targets = np.where(np.isnan(batch.targets), np.nan, 0)
        mean, gradient = nn.squared_error(clipped_errors, zero_targets, batch.weights)
        return mean + float(np.nansum(gradient * (errors - clipped_errors))), gradient


def compute_mean_loss(network: nn.Sequential, batches: Iterable[Batch]) -> float:
    """Runs the network without dropout."""
    state = None
    loss_sum = 0.0
    target_count = 0
    for batch in batches:
        y, state = network(batch.x, state if batch.keeps_state else None, lengths=batch.lengths)
        loss = compute_loss(y, batch)
        loss_sum += loss.mean * loss.target_count
        target_count += loss.target_count
    if not target_count:
        raise ValueError(
            "validation_data has 0 usable targets, expected at least 1. Check that it has enough "
            "steps, and targets other than missing values and unknown labels."
        )
    return loss_sum / target_count
