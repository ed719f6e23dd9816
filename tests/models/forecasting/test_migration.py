"""Calendars migrated from format version 2 produce unchanged forecast indices."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fastlstm._core.saving import file_format
from fastlstm._core.saving.saveable import deserialize

FIXTURE = Path(__file__).parents[2] / "fixtures/version_2/forecaster_business_days.safetensors"
WEEKEND = [-2, -1]


def load_with_calendar(step_days, closed_slots):
    description, tensors = file_format.read(FIXTURE)
    items = description["arguments"]["fitted"]["calendar_"]["items"]
    fields = dict(items)
    tensors[fields["closed"]["name"]] = np.array(closed_slots, fields["closed"]["dtype"])
    items[:] = map(list, (fields | {"step": step_days * 86_400.0}).items())
    return deserialize(description, tensors)


@pytest.mark.parametrize(
    ("step_days", "closed_slots", "freq", "keeps_freq"),
    [
        (92, [-7, -6, -5], "QS", False),
        (31, WEEKEND, "MS", False),
        (14, [], "SMS", False),
        (14, [], "2W", False),
        (91, [], "13W-SAT", False),
        (1, [], "B", True),
        (1, WEEKEND, pd.offsets.CDay(weekmask="Mon Tue Wed Thu Fri Sat"), False),
        (1, WEEKEND, "D", False),
    ],
)
def test_migrated_calendar_matches_date_range(step_days, closed_slots, freq, keeps_freq):
    times = pd.date_range("2020-01-01", periods=28, freq=freq)
    history = pd.Series(np.arange(24.0), times[:24] if keeps_freq else list(times[:24]))
    assert list(load_with_calendar(step_days, closed_slots).predict(history).index) == list(
        times[24:]
    )
