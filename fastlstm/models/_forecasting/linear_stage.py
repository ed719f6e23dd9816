"""Fits the preprocessing and the structural model, which depend on each other."""

from typing import NamedTuple

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.scaling import Scaling
from fastlstm.models._data.tables import Column, forward_fill
from fastlstm.models._forecasting import seasonality, structural
from fastlstm.models._forecasting.clock_series import ClockSeries
from fastlstm.models._forecasting.known_effects import (
    GaussianLikelihood,
    KnownEffects,
    Whitener,
    fit_common_effect,
)
from fastlstm.models._forecasting.preprocessing import (
    PreparedSeries,
    Preprocessing,
    apply_logarithm,
)
from fastlstm.models._forecasting.spikes import SpikeRule

MIN_WINDOW = 128
LONG_WINDOW = 512
MAX_WINDOW = 800
VALUES_PER_WINDOW_STEP = 100  # Training values required per window step, up to LONG_WINDOW
SEASON_MARGIN = 24  # A window extends this far beyond the longest period.
MAX_SPAN = 10_000  # Of window + horizon. The structural model needs a square matrix of this size.
REPRESENTATIVE_SERIES_COUNT = 16
MAX_SEGMENT_COUNT = 512
RANDOM_WALK = np.eye(1, MIN_WINDOW)[0]


class ForecastTask(NamedTuple):
    series: list[ClockSeries]
    columns: list[Column] | None
    targets: Array
    known: Array
    horizon: int
    stated_window: int | None
    has_static: bool


class FilledTables(NamedTuple):
    """The prepared series from their first value on, with missing values filled."""

    tables: list[Array]
    median_length: int
    longest: list[Array]

    @classmethod
    def from_tables(cls, tables: list[Array]) -> FilledTables:
        trimmed_tables = [table[np.isnan(table).all(1).argmin() :] for table in tables]
        filled_tables = [np.nan_to_num(forward_fill(table, [0])) for table in trimmed_tables]
        median_length = int(np.median([len(table) for table in filled_tables]))
        return cls(
            filled_tables,
            median_length,
            sorted(filled_tables, key=len)[-REPRESENTATIVE_SERIES_COUNT:],
        )

    def count_values(self, targets: Array) -> int:
        return sum(map(len, self.tables)) * len(targets)


