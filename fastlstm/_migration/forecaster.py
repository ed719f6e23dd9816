"""Upgrades the state of a Forecaster from format version 1 to 2, and from 2 to 3.

Each step selects the options with which the current code reproduces that release's predictions.
"""

import re
from itertools import combinations

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.intervals import merge_intervals
from fastlstm._core.saving.pickled_state import PickledState

_SECONDS_PER_DAY = 86_400
_SECONDS_PER_MONTH = 30.44 * _SECONDS_PER_DAY
# pandas's names for frequencies, before and after it renamed them in its version 2.2
_SECONDS_BY_FREQUENCY = {
    "N|ns": 1e-9,
    "U|us": 1e-6,
    "L|ms": 1e-3,
    "S|s": 1,
    "T|min": 60,
    "C?B?H|c?b?h": 3600,
    "D|B|C": _SECONDS_PER_DAY,
    "W": 7 * _SECONDS_PER_DAY,
    "SM[SE]?": _SECONDS_PER_MONTH / 2,
    "C?B?M[SE]?|L?WOM| months": _SECONDS_PER_MONTH,
    "B?Q[SE]?|REQ": 3 * _SECONDS_PER_MONTH,
    "B?[AY][SE]?|RE": 12 * _SECONDS_PER_MONTH,
}
_RENAMED_WINDOW_FIELDS = {
    "recent": "recent_steps",
    "patch": "patch_size",
    "views": "column_groups",
    "relative": "relative_columns",
    "least_spread": "min_spreads",
    "context_range": "context_bounds",
    "cycles": "calendar_cycles",
    "covariance": "autocovariance",
    "weights": "linear_weights",
    "fills_gaps": "imputes_targets",
}
# Version 2 masked these with either sign, and up to two other values at each end of a series, if
# they were more than _FENCE_DISTANCE times the range of the other values outside that range.
_SENTINEL_MAGNITUDES = [
    *(10.0**digit_count - 1 for digit_count in range(2, 10)),
    *(99.9, 99.99, 999.9, 999.99, 9999.9, 9999.99, 32_767.0, 32_768.0, 65_535.0),
]
_FENCE_DISTANCE = 20.0


def upgrade_forecaster(state: PickledState) -> None:
    if "frequency_" in state:
        _upgrade_to_version_2(state)
    if "framing_" in state:
        _upgrade_to_version_3(state)


def _make_record(type_name: str, **fields: object) -> PickledState:
    return {"type": type_name, "fields": fields}


def _upgrade_to_version_2(state: PickledState) -> None:
    """Version 1 had one column group, a patch size of 1, and no linear forecast."""
    fields = state["framing_"]["fields"]
    window = fields["window"]
    horizon = fields["horizon"]
    fields.update(
        recent=window,
        patch=1,
        views=np.arange(len(fields["scaling"]["fields"]["mean"]))[None],
        cycles=np.empty(0),
        covariance=np.eye(1, window + horizon - 1)[0],  # A random walk's backcast is constant.
        weights=np.zeros((window, horizon)),
        is_residual=False,
        fills_gaps=False,
    )
    frequency = state.pop("frequency_")
    closed_slots = np.array([-2, -1] if frequency == "B" else []) if frequency else None
    state.update(
        calendar_={"step": _parse_step_seconds(frequency or ""), "closed": closed_slots},
        non_negative=False,
        non_negative_=np.zeros(len(fields["targets"]), bool),
        quantiles_=(),
        network_share_=1.0,
    )


def _parse_step_seconds(frequency: str) -> float:
    """Returns 0, which allows any step, for an unknown name."""
    for pattern, seconds in _SECONDS_BY_FREQUENCY.items():
        if match := re.fullmatch(rf"(\d*)(?:{pattern})(-.*)?", frequency):
            return float(int(match[1] or 1) * seconds)
    return 0.0


