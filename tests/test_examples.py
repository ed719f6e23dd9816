"""Runs each example with few epochs, on its built-in data and on an input file."""

import inspect
import io
import math
import pydoc_data.topics
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

from fastlstm import nn
from fastlstm.models import Forecaster, SequenceClassifier

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
BUILTIN_TEXT_LENGTH = 200_000


@pytest.fixture
def run_example(capsys, monkeypatch, tmp_path):
    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    yield run_script
    pyplot.close("all")


@pytest.fixture
def short_builtin_text(monkeypatch):
    """Truncates the help topics that two examples train on by default."""
    text = "\n".join(pydoc_data.topics.topics.values())
    monkeypatch.setattr(pydoc_data.topics, "topics", {"all": text[:BUILTIN_TEXT_LENGTH]})


def parse_number_after(label, output):
    return float(re.search(re.escape(label) + r"\s+(-?[\d.]+(e-?\d+)?)", output)[1])


def write_windows_text(name, text):
    Path(name).write_text(text, "utf-8-sig", newline="\r\n")
    return name


def test_classify_learns_builtin_data_and_file(run_example):
    assert parse_number_after("accuracy", run_example("classify", "--epochs", 15)) > 0.9
    rows = [f"{n},{'ab'[n % 2]},{n % 2 + step / 9}\n" for n in range(40) for step in range(4)]
    name = write_windows_text("steps.csv", "Steps,,\n\nID,Label,level\n" + "".join(rows))
    assert parse_number_after("accuracy", run_example("classify", name, "--epochs", 15)) == 1


def test_forecast_continues_trend_of_builtin_data_and_file(run_example):
    output = run_example("forecast", "--epochs", 15, "--picture", "sales.png")
    assert parse_number_after("2025-05-15", output) == pytest.approx(50 + 0.2 * 500, abs=4)
    assert Path("sales.png").stat().st_size
    table = pd.DataFrame({"n": np.arange(60)}, pd.date_range("2020-01-01", periods=60, freq="MS"))
    name = write_windows_text("months.csv", table[::-1].to_csv(lineterminator="\n"))
    assert parse_number_after(
        "2025-02-01", run_example("forecast", name, "--horizon", 2, "--epochs", 1)
    ) == pytest.approx(61, 0.01)


def test_forecast_reads_dates_with_utc_offsets(run_example):
    days = pd.date_range("2020-03-01", periods=60, tz="Europe/Oslo", name="day")
    pd.Series(np.arange(60), days, name="n")[::-1].to_csv("days.csv")
    output = run_example(
        "forecast", "days.csv", "--horizon", 2, "--epochs", 1, "--picture", "days.png"
    )
    assert parse_number_after("2020-05-01", output) == pytest.approx(61, 0.01)


def test_slots_tags_words_by_context(run_example):
    output = run_example("slots", "--epochs", 20)
    assert "arrive/O Beijing/destination" in output
    assert "leave/O Beijing/origin" in output
    files = (
        write_windows_text("in", "a b\nb a\n" * 9),
        write_windows_text("out", "x y\ny x\n" * 9),
    )
    assert run_example("slots", *files, "--epochs", 20, "--try", "b a") == "b/y a/x\n"


@pytest.mark.usefixtures("short_builtin_text")
def test_language_model_learns_builtin_text_and_file(run_example):
    assert parse_number_after("tenth:", run_example("language_model", "--epochs", 1)) < 10
    name = write_windows_text("text", "The cat sat.\n" * 500)
    assert "The cat sat.\nThe cat" in run_example(
        "language_model", name, "--level", "word", "--epochs", 20
    )


@pytest.mark.parametrize(
    "arguments", [("language_model", "text"), ("slots", "text", "text"), ("forecast", "text")]
)
def test_encoding_error_names_option(run_example, capsys, arguments):
    Path("text").write_text("Größe\n1\n", "cp1252")
    with pytest.raises(SystemExit):
        run_example(*arguments)
    assert "--encoding" in capsys.readouterr().err.partition("error:")[2]


