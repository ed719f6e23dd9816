"""Validates and converts the entries of a Keras layer's configuration."""

from collections.abc import Mapping
from typing import Any

from fastlstm._core.activation_names import ActivationLike
from fastlstm._keras_semantics import cells, versions
from fastlstm.interop._assumptions import LayerOverrides

# Settings that do not affect the output, or whose effect is already in the weights.
_IGNORED_SETTINGS = {
    *("name", "trainable", "dtype", "autocast", "seed", "batch_input_shape", "batch_shape"),
    *("input_shape", "input_length", "input_dim", "output_dim", "units", "unit_forget_bias"),
    *("unroll", "implementation", "use_cudnn", "return_state", "enable_caching_device"),
}
_TRAINING_SUFFIXES = ("_initializer", "_regularizer", "_constraint")


def reject_unknown_settings(config: Mapping[str, Any], supported: tuple[str, ...]) -> None:
    unknown_settings = [
        f"{key}={value!r:.60}"
        for key, value in config.items()
        if value not in (None, False)
        and not (key in supported or key in _IGNORED_SETTINGS or key.endswith(_TRAINING_SUFFIXES))
    ]
    if unknown_settings:
        raise ValueError(
            f"The configuration has the unsupported settings {', '.join(unknown_settings):.300}, "
            "expected None or False for each."
        )


def convert_activation(
    name: object, version: str | None, overrides: LayerOverrides, option: str = "activation"
) -> ActivationLike:
    if name == "hard_sigmoid":  # Its slope differs between Keras 2 and 3.
        version = version or str(overrides.get_required({"keras_version": "3"})["keras_version"])
        if not versions.is_keras_3(version):
            return cells.KERAS_2_HARD_SIGMOID
    name = "linear" if name is None else name
    if isinstance(name, str) and name in cells.ACTIVATIONS:
        return cells.ACTIVATIONS[name]
    raise ValueError(f"{option} is {name!r:.120}, expected one of {', '.join(cells.ACTIVATIONS)}.")
