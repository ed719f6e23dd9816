import pickle
import signal
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss

import fastlstm
from fastlstm import nn
from fastlstm.models import Forecaster, LanguageModel, SequenceClassifier, SequenceRegressor, Tagger
from tests.support.assertions import assert_allclose, assert_array_equal

SHORT_FIT_SETTINGS = {"epochs": 2, "hidden_size": 8, "random_state": 0}
_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(60, 5, 2)), _rng.integers(2, size=60)
FRAME = pd.DataFrame(X[:, 0], pd.date_range("2020-01-01", periods=60), ["a", "b"])
SENTENCES = ["a b c", "b c"]

# A model, the arguments of its fit, and its inference function
MODELS = {
    "text labels": (SequenceClassifier(), (X, pd.Series(Y).map(str)), lambda m: m.predict(X)),
    "table": (SequenceClassifier(), (FRAME, Y == 1), lambda m: m.predict_proba(FRAME)),
    "regressor": (
        SequenceRegressor(cell_options={"activations": ["sigmoid", ("elu", 0.5), "tanh"]}),
        (X, X),
        lambda m: m.predict(X),
    ),
    "forecaster": (Forecaster(2, known=["b"]), (FRAME,), lambda m: m.predict(FRAME, [0, 1])),
    "tagger": (Tagger(), (SENTENCES, ["x y x", "y x"]), lambda m: m.predict_proba(["c d a"])),
    "language model": (LanguageModel(), ("hello\n" * 9,), lambda m: m.sample(random_state=0)),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_save_pickle_and_clone(name, tmp_path):
    model, data, run_inference = MODELS[name]
    model = clone(model).set_params(**SHORT_FIT_SETTINGS)
    with pytest.raises(NotFittedError):
        run_inference(model)
    with pytest.raises(NotFittedError):
        model.save(tmp_path / "model")
    model.fit(*data).save(tmp_path / "model")
    fastlstm.set_num_threads(1)
    copies = fastlstm.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))
    for other in (*copies, clone(model).fit(*data)):
        assert type(other) is type(model)
        assert (other.get_params(), other.history_) == (model.get_params(), model.history_)
        assert_array_equal(run_inference(other), run_inference(model), strict=True)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_precision_is_passed_to_layer_and_saved(name, precision, tmp_path):
    model, data, run_inference = MODELS[name]
    model = clone(model).set_params(
        **SHORT_FIT_SETTINGS | {"hidden_size": 64, "precision": precision}
    )
    model.fit(*data).save(tmp_path / "model")
    for other in (fastlstm.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert other.precision == precision
        assert f"precision={precision!r}" in repr(other.network_)
        assert_array_equal(run_inference(other), run_inference(model), strict=True)


@pytest.mark.parametrize(
    ("settings", "precision"),
    [
        ({"hidden_size": 128}, "int16"),
        ({"hidden_size": 64}, None),
        ({"hidden_size": 128, "precision": None}, None),
        ({"hidden_size": 128, "cell_options": {"dtype": "float64"}}, None),
    ],
)
def test_wide_models_train_in_int16_by_default(settings, precision):
    model = SequenceRegressor(epochs=1, **settings).fit(X, Y)
    assert model.network_[0].layer.precision == precision


def test_missing_stored_precision_defaults_to_none():
    model = SequenceRegressor(**SHORT_FIT_SETTINGS).fit(X, Y)
    arguments, tensors = model._serialize_state()
    del arguments["settings"]["precision"], model.precision
    loaded = SequenceRegressor(precision="int16")
    loaded._deserialize_state(arguments, tensors)
    for other in (loaded, pickle.loads(pickle.dumps(model))):
        assert clone(other).get_params()["precision"] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "int4"}, "precision is 'int4'"),
        ({"precision": "int16", "cell_options": {"dtype": "float64"}}, "expected float32"),
        ({"cell_options": {"precision": "int16"}}, "reserved key 'precision'"),
    ],
)
def test_invalid_precision_is_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        SequenceRegressor(**settings).fit(X, Y)


