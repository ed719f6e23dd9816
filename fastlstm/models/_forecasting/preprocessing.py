"""Transforms a series into model inputs, and a forecast back into the series' units.

The stages are an optional logarithm of the targets, standardisation, subtracting the effect of the
known columns, and masking isolated spikes.
"""

from typing import NamedTuple

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.scaling import Scaling
from fastlstm.models._data.tables import forward_fill
from fastlstm.models._forecasting.clock_series import ClockSeries
from fastlstm.models._forecasting.known_effects import (
    KnownEffects,
    Whitener,
    estimate_coefficients,
)
from fastlstm.models._forecasting.spikes import MAX_SPIKE_LENGTH, SpikeRule

MAX_SPIKE_ITERATIONS = 3  # A series' own coefficients and its spikes depend on each other.


class PreparedSeries(NamedTuple):
    table: Array  # (steps, columns). The targets lack the known effects, and spikes are NaN.
    known_effects: Array | None  # (steps, targets)
    spikes: Array | None  # (steps, targets): the values that `table` masks, and NaN elsewhere
    origins: Array
    clock_seconds: Array | None


class Preprocessing(NamedTuple):
    """docs/model-files.md explains the fields."""

    targets: Array
    known: Array
    scaling: Scaling
    spike_rule: SpikeRule
    log_floors: Array | None = None
    known_effects: KnownEffects | None = None

    def standardize(self, table: Array) -> Array:
        """In float64, because a window may vary by a small fraction of the whole range."""
        return self.scaling.standardize(
            apply_logarithm(table, self.targets, self.log_floors), float
        )

    def restore_units(self, forecasts: Array) -> Array:
        """Inverts `standardize` for (origins, targets, horizon, quantiles)."""
        scale = self.scaling.scale[self.targets, None, None]
        values = forecasts * scale + self.scaling.mean[self.targets, None, None]
        if self.log_floors is None:
            return np.asarray(values)
        ratios = np.where(values > 0, np.exp(values.clip(0, 700)), 1 + values)
        return np.asarray(ratios * self.log_floors[:, None, None])

    def get_known_inputs(self, standardized: Array) -> Array:
        return np.asarray(np.nan_to_num(forward_fill(standardized[:, self.known], [0])))

    def find_incomplete_rows(self, table: Array) -> Array:
        """Returns (steps, 1). A filled known value would bias the regression towards zero."""
        return np.asarray(np.isnan(table[:, self.known]).any(1, keepdims=True))

    def measure_levels(self, standardized_targets: Array) -> Array:
        """The mean magnitude of each target, in standard units that are not centred."""
        offsets = (self.scaling.mean / self.scaling.scale)[self.targets]
        magnitudes = np.abs(standardized_targets + offsets)
        return np.asarray(np.nansum(magnitudes, 0) / np.count_nonzero(magnitudes >= 0, 0).clip(1))

    def prepare(self, series: ClockSeries, whitener: Whitener | None = None) -> PreparedSeries:
        """Known columns need the `whitener` of the structural model."""
        standardized = self.standardize(series.table)
        if whitener is None or self.known_effects is None:
            return self._mask_spikes(series, standardized, None)

        known = self.get_known_inputs(standardized)
        # No forecast may depend on the targets after its origin.
        history_length = series.origins[0] if len(series.origins) else len(standardized)
        history = standardized[:history_length, self.targets]
        is_incomplete = self.find_incomplete_rows(standardized[:history_length])
        is_omitted = np.isnan(history)
        for _ in range(MAX_SPIKE_ITERATIONS):
            targets = np.where(is_omitted | is_incomplete, np.nan, history)
            coefficients = estimate_coefficients(
                self.known_effects, targets, known, self.measure_levels(targets), whitener
            )
            effects = known @ coefficients.T
            table = standardized.copy()
            table[:, self.targets] -= effects
            prepared = self._mask_spikes(series, table, effects)
            was_omitted = is_omitted
            is_omitted = np.isnan(prepared.table[:history_length, self.targets])
            if np.array_equal(is_omitted, was_omitted):
                break
        return prepared

    def _mask_spikes(
        self, series: ClockSeries, table: Array, effects: Array | None
    ) -> PreparedSeries:
        is_spike = self.spike_rule.find_spikes(table)
        if len(series.origins):  # The latest values may be the start of a new level.
            is_spike[max(series.origins[-1] - MAX_SPIKE_LENGTH, 0) :] = False
        spikes = None
        if is_spike.any():
            spikes = np.where(is_spike, table, np.nan)[:, self.targets]
            table = np.where(is_spike, np.nan, table)
        return PreparedSeries(table, effects, spikes, series.origins, series.clock_seconds)

    def with_spike_bounds(self, training_series: list[PreparedSeries]) -> Preprocessing:
        """Exempts the range of the training data, since a short history may not show a season."""
        table = np.concatenate(
            [series.table[:, self.spike_rule.columns] for series in training_series]
        )
        bounds = np.array([np.nanmin(table, 0), np.nanmax(table, 0)])
        return self._replace(spike_rule=self.spike_rule._replace(bounds=bounds))


def apply_logarithm(table: Array, targets: Array, floors: Array | None) -> Array:
    """Takes log(target / floor). Below the floor it continues linearly, so any history is valid."""
    if floors is None:
        return table
    ratios = table[:, targets] / floors
    transformed = table.copy()
    transformed[:, targets] = np.where(ratios > 1, np.log(np.maximum(ratios, 1)), ratios - 1)
    return transformed
