"""Validates scalar arguments, and converts them to built-in Python types."""

import math
import operator
import os
from collections.abc import Sequence
from numbers import Real
from typing import SupportsIndex, cast

import numpy as np
from numpy.typing import DTypeLike


def validate_integer(name: str, value: object, low: int, high: int) -> int:
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(cast("SupportsIndex", value))
    except TypeError:
        raise TypeError(f"{name} is {value!r:.60}, expected an integer.") from None
    if not low <= number <= high:
        raise ValueError(f"{name} is {number}, expected an integer from {low} to {high}.")
    return number


def validate_layer_index(value: object, layer_count: int) -> int:
    """Returns the non-negative index. A negative `value` counts from the last layer."""
    return validate_integer("layer", value, -layer_count, layer_count - 1) % layer_count


def validate_real(
    name: str, value: object, low: float = -math.inf, high: float = math.inf
) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r:.60}, expected a number.")
    number = math.inf if isinstance(value, int) and abs(value) > 1e308 else float(value)
    if not (math.isfinite(number) and low <= number <= high):
        low_text = f" from {low:g}" if math.isfinite(low) else ""
        high_text = f" to {high:g}" if math.isfinite(high) else ""
        raise ValueError(f"{name} is {value!r:.60}, expected a finite number{low_text}{high_text}.")
    return number


def validate_positive(name: str, value: object) -> float:
    number = validate_real(name, value)
    if number <= 0:
        raise ValueError(f"{name} is {value!r:.60}, expected a positive number.")
    return number


def validate_bool(name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r:.60}, expected True or False.")
    return bool(value)


def validate_choice[Choice](name: str, value: object, choices: Sequence[Choice]) -> Choice:
    if isinstance(value, str | None):
        for choice in choices:
            if choice == value:
                return choice
    raise ValueError(f"{name} is {value!r:.60}, expected one of {', '.join(map(repr, choices))}.")


def validate_seed(value: object) -> int | None:
    return None if value is None else validate_integer("seed", value, 0, 2**64 - 1)


def resolve_seed(value: object) -> int:
    """Returns the validated seed, or a random one for None."""
    seed = validate_seed(value)
    return int.from_bytes(os.urandom(8), "little") if seed is None else seed


def validate_float_dtype(value: object) -> str:
    """Returns "float32" or "float64". None means float32."""
    try:
        name = "float32" if value is None else np.dtype(cast("DTypeLike", value)).name
    except TypeError, ValueError, SyntaxError:
        raise TypeError(f"dtype is {value!r:.60}, expected NumPy's float32 or float64.") from None
    if name not in ("float32", "float64"):
        raise ValueError(f"dtype is {name}, expected float32 or float64.")
    return name