def test_early_stopping_keeps_best_weights_for_given_validation_data():
    model = SequenceClassifier(epochs=500, patience=5, random_state=0)
    model.fit(X[:30], Y[:30], validation_data=(X[30:] + 1, Y[30:]))
    losses = model.history_["validation_loss"]
    assert len(losses) < 100
    assert log_loss(Y[30:], model.predict_proba(X[30:] + 1)) == pytest.approx(min(losses), 1e-5)
    assert_allclose(model.scaling_.mean, X[:30].mean((0, 1)))


@pytest.mark.parametrize(
    ("model", "data", "validation_data"),
    [
        (Tagger(), (SENTENCES, [[0, 1, 0], [1, 0]]), (SENTENCES, ["0 1 0", "1 0"])),
        (SequenceRegressor(), (X, Y), (X, np.full(60, np.nan))),
        (Forecaster(), (FRAME,), FRAME[:1]),
    ],
)
def test_validation_data_without_usable_targets_is_rejected(model, data, validation_data):
    with pytest.raises(
        ValueError, match=r"validation_data.* 0 (usable targets|validation windows)"
    ):
        model.fit(*data, validation_data=validation_data)


def test_without_early_stopping_every_epoch_runs():
    model = SequenceClassifier(epochs=7, early_stopping=False).fit(X, Y)
    assert (len(model.history_["loss"]), model.history_["validation_loss"]) == (7, [])


def test_keyboard_interrupt_propagates_and_keeps_model_usable(monkeypatch, request):
    # A process that was started in the background ignores this signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    step, countdown = nn.Adam.step, iter(range(200, -1, -1))

    def step_with_interrupt(self, grads):
        if not next(countdown):
            signal.raise_signal(signal.SIGINT)
        step(self, grads)

    monkeypatch.setattr(nn.Adam, "step", step_with_interrupt)
    model = SequenceRegressor(random_state=0)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, X[:, -1, 0])
    assert (score := model.score(X, X[:, -1, 0])) > 0.9
    # An interrupt during the first epoch restores the previous fit.
    countdown = iter([0])
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, X[:, -1, 0])
    assert model.score(X, X[:, -1, 0]) == score


@pytest.mark.parametrize("cell", [{}, {"cell": "rnn", "cell_options": {"nonlinearity": "relu"}}])
def test_divergence_raises_and_restores_previous_fit(cell):
    model = SequenceRegressor(**SHORT_FIT_SETTINGS, **cell).fit(X, Y)
    before = model.predict(X)
    with pytest.raises(ValueError, match=r"diverged.*learning_rate"):
        model.set_params(learning_rate=1e6).fit(X[..., :1], Y)
    assert_array_equal(model.predict(X), before)


def test_validation_outliers_do_not_raise_divergence_error():
    X = np.random.default_rng(0).normal(size=(120, 4))
    for seed in range(8):
        y = np.where(np.arange(120) < 3, 1e4, X[:, -1])
        model = SequenceRegressor(**SHORT_FIT_SETTINGS | {"random_state": seed}).fit(X, y)
        assert np.isfinite(model.predict(X)).all()


def test_progress_is_shown_only_in_terminal(capsys, monkeypatch):
    monkeypatch.setattr("fastlstm.models._base.training.PROGRESS_DELAY_SECONDS", 0)
    SequenceClassifier(**SHORT_FIT_SETTINGS).fit(X, Y)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    SequenceClassifier(**SHORT_FIT_SETTINGS, verbose=False).fit(X, Y)
    assert capsys.readouterr() == ("", "")
    SequenceClassifier(**SHORT_FIT_SETTINGS).fit(X, Y)
    assert "epoch=2" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        {"cell": "lstn"},
        {"cell_options": {"batch_first": False}},
        {"epochs": 0},
        {"batch_size": 2.5},
        {"learning_rate": -1},
        {"validation_fraction": 1},
        {"dropout": 2},
        {"hidden_size": 0},
        {"random_state": "seven"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_invalid_setting_error_names_parameter(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        SequenceClassifier(**settings).fit(X, Y)
