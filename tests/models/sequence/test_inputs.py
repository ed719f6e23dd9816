import numpy as np
import pandas as pd
import pytest

from fastlstm.models import SequenceClassifier, SequenceRegressor
from tests.models.sequence.datasets import SHORT_FIT_SETTINGS, SMALL_MODEL_SETTINGS, make_ramps
from tests.support.assertions import assert_array_equal


def test_frames_are_read_by_column_name():
    X, y = make_ramps(20)
    frames = [pd.DataFrame(sequence, columns=["a", "b"]) for sequence in X]
    model = SequenceClassifier(epochs=3, **SMALL_MODEL_SETTINGS).fit(frames, pd.Series(y))
    expected = (
        SequenceClassifier(epochs=3, **SMALL_MODEL_SETTINGS)
        .fit([s.tolist() for s in X], y)
        .predict_proba(X)
    )
    assert_array_equal(model.predict_proba([f[["b", "a"]] for f in frames]), expected)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([np.ones((3, 2)), np.ones((3, 1))], [0, 1], r"X\[1\] has 1 features, expected 2"),
        ([[1, 2], []], [0, 1], r"X\[1\] is empty"),
        (np.ones((3, 2, 1)), [0, 1], r"expected \(sequences\) = \(3,\)"),
        (pd.DataFrame({"a": [1, 2], "wind": ["NW", "SE"]}), [0, 1], "'wind' of X holds text"),
        (np.full((2, 2, 1), np.inf), [0, 1], "infinity"),
        (np.full((2, 2, 1), np.nan), [0, 1], "only missing values"),
        (np.ones((2, 2)), np.array(["a", None]), "has the missing label"),
        (np.ones((2, 2)), ["a", np.nan], "has the missing label"),
    ],
)
def test_invalid_data_raises_error_that_names_cause(X, y, message):
    with pytest.raises(ValueError, match=message):
        SequenceClassifier().fit(X, y)


@pytest.mark.parametrize("shape", [(1, 2), (1, 100), (3, 30), (6, 100), (9, 128), (12, 1000)])
def test_array_with_features_before_steps_is_rejected(shape):
    X = np.random.default_rng(0).normal(size=(4, *shape))
    y = np.arange(4) % 2
    with pytest.raises(ValueError, match=r"may be \(sequences, features, steps\)"):
        SequenceClassifier().fit(X, y)
    assert SequenceClassifier(**SHORT_FIT_SETTINGS).fit(list(X), y).n_features_in_ == shape[1]


@pytest.mark.parametrize("shape", [(1, 1), (3, 8), (10, 128), (28, 28), (32, 768)])
def test_array_with_many_smooth_features_is_accepted(shape):
    X = np.random.default_rng(0).normal(size=(4, *shape)).cumsum(2)
    assert (
        SequenceClassifier(**SHORT_FIT_SETTINGS).fit(X, np.arange(4) % 2).n_features_in_ == shape[1]
    )


def make_panel():
    index = pd.MultiIndex.from_product([range(6), range(5)], names=["unit", "time"])
    return pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), index, ["a", "b"])


LONG_FRAMES = {
    "MultiIndex": make_panel(),
    "MultiIndex series": make_panel()["a"],
    "integer column": make_panel().reset_index(),
    "text column": make_panel().reset_index().astype({"unit": str}),
    "interleaved ids": make_panel().sort_index(level=1).rename_axis(["id", "t"]).reset_index(),
    "id index": make_panel().droplevel("time"),
}


@pytest.mark.parametrize("model_type", [SequenceClassifier, SequenceRegressor])
@pytest.mark.parametrize("target_count", [6, 30])
@pytest.mark.parametrize("name", LONG_FRAMES)
def test_long_frame_is_rejected_with_groupby_call(model_type, target_count, name):
    with pytest.raises(ValueError, match=r"for _, steps in X.*groupby"):
        model_type().fit(LONG_FRAMES[name], np.arange(target_count) % 2)


@pytest.mark.parametrize("model_type", [SequenceClassifier, SequenceRegressor])
def test_too_few_targets_for_table_suggest_long_frame(model_type):
    with pytest.raises(ValueError, match=r"Each row of X is read as a sequence.*groupby"):
        model_type().fit(make_panel().reset_index().to_numpy(), np.arange(6) % 2)


def test_grouped_list_is_accepted_and_multi_index_frame_is_rejected():
    panel = make_panel()[["a"]]
    sequences = [steps for _, steps in panel.sort_index().groupby(level=0)]
    model = SequenceClassifier(**SHORT_FIT_SETTINGS).fit(sequences, np.arange(6) % 2)
    assert model.predict(sequences).shape == (6,)
    for frame in (panel, panel.reset_index(drop=True)):
        with pytest.raises(ValueError, match="groupby"):
            model.predict(frame)
