"""Returns forecasts in the container type of their input series."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.tables import Column, Frame, PandasObject, is_pandas
from fastlstm.models._forecasting.series import Series
from fastlstm.models._forecasting.source import Source

type Forecast = Array | PandasObject | Frame


class ForecastFormatter(NamedTuple):
    targets: Array  # Column indices
    has_one_target: bool
    quantiles: Sequence[float] = ()
    is_backtest: bool = False

    def format_results(self, series: list[Series], values: Array) -> list[Forecast]:
        """Returns a result for each source, from (origins, targets, horizon, quantiles)."""
        groups = [list(group) for _, group in groupby(series, lambda request: request.source)]
        origin_counts = [sum(len(request.origins) for request in group) for group in groups]
        group_values = np.split(values.swapaxes(1, 2), np.cumsum(origin_counts)[:-1])
        return list(map(self._format_source, groups, group_values, strict=True))

    def _format_source(self, group: list[Series], values: Array) -> Forecast:
        """`values` is (origins, horizon, targets, quantiles)."""
        source = group[0].source
        names = [
            source.columns[index] if source.columns else group[0].key for index in self.targets
        ]
        if not source.has_time_column and source.ids is None:
            return self._format_wide(group[0], values, names)
        frame = self._format_long(group, values, names)
        return frame if is_pandas(source.original) else _convert_to_library(frame, source)

    def _format_wide(
        self, series: Series, values: Array, names: list[Column]
    ) -> Array | PandasObject:
        horizon = values.shape[1]
        levels: dict[Column, Sequence[object]] = {}
        if self.is_backtest:
            levels["step_ahead"] = range(1, horizon + 1)
        if not self.has_one_target and np.ndim(series.source.values) > 1:
            levels[None] = names
        if self.quantiles:
            levels["quantile"] = self.quantiles
        values = values.reshape(-1, *map(len, levels.values()))
        if not is_pandas(series.source.original):
            return values

        labels = series.timeline.labels
        index = labels[series.origins] if self.is_backtest else labels[-horizon:]
        if not levels:
            return pd.Series(values, index, name=names[0])
        columns = pd.MultiIndex.from_product(list(levels.values()), names=list(levels))
        if len(levels) == 1:
            columns = columns.get_level_values(0)
        return pd.DataFrame(values.reshape(len(index), len(columns)), index, columns)

    def _format_long(self, group: list[Series], values: Array, names: list[Column]) -> pd.DataFrame:
        source = group[0].source
        horizon = values.shape[1]
        times = _collect_labels(group, horizon)
        columns = {}
        if source.ids is not None:
            first_rows = [source.rows_by_key[request.key][0] for request in group]  # type: ignore[index]
            rows = np.repeat(first_rows, [len(request.origins) * horizon for request in group])
            columns = {name: ids.array[rows] for name, ids in source.ids.items()}
        key_names = {"id_columns": list(columns)}
        if source.has_time_column or group[0].timeline.clock_seconds is not None:
            time_column = "time" if times.name is None else times.name
            columns[time_column] = times
            key_names["time_column"] = time_column  # type: ignore[assignment]
        if self.is_backtest:
            columns["step_ahead"] = np.resize(np.arange(1, horizon + 1), len(times))
        if self.quantiles:
            names = [f"{name}_{level:g}" for name in names for level in self.quantiles]
        columns |= zip(names, values.reshape(len(times), len(names)).T, strict=True)
        frame = pd.DataFrame(columns)
        frame.attrs["fastlstm"] = key_names  # fastlstm.plot reads these to identify the keys.
        return frame


def _collect_labels(group: list[Series], horizon: int) -> pd.Index:
    """The time of each step of each forecast. A timeline that series share is copied once."""
    labels_by_id = {id(request.timeline): request.timeline.labels for request in group}
    lengths = np.array([len(labels) for labels in labels_by_id.values()])
    starts = dict(zip(labels_by_id, np.cumsum(lengths) - lengths, strict=True))
    origins = np.concatenate([starts[id(request.timeline)] + request.origins for request in group])
    first_labels, *other_labels = labels_by_id.values()
    return first_labels.append(other_labels)[np.add.outer(origins, np.arange(horizon)).ravel()]


def _convert_to_library(frame: pd.DataFrame, source: Source) -> Frame:
    """Returns `frame` in the library of `source`, with its types of ids and times."""
    original = nw.from_native(source.original, eager_only=True)
    columns = {}
    for name, column in frame.items():
        if isinstance(column.dtype, pd.PeriodDtype):
            column = column.astype(str)
        array = column.to_numpy("M8[us]" if column.dtype.kind == "M" else None)
        values = array.tolist() if array.dtype == object else array
        converted = nw.new_series(name, values, backend=original.implementation)
        if time_zone := getattr(column.dtype, "tz", None):
            converted = converted.dt.replace_time_zone("UTC").dt.convert_time_zone(str(time_zone))
        dtype = original.schema.get(name, nw.String())
        keeps_dtype = dtype.is_temporal() or (source.ids is not None and name in source.ids)
        columns[name] = converted.cast(dtype) if keeps_dtype else converted
    native_frame: Frame = nw.from_dict(columns).to_native()
    return native_frame
