"""Rejects a frame with a row for each step, since a 2-D X is read as a sequence in each row."""

import re

import pandas as pd

from fastlstm.models._data.tables import Column

MIN_RUN_LENGTH = 3  # Shorter runs of equal integers also occur in a sorted measurement.
_ID_NAME = re.compile(r"(.*[_ ])?(?i:id)|.*[a-z](Id|ID)")


def format_long_frame_hint(id_column: Column = "id") -> str:
    return (
        "If X has a row for each step, sort it by time and pass a list of its sequences: "
        f"[steps[feature_columns] for _, steps in X.groupby({id_column!r})], with one item of y "
        "for each, in that order."
    )


def check_no_multi_index(X: pd.DataFrame | pd.Series) -> None:
    if not isinstance(X.index, pd.MultiIndex):
        return
    id_levels = 0 if X.index.nlevels == 2 else list(range(X.index.nlevels - 1))
    raise ValueError(
        f"X has a MultiIndex with the levels {list(X.index.names)}, expected a list of sequences. "
        "If the levels are (id, time), pass "
        f"[steps for _, steps in X.sort_index().groupby(level={id_levels})], with one item of y "
        "for each id, in sorted order. If each row is a sequence, pass X.to_numpy()."
    )


def check_no_id_column(X: pd.DataFrame) -> None:
    for name, values in [(X.index.name, X.index.to_series()), *X.items()]:
        if isinstance(name, str) and _is_id_column(name, values):
            raise ValueError(
                f"{name!r:.60} of X has {values.nunique()} distinct values in {len(values)} rows, "
                "like the id of a long frame; expected one sequence in each row. "
                f"{format_long_frame_hint(name)} If each row is a sequence, pass its steps as an "
                "array."
            )


def _is_id_column(name: str, values: pd.Series) -> bool:
    """Whether it repeats and is named like an id, or each of its values forms one run of rows."""
    if _ID_NAME.fullmatch(name):
        return not values.is_unique
    if not (values.dtype.kind in "iu" or pd.api.types.is_string_dtype(values)):
        return False
    codes = pd.Series(pd.factorize(values)[0])  # In order of first appearance
    run_lengths = codes.value_counts()
    has_runs = codes.is_monotonic_increasing and len(run_lengths) > 1
    return bool(has_runs and run_lengths.min() >= MIN_RUN_LENGTH)