def extract_segments(tables: list[Array], columns: Array, length: int) -> Array:
    """Samples disjoint segments, aligned to each table's end, with shape (segments, `length`)."""
    segments = np.concatenate(
        [table[len(table) % length :, columns].T.reshape(-1, length) for table in tables]
    )
    return segments[:: len(segments) // MAX_SEGMENT_COUNT + 1]


class StructuralFit(NamedTuple):
    filled: FilledTables
    window: int
    longest_period: int  # The maximum detected seasonal period, or 0
    periods: list[int]
    segments: Array
    autocovariance: Array  # It covers a segment, and window + horizon - 1 lags.


class LinearStage(NamedTuple):
    preprocessing: Preprocessing
    prepared: list[PreparedSeries]
    structure: StructuralFit
    calendar_cycles: Array


def fit_linear_stage(task: ForecastTask, log_floors: Array | None) -> LinearStage:
    """Models the logarithms of the targets if there are `log_floors`."""
    longest_series = max(task.series, key=lambda series: len(series.table))
    median_length = int(np.median([len(series.table) for series in task.series]))
    seasons = seasonality.find_calendar_seasons(
        longest_series.clock_seconds, longest_series.step_size, median_length
    )
    tables = [apply_logarithm(series.table, task.targets, log_floors) for series in task.series]
    scaling = _fit_robust_scaling(tables, task.columns, seasons.periods)
    spike_rule = SpikeRule(task.targets, seasons.periods)
    preprocessing = Preprocessing(task.targets, task.known, scaling, spike_rule, log_floors)
    if len(task.known):
        # The first estimate models the residuals as a random walk, and the second omits spikes.
        whitener = Whitener(RANDOM_WALK)
        preprocessing, prepared = _fit_known_effects(task, preprocessing, None, whitener)
        preprocessing, prepared = _fit_known_effects(task, preprocessing, prepared, whitener)
        whitener = Whitener(_fit_structure(task, prepared, seasons).autocovariance)
        preprocessing, prepared = _fit_known_effects(task, preprocessing, prepared, whitener)
    else:
        prepared = [preprocessing.prepare(series) for series in task.series]
    return LinearStage(
        preprocessing, prepared, _fit_structure(task, prepared, seasons), seasons.cycles
    )


def _fit_robust_scaling(
    tables: list[Array], columns: list[Column] | None, periods: tuple[int, ...]
) -> Scaling:
    spike_rule = SpikeRule(np.arange(tables[0].shape[1]), periods)
    table = np.concatenate(tables)
    is_spike = np.concatenate([spike_rule.find_spikes(series_table) for series_table in tables])
    scaling = Scaling.fit("series", np.where(is_spike, np.nan, table), columns)
    return scaling._replace(has_missing_values=np.asarray(np.isnan(table).any(0)))


def _fit_known_effects(
    task: ForecastTask,
    preprocessing: Preprocessing,
    prepared: list[PreparedSeries] | None,
    whitener: Whitener,
) -> tuple[Preprocessing, list[PreparedSeries]]:
    """Omits the spikes that `prepared` has masked, and prepares the series again."""
    likelihoods = []
    levels = []
    for index, series in enumerate(task.series):
        standardized = preprocessing.standardize(series.table)
        known = preprocessing.get_known_inputs(standardized)
        is_incomplete = preprocessing.find_incomplete_rows(standardized)
        targets = np.where(is_incomplete, np.nan, standardized[:, task.targets])
        if prepared is not None:
            targets[np.isnan(prepared[index].table[:, task.targets])] = np.nan
        likelihoods.append([whitener.compute_likelihood(target, known) for target in targets.T])
        levels.append(preprocessing.measure_levels(targets))

    fits = []
    for target_likelihoods, target_levels in zip(
        zip(*likelihoods, strict=True), np.transpose(levels), strict=True
    ):
        stacked = GaussianLikelihood(*map(np.array, zip(*target_likelihoods, strict=True)))
        # Static attributes let the network learn how series differ, also for an empty history.
        fits.append(fit_common_effect(stacked, target_levels, may_vary=not task.has_static))
    effects = KnownEffects(*map(np.array, zip(*fits, strict=True)))
    preprocessing = preprocessing._replace(known_effects=effects)
    return preprocessing, [preprocessing.prepare(series, whitener) for series in task.series]


def _fit_structure(
    task: ForecastTask, prepared: list[PreparedSeries], seasons: seasonality.CalendarSeasons
) -> StructuralFit:
    filled_tables = FilledTables.from_tables([series.table for series in prepared])
    detected_periods = seasonality.detect_common_periods(filled_tables.longest, task.targets)
    longest_period = max(detected_periods)
    window = task.stated_window or _choose_window(task, filled_tables, longest_period)
    if (span := window + task.horizon) > MAX_SPAN:
        raise ValueError(
            f"window + horizon is {span} ({window} + {task.horizon}), expected at most {MAX_SPAN}."
        )

    segment_length = max(min(filled_tables.median_length, max(window, MIN_WINDOW), MAX_WINDOW), 2)
    # A period needs two repetitions, unless it is a calendar period.
    periods = sorted(
        period
        for period in {*detected_periods, *seasons.periods}
        if 2 <= period <= segment_length - 2
        and (
            2 * period <= filled_tables.median_length
            or (seasons.is_dated and period in seasons.periods)
        )
    )
    segments = extract_segments(filled_tables.tables, task.targets, segment_length)
    autocovariance = structural.fit_autocovariance(segments, periods, span - 1)
    return StructuralFit(filled_tables, window, longest_period, periods, segments, autocovariance)


def _choose_window(task: ForecastTask, filled_tables: FilledTables, longest_period: int) -> int:
    supported_window = min(
        filled_tables.count_values(task.targets) // VALUES_PER_WINDOW_STEP, LONG_WINDOW
    )
    preferred_window = max(
        MIN_WINDOW, 4 * task.horizon, longest_period + SEASON_MARGIN, supported_window
    )
    return max(min(preferred_window, MAX_WINDOW, filled_tables.median_length), 2)
