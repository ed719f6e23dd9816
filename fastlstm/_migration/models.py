"""Upgrades the models of format versions 1 and 2, without changing their predictions.

A record, such as a Scaling, is {"type": name, "fields": {...}} here.
"""

import numpy as np

from fastlstm._core.saving.pickled_state import PickledState
from fastlstm._migration.files import FIELDS_IN_VERSION_1
from fastlstm._migration.forecaster import upgrade_forecaster


class _TupleRecord(dict[str, object]):
    """Converts a named tuple in a pickle of version 1 to a record."""

    def __new__(cls, *values: object) -> PickledState:  # type: ignore[misc]
        names = FIELDS_IN_VERSION_1[cls.__name__].split()
        return {"type": cls.__name__, "fields": dict(zip(names, values, strict=True))}


class Scaling(_TupleRecord): ...


class Framing(_TupleRecord): ...


def upgrade_state(model_type: type, state: PickledState) -> PickledState:
    type_names = {base.__name__ for base in model_type.__mro__}
    state = dict(state)
    state.setdefault("precision", None)
    for value in state.values():
        _upgrade_scalings(value)
    if "Forecaster" in type_names:
        upgrade_forecaster(state)
    elif "Tagger" in type_names:
        _upgrade_tagger(state)
    elif type_names & {"SequenceClassifier", "SequenceRegressor"}:
        _upgrade_sequence_model(state)
    return state


def _upgrade_scalings(value: object) -> None:
    if not isinstance(value, dict):
        return
    if value.get("type") == "Framing":
        _upgrade_scalings(value["fields"]["scaling"])
    if value.get("type") == "Scaling" and "has_gaps" in (fields := value["fields"]):
        fields["has_missing_values"] = fields.pop("has_gaps")
        # Version 1 clipped no input.
        fields.setdefault("bounds", np.outer([-np.inf, np.inf], np.ones(len(fields["mean"]))))


def _upgrade_tagger(state: PickledState) -> None:
    if "words_" not in state:  # Unfitted, or current
        return
    state["vocabulary_"] = state.pop("words_")
    state["word_shapes_"] = state.pop("forms_")
    transitions = state.pop("may_follow_", None)  # Version 1 had no constraints.
    if transitions is not None:  # In version 2, every tag could end a sentence.
        transitions = np.pad(transitions, [(0, 0), (0, 1)], constant_values=True)
    state["allowed_transitions_"] = transitions


def _upgrade_sequence_model(state: PickledState) -> None:
    state.setdefault("missing_values", None)
    if "network_" not in state or "missing_values_" in state:  # Unfitted, or current
        return
    state.setdefault("patching_", {"type": "Patching", "fields": {}})
    state["missing_values_"] = [[] for _ in state["scaling_"]["fields"]["mean"]]
    state["compression_"] = None
    state["strips_padding_"] = False
    state["fitted_on_padding_"] = False
    if "target_scaling_" in state:
        output_count = len(state["target_scaling_"]["fields"]["mean"])
        state["target_missing_values_"] = [[] for _ in range(output_count)]
        state["shrinkage_factors_"] = np.ones(output_count)
