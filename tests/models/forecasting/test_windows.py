"""Windows against pandas's rolling statistics."""

import numpy as np
import pandas as pd
import pytest

from fastlstm.models._data.scaling import Scaling
from fastlstm.models._forecasting.error_scales import SEASON_COUNT, ErrorScales
from fastlstm.models._forecasting.preprocessing import PreparedSeries, Preprocessing
from fastlstm.models._forecasting.spikes import SpikeRule
from fastlstm.models._forecasting.window_config import WindowConfig
from fastlstm.models._forecasting.windows import Windows
from tests.models.forecasting.support import make_noise
from tests.support.assertions import assert_allclose

WINDOW = 8
RECENT_STEPS = 5
HORIZON = 3
TABLES = [make_noise((length, 2), scale, seed=length) for length, scale in [(90, 1e4), (30, 1)]]


def create_windows(tables, column_groups):
    """The structural model is a random walk, whose forecast is the last value."""
    targets = np.arange(2)
    config = WindowConfig(
        window=WINDOW,
        horizon=HORIZON,
        recent_steps=RECENT_STEPS,
        patch_size=1,
        column_groups=np.array(column_groups),
        relative_columns=np.arange(len(column_groups[0])),
        min_spreads=np.full(len(column_groups[0]), 1e-9),
        context_bounds=None,
        calendar_cycles=np.empty(0),
        autocovariance=np.eye(1, WINDOW + HORIZON - 1)[0],
        linear_weights=None,
        is_residual=False,
    )
    scaling = Scaling.fit("series", tables[0])
    preprocessing = Preprocessing(targets, targets[:0], scaling, SpikeRule(targets, ()))
    series = [PreparedSeries(table, None, None, np.empty(0, int), None) for table in tables]
    return Windows(config, preprocessing, series)


@pytest.mark.parametrize("column_groups", [[[0, 1]], [[0], [1]]], ids=["joint", "separate"])
@pytest.mark.parametrize("series_index", [0, 1])
def test_windows_are_centred_and_scaled_by_rolling_statistics(column_groups, series_index):
    windows = create_windows(TABLES, column_groups)
    frame = pd.DataFrame(TABLES[series_index])
    origins = np.arange(WINDOW, len(frame) - HORIZON + 1)
    rows = windows.repeat_for_groups(windows.starts[series_index] + origins)
    batch = windows.extract_batch(rows, WINDOW)

    def join_groups(array):
        return np.concatenate(np.split(array, len(column_groups)), axis=1)

    rolling = frame.rolling(RECENT_STEPS)
    assert_allclose(join_groups(batch.center)[..., 0], rolling.mean().loc[origins - 1])
    assert_allclose(join_groups(batch.spread)[..., 0], rolling.std(0).loc[origins - 1])
    values = join_groups(np.concatenate([batch.past, batch.future], 2) + batch.center)
    for index, shift in enumerate(range(WINDOW, -HORIZON, -1)):
        assert_allclose(values[..., index], frame.shift(shift).loc[origins])


def test_short_history_is_backcast_within_series():
    windows = create_windows(TABLES, [[0, 1]])
    batch = windows.extract_batch(windows.starts[1:] + 3, WINDOW)
    expected = pd.DataFrame(TABLES[1][:3]).reindex(range(3 - WINDOW, 3)).bfill()
    assert_allclose((batch.past + batch.center)[0].T, expected)


@pytest.mark.parametrize("origin", [12, 13, 14, 18])
def test_interpolation_requires_observation_before_origin(origin):
    table = TABLES[1].copy()
    table[10:13, 0] = np.nan
    windows = create_windows([table], [[0, 1]])
    batch = windows.extract_batch(windows.starts + origin, WINDOW)
    expected = pd.DataFrame(table[:origin]).interpolate().tail(WINDOW)
    assert_allclose((batch.past + batch.center)[0].T, expected)


@pytest.mark.parametrize(("series_index", "origin"), [(0, 85), (0, 18), (1, 23)])
def test_variance_ratios_match_grouped_seasonal_differences(series_index, origin):
    period = 4
    windows = create_windows(TABLES, [[0, 1]])
    squares = (
        pd.DataFrame(TABLES[series_index][:origin]).diff(period).tail(SEASON_COUNT * period) ** 2
    )
    expected = squares.groupby((squares.index - origin) % period).mean() / squares.mean()
    origins = windows.starts[[series_index]] + origin
    ratios = ErrorScales(windows).compute_variance_ratios(origins, period)
    assert_allclose(ratios[0].T, expected[:HORIZON])
