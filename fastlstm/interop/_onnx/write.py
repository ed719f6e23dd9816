"""`to_onnx`, and its checks that ONNX can express a layer."""

from dataclasses import fields
from typing import TYPE_CHECKING

from fastlstm._core.checks import scalar_checks
from fastlstm._core.config import Config
from fastlstm._core.layers.quantized import Quantized
from fastlstm._core.layers.recurrent import Recurrent
from fastlstm._core.saving.writing import Path, write_file
from fastlstm.interop._keras.recurrent import KerasRecurrent
from fastlstm.interop._onnx.model_builder import ModelBuilder

if TYPE_CHECKING:
    import onnx

# The fields of Config that the model expresses, or that inference in `dtype` does not depend on.
# Every other field must have its default value.
_SUPPORTED_FIELDS = {
    *("cell", "input_size", "hidden_size", "num_layers", "bias", "batch_first", "dtype"),
    *("bidirectional", "reverse", "reset_after", "coupled", "gate_clip", "activations"),
    *("dropout", "recurrent_dropout", "gate_masks", "precision"),
}

# Hints for a `layer` of the wrong type, by the package of its class or of a base class.
# The first match applies.
_TYPE_ERROR_HINTS = {
    "keras.": " Convert it with from_keras first.",
    "torch.": " Convert it with from_torch first.",
    "fastlstm.nn.": " Pass one recurrent layer of the model.",
}


def to_onnx(
    layer: Recurrent | KerasRecurrent,
    path: Path | None = None,
    *,
    state: bool = False,
    lengths: bool = False,
) -> "onnx.ModelProto":  # noqa: UP037 (inspect.signature evaluates it without onnx.)
    """Exports the layer as an ONNX model with dynamic sequence length and batch size.

    The input is "x", and the outputs are "y", "h" and for an LSTM "c", all in the layer's shapes.

    Args:
        layer: An LSTM, GRU or RNN. An option that ONNX cannot express raises ValueError, as does a
            KerasRecurrent whose `habits` change y.
        path: If given, the model is also written to this file.
        state: Add the inputs "h0" and, for an LSTM, "c0". Without them the initial state is zero.
        lengths: Add the input "lengths", (B,) of int32.
    """
    has_state = scalar_checks.validate_bool("state", state)
    has_lengths = scalar_checks.validate_bool("lengths", lengths)
    if isinstance(layer, KerasRecurrent):
        _check_keras_options(layer, has_lengths)
    recurrent = layer.layer if isinstance(layer, KerasRecurrent) else layer
    if not isinstance(recurrent, Recurrent):
        raise TypeError(
            f"layer is a {type(recurrent).__name__}, expected fastlstm's LSTM, GRU or RNN."
            + _get_type_error_hint(recurrent)
        )
    _check_cell_options(recurrent.config)
    model = ModelBuilder(recurrent, has_state, has_lengths).build_model()
    if path is not None:
        write_file(path, model.SerializeToString())
    return model


def _get_type_error_hint(layer: object) -> str:
    if isinstance(layer, Quantized):
        return " Pass the layer that it was quantized from."
    module_names = [base.__module__ + "." for base in type(layer).__mro__]
    for package, hint in _TYPE_ERROR_HINTS.items():
        if any(name.startswith(package) for name in module_names):
            return hint
    return ""


def _check_keras_options(layer: KerasRecurrent, has_lengths: bool) -> None:
    expected = {"return_sequences": True, "go_backwards": False, "merge_mode": "concat"}
    if has_lengths:
        expected["zero_output_for_mask"] = True
    actual = vars(layer.habits)
    mismatches = [f"{name}={actual[name]!r}" for name in expected if actual[name] != expected[name]]
    if mismatches:
        raise ValueError(
            f"layer has the Keras option {', '.join(mismatches)}, so its y differs from that of "
            f"ONNX's {layer.config.cell}. Expected {expected}."
        )


def _check_cell_options(config: Config) -> None:
    unsupported_options = []
    for field in fields(config):
        value = getattr(config, field.name)
        is_diagonal_peephole = field.name == "peephole" and value == "diagonal"
        if not (field.name in _SUPPORTED_FIELDS or value == field.default or is_diagonal_peephole):
            expected = "None or 'diagonal'" if field.name == "peephole" else repr(field.default)
            unsupported_options.append(f"{field.name}={value!r}, expected {expected}")
    if unsupported_options:
        raise ValueError(
            f"layer has {'; '.join(unsupported_options)}: ONNX's {config.cell} supports no "
            "other value."
        )
