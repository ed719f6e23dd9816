"""Compares a Forecaster that is fitted to one M3 series with statsmodels' Holt-Winters."""

import argparse
import warnings

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from statsmodels.tsa.holtwinters import ExponentialSmoothing

from benchmarks import command_line, markdown
from benchmarks.epochs.tasks import read_m3
from fastlstm.models import Forecaster

type Series = NDArray[np.float64]

SEASON_LENGTHS = {"monthly": 12, "quarterly": 4}
HOLT_WINTERS_VARIANTS = {
    "Additive": {"seasonal": "add", "damped_trend": False},
    "Multiplicative": {"seasonal": "mul", "damped_trend": False},
    "Damped": {"seasonal": "mul", "damped_trend": True},
}
FIRST_SERIES_INDEX = 5


def compute_mase_scores(
    past: Series, future: Series, season_length: int, seed_count: int
) -> list[float]:
    """Returns the MASE of each Holt-Winters variant, followed by the Forecaster's for each seed."""
    horizon = len(future)
    forecasts = []
    for variant in HOLT_WINTERS_VARIANTS.values():
        model = ExponentialSmoothing(past, trend="add", seasonal_periods=season_length, **variant)
        forecasts.append(model.fit().forecast(horizon))
    for seed in range(seed_count):
        forecasts.append(Forecaster(horizon, random_state=seed).fit(past).predict(past))
    scale = np.abs(past[season_length:] - past[:-season_length]).mean()
    return [float(np.abs(forecast - future).mean() / scale) for forecast in forecasts]


def split_series(frame: pd.DataFrame) -> list[Series]:
    return [values.to_numpy() for _, values in frame.groupby("series")["value"]]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--series",
        type=command_line.parse_positive_integer,
        default=80,
        help="number of evenly spaced series per period",
    )
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds")


def run_benchmark(options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore")  # Holt-Winters often does not converge.
    data_directory = command_line.get_test_data_directory() / "data"
    rows = []
    for period, season_length in SEASON_LENGTHS.items():
        past, future = map(split_series, read_m3(period, data_directory))
        indices = np.linspace(FIRST_SERIES_INDEX, len(past) - 1, options.series, dtype=int)
        scores = [
            compute_mase_scores(past[index], future[index], season_length, options.seeds)
            for index in indices
        ]
        rows.append([period, *(f"{mean:.3f}" for mean in np.mean(scores, 0))])
    seed_titles = [f"Seed {seed}" for seed in range(options.seeds)]
    print(markdown.format_table(["MASE", *HOLT_WINTERS_VARIANTS, *seed_titles], rows))