def _upgrade_to_version_3(state: PickledState) -> None:
    """Version 2 had no log transform, no linear covariate effects and no seasonal intervals."""
    fields = dict(state.pop("framing_")["fields"])
    scaling = fields.pop("scaling")
    bounds = scaling["fields"]["bounds"]
    spike_rule = _make_record(
        "SpikeRule",
        columns=np.arange(bounds.shape[1]),
        periods=(),
        bounds=(bounds - scaling["fields"]["mean"]) / scaling["fields"]["scale"],
        fence_distance=_FENCE_DISTANCE,
        tail_fraction=0.0,
    )
    preprocessing = _make_record(
        "Preprocessing",
        targets=fields.pop("targets"),
        known=fields.pop("known"),
        scaling=scaling,
        spike_rule=spike_rule,
    )
    window_fields = {
        _RENAMED_WINDOW_FIELDS.get(name, name): value for name, value in fields.items()
    }
    offsets = state.pop("offsets_", None)
    intervals = _make_record("Intervals", offsets=offsets, widens_after_missing=False)
    id_column = state.get("id_column")
    state.pop("window_", None)
    state.update(
        horizon_=fields["horizon"],
        id_columns_=[] if id_column is None else [id_column],
        time_column_=state.get("time_column"),
        calendar_=_convert_calendar(state["calendar_"]),
        missing_values_=[_list_sentinels(low, high) for low, high in bounds.T],
        preprocessing_=preprocessing,
        window_config_=_make_record("WindowConfig", **window_fields),
        intervals_=intervals if state["quantiles_"] else None,
    )


def _list_sentinels(low: float, high: float) -> list[float]:
    margin = _FENCE_DISTANCE * (high - low)
    sentinels = [sign * magnitude for magnitude in _SENTINEL_MAGNITUDES for sign in (-1, 1)]
    return [value for value in sentinels if not low - margin <= value <= high + margin]


def _convert_calendar(calendar: PickledState) -> PickledState:
    step_seconds = calendar["step"]
    closed_slots = calendar["closed"]
    if step_seconds > _SECONDS_PER_DAY:  # Closed slots were stored, but not applied.
        closed_slots = np.empty(0)
    closed_times = () if closed_slots is None else _list_closed_times(closed_slots, step_seconds)
    return _make_record(
        "Calendar",
        freq=_convert_step(step_seconds),
        numeric_step=calendar.get("spacing") or None,
        closed_times=closed_times,
        is_inferred=False,
        follows_local_clock=False,
        nominal_step_seconds=step_seconds or None,
    )


def _convert_step(seconds: float) -> PickledState | None:
    """Returns the fallback frequency for short histories, from the median step `seconds`."""
    if not seconds:
        return None
    month_count = round(seconds / _SECONDS_PER_MONTH)
    is_near_month_multiple = abs(seconds - month_count * _SECONDS_PER_MONTH) <= _SECONDS_PER_DAY
    if month_count and is_near_month_multiple and seconds != 30 * _SECONDS_PER_DAY:
        return _make_record("DateOffset", name="MonthBegin", n=month_count)
    if seconds % _SECONDS_PER_DAY == 0:
        return _make_record("DateOffset", name="Day", n=int(seconds // _SECONDS_PER_DAY))
    if seconds % 1 == 0:
        return _make_record("DateOffset", name="Second", n=int(seconds))
    return _make_record("DateOffset", name="Micro", n=max(round(seconds * 1e6), 1))


def _list_closed_times(slots: Array, step_seconds: float) -> tuple[Array, ...]:
    """A slot was a weekday, from -7 for Monday to -1, or a second of every day.

    A slot counted as open if the history had a row in it, so each subset of weekdays is a pattern.
    """
    step_starts = np.add.outer(np.arange(7) * _SECONDS_PER_DAY, slots[slots >= 0]).ravel()
    closed_steps = np.c_[step_starts, step_starts + step_seconds]
    day_starts = (slots[slots < 0] + 7) * _SECONDS_PER_DAY
    patterns = []
    for steps in [closed_steps, closed_steps[:0]] if len(closed_steps) else [closed_steps]:
        for day_count in range(len(day_starts), -1, -1):
            for starts in map(np.array, combinations(day_starts, day_count)):
                closed_days = np.c_[starts, starts + _SECONDS_PER_DAY]
                patterns.append(merge_intervals(np.r_[closed_days, steps], 7 * _SECONDS_PER_DAY))
    return tuple(patterns)
