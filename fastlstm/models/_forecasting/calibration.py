"""Uses the validation errors to weight the network's correction, and to fit the intervals."""

from collections.abc import Sequence

import numpy as np

from fastlstm import nn
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._forecasting.error_scales import ErrorScales
from fastlstm.models._forecasting.intervals import Intervals, fit_intervals
from fastlstm.models._forecasting.ridge import PRIOR_SAMPLE_SIZE
from fastlstm.models._forecasting.training_data import ForecastTrainingData
from fastlstm.models._forecasting.windows import WindowBatch

# A residual network rarely increases the error. A direct one overfits a small training set.
RESIDUAL_PRIOR_SHARE = 0.75
DIRECT_PRIOR_SHARE = 0.2


def calibrate_forecast(
    data: ForecastTrainingData,
    network: nn.Sequential,
    quantiles: Sequence[float],
    periods: Sequence[int],
) -> tuple[float, Intervals | None]:
    """Returns the network's share of the forecast, and the intervals if there are `quantiles`.

    `network` must not have been trained on the validation data.
    """
    validation = data.validation
    windows = validation.windows
    origins = validation.sampled_origins

    def measure_errors(batch: WindowBatch) -> list[Array]:
        components = validation.encoder.predict_components(
            network, batch, validation.linear_weights
        )
        linear, correction = components
        return [validation.get_targets(batch) - linear, correction]

    errors, corrections = windows.map_batches(origins, measure_errors)
    is_scored = ~np.isnan(errors)
    series_scales = windows.error_scales[origins]
    share = _estimate_share(
        (errors / series_scales)[is_scored],
        (corrections / series_scales)[is_scored],
        RESIDUAL_PRIOR_SHARE if data.config.is_residual else DIRECT_PRIOR_SHARE,
        data.sample_size,
    )
    if not quantiles:
        return share, None

    scales = ErrorScales(windows)

    def measure_scales(batch: WindowBatch) -> list[Array]:
        ratios = [scales.compute_variance_ratios(batch.origins, period) for period in periods]
        return [scales.compute_scales(batch), *ratios]

    origin_scales, *variance_ratios = windows.map_batches(origins, measure_scales)
    return share, fit_intervals(
        (errors - share * corrections) / origin_scales,
        dict(zip(periods, variance_ratios, strict=True)),
        windows.structural_model.compute_error_deviations(),
        quantiles,
    )


def _estimate_share(errors: Array, corrections: Array, prior: float, sample_size: float) -> float:
    """Regresses the linear forecast's errors on the network's corrections, shrunk to `prior`."""
    if not (correction_energy := corrections @ corrections):
        return prior
    slope = np.clip(errors @ corrections / correction_energy, 0, 1)
    # A small sample suffices where the corrections leave a small residual.
    residual_energy = max(np.square(errors - slope * corrections).sum(), 1e-12 * correction_energy)
    # The validation set also selected the best epoch, so shrink its weight if it is small.
    effective_size = sample_size**3 / (sample_size + PRIOR_SAMPLE_SIZE) ** 2
    weight = correction_energy / residual_energy * effective_size
    return float((weight * slope + PRIOR_SAMPLE_SIZE * prior) / (weight + PRIOR_SAMPLE_SIZE))
