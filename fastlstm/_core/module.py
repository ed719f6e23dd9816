"""The base class of objects with parameters: `params` and state dicts."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

from numpy.typing import ArrayLike

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.parameters import Parameters, copy_validated
from fastlstm._core.saving.saveable import PickledAsSaved


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(PickledAsSaved):
    """A set of named parameters."""

    _params: Parameters[object]
    _derived_attributes: ClassVar[tuple[str, ...]] = ("_params",)

    @property
    def params(self) -> Parameters[object]:
        """The parameters by name, as read-only copies. `params[name] = value` replaces one."""
        return self._params

    def state_dict(self) -> dict[str, Array]:
        """Returns copies of all parameters, with PyTorch's names and shapes."""
        return {name: array.copy() for name, array in self._params.snapshot.arrays.items()}

    def load_state_dict(self, state_dict: Mapping[str, ArrayLike], strict: bool = True) -> Mismatch:
        """Replaces the parameters atomically: an error leaves all of them unchanged.

        Missing or unexpected keys raise ValueError. With `strict=False` they are returned instead.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict is a {type(state_dict).__name__}, expected a mapping.")
        mismatch = compare_names(self._params, state_dict, strict)
        self._params.update({name: state_dict[name] for name in self._params if name in state_dict})
        return mismatch

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self).get("_params", ()):
            raise AttributeError(f"{name} is a parameter. Assign it as params[{name!r}].")
        super().__setattr__(name, value)


def compare_names(
    expected: Iterable[str],
    actual: Iterable[str],
    strict: bool = True,
    argument_name: str = "state_dict",
) -> Mismatch:
    """`argument_name` names the mapping with the keys `actual` in the error message."""
    expected = dict.fromkeys(expected)
    actual = dict.fromkeys(actual)
    mismatch = Mismatch(
        missing_keys=[name for name in expected if name not in actual],
        unexpected_keys=[name for name in actual if name not in expected],
    )
    if strict and any(mismatch):
        raise ValueError(
            f"The names in {argument_name} do not match. Missing: {mismatch.missing_keys}. "
            f"Unexpected: {mismatch.unexpected_keys}."
        )
    return mismatch


def validate_tensors(
    tensors: Mapping[str, object], shapes: Mapping[str, tuple[int, ...]], dtype: str
) -> dict[str, Array]:
    compare_names(shapes, tensors)
    return {
        name: copy_validated(name, tensors[name], shape, dtype) for name, shape in shapes.items()
    }
