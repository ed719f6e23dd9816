"""Corrects the structural model's weights by ridge regression, as far as validation supports."""

from typing import NamedTuple

import numpy as np

from fastlstm._core.checks.array_checks import Array

RELATIVE_PENALTIES = np.geomspace(1e2, 1e-6, 17)  # Times the mean eigenvalue, the strongest first
MAX_WINDOW = 2000  # The run time is cubic in the window.
PRIOR_SAMPLE_SIZE = 6  # A validation set of this many independent forecasts is weak evidence.


class RegressionData(NamedTuple):
    past: Array  # (examples, window), centred
    future: Array  # (examples, horizon), with missing values imputed
    is_scored: Array  # Like `future`

    def select_complete(self) -> tuple[Array, Array]:
        is_complete = self.is_scored[:, -1]
        return self.past[is_complete], self.future[is_complete]

    def compute_loss(self, weights: Array) -> float:
        return float(np.square((self.future - self.past @ weights) * self.is_scored).sum())

    def estimate_sample_size(self) -> float:
        """The number of independent forecasts. Neighbouring ones make nearly the same errors."""
        return float(np.count_nonzero(self.is_scored) / self.is_scored.shape[-1] ** 1.5)


class RidgeWeights(NamedTuple):
    training: Array  # Fitted without the validation data
    combined: Array


def fit_ridge(training: RegressionData, validation: RegressionData, prior: Array) -> RidgeWeights:
    """`validation` selects the penalty, and whether it shrinks towards `prior` or towards zero."""
    sample_size = validation.estimate_sample_size()
    x, y = training.select_complete()
    if not (sample_size and len(x)) or len(prior) > MAX_WINDOW:
        return RidgeWeights(prior, prior)
    gram = x.T @ x
    moment = x.T @ y
    eigenvalues, eigenvectors = np.linalg.eigh(gram)

    # With a small sample, the best of many candidates outperforms the prior by chance.
    selection_penalty = 1 + 3 * (PRIOR_SAMPLE_SIZE / sample_size) ** 2
    best_loss = validation.compute_loss(prior)
    best = None
    for center in (prior, np.zeros_like(prior)):
        projection = eigenvectors.T @ (moment - gram @ center)
        for penalty in RELATIVE_PENALTIES * (eigenvalues.mean() or 1):
            weights = center + eigenvectors @ (projection / (eigenvalues + penalty)[:, None])
            if (loss := validation.compute_loss(weights) * selection_penalty) < best_loss:
                best_loss = loss
                best = weights, penalty, center
    if best is None:
        return RidgeWeights(prior, prior)

    weights, penalty, center = best
    x, y = validation.select_complete()
    gram += x.T @ x + penalty * np.eye(len(gram))
    combined = np.linalg.solve(gram, moment + x.T @ y + penalty * center)
    return RidgeWeights(_normalize_sum(weights), _normalize_sum(combined))


def _normalize_sum(weights: Array) -> Array:
    """Weights that sum to 1 give the same forecast whatever constant is taken from the window."""
    return np.asarray(weights + (1 - weights.sum(0)) / len(weights))
