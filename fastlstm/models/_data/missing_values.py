"""The setting `missing_values`: sentinels that encode a missing value, such as -9999."""

from collections.abc import Mapping, Sequence

import numpy as np

from fastlstm._core.checks import array_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.tables import Column, get_column_indices

type Sentinels = float | Sequence[float]
type MissingValues = Sentinels | Mapping[Column, Sentinels] | None

# The sentinels of data loggers and statistics packages: negative nines, and the int16 minimum.
CONVENTIONAL_SENTINELS = np.array(
    [
        *(1 - 10.0**digit_count for digit_count in range(2, 10)),
        *(-99.9, -99.99, -999.9, -999.99, -9999.9, -9999.99, -32_767, -32_768),
    ]
)
MAX_SENTINEL_OF_NON_NEGATIVE_COLUMN = -999  # -99 may be valid, such as a refund.
MIN_SENTINEL_DISTANCE = 10  # In multiples of the column's range or largest magnitude


def resolve_missing_values(
    setting: MissingValues, table: Array, columns: list[Column] | None = None
) -> list[list[float]]:
    """Returns the sentinels of each column of the training data `table`."""
    column_count = table.shape[1]
    if setting is not None and not isinstance(setting, Mapping):
        return [_validate_sentinels(setting) for _ in range(column_count)]
    sentinels = _find_out_of_range_sentinels(table)
    for column, configured_sentinels in (setting or {}).items():
        (index,) = get_column_indices("missing_values", [column], columns, column_count)
        sentinels[index] = _validate_sentinels(configured_sentinels)
    return sentinels


def mask_missing_values(table: Array, sentinels: list[list[float]]) -> Array:
    """Returns `table` with NaN in place of each column's sentinels. It is never modified."""
    is_missing = _match_sentinels(table, np.array(list(set().union(*sentinels))))
    if not is_missing.any():
        return table
    for index in np.flatnonzero(is_missing.any(0)):
        is_missing[:, index] = _match_sentinels(table[:, index], np.array(sentinels[index]))
    return np.where(is_missing, np.nan, table)


def _validate_sentinels(configured_sentinels: object) -> list[float]:
    hint = "Text such as '?' is converted by na_values in pandas.read_csv."
    numbers = (
        array_checks.as_real_array("missing_values", configured_sentinels, hint)
        .astype(float)
        .ravel()
    )
    return [float(number) for number in numbers if not np.isnan(number)]


def _match_sentinels(values: Array, sentinels: Array) -> Array:
    """A fraction such as -99.9 also matches after rounding to float32."""
    fractions = sentinels[sentinels != np.floor(sentinels)]
    representations = np.concatenate([sentinels, fractions.astype(np.float32)])
    return np.isin(values, representations.astype(values.dtype))


def _find_out_of_range_sentinels(table: Array) -> list[list[float]]:
    """The conventional sentinels that cannot be real values, given each column's other values."""
    non_sentinel_values = np.where(_match_sentinels(table, CONVENTIONAL_SENTINELS), np.nan, table)
    low = np.fmin.reduce(non_sentinel_values, axis=0, initial=0).astype(float)
    high = np.fmax.reduce(non_sentinel_values, axis=0, initial=0).astype(float)
    limits = low - MIN_SENTINEL_DISTANCE * (high - low)
    limits = np.where(low < 0, limits, np.maximum(limits, MAX_SENTINEL_OF_NON_NEGATIVE_COLUMN))
    return [CONVENTIONAL_SENTINELS[limit >= CONVENTIONAL_SENTINELS].tolist() for limit in limits]
