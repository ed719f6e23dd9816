"""Upgrades the pickled states of `nn` objects and of imported Keras layers."""

from types import SimpleNamespace

from fastlstm._core.saving.pickled_state import PickledState


def upgrade_sequential_state(state: PickledState) -> PickledState:
    if "_layers" not in state:
        return state
    attributes = dict(state)
    layers = attributes.pop("_layers")
    batch_first = attributes.pop("_batch_first")
    del attributes["_recurrent"]
    return {"layers": layers, "batch_first": batch_first, "attributes": attributes}


def upgrade_optimizer_state(state: PickledState) -> PickledState:
    if "_model" not in state:
        return state
    attributes = dict(state)
    model = attributes.pop("_model")
    averages = {}
    for name, velocity in attributes.pop("_velocities", {}).items():
        averages[name] = {"velocity": velocity}
    for name, (steps, mean, square) in attributes.pop("_moments", {}).items():
        averages[name] = {"steps": steps, "mean": mean, "square": square}
    return {"model": model, "averages": averages, "attributes": attributes}


def upgrade_keras_state(state: PickledState) -> PickledState:
    if not isinstance(state["habits"], SimpleNamespace):
        return state
    attributes = dict(state)
    layer = attributes.pop("layer")
    options = attributes.pop("habits")
    return {"layer": layer, "habits": vars(options), "attributes": attributes}
