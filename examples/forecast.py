"""Forecasts a series. Without a file, it is daily sales with a trend and weekly seasonality."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from fastlstm import plot
from fastlstm.models import Forecaster

sys.path.insert(0, str(Path(__file__).parent))  # runpy.run_path does not add this directory.
import csv_reader

YEAR_RANGE = (1500, 2200)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="CSV with a header, and a row for each step")
time_options = parser.add_mutually_exclusive_group()
time_options.add_argument("--time", help="the column of times; by default the first of several")
time_options.add_argument("--no-time", action="store_true", help="take the rows in file order")
parser.add_argument("--date-format", help="the format of the times, such as %%d/%%m/%%Y")
parser.add_argument(
    "--target", action="append", help="the column to forecast, if there are several; repeatable"
)
parser.add_argument(
    "--feature", action="append", default=[], help="another column to read as input; repeatable"
)
parser.add_argument(
    "--freq", help="the frequency of ambiguous dates, such as D, or B for business days"
)
parser.add_argument(
    "--missing-value", type=float, action="append", help="a sentinel for missing values; repeatable"
)
parser.add_argument(
    "--empty-rows",
    choices=["skip", "missing"],
    help="how to treat empty rows in a file without times",
)
parser.add_argument("--horizon", type=int, default=14)
parser.add_argument("--epochs", type=int)
parser.add_argument("--picture", help="the output path of a plot")
csv_reader.add_format_options(parser)
options = parser.parse_args()


def validate_header(table: pd.DataFrame) -> None:
    """Rejects a header that is a data row: a time or a number, followed by numbers."""
    names = table.columns
    if names.str.contains("[0-9]").all() and csv_reader.match_numbers(names).iloc[-1]:
        raise ValueError(
            f"the first row is {list(names)!r:.200}, expected a header. {csv_reader.LAYOUT_HINT}"
        )


def validate_default_time(times: pd.Series, other_columns: pd.DataFrame) -> None:
    """Rejects a first column of numbers that may be data or an index.

    It accepts consecutive years, or evenly spaced numbers beside a single unsorted column.
    """
    intervals = times.diff().iloc[1:]
    if times.between(*YEAR_RANGE).all() and set(intervals) in ({1}, {-1}):
        return
    column = other_columns.iloc[:, 0]
    is_pair = len(other_columns.columns) == 1 and csv_reader.match_numbers(column).any()
    if is_pair and intervals.nunique() == 1:
        values = csv_reader.parse_numbers(column, options.decimal).dropna()
        if not (values.is_monotonic_increasing or values.is_monotonic_decreasing):
            return
    raise ValueError(
        f"--time is unset, and the first column, {times.name!r:.60}, may be data or an index; "
        f"expected times. Pass one of {[times.name, *other_columns]!r:.200} as --time, or "
        "--no-time if the rows are in chronological order"
    )


def read_times(table: pd.DataFrame) -> pd.Series:
    """Returns the time column. Without --date-format, dates stay text for the Forecaster."""
    name = csv_reader.find_column(table, options.time or table.columns[0], "--time")
    times = table[name]
    if missing_count := times.isin(csv_reader.MISSING_VALUES).sum():
        raise ValueError(
            f"column {name!r:.60} is missing in {missing_count} of {len(times)} rows, expected a "
            "time in each row. Complete or delete those rows, or pass --time"
        )
    if options.date_format:
        dates = pd.to_datetime(times, format=options.date_format, errors="coerce")
        if dates.hasnans:
            raise ValueError(
                f"column {name!r:.60} contains {times[dates.isna()].iloc[0]!r:.60}, expected a "
                f"date in --date-format {options.date_format}"
            )
        return dates
    if csv_reader.match_numbers(times).any():
        times = csv_reader.parse_numbers(times, options.decimal)
        if not options.time:
            validate_default_time(times, table.drop(columns=name))
    return times


def index_steps(series: pd.DataFrame) -> pd.DataFrame:
    """Indexes a series without times from 0, and applies --empty-rows."""
    with_empty_rows = series.reindex(range(series.index[0], series.index[-1] + 1))
    if len(with_empty_rows) > len(series) and not options.empty_rows:
        raise ValueError(
            f"the file has {len(with_empty_rows) - len(series)} empty rows, which may be missing "
            "values, and --empty-rows is unset; expected --empty-rows missing or --empty-rows skip"
        )
    return (with_empty_rows if options.empty_rows == "missing" else series).reset_index(drop=True)


def read_series() -> tuple[pd.DataFrame, list[str]]:
    """Returns the input columns, indexed by the time column if there is one, and the targets."""
    table = csv_reader.read_table(options)
    validate_header(table)
    times = None
    if options.time or (len(table.columns) > 1 and not options.no_time):
        times = read_times(table)
        table = table.drop(columns=times.name)
    features = [csv_reader.find_column(table, name, "--feature") for name in options.feature]
    targets = csv_reader.select_columns(table.drop(columns=features), options.target, "--target")
    series = csv_reader.parse_columns(table[targets + features], options.decimal)
    return index_steps(series) if times is None else series.set_index(times), targets


if options.file:
    try:
        series, targets = read_series()
    except ValueError as error:
        parser.error(f"{options.file}: {error}")
else:
    day = np.arange(500)
    sales = 50 + 0.2 * day + 15 * (day % 7 >= 5) + np.random.default_rng(0).normal(0, 2, len(day))
    series = pd.DataFrame({"sales": sales}, pd.date_range("2024-01-01", periods=len(day)))
    targets = ["sales"]

time_column = series.index.name
model = Forecaster(
    options.horizon,
    target=targets,
    time_column=time_column,
    freq=options.freq,
    missing_values=options.missing_value,
    quantiles=(0.05, 0.95),
    epochs=options.epochs,
    random_state=0,
)
try:
    predicted = model.fit(series).predict(series)
except ValueError as error:
    message = str(error)
    if time_column:
        message += (
            f"\nThe times are column {time_column!r}: "
            "see --time, --no-time, --freq, --date-format and --separator."
        )
    parser.error(message)
quantiles = model.predict_quantiles(series)
if time_column:
    predicted = predicted.set_index(time_column)
    quantiles = quantiles.set_index(time_column)
print(f"The next {options.horizon} steps:\n{predicted}\n\nTheir 90% interval:\n{quantiles}")
if options.picture:
    figure = plot.forecast(series, predicted, quantiles=quantiles, past=6 * options.horizon)
    figure.savefig(options.picture)
