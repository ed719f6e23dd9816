"""The linear effect of the future covariates (`known`) on a target, by generalised least squares.

The target is that effect plus a series of the structural model. Among several series, each one's
coefficients are normally distributed around common ones, which may scale with the series' level.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from fastlstm._core.checks.array_checks import Array

MAX_BLOCK_LENGTH = 256  # Longer series are whitened in independent blocks.
PRIOR_PRECISION = 1.0  # Of a common coefficient, in standard units. Regularises collinear columns.
SPREADS = (0.0, *np.geomspace(0.003, 3, 7))
MIN_DEGREES_OF_FREEDOM = 4  # To estimate a series' noise from its own residuals
MIN_RELATIVE_VARIANCE = 1e-8


class GaussianLikelihood(NamedTuple):
    """The Gaussian likelihood of the coefficients b, exp(b @ score - b @ information @ b / 2)."""

    information: Array  # (..., known, known)
    score: Array  # (..., known)


class KnownEffects(NamedTuple):
    coefficients: Array  # (targets, known), in standard units
    spreads: Array  # (targets,): the standard deviation of the coefficients among series
    # (targets,): the level at which those two apply, or 0 if they do not scale with the level
    reference_levels: Array


class Whitener:
    """Decorrelates the differences of series that have the given autocovariance."""

    def __init__(self, autocovariance: Array) -> None:
        self._cholesky = np.linalg.cholesky(linalg.toeplitz(autocovariance[:MAX_BLOCK_LENGTH]))

    def compute_likelihood(self, target: Array, known: Array) -> GaussianLikelihood:
        """`target` is (steps,) with NaN for missing values, and `known` is (steps, known)."""
        whitened = self._whiten(_interpolate_rows(np.c_[known, target], np.isnan(target)))
        x, y = whitened[:, :-1], whitened[:, -1]
        information = x.T @ x
        score = x.T @ y
        if not (total := y @ y):
            return GaussianLikelihood(0 * information, 0 * score)
        coefficients, _, rank, _ = np.linalg.lstsq(information, score)
        degrees_of_freedom = np.count_nonzero(~np.isnan(target)) - 1 - rank
        variance = total / len(y)
        if degrees_of_freedom >= MIN_DEGREES_OF_FREEDOM:
            residual_variance = (total - coefficients @ score) / degrees_of_freedom
            variance = max(residual_variance, MIN_RELATIVE_VARIANCE * variance)
        return GaussianLikelihood(information / variance, score / variance)

    def _whiten(self, table: Array) -> Array:
        differences = np.diff(table, axis=0)
        for start in range(0, len(differences), len(self._cholesky)):
            block = differences[start : start + len(self._cholesky)]
            cholesky = self._cholesky[: len(block), : len(block)]
            block[:] = linalg.solve_triangular(cholesky, block, lower=True, check_finite=False)
        return differences


def _interpolate_rows(table: Array, is_missing: Array) -> Array:
    """Interpolates the same rows of every column, which preserves linear relations."""
    observed_steps = np.flatnonzero(~is_missing)
    if not len(observed_steps):
        return table[:0]
    steps = np.arange(observed_steps[0], observed_steps[-1] + 1)
    if len(steps) == len(observed_steps):
        return table[steps]
    columns = [np.interp(steps, observed_steps, column) for column in table[observed_steps].T]
    return np.column_stack(columns)


def fit_common_effect(
    likelihoods: GaussianLikelihood, levels: Array, may_vary: bool
) -> tuple[Array, float, float]:
    """Returns the fields of KnownEffects for one target that maximise the marginal likelihood.

    `likelihoods` and `levels` have an item for each series.
    """
    has_several_series = len(levels) > 1
    reference_levels = [0.0, float(levels.mean())] if has_several_series else [0.0]
    spreads = SPREADS if has_several_series and may_vary else SPREADS[:1]
    identity = np.eye(likelihoods.score.shape[1])
    # In the eigenbasis of a series' information, each spread costs only elementwise operations.
    eigenvalues, eigenvectors = np.linalg.eigh(likelihoods.information)
    projected_scores = np.vecmat(likelihoods.score, eigenvectors)
    basis = np.concatenate(eigenvectors, axis=1)
    fits = []
    for reference_level in reference_levels:
        units = levels[:, None] / reference_level if reference_level else 1
        information = (eigenvalues.clip(0) * units**2).ravel()
        score = (projected_scores * units).ravel()
        for spread in spreads:
            inflation = 1 + spread**2 * information
            common_information = (basis * (information / inflation)) @ basis.T
            common_information += PRIOR_PRECISION * identity
            common_score = basis @ (score / inflation)
            coefficients = np.linalg.solve(common_information, common_score)
            deviance = (
                np.log(inflation).sum()
                + np.linalg.slogdet(common_information).logabsdet
                - spread**2 * np.sum(score**2 / inflation)
                - coefficients @ common_score
            )
            fits.append((deviance, (coefficients, float(spread), reference_level)))
    return min(fits, key=lambda fit: fit[0])[1]


def estimate_coefficients(
    effects: KnownEffects, targets: Array, known: Array, levels: Array, whitener: Whitener
) -> Array:
    """Returns (targets, known): the posterior means for one series, given its past `targets`."""
    has_reference = effects.reference_levels > 0
    units = np.divide(
        levels, effects.reference_levels, out=np.ones(len(levels)), where=has_reference
    )
    coefficients = units[:, None] * effects.coefficients
    for index in np.flatnonzero(effects.spreads):
        information, score = whitener.compute_likelihood(targets[:, index], known[: len(targets)])
        prior_variance = (units[index] * effects.spreads[index]) ** 2
        inflation = np.eye(len(score)) + prior_variance * information
        coefficients[index] = np.linalg.solve(
            inflation, coefficients[index] + prior_variance * score
        )
    return np.asarray(coefficients)