@pytest.mark.usefixtures("short_builtin_text")
def test_worked_example_learns_builtin_text_and_file(run_example):
    output = run_example("worked_example", "--epochs", 1)
    assert "168,960" in output
    assert parse_number_after("loss", output) < math.log(15)
    name = write_windows_text("text", "The cat sat.\n" * 1000)
    assert "The cat sat.\n" in run_example("worked_example", name)


def test_ladder_prints_results_and_saves_plots(run_example):
    output = run_example("ladder", "--updates", 5)
    assert parse_number_after("w = 1.01: h =", output) == pytest.approx(1.01**1000, rel=1e-4)
    assert parse_number_after("w = 0.99: h =", output) == pytest.approx(0.99**1000, rel=1e-4)
    assert re.search(r"not clipped: .* loss = 1.000\n  clipped: w = 1.000", output)
    assert len(list(Path().glob("ladder_*.png"))) == 2
    rows = np.random.default_rng(0).normal(size=(200, 3))
    pd.DataFrame(np.c_[rows, rows[:, 0]]).to_csv("rows.csv", index=False)
    assert (
        parse_number_after("+ peepholes", run_example("ladder", "rows.csv", "--updates", 150))
        < 0.05
    )


class TrainingInterceptedError(Exception):
    """Carries the data that an example has read."""


@pytest.fixture
def load_training_data(run_example, monkeypatch):
    """Runs an example on a file until training starts, and returns the training data."""

    def intercept_forecaster(model, series):
        series = series.sort_index() if model.time_column else series
        raise TrainingInterceptedError(series.to_csv(), model.target)

    def intercept_classifier(model, sequences, labels):
        raise TrainingInterceptedError([steps.to_numpy().tolist() for steps in sequences], labels)

    def intercept_ladder(*layers):
        variables = inspect.currentframe().f_back.f_globals
        raise TrainingInterceptedError(variables["X"].tolist(), variables["y"].tolist())

    def read_file(name, text, *arguments):
        with pytest.raises(TrainingInterceptedError) as interception:
            run_example(name, write_windows_text("table.csv", text), *arguments)
        return interception.value.args

    monkeypatch.setattr(Forecaster, "fit", intercept_forecaster)
    monkeypatch.setattr(SequenceClassifier, "fit", intercept_classifier)
    monkeypatch.setattr(nn, "Sequential", intercept_ladder)
    return read_file


def format_csv(table, **keywords):
    return table.to_csv(lineterminator="\n", **{"index": False} | keywords)


