"""Computes the forecasts at the origins of some series."""

import numpy as np

from fastlstm import nn
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.tables import forward_fill
from fastlstm.models._forecasting.error_scales import ErrorScales
from fastlstm.models._forecasting.intervals import Intervals
from fastlstm.models._forecasting.network_inputs import WindowEncoder
from fastlstm.models._forecasting.series import Series
from fastlstm.models._forecasting.windows import WindowBatch, extract_spans


def compute_forecasts(
    encoder: WindowEncoder, network: nn.Sequential, share: float, intervals: Intervals | None
) -> Array:
    """Returns (origins, all targets, horizon, quantiles), in standard units."""
    windows = encoder.windows
    config = windows.config
    effects = windows.pack_targets([prepared.known_effects for prepared in windows.series])
    if effects is not None:  # The outputs may reach beyond the last row of a series.
        effects = forward_fill(effects.T, windows.segment_starts).T
    scales = ErrorScales(windows, intervals is None or intervals.widens_after_missing)

    def forecast_batch(batch: WindowBatch) -> list[Array]:
        linear, correction = encoder.predict_components(network, batch, config.linear_weights)
        values = batch.center + linear + share * correction
        if effects is not None:
            values += extract_spans(effects, batch.origins, config.horizon)
        values = np.where(batch.history_lengths > 0, values, np.nan)[..., None]
        return [values if intervals is None else values + intervals.compute_offsets(scales, batch)]

    origins = [
        start + prepared.origins
        for start, prepared in zip(windows.starts, windows.series, strict=True)
    ]
    rows = windows.repeat_for_groups(np.concatenate(origins))
    (values,) = windows.map_batches(rows, forecast_batch, keeps_latest_spikes=True)
    return np.concatenate(np.split(values, windows.group_count), 1)


def collect_actual_values(series: list[Series], targets: Array, horizon: int) -> Array:
    """Returns (origins, targets, horizon, 1), with NaN beyond the end of a series."""
    spans = []
    for request in series:
        padded = np.pad(request.table[:, targets], ((0, horizon), (0, 0)), constant_values=np.nan)
        spans.append(extract_spans(padded.T, request.origins, horizon))
    return np.concatenate(spans)[..., None]


def find_negative_histories(series: list[Series], targets: Array) -> Array:
    """Returns (origins, targets): whether a target was negative before the origin."""
    return np.concatenate(
        [
            np.logical_or.accumulate(request.table[:, targets] < 0)[request.origins - 1]
            for request in series
        ]
    )
