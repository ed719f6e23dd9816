"""Named parameters, stored as an immutable snapshot so that packed copies are never stale."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastlstm._core.checks import array_checks
from fastlstm._core.checks.array_checks import Array

# Prevents lost updates between concurrent assignments. It is unlocked in a forked child.
_assignment_lock = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(
        before=_assignment_lock.acquire,
        after_in_parent=_assignment_lock.release,
        after_in_child=_assignment_lock.release,
    )


# The native object that is bound to a snapshot's arrays, or None for a layer without one.
# A type parameter list cannot declare covariance, and `snapshot` would make it invariant.
Engine = TypeVar("Engine", covariant=True)


@dataclass(frozen=True, slots=True, eq=False)
class Snapshot(Generic[Engine]):  # noqa: UP046
    arrays: dict[str, Array]  # Never exposed to users, and never modified
    engine: Engine


class Parameters(Mapping[str, Array], Generic[Engine]):  # noqa: UP046
    """Maps names to read-only copies. Assigning to a name replaces that parameter."""

    def __init__(
        self, arrays: dict[str, Array], bind: Callable[[dict[str, Array]], Engine]
    ) -> None:
        self._bind = bind
        self.snapshot = Snapshot(arrays, bind(arrays))

    def __getitem__(self, name: str) -> Array:
        copy = self._get_array(name).copy()
        copy.flags.writeable = False
        return copy

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        self.update({name: value})

    def __contains__(self, name: object) -> bool:
        return name in self.snapshot.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self.snapshot.arrays)

    def __len__(self) -> int:
        return len(self.snapshot.arrays)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping) or self.keys() != other.keys():
            return False
        return all(np.array_equal(self[name], other[name]) for name in self)

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (list(self.items()),)

    def __repr__(self) -> str:
        shapes = (f"{name}: {array.shape}" for name, array in self.snapshot.arrays.items())
        return f"Parameters({', '.join(shapes)})"

    def update(self, values: Mapping[str, ArrayLike]) -> None:
        """Replaces several parameters atomically: an error leaves all of them unchanged."""
        values = dict(values)
        current_arrays = {name: self._get_array(name) for name in values}
        new_arrays = {
            name: copy_validated(name, values[name], array.shape, array.dtype)
            for name, array in current_arrays.items()
        }
        self.set_unchecked(new_arrays)

    def set_unchecked(self, arrays: dict[str, Array]) -> None:
        """Like `update`, but takes ownership of contiguous arrays with valid shapes and dtypes."""
        with _assignment_lock:
            merged = self.snapshot.arrays | arrays
            self.snapshot = Snapshot(merged, self._bind(merged))

    def _get_array(self, name: str) -> Array:
        if name not in self:
            raise KeyError(f"Parameter name is {name!r:.60}, expected one of {', '.join(self)}.")
        return self.snapshot.arrays[name]


def copy_validated(name: str, value: object, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    array = array_checks.as_real_array(name, value)
    array_checks.check_shape(name, array, shape, "")
    return np.array(array, dtype, order="C")