YEARLY_CSV = "year,n\n" + "".join(f"{1700 + n},{n % 5}\n" for n in range(40))
NOISE = np.random.default_rng(0).normal(size=(40, 4)).round(4)
WEEKLY_SALES = pd.DataFrame({"week": np.arange(1, 41), "sales": 990 + np.arange(40) % 7 * 11})
DAILY_SALES = pd.DataFrame(
    {"date": pd.date_range("2024-01-01", periods=40), "sales": WEEKLY_SALES["sales"]}
)
LABELED_STEPS = pd.DataFrame(
    {"id": np.arange(40) // 4, "label": np.arange(40) // 20, "x": NOISE[:, 0]}
)
SEQUENCES = pd.DataFrame(NOISE, columns=["a", "b", "c", "y"])
NUMBERED_SEQUENCES = SEQUENCES.set_axis(["x1", "x2", "x3", "y"], axis=1)
ONE_COLUMN_CSV = format_csv(WEEKLY_SALES[["sales"]])


def prepend_column(table, name, values):
    return table.assign(**{name: values})[[name, *table]]


def format_sales(table, format_number, **keywords):
    return format_csv(table.assign(sales=table["sales"].map(format_number)), **keywords)


def format_with_thousands_points(number):
    return f"{number:,}".replace(",", ".")


@pytest.mark.parametrize(
    "text",
    [
        YEARLY_CSV.replace(",", ";"),
        YEARLY_CSV.replace(",", "\t"),
        YEARLY_CSV.replace(",", ", ") + ",\n\n",
        YEARLY_CSV.replace("\n", ",\n"),
        "Sunspots by year\n" + YEARLY_CSV,
        "Sunspots by year,\n,\n" + YEARLY_CSV,
        YEARLY_CSV.replace("\n1710", "\n  \n1710"),
        format_csv(pd.read_csv(io.StringIO(YEARLY_CSV)), index=True),
    ],
    ids=lambda text: repr(text[:20]) + str(len(text)),
)
def test_format_variants_give_same_series(load_training_data, text):
    series, targets = load_training_data("forecast", text)
    assert series.splitlines() == YEARLY_CSV.splitlines()
    assert targets == ["n"]


# The example's name, the expected table, an ambiguous file's text, and the options that resolve it
AMBIGUOUS_FILES = {
    "thousands points": (
        "forecast",
        DAILY_SALES,
        format_sales(DAILY_SALES, format_with_thousands_points),
        "--decimal ,",
    ),
    "thousands commas": (
        "forecast",
        DAILY_SALES,
        format_sales(DAILY_SALES, "{:,}".format),
        "--decimal .",
    ),
    "decimal commas": (
        "forecast",
        DAILY_SALES.astype({"sales": float}),
        format_sales(DAILY_SALES, "{},0".format, sep=";"),
        "--decimal ,",
    ),
    "time last": (
        "forecast",
        WEEKLY_SALES,
        format_csv(WEEKLY_SALES.iloc[::-1, ::-1]),
        "--time Week",
    ),
    "dates last": ("forecast", DAILY_SALES, format_csv(DAILY_SALES.iloc[:, ::-1]), "--time date"),
    "index before time": (
        "forecast",
        WEEKLY_SALES,
        format_csv(prepend_column(WEEKLY_SALES[::-1], "Unnamed: 0", range(40))),
        "--time week --target sales",
    ),
    "index beside years": (
        "forecast",
        WEEKLY_SALES.assign(week=range(1981, 2021)),
        format_csv(
            prepend_column(WEEKLY_SALES.assign(week=range(1981, 2021))[::-1], "row", range(40))
        ),
        "--time week --target sales",
    ),
    "comments": (
        "forecast",
        DAILY_SALES,
        format_csv(DAILY_SALES.assign(comment="ok")),
        "--target sales",
    ),
    "metadata": (
        "forecast",
        DAILY_SALES,
        "Shop,Oslo\nUnit,kg\n" + format_csv(DAILY_SALES),
        "--skip-rows 2",
    ),
    "no time": (
        "forecast",
        WEEKLY_SALES[["sales"]],
        format_csv(prepend_column(WEEKLY_SALES[["sales"]], "price", NOISE[:, 0])),
        "--no-time --target sales",
    ),
    "empty row": (
        "forecast",
        WEEKLY_SALES[["sales"]],
        ONE_COLUMN_CSV.replace("990\n", "990\n\n", 1),
        "--empty-rows skip",
    ),
    "empty cell": (
        "forecast",
        pd.DataFrame({"sales": ["1", "NA", "3"]}),
        "sales\n1\n\n3\n\n",
        "--empty-rows missing",
    ),
    "time": (
        "classify",
        LABELED_STEPS,
        format_csv(LABELED_STEPS.assign(time=range(40))),
        "--feature x",
    ),
    "unnamed index": (
        "classify",
        LABELED_STEPS,
        format_csv(LABELED_STEPS.set_axis(range(5, 45)), index=True),
        "--feature x",
    ),
    "saved index": (
        "classify",
        LABELED_STEPS,
        format_csv(prepend_column(LABELED_STEPS, "Unnamed: 0", range(40)), index=True),
        "--feature x",
    ),
    "feature commas": (
        "classify",
        LABELED_STEPS,
        format_csv(LABELED_STEPS, sep=";", decimal=","),
        "--decimal ,",
    ),
    "other id": (
        "classify",
        LABELED_STEPS,
        format_csv(LABELED_STEPS.rename(columns={"id": "key"})),
        "--id key",
    ),
    "row numbers": (
        "ladder",
        SEQUENCES,
        format_csv(prepend_column(SEQUENCES, "Unnamed: 0", range(40))),
        "--steps a c",
    ),
    "restarting row numbers": (
        "ladder",
        SEQUENCES,
        format_csv(prepend_column(SEQUENCES, "Unnamed: 0", np.arange(40) % 20)),
        "--steps a c",
    ),
    "shuffled ids last": (
        "ladder",
        SEQUENCES,
        format_csv(SEQUENCES.assign(id=NOISE[:, 0].argsort())),
        "--steps a c",
    ),
    "target first": (
        "ladder",
        NUMBERED_SEQUENCES,
        format_csv(NUMBERED_SEQUENCES[["y", "x1", "x2", "x3"]]),
        "--target y",
    ),
    "step commas": (
        "ladder",
        NUMBERED_SEQUENCES,
        format_csv(NUMBERED_SEQUENCES, sep=";", decimal=","),
        "--decimal ,",
    ),
}


@pytest.mark.parametrize("case", AMBIGUOUS_FILES)
def test_ambiguous_file_names_option_that_resolves_it(load_training_data, capsys, case):
    name, table, text, options = AMBIGUOUS_FILES[case]
    with pytest.raises(SystemExit):
        load_training_data(name, text)
    message = capsys.readouterr().err.partition("error:")[2]
    assert options.split()[0] in message
    assert load_training_data(name, text, *options.split()) == load_training_data(
        name, format_csv(table)
    )


@pytest.mark.parametrize(("name", "table"), [("classify", LABELED_STEPS), ("ladder", SEQUENCES)])
def test_unnamed_index_column_is_dropped(load_training_data, name, table):
    assert load_training_data(name, format_csv(table, index=True)) == load_training_data(
        name, format_csv(table)
    )


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1.064", "998"], ["--decimal", ","], [1064, 998]),
        (["1.064", "998"], ["--decimal", "."], [1.064, 998]),
        (["1.064", "0.998"], [], [1.064, 0.998]),
        (["1,064.5", "-1e3"], [], [1064.5, -1000]),
        (["1.064,5", "1\xa0064,5"], ["--decimal", ","], [1064.5, 1064.5]),
    ],
)
def test_forecast_parses_decimal_and_thousands_separators(
    load_training_data, cells, options, expected
):
    series, _ = load_training_data(
        "forecast", f"year;n\n2000;{cells[0]}\n2001;{cells[1]}\n", *options
    )
    assert list(pd.read_csv(io.StringIO(series))["n"]) == expected


