"""Converts tensors that have PyTorch's parameter names to layers."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.recorded_options import BATCH_FIRST_KEY, OPTIONS_KEY
from fastlstm._core.config import Config
from fastlstm._core.layers.recurrent import Recurrent
from fastlstm.interop._assumptions import (
    Assumptions,
    LayerOverrides,
    convert_named_layers,
    validate_assume,
)
from fastlstm.interop._weights import as_weight_array, infer_cell_type, make_layer

# Also matches the keys of weight norm, pruning and weight dropout, so that those layers raise.
_RECURRENT_KEY_PATTERN = re.compile(
    r"(?:^|(?<=\.))(?:parametrizations\.)?weight_[ih]h(?:_l\d|$|_|\.)"
)
_METADATA_KEYS = (OPTIONS_KEY, BATCH_FIRST_KEY)

# The names, shapes and dtypes of the tensors determine these fields of Config.
_INFERRED_FIELDS = {
    *("cell", "input_size", "hidden_size", "num_layers", "bias", "bidirectional", "proj_size"),
    *("peephole", "layer_norm", "dtype"),
}
# These select kernels. They are not part of the model, and keep their defaults.
_EXECUTION_FIELDS = {"precision", "gate_masks"}
# The other fields come from `assume` or from the state dict's `_metadata`.
_OVERRIDABLE_FIELDS = tuple(
    field.name for field in fields(Config) if field.name not in _INFERRED_FIELDS | _EXECUTION_FIELDS
)


def from_state_dict(
    state_dict: Mapping[str, object],
    prefix: str = "",
    assume: Assumptions = None,
    **overrides: object,
) -> Recurrent:
    """Converts the parameters of a PyTorch LSTM, GRU or RNN, or of a cell, to a layer.

    The sizes, depth, directions and cell type are inferred from the names and shapes.

    Args:
        state_dict: Tensors or arrays by name. Every name that starts with `prefix` must be used.
        prefix: The layer's path in a larger model, such as "encoder.lstm". Optional if the model
            has only one recurrent layer.
        assume: The options that a state dict does not store: "nonlinearity", which an RNN
            requires, "batch_first" (False, unless a `fastlstm.torch` module recorded it), and any
            cell options that are not recorded. A value here overrides a recorded one.
        overrides: Entries of `assume` as keyword arguments, such as `batch_first=True`.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict is a {type(state_dict).__name__}, expected a mapping.")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix is {prefix!r:.60}, expected a string.")
    keys_by_name = {str(key): key for key in state_dict}
    prefix = _resolve_prefix(prefix, keys_by_name)
    entries = {
        name.removeprefix(prefix): state_dict[key]
        for name, key in keys_by_name.items()
        if name.startswith(prefix)
    }
    metadata = flatten_metadata(getattr(state_dict, "_metadata", {}))
    entries |= {key: metadata[prefix + key] for key in _METADATA_KEYS if prefix + key in metadata}
    name = _get_layer_name(prefix)
    assume = dict(**validate_assume(assume), **overrides)
    return convert_named_layers([(name, entries)], _convert_layer, assume)[name]


def convert_layers(
    keys: Iterable[str], read_entry: Callable[[str], object], assume: Assumptions
) -> dict[str, Recurrent]:
    """Converts all recurrent layers of a model. Calls `read_entry` only for their keys."""
    keys = list(keys)
    keys_by_prefix: dict[str, list[str]] = {prefix: [] for prefix in _find_layer_prefixes(keys)}
    if not keys_by_prefix:
        raise ValueError(
            f"The state dict's keys start with {keys[:5]!r:.300}, expected at least 1 PyTorch name "
            "of a recurrent weight, such as weight_ih_l0. For TensorFlow 1's kernel and bias, use "
            "from_tf1."
        )
    for key in keys:
        module_prefix, separator, _ = key.partition("parametrizations.")
        if not separator:
            module_prefix = key[: key.rfind(".") + 1]
        if module_prefix in keys_by_prefix:
            keys_by_prefix[module_prefix].append(key)

    def read_layer(prefix: str, overrides: LayerOverrides) -> Recurrent:
        entries = {key.removeprefix(prefix): read_entry(key) for key in keys_by_prefix[prefix]}
        return _convert_layer(entries, overrides)

    named_prefixes = ((_get_layer_name(prefix), prefix) for prefix in keys_by_prefix)
    return convert_named_layers(named_prefixes, read_layer, assume, allow_skip=True)


def has_layers(keys: Iterable[str]) -> bool:
    return bool(_find_layer_prefixes(keys))


