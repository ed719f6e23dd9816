"""The scale of the forecast errors at one origin, relative to other origins.

Three factors set the width of a prediction interval: the recent volatility, the missing values at
the end of the history, and the phase of a season.
"""

from functools import cached_property

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._forecasting.windows import WindowBatch, Windows, extract_spans

SEASON_COUNT = 12  # The variance at a phase is measured over this many past seasons.
MIN_SEASON_COUNT = 3


class ErrorScales:
    def __init__(self, windows: Windows, widens_after_missing: bool = True) -> None:
        self._windows = windows
        self._widens_after_missing = widens_after_missing
        self._seasonal_differences: dict[int, tuple[Array, Array]] = {}

    def compute_scales(self, batch: WindowBatch) -> Array:
        """Returns an array like `batch.future`, without the seasonal factor."""
        windows = self._windows
        horizon = windows.config.horizon
        volatility = self._compute_volatility(batch)
        missing_counts = batch.origins[:, None] - 1 - self._last_observed_rows[batch.origins - 1]
        missing_counts[batch.history_lengths[..., 0] == 0] = 0
        if not (self._widens_after_missing and missing_counts.any()):
            return volatility.repeat(horizon, 2)

        # Forecast from the last observation, with the horizon extended by `missing_counts`.
        for target_index, counts in enumerate(missing_counts.T):
            if len(rows := np.flatnonzero(counts)):
                origins = batch.origins[rows] - counts[rows]
                earlier_batch = windows.extract_batch(origins, windows.config.window)
                volatility[rows, target_index] = self._compute_volatility(earlier_batch)[
                    :, target_index
                ]
        growth = windows.structural_model.compute_error_growth(missing_counts.max() + horizon)
        steps = np.arange(horizon)
        return np.asarray(volatility * growth[missing_counts[..., None] + steps] / growth[steps])

    @cached_property
    def _last_observed_rows(self) -> Array:
        is_observed = self._windows.is_observed
        if self._windows.spikes is not None:
            is_observed = is_observed | ~np.isnan(self._windows.spikes)
        rows = np.arange(is_observed.shape[1])
        return np.maximum.accumulate(np.where(is_observed, rows, 0), axis=1).T

    def _compute_volatility(self, batch: WindowBatch) -> Array:
        """Returns (origins, targets, 1): the RMS of the recent innovations."""
        windows = self._windows
        past = batch.past[..., -2 * windows.config.recent_steps - 1 :]
        step_count = past.shape[2]
        innovations = windows.structural_model.compute_innovations(
            past.reshape(-1, step_count), batch.history_lengths.ravel()
        )
        square_sums = np.square(innovations).sum(1).reshape(batch.history_lengths.shape)
        is_observed = extract_spans(windows.is_observed, batch.origins - step_count, step_count)
        counts = is_observed.sum(2, keepdims=True) - 1
        min_spreads = windows.config.min_spreads[: windows.target_count, None]
        volatility = np.where(counts > 0, np.sqrt(square_sums / counts.clip(1)), 2 * min_spreads)
        return np.asarray(volatility + 0.1 * min_spreads)

    def compute_variance_ratios(self, origins: Array, period: int) -> Array:
        """Returns (origins, targets, horizon): the past variance at each phase over that at all.

        The variances are those of the differences between consecutive seasons.
        """
        windows = self._windows
        square_sums, counts = self._accumulate_seasonal_differences(period)
        first_rows = windows.segment_starts[windows.segment_indices[origins], None]
        # The last row before the origin at each phase, and the first that is too old
        last_rows = origins[:, None] + np.arange(period) - period
        excluded_rows = last_rows - SEASON_COUNT * period
        excluded_rows = np.maximum(
            excluded_rows, first_rows - 1 - (first_rows - 1 - last_rows) % period
        )
        last_rows = np.maximum(last_rows, excluded_rows)
        phase_sums, phase_counts = (
            np.moveaxis(totals[:, last_rows + period] - totals[:, excluded_rows + period], 0, 1)
            for totals in (square_sums, counts)
        )
        variance = phase_sums.sum(2, keepdims=True) / phase_counts.sum(2, keepdims=True).clip(1)
        is_measured = (phase_counts >= MIN_SEASON_COUNT) & (variance > 0)
        ratios = np.ones(phase_sums.shape)
        np.divide(phase_sums, phase_counts * variance, out=ratios, where=is_measured)
        return ratios[..., np.arange(windows.config.horizon) % period]

    def _accumulate_seasonal_differences(self, period: int) -> tuple[Array, Array]:
        """Cumulative sums by phase, of squares and their count. Row r is at index r + period."""
        if period not in self._seasonal_differences:
            windows = self._windows
            values = np.where(windows.is_observed, windows.values[: windows.target_count], np.nan)
            segments = windows.segment_indices
            # In each series' own units, so that the sums keep the precision of small series
            differences = (values[:, period:] - values[:, :-period]) / windows.error_scales[
                period:, :, 0
            ].T
            differences[:, segments[period:] != segments[:-period]] = np.nan
            padding = ((0, 0), (2 * period, -values.shape[1] % period))
            squares = np.pad(np.square(differences), padding, constant_values=np.nan)
            by_phase = squares.reshape(len(squares), -1, period)
            self._seasonal_differences[period] = (
                np.nancumsum(by_phase, 1).reshape(squares.shape),
                np.cumsum(~np.isnan(by_phase), 1).reshape(squares.shape),
            )
        return self._seasonal_differences[period]