def test_forecast_reads_several_targets_and_features(load_training_data):
    text = format_csv(DAILY_SALES.assign(returns=1, price=2, comment="ok"))
    options = ["--target", "sales", "--target", "returns", "--feature", "price"]
    series, targets = load_training_data("forecast", text, *options)
    assert series.splitlines()[0] == "date,sales,returns,price"
    assert targets == ["sales", "returns"]


def test_forecast_applies_date_format(load_training_data):
    series, _ = load_training_data("forecast", "day,n\n01/02/2024,1\n", "--date-format", "%d/%m/%Y")
    assert series.splitlines()[1] == "2024-02-01,1"


def test_forecast_sorts_numeric_times(run_example):
    name = write_windows_text("weeks.csv", format_csv(WEEKLY_SALES[::-1]))
    output = run_example("forecast", name, "--horizon", 2, "--epochs", 1, "--picture", "weeks.png")
    assert parse_number_after("\n41", output) == pytest.approx(990 + 40 % 7 * 11, abs=2)


@pytest.mark.parametrize(
    "date_format", ["%d %b %Y", "%m/%d/%Y", "%b %d, %Y", "%A, %B %d, %Y", "%d.%m.%y"]
)
def test_forecast_infers_date_format_of_time_column(run_example, date_format):
    days = pd.date_range("2024-01-01", periods=60).strftime(date_format)
    pd.DataFrame({"Store 12": np.arange(60), "when": days})[::-1].to_csv("days.csv")
    pd.read_csv("days.csv").to_csv("days.csv")
    options = ["--time", "when", "--target", "Store 12", "--horizon", 2, "--epochs", 1]
    output = run_example("forecast", "days.csv", *options)
    assert parse_number_after("2024-03-02", output) == pytest.approx(61, 0.01)


