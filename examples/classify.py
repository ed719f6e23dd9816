"""Classifies sequences. Without a file, it classifies three noisy waveforms."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import classification_report
from sklearn.model_selection import train_test_split

from fastlstm.models import SequenceClassifier

sys.path.insert(0, str(Path(__file__).parent))  # runpy.run_path does not add this directory.
import csv_reader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="CSV with a header and a row for each step, in order")
parser.add_argument("--id", default="id", help="the column of sequence ids")
parser.add_argument("--label", default="label", help="the column of labels")
parser.add_argument(
    "--feature", action="append", help="an input column, if there are several; repeatable"
)
parser.add_argument("--epochs", type=int)
csv_reader.add_format_options(parser)
options = parser.parse_args()


def read_sequences() -> tuple[list[pd.DataFrame], list[str]]:
    """Returns the sequences and their labels."""
    table = csv_reader.read_table(options)
    ids = table[csv_reader.find_column(table, options.id, "--id")]
    labels = table[csv_reader.find_column(table, options.label, "--label")]
    for column in (ids, labels):
        if empty_count := (column == "").sum():
            raise ValueError(
                f"column {column.name!r:.60} is empty in {empty_count} of {len(column)} rows, "
                "expected a value in each row"
            )
    conflicting_ids = ids[labels.groupby(ids).transform("nunique") > 1]
    if not conflicting_ids.empty:
        sequence_id = conflicting_ids.iloc[0]
        label_count = labels[ids == sequence_id].nunique()
        raise ValueError(
            f"sequence {sequence_id!r:.60} has {label_count} labels, expected 1. "
            "Check --id and --label"
        )
    # A time or a row number would leak the label, so several columns require --feature.
    candidates = table.drop(columns=[ids.name, labels.name])
    features = csv_reader.select_columns(candidates, options.feature, "--feature")
    values = csv_reader.parse_columns(table[features], options.decimal)
    sequences = [steps for _, steps in values.groupby(ids, sort=False)]
    return sequences, list(labels.groupby(ids, sort=False).first())


if options.file:
    try:
        X, y = read_sequences()
    except ValueError as error:
        parser.error(f"{options.file}: {error}")
else:
    rng = np.random.default_rng(0)
    waveforms = {
        "sine": np.sin,
        "square": lambda t: np.sign(np.sin(t)),
        "saw": lambda t: t / 3 % 2 - 1,
    }
    y = rng.choice(list(waveforms), 400)
    times = [rng.uniform(0, 6) + 0.4 * np.arange(rng.integers(30, 60)) for _ in y]
    X = [
        waveforms[label](t) + rng.normal(0, 0.2, len(t)) for label, t in zip(y, times, strict=True)
    ]

try:
    X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
    model = SequenceClassifier(epochs=options.epochs, random_state=0).fit(X_train, y_train)
    predicted = model.predict(X_test)
except ValueError as error:
    parser.error(str(error))
print(classification_report(y_test, predicted, zero_division=0))
