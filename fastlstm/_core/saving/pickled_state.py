"""The return type of `__getstate__`."""

from typing import Any

type PickledState = dict[str, Any]  # The type of each value depends on its key.
