"""Serializes objects to a JSON description and named tensors, for files and pickles."""

import os
from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any, ClassVar

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.json_type import JsonObject
from fastlstm._core.saving import file_format
from fastlstm._core.saving.pickled_state import PickledState

# The allowlist of classes that a file can name, with their modules
KINDS = {
    **dict.fromkeys(["LSTM", "GRU", "RNN", "Quantized"], "fastlstm"),
    "KerasRecurrent": "fastlstm.interop",
    **dict.fromkeys(["Sequential", "Last", "Pooled", "Linear", "Embedding"], "fastlstm.nn"),
    **dict.fromkeys(["Activation", "Dropout", "Masking"], "fastlstm.nn"),
    **dict.fromkeys(["SequenceClassifier", "SequenceRegressor", "Forecaster"], "fastlstm.models"),
    **dict.fromkeys(["Tagger", "LanguageModel"], "fastlstm.models"),
}


class Saveable(ABC):
    """An object that `save` can write and `load` can read."""

    @abstractmethod
    def _serialize_state(self) -> tuple[JsonObject, dict[str, Array]]:
        """Returns the two arguments of `_deserialize_state`. The tensors may be uncopied."""

    @abstractmethod
    def _deserialize_state(self, arguments: JsonObject, tensors: dict[str, Array]) -> None:
        """Replaces `__init__`. It must validate both arguments, since files are untrusted."""

    def save(self, path: file_format.Path) -> None:
        """Atomically writes one safetensors file, which `fastlstm.load` reads."""
        file_format.write(path, *serialize(self))


class PickledAsSaved(Saveable):
    """Pickles as its saved form, plus any attributes that a user or a subclass added."""

    # The attributes that `_deserialize_state` sets, which are excluded from a pickle
    _derived_attributes: ClassVar[tuple[str, ...]]

    def __getstate__(self) -> PickledState:
        arguments, tensors = self._serialize_state()
        copies = {name: array.copy() for name, array in tensors.items()}
        return {
            "arguments": arguments,
            "tensors": copies,
            "attributes": self._get_extra_attributes(),
        }

    def __setstate__(self, state: PickledState) -> None:
        self._deserialize_state(state["arguments"], state["tensors"])
        vars(self).update(state["attributes"])

    def _get_extra_attributes(self) -> dict[str, object]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in self._derived_attributes
        }


def serialize(model: object) -> tuple[JsonObject, dict[str, Array]]:
    """Returns the arguments of `deserialize`. A user's subclass is serialized as its base class."""
    base_names = (
        base.__name__ for base in type(model).__mro__ if base.__module__.split(".")[0] == "fastlstm"
    )
    kind = next((name for name in base_names if name in KINDS), None)
    if kind is None or not isinstance(model, Saveable):
        raise TypeError(
            f"model is a {type(model).__name__}, which cannot be saved, expected one of "
            f"{', '.join(KINDS)}."
        )
    arguments, tensors = model._serialize_state()
    return {"kind": kind, "arguments": arguments}, tensors


def deserialize(description: JsonObject, tensors: dict[str, Array]) -> Any:
    """Returns an instance of the class in KINDS that `description` names."""
    kind = description["kind"]
    if kind not in KINDS:
        raise ValueError(f"model kind is {kind!r:.60}, expected one of {', '.join(KINDS)}.")
    cls = getattr(import_module(KINDS[kind]), kind)
    model = cls.__new__(cls)
    model._deserialize_state(description["arguments"], tensors)
    return model


def load(path: file_format.Path) -> Any:
    """Returns the layer or model that `save` wrote. It never executes code from the file."""
    name = os.fspath(path)
    try:
        return deserialize(*file_format.read(path))
    except ValueError as error:
        raise ValueError(f"Cannot load {name!r}: {error}") from error
    except (TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"Cannot load {name!r}: the model metadata or tensors are corrupt ({error!r})."
        ) from error
