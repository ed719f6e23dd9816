"""The attributes that describe a module, and their conversion to a Config."""

from dataclasses import fields
from types import FunctionType

from torch import Tensor, nn

from fastlstm._core.checks import scalar_checks
from fastlstm._core.config import OPTIONS, Config
from fastlstm.torch import _originals
from fastlstm.torch._layer_spec import TORCH_CELL_FIELDS, TORCH_LAYER_FIELDS

SIZE_FIELDS = ("input_size", "hidden_size", "proj_size")
RATE_AND_CLIP_OPTIONS = tuple(
    field.name
    for field in fields(Config)
    if field.type in (float, float | None) and field.name not in TORCH_LAYER_FIELDS
)

# The class determines `cell`, the weights determine `dtype`, and only Keras sets `gate_masks`.
_NON_OPTION_FIELDS = ("cell", "dtype", "gate_masks")
_SEQUENCE_ONLY_FIELDS = (
    "num_layers",
    "batch_first",
    "dropout",
    "bidirectional",
    "reverse",
    "recurrent_dropout",
)

_NONLINEARITIES = ("tanh", "relu", "sigmoid")
_ACTIVATIONS_BY_MODE = {"RNN_TANH": "tanh", "RNN_RELU": "relu"}


def _list_option_names(torch_class: type[nn.Module]) -> tuple[str, ...]:
    """Returns the fields of Config that apply to `torch_class`, and that it lacks."""
    cell = _originals.CELL_TYPES[torch_class]
    is_layer = issubclass(torch_class, nn.RNNBase)
    excluded = TORCH_LAYER_FIELDS if is_layer else TORCH_CELL_FIELDS + _SEQUENCE_ONLY_FIELDS
    return tuple(
        field.name
        for field in fields(Config)
        if field.name not in excluded + _NON_OPTION_FIELDS and cell in OPTIONS[field.name].cells
    )


OPTION_NAMES = {
    torch_class: _list_option_names(torch_class) for torch_class in _originals.CELL_TYPES
}
ALL_OPTION_NAMES = frozenset(name for names in OPTION_NAMES.values() for name in names)


def get_torch_fields(module: nn.Module) -> tuple[str, ...]:
    return TORCH_LAYER_FIELDS if isinstance(module, nn.RNNBase) else TORCH_CELL_FIELDS


def make_config(module: nn.Module, **overrides: object) -> Config:
    """Returns the Config of a module of fastlstm or of torch.nn, with `overrides` applied."""
    arguments = {name: getattr(module, name) for name in get_torch_fields(module)}
    arguments |= vars(module).get("_fastlstm_options", {}) | overrides
    cell = _originals.CELL_TYPES[_originals.get_torch_class(module)]
    if cell == "RNN" and "activations" not in arguments:
        # torch.nn.RNN reads `mode`, and torch.nn.RNNCell reads `nonlinearity`.
        name = "mode" if isinstance(module, nn.RNNBase) else "nonlinearity"
        arguments["activations"] = parse_rnn_activation(name, getattr(module, name))
    if arguments.get("activations") is None:
        arguments["activations"] = ()
    return Config(cell, **arguments)


def parse_rnn_activation(attribute_name: str, value: object) -> str:
    """Returns the name of the activation for an RNN's `mode` or `nonlinearity`."""
    if attribute_name == "mode":
        modes = list(_ACTIVATIONS_BY_MODE)
        return _ACTIVATIONS_BY_MODE[scalar_checks.validate_choice(attribute_name, value, modes)]
    return scalar_checks.validate_choice(attribute_name, value, _NONLINEARITIES)


def resolve_rnn_activations(nonlinearity: str, activations: object) -> object:
    """Returns the option `activations`, which either argument of an RNN's constructor can set."""
    if activations is None:
        return parse_rnn_activation("nonlinearity", nonlinearity)
    if nonlinearity != "tanh":
        raise ValueError(
            f"nonlinearity={nonlinearity!r:.60} and activations={activations!r:.60} are mutually "
            "exclusive, expected only one."
        )
    return activations


def has_regular_attribute(module: nn.Module, name: str) -> bool:
    """Whether `name` is an attribute of the module or its class, as opposed to an option."""
    namespaces = (vars(module), module._parameters, module._buffers, module._modules)
    return any(name in namespace for namespace in namespaces) or hasattr(type(module), name)


def contains_torch_objects(value: object) -> bool:
    """Whether `value` is or contains a module or a tensor, which no option accepts.

    A scalar tensor is excluded, because it may be intended as a rate.
    """
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(contains_torch_objects(item) for item in value)
    is_nonscalar_tensor = isinstance(value, Tensor) and value.dim() > 0
    return is_nonscalar_tensor or isinstance(value, nn.Module | nn.Parameter)


def find_assigning_subclass(module: nn.Module, name: str) -> type | None:
    """Returns a user-defined class of `module` with a method that may assign `self.<name>`."""
    for module_class in type(module).__mro__:
        if module_class.__module__.partition(".")[0] in ("fastlstm", "torch", "typing"):
            continue
        members = vars(module_class)
        if name in members.get("__static_attributes__", ()):
            return module_class
        if any(map(_calls_setattr, members.values())):
            return module_class
    return None


def _calls_setattr(member: object) -> bool:
    """`__static_attributes__` omits the names that a method assigns through `setattr`."""
    return isinstance(member, FunctionType) and "setattr" in member.__code__.co_names