def flatten_metadata(metadata: Mapping[str, object]) -> dict[str, object]:
    """Returns the entries of `fastlstm.torch` in a state dict's `_metadata`, by dotted path."""
    return {
        f"{module_path}.{key}" if module_path else key: module_metadata[key]
        for module_path, module_metadata in metadata.items()
        for key in _METADATA_KEYS
        if isinstance(module_metadata, Mapping) and key in module_metadata
    }


def _find_layer_prefixes(keys: Iterable[str]) -> list[str]:
    """Returns the distinct prefixes of recurrent weights, in order and with any trailing dot."""
    matches = filter(None, map(_RECURRENT_KEY_PATTERN.search, keys))
    return list(dict.fromkeys(match.string[: match.start()] for match in matches))


def _resolve_prefix(prefix: str, keys: Iterable[str]) -> str:
    """Returns `prefix` with a trailing dot, or the only layer's prefix if `prefix` is empty."""
    layer_prefixes = _find_layer_prefixes(keys)
    if prefix:
        prefix = prefix.removesuffix(".") + "."
    elif len(layer_prefixes) == 1:
        prefix = layer_prefixes[0]
    if prefix not in layer_prefixes:
        module_paths = [layer_prefix.removesuffix(".") for layer_prefix in layer_prefixes]
        raise ValueError(
            f"state_dict has no key {prefix:.200}weight_ih_l0 or {prefix:.200}weight_ih: prefix is "
            f"{prefix.removesuffix('.')!r:.200}, expected one of the recurrent layers' prefixes "
            f"{module_paths!r:.1000}."
        )
    return prefix


def _get_layer_name(prefix: str) -> str:
    return prefix.removesuffix(".") or "layer"


def _convert_layer(entries: Mapping[str, object], overrides: LayerOverrides) -> Recurrent:
    """`entries` has one module's tensors and metadata, without its prefix."""
    tensors = _convert_tensors(entries)
    input_size = as_weight_array("weight_ih_l0", tensors["weight_ih_l0"], 2).shape[1]
    row_count, hidden_size = as_weight_array("weight_hh_l0", tensors["weight_hh_l0"], 2).shape
    options = _get_recorded_options(entries) | overrides.get_optional(_OVERRIDABLE_FIELDS)
    if "weight_hr_l0" in tensors:
        projection = as_weight_array("weight_hr", tensors["weight_hr_l0"], 2)
        options["proj_size"], hidden_size = projection.shape
    if "weight_ch_l0" in tensors:
        options["peephole"] = "full" if tensors["weight_ch_l0"].ndim == 2 else "diagonal"

    # An LSTM without some gates has the row count of a GRU or an RNN.
    omits_gates = options.get("coupled") or options.get("gates", Config.gates) != Config.gates
    cell = "LSTM" if omits_gates else infer_cell_type(row_count, hidden_size)
    if cell == "RNN":
        options |= _resolve_nonlinearity(overrides, is_required="activations" not in options)

    layer_count = 1
    while f"weight_ih_l{layer_count}" in tensors:
        layer_count += 1
    return make_layer(
        cell,
        tensors,
        input_size=input_size,
        hidden_size=hidden_size,
        num_layers=layer_count,
        bias="bias_ih_l0" in tensors,
        bidirectional="weight_ih_l0_reverse" in tensors,
        layer_norm="gain_ih_l0" in tensors,
        **options,
    )


def _convert_tensors(entries: Mapping[str, object]) -> dict[str, Array]:
    suffix = "_l0" if "weight_ih" in entries else ""  # A cell's parameters become those of layer 0.
    tensors = {
        name + suffix: as_weight_array(name, value)
        for name, value in entries.items()
        if name not in _METADATA_KEYS
    }
    if not tensors.keys() >= {"weight_ih_l0", "weight_hh_l0"}:
        raise ValueError(
            f"The keys are {list(entries)!r:.300}, expected weight_ih and weight_hh. If weight "
            "norm or pruning computes them, remove that in PyTorch first."
        )
    return tensors


def _get_recorded_options(entries: Mapping[str, object]) -> dict[str, object]:
    recorded = entries.get(OPTIONS_KEY, {})
    if not isinstance(recorded, Mapping):
        raise ValueError(f"{OPTIONS_KEY} in _metadata is {recorded!r:.60}, expected a dict.")
    options = {name: recorded[name] for name in _OVERRIDABLE_FIELDS if name in recorded}
    options["batch_first"] = entries.get(BATCH_FIRST_KEY, False)
    return options


def _resolve_nonlinearity(overrides: LayerOverrides, *, is_required: bool) -> dict[str, object]:
    """Returns an RNN's `activations` option, if `assume` specifies it as "nonlinearity"."""
    if overrides.get_optional(["activations"]):
        return {}
    if is_required:
        values = overrides.get_required({"nonlinearity": "tanh"})
    else:
        values = overrides.get_optional(["nonlinearity"])
    return {"activations": [values["nonlinearity"]]} if values else {}