def test_forecast_reads_decimal_commas_and_mixed_line_endings(run_example):
    rows = "".join(f"{1900 + n};{n},5" + ["\n", "\r\n"][n % 2] for n in range(60))
    Path("german.csv").write_bytes(f"year;level\n{rows}".encode())
    output = run_example("forecast", "german.csv", "--horizon", 2, "--epochs", 1, "--decimal", ",")
    assert parse_number_after("\n1961", output) == pytest.approx(61.5, abs=0.2)


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_forecast_reads_other_encodings_and_descending_years(run_example, encoding):
    rows = "".join(f"{1959 - n},{59 - n}\n" for n in range(60))
    Path("years.csv").write_text("Fiscal Year,Größe\n" + rows, encoding)
    output = run_example(
        "forecast", "years.csv", "--horizon", 2, "--epochs", 1, "--encoding", encoding
    )
    assert "Größe" in output
    assert parse_number_after("\n1961", output) == pytest.approx(61, 0.01)


def test_forecast_reads_one_column(run_example):
    name = write_windows_text("one.csv", "level\n" + "".join(f"{n}.5\n" for n in range(60)))
    assert parse_number_after(
        "\n61", run_example("forecast", name, "--horizon", 2, "--epochs", 1)
    ) == pytest.approx(61.5, 0.01)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("forecast", YEARLY_CSV.removeprefix("year,n\n"), "expected a header"),
        ("forecast", "day;n\n2024-01-02;1,5\n2024-01-03;2,5\n", "1,5"),
        ("forecast", YEARLY_CSV + "1740,1,000\n", "a value in field"),
        ("classify", "id,label,x\n1,a,0\n2,a,1,000\n", "a value in field"),
        ("forecast", "day,n\n01/02/2024,1\n01/03/2024,2\n", "day or the month first"),
        ("forecast", "year,n,n\n1700,1,2\n", "duplicate name"),
        ("classify", "id,label,Label\n1,a,0\n", "duplicate name"),
        ("classify", "id,label,x\n1,a,0\n,a,0\n", "'id' is empty in 1 of 2 rows"),
        ("classify", "id,label,x\n1,NA,0\n1,EU,0\n", "has 2 labels, expected 1"),
        ("classify", "key,label,x\n1,a,0\n", "no column 'id'"),
        ("forecast", "day,n\n01/02/2024,1\n01/03/2024,2\n", "--date-format"),
        ("forecast", "2024-01-01,5\n2024-01-02,6\n", "expected a header"),
        ("forecast", "week,n\n2,7\n1,6\n", "--time"),
        ("forecast", "level\n1,5\n2,5\n", "--decimal ,"),
        ("forecast", YEARLY_CSV + "Total,80\n", "'Total'"),
        ("forecast", "", "0 non-empty rows"),
        ("ladder", "3,1,4\n1,5,9\n", "expected a header"),
        ("ladder", "a,b,y\n1,,2\n3,4,5\n", "'b' is missing in 1 of 2 rows"),
    ],
)
def test_invalid_table_is_rejected_with_its_cause(run_example, capsys, name, text, message):
    with pytest.raises(SystemExit):
        run_example(name, write_windows_text("table.csv", text))
    assert message in capsys.readouterr().err.partition("error:")[2]
