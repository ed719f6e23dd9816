"""A Config in training or evaluation mode, with its native layers and other derived values."""

import json
from dataclasses import replace
from functools import lru_cache

import torch

from fastlstm._core import runtime
from fastlstm._core.config import Config
from fastlstm._core.native import (
    MIN_TOKENS_TO_QUANTIZE,
    NativeLayer,
    NativeWeights,
    select_sublayer_names,
)
from fastlstm.torch._tensors import DTYPE_NAMES

# The fields of Config that torch.nn's cells and layers have as attributes
TORCH_CELL_FIELDS = ("input_size", "hidden_size", "bias")
TORCH_LAYER_FIELDS = (
    *TORCH_CELL_FIELDS,
    "num_layers",
    "batch_first",
    "dropout",
    "bidirectional",
    "proj_size",
)


class LayerSpec:
    """Describes a layer or a cell to the router. It is immutable, and equal modules share it.

    The constructor precomputes every attribute, because Dynamo cannot trace into the extension.
    """

    def __init__(self, serialized: str) -> None:
        self.serialized = serialized  # JSON. Exported programs store it as the argument `spec`.
        arguments = json.loads(serialized)
        self.training: bool = arguments.pop("training")
        config = Config(**arguments)
        self.config = config
        self.uses_random_masks = self.training and config.is_random
        self.native_layers = {
            dtype: NativeLayer(replace_dtype(config, name)) for dtype, name in DTYPE_NAMES.items()
        }
        self.packed_weights: NativeWeights | None = None  # Set only for quantized modules
        self.weight_shapes = self.native_layers[torch.float32].get_parameter_shapes()
        self.weight_names = tuple(self.weight_shapes)
        self.first_weight_shape = self.weight_shapes[self.weight_names[0]]
        self.sublayer_weight_names = tuple(select_sublayer_names("_l0", self.weight_names))
        self.sublayer_count = config.num_layers * config.directions
        self.state_widths = tuple(config.state_widths.values())
        self.aten_operator_name = _get_aten_operator_name(config)
        self.tape_sizes = {
            dtype: layer.get_tape_size(training=self.uses_random_masks)
            for dtype, layer in self.native_layers.items()
        }
        self.min_numel_to_quantize = MIN_TOKENS_TO_QUANTIZE * config.input_size  # Of x
        # The spec that autocast selects, or None if the precision is fixed
        self.int16_spec: LayerSpec | None = None
        if not config.precision:
            int16_config = replace(config, dtype="float32", precision="int16")
            self.int16_spec = get_layer_spec(int16_config, self.training)

    def __reduce__(self) -> tuple[object, ...]:
        return parse_layer_spec, (self.serialized,)

    def attach_packed_weights(self, weights: NativeWeights) -> LayerSpec:
        """Returns a copy whose calls use `weights` instead of weight tensors."""
        spec = object.__new__(LayerSpec)
        vars(spec).update(vars(self), packed_weights=weights, int16_spec=None)
        return spec


def get_layer_spec(config: Config, training: bool) -> LayerSpec:
    arguments = {"cell": config.cell, **config.get_arguments(), "training": training}
    return parse_layer_spec(json.dumps(arguments))


def get_time_major_spec(config: Config, training: bool = False) -> LayerSpec:
    """Returns the spec of a module, for which the Layout of each call implements `batch_first`."""
    return get_layer_spec(replace(config, batch_first=False), training)


def parse_layer_spec(serialized: str) -> LayerSpec:
    return _get_cached_spec(serialized, runtime.isa)


@lru_cache(maxsize=256)
def _get_cached_spec(serialized: str, isa: str) -> LayerSpec:
    """`isa` is only part of the cache key."""
    return LayerSpec(serialized)


def replace_dtype(config: Config, dtype: str) -> Config:
    """A module keeps its `precision` in any dtype, but Config accepts it only for float32."""
    return replace(config, dtype=dtype, precision=config.precision if dtype == "float32" else None)


def extract_options(config: Config, torch_fields: tuple[str, ...]) -> dict[str, object]:
    """Returns the non-default settings that a torch.nn module with `torch_fields` lacks."""
    options: dict[str, object] = {
        name: value for name, value in config.get_arguments().items() if name not in torch_fields
    }
    if config.cell == "RNN" and options.get("activations") == ["relu"]:
        del options["activations"]
    return options


def select_cell_options(options: dict[str, object]) -> dict[str, object]:
    """Returns the options that change the equations. Only the engine applies `precision`."""
    return {name: value for name, value in options.items() if name != "precision"}


def _get_aten_operator_name(config: Config) -> str | None:
    """Returns None if no ATen operator implements `config`."""
    if select_cell_options(extract_options(config, TORCH_LAYER_FIELDS)):
        return None
    return f"rnn_{config.activations[0].name}" if config.cell == "RNN" else config.cell.lower()
