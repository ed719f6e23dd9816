"""Future covariates have their least-squares effect, independent of `network_share_`."""

import numpy as np
import pandas as pd
import pytest

from fastlstm.models import Forecaster
from tests.models.forecasting.support import SHORT_FIT_SETTINGS, make_noise, make_wave
from tests.support.assertions import assert_allclose


def make_sales(length, is_flagged, effect, level=100, seed=0):
    base = level * (1 + 0.1 * make_wave(length, 7) + make_noise(length, 0.02, seed))
    columns = {"sales": base + effect * is_flagged, "flag": 1 * is_flagged}
    return pd.DataFrame(columns, pd.date_range("2024-01-01", periods=length))


def measure_effect(model, history):
    flagged, unflagged = (model.predict(history, {"flag": [0, flag, 0]}) for flag in (1, 0))
    return (flagged - unflagged)["sales"].to_numpy()


@pytest.mark.parametrize("seed", range(3))
def test_binary_covariate_effect_is_recovered_without_lag(seed):
    frame = make_sales(104, np.random.default_rng(seed).random(104) < 0.12, 50, seed=seed)
    model = Forecaster(3, known="flag", random_state=seed).fit(frame)
    assert measure_effect(model, frame) == pytest.approx([0, 50, 0], abs=3)


@pytest.mark.parametrize(("days", "effect"), [([40, 170], 500), ([20, 130, 300], -100)])
def test_sparse_binary_covariate_effect_is_recovered(days, effect):
    frame = make_sales(365, np.isin(np.arange(365), days), effect).clip(0)
    model = Forecaster(3, known="flag", non_negative=False, random_state=0).fit(frame)
    assert measure_effect(model, frame) == pytest.approx([0, effect, 0], abs=6)


def test_covariate_effect_is_robust_to_missing_values_and_outliers():
    is_flagged = np.arange(300) % 11 == 3
    frame = make_sales(300, is_flagged, 50)
    frame.loc[np.random.default_rng(0).random(300) < 0.2, "sales"] = np.nan
    frame.iloc[3 + 11 * 9, 0] = 1e6
    model = Forecaster(3, known="flag", **SHORT_FIT_SETTINGS).fit(frame)
    assert measure_effect(model, frame) == pytest.approx([0, 50, 0], abs=3)


@pytest.mark.parametrize(
    "effects",
    [[30, 30, 30, 30], [3, 30, 300, 90], [40, 0, -80, 10]],
    ids=["equal", "scaled", "independent"],
)
def test_covariate_effect_is_estimated_per_series(effects):
    is_flagged = np.random.default_rng(0).random(120) < 0.15
    levels = [10, 100, 1000, 300]
    frames = [make_sales(120, is_flagged, effects[i], levels[i], seed=i) for i in range(4)]
    model = Forecaster(3, known="flag", **SHORT_FIT_SETTINGS).fit(frames)
    for frame, effect, level in zip(frames, effects, levels, strict=True):
        assert measure_effect(model, frame)[1] == pytest.approx(effect, abs=0.02 * level)


def test_constant_covariate_uses_pooled_effect_scaled_by_level():
    is_flagged = np.random.default_rng(0).random(120) < 0.15
    frames = [
        make_sales(120, is_flagged, 0.3 * level, level, seed=level) for level in (10, 50, 900)
    ]
    model = Forecaster(3, known="flag", **SHORT_FIT_SETTINGS).fit(frames)
    unseen_series = make_sales(60, np.zeros(60, bool), 0, level=200)
    assert measure_effect(model, unseen_series)[1] == pytest.approx(60, rel=0.05)


def test_coefficients_match_regression_with_random_walk_errors():
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    known = make_noise((200, 2), seed=1) * [1, 10]
    target = known @ [3, -0.5] + make_noise(200, 0.5, seed=2).cumsum() + make_noise(200, seed=3)
    expected = UnobservedComponents(target, "local level", exog=known).fit(disp=False).params[-2:]
    table = np.c_[target, known]
    model = Forecaster(target=0, known=[1, 2], **SHORT_FIT_SETTINGS).fit(table)
    model.network_share_ = 0
    baseline, *forecasts = (model.predict(table, [row]) for row in ([0, 0], [1, 0], [0, 1]))
    assert_allclose(np.ravel(forecasts) - baseline, expected, rtol=0.01)


def test_covariate_effect_is_robust_to_constant_and_collinear_columns():
    frame = make_sales(100, np.arange(100) % 9 == 0, 50)
    frame = frame.assign(inverse=1 - frame["flag"], constant=7)
    model = Forecaster(known=["flag", "inverse", "constant"], **SHORT_FIT_SETTINGS).fit(frame)
    flagged, unflagged = (model.predict(frame, [[flag, 1 - flag, 7]]) for flag in (1, 0))
    assert (flagged - unflagged).squeeze() == pytest.approx(50, abs=3)


def test_missing_covariate_values_do_not_attenuate_effect():
    rng = np.random.default_rng(0)
    frame = make_sales(300, rng.random(300) < 0.2, 50)
    frame["flag"] = frame["flag"].mask(rng.random(300) < 0.3)
    model = Forecaster(3, known="flag", **SHORT_FIT_SETTINGS).fit(frame)
    model.network_share_ = 0
    assert measure_effect(model, frame) == pytest.approx([0, 50, 0], abs=3)
