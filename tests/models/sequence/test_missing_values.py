import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import fastlstm
from fastlstm.models import SequenceClassifier, SequenceRegressor
from tests.models.sequence.datasets import SHORT_FIT_SETTINGS, SMALL_MODEL_SETTINGS
from tests.support.assertions import assert_allclose, assert_array_equal


def test_missing_value_is_distinguished_from_previous_value():
    X, y = np.ones((60, 6)), np.arange(60) % 2
    X[y == 1, 3] = np.nan
    assert SequenceClassifier(**SMALL_MODEL_SETTINGS).fit(X, y).score(X, y) == 1


@pytest.mark.parametrize("model_type", [SequenceClassifier, SequenceRegressor])
@pytest.mark.parametrize(
    ("setting", "sentinel"), [(None, -9999), (999, 999), ([0, -1], -1), ({"b": 7}, 7)]
)
def test_sentinel_in_x_equals_nan(model_type, setting, sentinel, tmp_path):
    values = np.random.default_rng(0).normal(20, 5, (8, 6, 2))
    values[::2, 3, 1] = np.nan
    y = np.arange(8) % 2 + 2
    clean = [pd.DataFrame(steps, columns=["a", "b"]) for steps in values]
    X = [frame.fillna(sentinel) for frame in clean]
    expected = model_type(**SHORT_FIT_SETTINGS).fit(clean, y, validation_data=(clean, y))
    model = model_type(missing_values=setting, **SHORT_FIT_SETTINGS).fit(
        X, y, validation_data=(X, y)
    )
    assert model.history_ == expected.history_
    assert sentinel in model.missing_values_[1]
    model.set_params(missing_values=None).save(tmp_path / "model")
    loaded = fastlstm.load(tmp_path / "model")
    assert_array_equal(loaded.predict(X), expected.predict(clean))


@pytest.mark.parametrize(("setting", "sentinel"), [(None, -9999), (999, 999)])
def test_sentinel_in_y_equals_nan(setting, sentinel):
    X = np.random.default_rng(0).normal(20, 5, (12, 6))
    clean = np.where(np.arange(12) < 3, np.nan, X.mean(1))
    y = np.nan_to_num(clean, nan=sentinel)
    expected = SequenceRegressor(**SHORT_FIT_SETTINGS).fit(X, clean, validation_data=(X, clean))
    model = SequenceRegressor(missing_values=setting, **SHORT_FIT_SETTINGS).fit(
        X, y, validation_data=(X, y)
    )
    assert model.history_ == expected.history_
    assert model.score(X, y) == expected.score(X, clean)


def test_sentinels_by_column_do_not_apply_to_y():
    model = SequenceRegressor(missing_values={0: 5}, **SHORT_FIT_SETTINGS).fit(
        np.eye(4), [1, 5, 1, 5]
    )
    assert model.target_scaling_.mean == 3


def test_target_999_is_not_treated_as_sentinel():
    X = np.random.default_rng(0).normal(size=(120, 4))
    y = np.where(X[:, -1] > 0, 999.0, 499.0)
    model = SequenceRegressor(epochs=20, **SMALL_MODEL_SETTINGS)
    predictions = clone(model).fit(X, y).predict(X)
    assert_allclose(predictions, model.fit(X, y - 1).predict(X) + 1, rtol=1e-4)
    assert model.score(X, y - 1) > 0.6
