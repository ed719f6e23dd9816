"""Tasks on real data: each has a model with default settings, its data and its metric."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fastlstm.models import Forecaster, LanguageModel, SequenceClassifier, Tagger

# The standard split of ETTh1, in hourly rows
ETTH1_TRAINING_END = 8640
ETTH1_VALIDATION_END = 11_520
ETTH1_TEST_END = 14_400


class Task[Model](NamedTuple):
    model: Model
    data: tuple[object, ...]  # The arguments of fit
    measure: Callable[[Model], float]  # Computes the metric of a fitted model on the test data
    metric: str
    target: float
    higher_is_better: bool = False

    def reaches_target(self, value: float) -> bool:
        return value >= self.target if self.higher_is_better else value <= self.target


class Span(NamedTuple):
    sentence_index: int
    start: int
    end: int
    entity_type: str


def read_ts_file(path: Path) -> tuple[list[NDArray[np.float64]], list[str]]:
    """Returns the sequences, each (steps, features), and the labels of a file in the .ts format."""
    sequences = []
    labels = []
    for line in path.read_text("utf-8").split("@data")[1].split():
        *features, label = line.split(":")
        sequences.append(np.array([feature.split(",") for feature in features], float).T)
        labels.append(label)
    return sequences, labels


def load_classification_task(stem: str, target: float, directory: Path) -> Task[SequenceClassifier]:
    def compute_accuracy(model: SequenceClassifier) -> float:
        return float(model.score(*read_ts_file(directory / f"{stem}_TEST.ts")))

    data = read_ts_file(directory / f"{stem}_TRAIN.ts")
    return Task(
        SequenceClassifier(), data, compute_accuracy, "accuracy", target, higher_is_better=True
    )


def read_snips(split_directory: Path) -> tuple[list[list[str]], list[list[str]]]:
    """Returns the tokens and the tags of each sentence."""

    def read_tokens(name: str) -> list[list[str]]:
        return [line.split() for line in (split_directory / name).read_text("utf-8").splitlines()]

    return read_tokens("seq.in"), read_tokens("seq.out")


def load_snips_task(directory: Path) -> Task[Tagger]:
    def compute_span_f1(model: Tagger) -> float:
        sentences, tags = read_snips(directory / "snips" / "test")
        expected = extract_spans(tags)
        predicted = extract_spans(model.predict(sentences))
        return 200 * len(expected & predicted) / (len(expected) + len(predicted))

    data = read_snips(directory / "snips" / "train")
    return Task(Tagger(), data, compute_span_f1, "span F1", 92.5, higher_is_better=True)


def extract_spans(tag_sequences: Sequence[Sequence[Hashable]]) -> set[Span]:
    """Decodes BIO tags. As in CoNLL scoring, an I- tag that continues no span starts one."""
    spans = set()
    for sentence_index, tags in enumerate(tag_sequences):
        start = 0
        entity_type = ""
        for index, tag in enumerate([*map(str, tags), "O"]):
            if tag != f"I-{entity_type}":
                if entity_type:
                    spans.add(Span(sentence_index, start, index, entity_type))
                start = index
                entity_type = tag[2:]
    return spans


def load_sunspots_task(directory: Path) -> Task[Forecaster]:
    series = pd.read_csv(directory / "sunspots.csv", index_col="YEAR")["SUNACTIVITY"]
    return _make_backtest_task(Forecaster(horizon=1), series, test_start=221, target=21)


def load_beijing_task(directory: Path) -> Task[Forecaster]:
    frame = pd.read_csv(directory / "beijing_pm25.csv")
    frame = pd.get_dummies(frame.drop(columns=["No", "year", "month", "day", "hour"]))
    model = Forecaster(horizon=24, target="pm2.5")
    return _make_backtest_task(model, frame, test_start=35_040, target=70)


def load_taylor_task(directory: Path) -> Task[Forecaster]:
    series = pd.read_csv(directory / "taylor.csv")["Y"]
    model = Forecaster(horizon=48)
    return _make_backtest_task(model, series, test_start=len(series) - 672, target=480)


def load_etth1_task(directory: Path) -> Task[Forecaster]:
    frame = pd.read_csv(directory / "ETTh1.csv", index_col="date")[:ETTH1_TEST_END]
    training_rows = frame[:ETTH1_TRAINING_END]
    frame = (frame - training_rows.mean()) / training_rows.std(ddof=0)
    model = Forecaster(horizon=96)
    task = _make_backtest_task(model, frame, test_start=ETTH1_VALIDATION_END, target=0.37)
    return task._replace(measure=lambda model: task.measure(model) ** 2, metric="MSE")


def _make_backtest_task(
    model: Forecaster, series: pd.Series | pd.DataFrame, *, test_start: int, target: float
) -> Task[Forecaster]:
    def compute_rmse(fitted_model: Forecaster) -> float:
        forecasts, actual = fitted_model.backtest(series, start=test_start)
        return float(np.sqrt(np.nanmean(np.square(forecasts - actual))))

    return Task(model, (series.iloc[:test_start],), compute_rmse, "RMSE", target)


def read_m3(period: str, directory: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the training rows and the test rows, in long format."""
    frame = pd.read_csv(directory / "m3.csv.gz")
    frame = frame[frame.pop("period") == period]
    is_test = frame.pop("test")
    return frame[~is_test], frame[is_test]


def load_m3_task(
    period: str, season_length: int, target: float, directory: Path
) -> Task[Forecaster]:
    past, future = read_m3(period, directory)
    series_ids = past["series"]
    scales = past["value"].groupby(series_ids).diff(season_length).abs().groupby(series_ids).mean()

    def compute_mase(model: Forecaster) -> float:
        errors = np.abs(model.predict(past)["value"].to_numpy() - future["value"])
        return float((errors.groupby(future["series"]).mean() / scales).mean())

    horizon = len(future) // len(scales)
    model = Forecaster(horizon, id_column="series", time_column="step", quantiles=(0.05, 0.95))
    return Task(model, (past,), compute_mase, "MASE", target)


def load_shakespeare_task(directory: Path) -> Task[LanguageModel]:
    text = (directory / "tiny_shakespeare.txt").read_text()
    split_index = len(text) * 9 // 10

    def compute_loss(model: LanguageModel) -> float:
        return -float(model.score(text[split_index:]))

    model = LanguageModel(epochs=3)
    return Task(model, (text[:split_index],), compute_loss, "validation loss", 1.70)


TASKS: dict[str, Callable[[Path], Task[Any]]] = {
    "Japanese Vowels": partial(load_classification_task, "japanese-vowels/JapaneseVowels", 0.96),
    "ArrowHead": partial(load_classification_task, "ucr/ArrowHead", 0.80),
    "GunPoint": partial(load_classification_task, "ucr/GunPoint", 0.97),
    "SNIPS slots": load_snips_task,
    "Sunspots": load_sunspots_task,
    "Beijing PM2.5": load_beijing_task,
    "Taylor": load_taylor_task,
    "ETTh1": load_etth1_task,
    "M3 monthly": partial(load_m3_task, "monthly", 12, 0.88),
    "M3 quarterly": partial(load_m3_task, "quarterly", 4, 1.12),
    "M3 yearly": partial(load_m3_task, "yearly", 1, 2.75),
    "Shakespeare": load_shakespeare_task,
}
