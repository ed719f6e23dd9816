"""Forecasts of one series or of many."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from datetime import date, timedelta
from functools import cache
from typing import Any, Literal, cast, overload

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import ThreadpoolController

from fastlstm import nn
from fastlstm._core.checks import array_checks, scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._base.estimator import Estimator
from fastlstm.models._data import tables
from fastlstm.models._data.missing_values import (
    MissingValues,
    mask_missing_values,
    resolve_missing_values,
)
from fastlstm.models._data.scaling import Scaling
from fastlstm.models._data.tables import Column, Frame, PandasLike, PandasObject, TableLike
from fastlstm.models._forecasting import clock_series, inference
from fastlstm.models._forecasting.calibration import calibrate_forecast
from fastlstm.models._forecasting.covariates import read_futures, select_static_rows
from fastlstm.models._forecasting.intervals import Intervals
from fastlstm.models._forecasting.known_effects import KnownEffects, Whitener
from fastlstm.models._forecasting.linear_stage import ForecastTask
from fastlstm.models._forecasting.multiplicative import fit_best_linear_stage
from fastlstm.models._forecasting.network_inputs import WindowEncoder
from fastlstm.models._forecasting.preprocessing import PreparedSeries, Preprocessing
from fastlstm.models._forecasting.results import Forecast, ForecastFormatter
from fastlstm.models._forecasting.series import Series, SeriesReader
from fastlstm.models._forecasting.source import FrameLayout
from fastlstm.models._forecasting.spikes import SpikeRule
from fastlstm.models._forecasting.times.calendar import Calendar
from fastlstm.models._forecasting.times.reader import TimeReader
from fastlstm.models._forecasting.training_data import ForecastTrainingData
from fastlstm.models._forecasting.window_config import WindowConfig, choose_window_config
from fastlstm.models._forecasting.windows import Windows

type SeriesArray = np.ndarray[tuple[int] | tuple[int, int], np.dtype[Any]] | Sequence[float]
type SeriesArrays = np.ndarray[tuple[int, int, int], np.dtype[Any]] | Sequence[Array]
type Covariates = TableLike | None
type Start = int | np.integer | str | date | timedelta | np.datetime64 | pd.Period | None
type Pair[Item] = tuple[Item, Item]

_get_thread_controller = cache(ThreadpoolController)  # Finding the libraries takes milliseconds.


@dataclass(repr=False, eq=False)
class Forecaster(Estimator):
    """Forecasts the next steps of a series. docs/forecasting.md explains it.

        model = Forecaster(horizon=24, target="demand").fit(frame)
        model.predict(frame)  # The 24 steps after its end

    A series is (T,), (T, F), or a Series or DataFrame. A list of them, or a long frame, fits one
    model to all. NaN, or an absent date, is a missing value.

    Args:
        horizon: How many steps ahead to forecast.
        window: How many past steps a forecast reads. None chooses by horizon and season.
        target: The column, or list of columns, to forecast. None is all that are not `known`.
        known: Columns whose future is given to `predict`, such as holidays or a weather forecast.
        quantiles: The levels for `predict_quantiles`, such as (0.05, 0.95).
        id_column: The column, or list of columns, that identifies the series in a long frame.
        time_column: The column of the times. None takes the index, or the only column of dates.
        freq: The step of the times: a pandas frequency such as "D" or "B", or a number for numeric
            times. None infers it, and raises if the times are ambiguous.
        missing_values: Numbers that mean a missing value, or a dict of them by column. None takes
            only sentinels such as -9999 that cannot be real values of their column.
        non_negative: Whether to clip forecasts at zero. "auto" clips if no value is negative.
    """

    horizon: int = 1
    _: KW_ONLY
    window: int | None = None
    target: Column | Sequence[Column] = None
    known: Column | Sequence[Column] = None
    quantiles: Sequence[float] | None = None
    id_column: Column | Sequence[Column] = None
    time_column: Column = None
    freq: str | pd.offsets.BaseOffset | float | None = None
    missing_values: MissingValues = None
    non_negative: bool | Literal["auto"] = "auto"
    weight_decay: float = 0.1

    _min_updates = 0
    _min_annealing_updates = 150  # A short series' best epoch is noisy, which annealing averages.
    _record_types = (
        *(Calendar, Scaling, Preprocessing, SpikeRule, KnownEffects, WindowConfig, Intervals),
    )

    @property
    def freq_(self) -> pd.offsets.BaseOffset | float | None:
        """The step of the times in `fit`, or None if there were no times."""
        return self.calendar_.get_freq()

    @property
    def window_(self) -> int:
        return self.window_config_.window

    def fit(
        self,
        series: TableLike,
        y: None = None,
        *,
        static: Covariates = None,
        validation_data: TableLike | None = None,
    ) -> Forecaster:
        """Fits the model to the windows of `series`.

        Args:
            series: One, a list, or a long frame.
            y: Must be None. `target` chooses the columns to forecast.
            static: A row of constant attributes for each series.
            validation_data: Series for early stopping, instead of the end of `series`.
                With `static`, one for each training series.
        """
        if y is not None:
            raise ValueError(
                f"y has type {type(y).__name__}, expected None. Add it to series as a column, and "
                "set target to that column."
            )
        with self._start_fit() as rng, _limit_blas_threads():
            quantiles = _validate_quantiles(self.quantiles)
            stated_window = self._get_optional_count("window")
            self.horizon_ = self._get_count("horizon")
            training_series = self._fit_layout(series)
            targets, known = self._fit_column_roles(training_series)
            self._fit_static_scaling(training_series, static)

            task = ForecastTask(
                series=list(map(clock_series.convert_to_clock_steps, training_series)),
                columns=self.columns_,
                targets=targets,
                known=known,
                horizon=self.horizon_
                + clock_series.count_spare_steps(training_series, self.horizon_),
                stated_window=stated_window,
                has_static=static is not None,
            )
            stage = fit_best_linear_stage(task)
            self.preprocessing_ = stage.preprocessing.with_spike_bounds(stage.prepared)
            self.window_config_ = choose_window_config(task, stage)
            encoder = self._create_encoder(
                stage.prepared, self._read_static(training_series, static)
            )

            validation_encoder = None
            if validation_data is not None:
                validation_series = self._read_series("validation_data", validation_data)
                validation_encoder = self._encode_series(validation_series, static)
            data = ForecastTrainingData(encoder, self.validation_fraction, validation_encoder)
            self.window_config_ = data.config
            self._fit_network(data, quantiles, stage.structure.periods, rng)
        return self

    @overload
    def predict(
        self, history: SeriesArray, future: Covariates = ..., *, static: Covariates = ...
    ) -> Array: ...
    @overload
    def predict(
        self, history: SeriesArrays, future: Covariates = ..., *, static: Covariates = ...
    ) -> list[Array]: ...
    @overload
    def predict(
        self, history: PandasLike, future: Covariates = ..., *, static: Covariates = ...
    ) -> PandasObject: ...
    @overload
    def predict(
        self, history: Sequence[PandasLike], future: Covariates = ..., *, static: Covariates = ...
    ) -> list[PandasObject]: ...
    @overload
    def predict[F: Frame](
        self, history: F, future: Covariates = ..., *, static: Covariates = ...
    ) -> F | Array: ...
    @overload
    def predict(
        self, history: TableLike, future: Covariates = ..., *, static: Covariates = ...
    ) -> Forecast | list[Forecast]: ...
    def predict(
        self, history: TableLike, future: Covariates = None, *, static: Covariates = None
    ) -> Forecast | list[Forecast]:
        """The `horizon` steps after `history`: (horizon,) for one target, or (horizon, targets).

        A frame gives a frame with the times continued, and a list of histories a list.

        Args:
            history: One or more series of any length, with the columns of `fit`.
            future: The `known` columns for the steps to forecast. For several histories: a list,
                a long frame, or one frame or dict shared by all.
            static: The attributes of each history, if `static` was passed to `fit`.
        """
        return self._predict(history, future, static, ())

    @overload
    def predict_quantiles(
        self, history: SeriesArray, future: Covariates = ..., *, static: Covariates = ...
    ) -> Array: ...
    @overload
    def predict_quantiles(
        self, history: SeriesArrays, future: Covariates = ..., *, static: Covariates = ...
    ) -> list[Array]: ...
    @overload
    def predict_quantiles(
        self, history: PandasLike, future: Covariates = ..., *, static: Covariates = ...
    ) -> PandasObject: ...
    @overload
    def predict_quantiles(
        self, history: Sequence[PandasLike], future: Covariates = ..., *, static: Covariates = ...
    ) -> list[PandasObject]: ...
    @overload
    def predict_quantiles[F: Frame](
        self, history: F, future: Covariates = ..., *, static: Covariates = ...
    ) -> F | Array: ...
    @overload
    def predict_quantiles(
        self, history: TableLike, future: Covariates = ..., *, static: Covariates = ...
    ) -> Forecast | list[Forecast]: ...
    def predict_quantiles(
        self, history: TableLike, future: Covariates = None, *, static: Covariates = None
    ) -> Forecast | list[Forecast]:
        """Like `predict`, with a last axis for the `quantiles`, or in a frame a column for each."""
        check_is_fitted(self)
        if not self.quantiles_:
            raise ValueError(
                f"quantiles_ is {self.quantiles_}, expected at least 1 level: predict_quantiles "
                "requires a completed fit with quantiles set."
            )
        return self._predict(history, future, static, self.quantiles_)

    @overload
    def backtest(
        self, series: SeriesArray, start: Start = ..., *, static: Covariates = ...
    ) -> Pair[Array]: ...
    @overload
    def backtest(
        self, series: SeriesArrays, start: Start = ..., *, static: Covariates = ...
    ) -> list[Pair[Array]]: ...
    @overload
    def backtest(
        self, series: PandasLike, start: Start = ..., *, static: Covariates = ...
    ) -> Pair[PandasObject]: ...
    @overload
    def backtest(
        self, series: Sequence[PandasLike], start: Start = ..., *, static: Covariates = ...
    ) -> list[Pair[PandasObject]]: ...
    @overload
    def backtest[F: Frame](
        self, series: F, start: Start = ..., *, static: Covariates = ...
    ) -> Pair[F | Array]: ...
    @overload
    def backtest(
        self, series: TableLike, start: Start = ..., *, static: Covariates = ...
    ) -> Pair[Forecast] | list[Pair[Forecast]]: ...
    def backtest(
        self, series: TableLike, start: Start = None, *, static: Covariates = None
    ) -> Pair[Forecast] | Sequence[Pair[Forecast]]:
        """The forecast from each past step, and the actual values, as a pair.

        Row i of each covers the `horizon` steps from the i-th step after `start`, and is forecast
        from the steps before. `start` is a number of rows or a date. A list gives a list of pairs.
        """
        requests = []
        for single_series in self._read_series("series", series):
            step_count = len(single_series.table)
            if start is None:
                first_origin = min(self.window_, step_count // 2)
            else:
                first_origin = single_series.timeline.get_start_index(start)
            origins = np.arange(max(first_origin, 1), step_count - self.horizon_ + 1)
            requests.append(single_series._replace(origins=origins))
        targets = self.preprocessing_.targets
        formatter = ForecastFormatter(targets, self.has_one_target_, is_backtest=True)
        forecasts = formatter.format_results(requests, self._forecast(requests, static))
        actual = inference.collect_actual_values(requests, targets, self.horizon_)
        pairs = list(zip(forecasts, formatter.format_results(requests, actual), strict=True))
        return pairs if self._create_reader().is_list("series", series) else pairs[0]

    def score(self, series: TableLike, y: None = None, *, static: Covariates = None) -> float:
        """The negative RMSE over the second half of each series, independent of `window`."""
        requests = [
            single_series._replace(
                origins=np.arange(max(len(single_series.table) // 2, 1), len(single_series.table))
            )
            for single_series in self._read_series("series", series)
        ]
        forecasts = self._forecast(requests, static)
        targets = self.preprocessing_.targets
        actual = inference.collect_actual_values(requests, targets, self.horizon_)
        errors = forecasts - actual
        if np.isnan(errors).all():
            half = "second" if np.isnan(actual).all() else "first"
            raise ValueError(
                f"series has only missing values in the {half} half of a target, expected an "
                "observed value in both halves."
            )
        return -float(np.sqrt(np.nanmean(np.square(errors))))

    def _fit_layout(self, data: TableLike) -> list[Series]:
        """Infers the columns, the calendar and the sentinels, and parses `data` with them."""
        self.id_columns_ = _list_columns(self.id_column, tables.get_column_names(data))
        layout = FrameLayout(self.id_columns_, self.time_column, self.time_column is not None)
        time_reader = TimeReader(Calendar.from_setting(self.freq), self.horizon_, is_fit=True)
        reader = SeriesReader(layout, time_reader)
        series = reader.read_series("series", data)

        self.columns_ = reader.layout.value_columns
        self.n_features_in_ = reader.column_count
        self.calendar_ = time_reader.calendar
        time_name = series[0].timeline.labels.name if series[0].timeline.step_size else None
        self.time_column_ = None if time_name in (self.columns_ or []) else time_name
        table = np.concatenate([single_series.table for single_series in series])
        self.missing_values_ = resolve_missing_values(
            self.missing_values, table, self._get_column_names(series)
        )
        return self._mask_missing_values(series)

    def _get_column_names(self, series: list[Series]) -> list[Column] | None:
        """The one column of a pandas Series has its name."""
        return self.columns_ or (None if series[0].key is None else [series[0].key])

    def _fit_column_roles(self, series: list[Series]) -> tuple[Array, Array]:
        """Returns the indices of the targets and of the known columns."""
        names = self._get_column_names(series)
        column_count = self.n_features_in_
        known = tables.get_column_indices(
            "known", _list_columns(self.known, names), names, column_count
        )
        targets = np.setdiff1d(np.arange(column_count), known)
        if self.target is not None:
            selection = _list_columns(self.target, names)
            targets = tables.get_column_indices("target", selection, names, column_count)
        if not len(targets):
            raise ValueError(
                f"target is {self.target!r:.60} and known is {self.known!r:.60}, which selects 0 "
                "target columns, expected at least 1."
            )
        if np.isin(targets, known).any():
            raise ValueError(
                f"target is {self.target!r:.60} and known is {self.known!r:.60}, expected disjoint "
                "columns."
            )
        if len(known) and self._is_reversed():
            raise ValueError(
                "reverse is True in cell_options, expected False when known is "
                f"{self.known!r:.60}: the outputs for the horizon must depend on the history."
            )
        self.has_one_target_ = self.target is not None and _is_one_column(self.target, names)

        is_negative = np.concatenate(
            [single_series.table[:, targets] < 0 for single_series in series]
        )
        self.non_negative_ = ~is_negative.any(0)
        if self.non_negative != "auto":
            self.non_negative_[:] = scalar_checks.validate_bool("non_negative", self.non_negative)
        return targets, known

    def _fit_static_scaling(self, series: list[Series], static: Covariates) -> None:
        self.static_columns_ = None
        self.static_scaling_ = None
        if static is not None:
            rows = select_static_rows(static, series, self.id_columns_, None)
            self.static_columns_ = tables.get_column_names(rows)
            table = tables.read_table("static", rows)
            self.static_scaling_ = Scaling.fit("static", table, self.static_columns_)

    def _fit_network(
        self,
        data: ForecastTrainingData,
        quantiles: tuple[float, ...],
        periods: list[int],
        rng: np.random.Generator,
    ) -> None:
        split = data.make_split(self.batch_size, self.early_stopping)
        batch = next(split.training.generate_batches(rng))
        pooling = None if len(self.preprocessing_.known) else nn.Last
        network = self._build_network(batch.x.shape[2], batch.targets.shape[-1], rng, pooling)
        if data.config.is_residual:  # The initial forecast is the linear one.
            head = cast("nn.Linear", network[-1])
            head.params.update({name: 0 * value for name, value in head.params.items()})
        # After Ctrl-C, the model keeps these values.
        self.network_share_ = 1.0
        self.quantiles_: tuple[float, ...] = ()
        self.intervals_: Intervals | None = None

        weights_before_validation_data = self._train(network, split, rng)
        validated_network = copy.deepcopy(network)
        validated_network.params.set_unchecked(weights_before_validation_data)
        self.network_share_, self.intervals_ = calibrate_forecast(
            data, validated_network, quantiles, periods
        )
        self.quantiles_ = quantiles

    def _create_reader(self) -> SeriesReader:
        is_stated = self.time_column is not None
        layout = FrameLayout(self.id_columns_, self.time_column_, is_stated, self.columns_)
        time_reader = TimeReader(self.calendar_, self.horizon_, is_fit=False)
        return SeriesReader(layout, time_reader, self.n_features_in_)

    def _read_series(self, name: str, data: TableLike) -> list[Series]:
        check_is_fitted(self)
        return self._mask_missing_values(self._create_reader().read_series(name, data))

    def _mask_missing_values(self, series: list[Series]) -> list[Series]:
        table = np.concatenate([single_series.table for single_series in series])
        masked = mask_missing_values(table, self.missing_values_)
        masked_tables = np.split(
            masked, np.cumsum([len(single_series.table) for single_series in series[:-1]])
        )
        return [
            single_series._replace(table=table)
            for single_series, table in zip(series, masked_tables, strict=True)
        ]

    def _encode_series(self, series: list[Series], static: Covariates) -> WindowEncoder:
        preprocessing = self.preprocessing_
        config = self.window_config_
        whitener = None if preprocessing.known_effects is None else Whitener(config.autocovariance)
        prepared = [
            preprocessing.prepare(clock_series.convert_to_clock_steps(single_series), whitener)
            for single_series in series
        ]
        return self._create_encoder(prepared, self._read_static(series, static))

    def _create_encoder(self, prepared: list[PreparedSeries], static: Array) -> WindowEncoder:
        windows = Windows(self.window_config_, self.preprocessing_, prepared)
        return WindowEncoder(windows, self.preprocessing_, static)

    def _read_static(self, series: list[Series], static: Covariates) -> Array:
        scaling = self.static_scaling_
        if static is None and scaling is not None:
            raise ValueError(
                f"static is None, expected {len(scaling.mean)} attributes per series, as in fit."
            )
        if static is not None and scaling is None:
            raise ValueError(
                f"static has type {type(static).__name__}, expected None: static was None in fit."
            )
        if scaling is None:
            return np.empty((len(series), 0))
        rows = select_static_rows(static, series, self.id_columns_, self.static_columns_)
        table = tables.read_table("static", rows, self.static_columns_)
        array_checks.check_shape("static", table, (len(series), len(scaling.mean)), "")
        return scaling.make_inputs(table, np.arange(len(series)))

    def _predict(
        self,
        history: TableLike,
        future: Covariates,
        static: Covariates,
        quantiles: Sequence[float],
    ) -> Forecast | list[Forecast]:
        check_is_fitted(self)
        targets = self.preprocessing_.targets
        known = self.preprocessing_.known
        reader = self._create_reader()
        histories = reader.read_series("history", history)
        is_list = reader.is_list("history", history)
        if future is None and len(known):
            raise ValueError(
                f"future is None, expected {self.horizon_} steps of the columns "
                f"known={self.known!r:.60}."
            )
        if future is not None and not len(known):
            raise ValueError(
                f"future has type {type(future).__name__}, expected None: known was empty in fit."
            )
        future_rows = np.full((len(histories), self.horizon_, self.n_features_in_), np.nan)
        if future is not None:
            future_rows[..., known] = read_futures(future, histories, is_list, known, reader)

        requests = self._mask_missing_values(
            [
                request._replace(
                    table=np.r_[request.table, rows], origins=np.array([len(request.table)])
                )
                for request, rows in zip(histories, future_rows, strict=True)
            ]
        )
        for request in requests:
            if len(empty_targets := targets[np.isnan(request.table[:, targets]).all(0)]):
                index = int(empty_targets[0])
                column = self.columns_[index] if self.columns_ else index
                raise ValueError(
                    f"{request.name} has only missing values in the target column {column!r:.60}, "
                    "expected at least 1 observed value."
                )
        values = self._forecast(requests, static, self.intervals_ if quantiles else None)
        formatter = ForecastFormatter(targets, self.has_one_target_, quantiles)
        results = formatter.format_results(requests, values)
        return results if is_list else results[0]

    def _forecast(
        self, series: list[Series], static: Covariates, intervals: Intervals | None = None
    ) -> Array:
        """Returns the forecasts, with shape (origins, targets, horizon, quantiles)."""
        if not any(len(request.origins) for request in series):
            max_step_count = max(len(request.table) for request in series)
            raise ValueError(
                f"series is too short: it has at most {max_step_count} steps, expected at least 1 "
                f"before start and horizon={self.horizon_} from start on. An integer start is a "
                "row count."
            )
        with _limit_blas_threads():
            encoder = self._encode_series(series, static)
            values = inference.compute_forecasts(
                encoder, self.network_, self.network_share_, intervals
            )
        values = self.preprocessing_.restore_units(values)
        values = clock_series.select_forecast_steps(series, values, self.horizon_)

        is_clipped = self.non_negative_[None]
        if self.non_negative == "auto":
            targets = self.preprocessing_.targets
            is_clipped = is_clipped & ~inference.find_negative_histories(series, targets)
        return np.maximum(values, 0, out=values, where=is_clipped[..., None, None])


def _limit_blas_threads() -> AbstractContextManager[object]:
    """BLAS threads would contend with the engine's, and break bitwise reproducibility."""
    return _get_thread_controller().limit(limits=1, user_api="blas")  # type: ignore[no-any-return]


def _is_one_column(setting: Column | Sequence[Column], columns: list[Column] | None) -> bool:
    """A tuple may be the name of one column with several levels."""
    is_tuple_name = isinstance(setting, tuple) and setting in (columns or [])
    return is_tuple_name or not pd.api.types.is_list_like(setting)


def _list_columns(setting: Any, columns: list[Column] | None) -> list[Column]:
    if setting is None:
        return []
    return [setting] if _is_one_column(setting, columns) else list(setting)


def _validate_quantiles(quantiles: Sequence[float] | None) -> tuple[float, ...]:
    levels = array_checks.as_real_array("quantiles", [] if quantiles is None else quantiles).ravel()
    if not ((levels > 0) & (levels < 1)).all():
        raise ValueError(
            f"quantiles is {quantiles!r:.60}, expected levels between 0 and 1, exclusive."
        )
    if len(set(levels)) < len(levels):
        raise ValueError(f"quantiles is {quantiles!r:.60}, expected distinct levels.")
    return tuple(levels.tolist())
