"""Modules for inference only, whose weights are quantized and packed once."""

from dataclasses import replace
from functools import cache
from typing import Literal, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from fastlstm._core.checks import scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.config import Config
from fastlstm._core.layers import quantized
from fastlstm._core.saving.pickled_state import PickledState
from fastlstm.torch._arguments import FinalState, TensorState, get_final_state
from fastlstm.torch._functional import run_quantized
from fastlstm.torch._layer_spec import LayerSpec, get_time_major_spec
from fastlstm.torch._layouts import ONE_STEP
from fastlstm.torch._modules import convert, mixins
from fastlstm.torch._modules.base import Accelerated, StateDict
from fastlstm.torch._modules.mixins import LayerResult
from fastlstm.torch._modules.options import make_config
from fastlstm.torch._modules.weights import (
    get_attribute_name,
    get_module_weights,
    make_shape_mismatch_error,
)

# The key suffix of integer tensors in a state dict, so that no float module loads them as weights
_INTEGER_SUFFIX = ".integers"
# These map each key suffix in a state dict to the suffix of that tensor in `quantized.Quantized`.
_QUANTIZED_SUFFIXES = {_INTEGER_SUFFIX: "", ".step": ".step", ".balance": ".balance"}
_FLOAT_SUFFIXES = {"": ""}
_SKIPPED_HINT = "Quantize a model whose recurrent modules exist, and use torch.nn's forward."


def quantize[Model: nn.Module](model: Model, precision: Literal["int16", "int8"]) -> Model:
    """Quantize the weights of each recurrent layer and cell in `model` in place, and return it.

    The modules become faster and smaller, and support only inference on the CPU with float32 input.
    They have no parameters afterwards, but their state dicts hold the quantized weights.
    """
    scalar_checks.validate_choice("precision", precision, ["int16", "int8"])
    modules = [module for module in convert.list_modules(model) if _is_quantizable(module)]
    # Validates all modules before modifying any.
    layers = [_make_quantized_layer(module, precision) for module in modules]
    convert.warn_skipped_modules("quantize", model, modules, _SKIPPED_HINT)
    for module, layer in zip(modules, layers, strict=True):
        if not isinstance(module, Quantized):
            _convert_to_quantized(module, layer.config)
        assert isinstance(module, Quantized)
        module._fastlstm_layer = layer
        module._configure_fastlstm(make_config(module))
    return model


class Quantized(Accelerated):
    """A module converted by `quantize`. It remains an instance of its previous class."""

    _fastlstm_layer: quantized.Quantized
    _fastlstm_float_class: type
    _fastlstm_packed_spec: LayerSpec
    _fastlstm_frozen_names: list[str]  # The weights to which `restore` gives requires_grad=False

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: TensorState | None = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> LayerResult | FinalState:
        """Has the arguments and results of the float module. It never applies dropout."""
        spec = self._fastlstm_packed_spec
        if isinstance(self, nn.RNNBase):
            return mixins.call_layer(run_quantized, spec, self, input, hx, (), lengths, mask, reset)
        outputs = run_quantized(spec, ONE_STEP, input, hx, (), lengths, mask, reset)  # type: ignore[arg-type]
        return get_final_state(outputs)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Also sets `requires_grad` of the parameters that `restore` will create.

        `requires_grad_` of a parent module iterates over parameters, and does not call this method.
        """
        weight_names = self._fastlstm_packed_spec.weight_names
        self._fastlstm_frozen_names = [] if requires_grad else list(weight_names)
        return super().requires_grad_(requires_grad)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, quantized={self._fastlstm_layer.precision!r}"

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        float_class = self._fastlstm_float_class
        state = self.__getstate__()
        del state["_fastlstm_packed_spec"]
        state["fastlstm_layer"] = state.pop("_fastlstm_layer")
        state["fastlstm_frozen"] = state.pop("_fastlstm_frozen_names")
        state["fastlstm_class"] = vars(float_class).get("_fastlstm_original_class", float_class)
        return object.__new__, (Quantized,), state

    def __setstate__(self, state: PickledState) -> None:
        state = dict(state)
        state["_fastlstm_layer"] = state.pop("fastlstm_layer")
        state["_fastlstm_frozen_names"] = state.pop("fastlstm_frozen", [])  # Older pickles lack it.
        float_class = state.pop("fastlstm_class")
        if not issubclass(float_class, Accelerated):
            float_class = mixins.get_accelerated_class(float_class)
        self.__class__ = _get_quantized_class(float_class)
        super().__setstate__(state)

    def _configure_fastlstm(self, config: Config) -> None:
        layer_config = replace(config, batch_first=False, precision=None)
        layer = self._fastlstm_layer
        if layer_config != layer.config:
            layer = quantized.from_tensors(
                layer_config, layer._serialize_state()[1], layer.precision
            )
        super()._configure_fastlstm(config)
        self._fastlstm_layer = layer
        spec = get_time_major_spec(layer.config)
        self._fastlstm_packed_spec = spec.attach_packed_weights(layer._params.snapshot.engine)

    def _dequantize_fastlstm(self) -> None:
        layer = self._fastlstm_layer
        frozen_names = self._fastlstm_frozen_names
        del self._fastlstm_layer, self._fastlstm_frozen_names, self._fastlstm_packed_spec
        self.__class__ = self._fastlstm_float_class
        for name, weight in layer.state_dict().items():
            tensor = torch.tensor(weight, device="cpu")
            parameter = nn.Parameter(tensor, requires_grad=name not in frozen_names)
            setattr(self, get_attribute_name(self, name), parameter)
        if isinstance(self, nn.RNNBase):
            self._init_flat_weights()

    def _save_to_state_dict(self, destination: StateDict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, array in self._fastlstm_layer._serialize_state()[1].items():
            suffix = _INTEGER_SUFFIX if array.dtype.kind == "i" else ""
            destination[prefix + get_attribute_name(self, name) + suffix] = torch.tensor(array)

    def _load_fastlstm_packed_weights(
        self, state_dict: StateDict, prefix: str, missing_keys: list[str], error_messages: list[str]
    ) -> None:
        """Loads quantized weights, and quantizes float ones. Missing weights keep their values."""
        arrays: dict[str, Array] = {}
        for name in self._fastlstm_packed_spec.weight_names:
            key = prefix + get_attribute_name(self, name)
            arrays |= _pop_weight_arrays(state_dict, key, name, missing_keys)
        if not arrays:
            return
        try:
            self._fastlstm_layer = quantized.replace_tensors(self._fastlstm_layer, arrays)
            self._configure_fastlstm(make_config(self))
        except ValueError as error:
            error_messages.append(f"In {prefix or 'the module'}: {error}")


def _pop_weight_arrays(
    state_dict: StateDict, key: str, weight_name: str, missing_keys: list[str]
) -> dict[str, Array]:
    """Removes the tensors of one weight from `state_dict`. Returns them unless one is missing."""
    is_quantized = any(key + suffix in state_dict for suffix in _QUANTIZED_SUFFIXES)
    suffixes = _QUANTIZED_SUFFIXES if is_quantized else _FLOAT_SUFFIXES
    arrays = {}
    for key_suffix, name_suffix in suffixes.items():
        if key + key_suffix in state_dict:
            arrays[weight_name + name_suffix] = _to_numpy(state_dict.pop(key + key_suffix))
        else:
            missing_keys.append(key + key_suffix)
    return arrays if len(arrays) == len(suffixes) else {}


@cache
def _get_quantized_class(float_class: type) -> type:
    members = {"_fastlstm_float_class": float_class}
    return type(float_class.__name__, (Quantized, float_class), members)


def _is_quantizable(module: nn.Module) -> bool:
    if isinstance(module, Accelerated):
        return isinstance(module, Quantized) or not mixins.has_custom_forward(module)
    return convert.is_replaceable(module)


def _make_quantized_layer(module: nn.Module, precision: str) -> quantized.Quantized:
    if isinstance(module, Quantized):
        layer = module._fastlstm_layer
        if layer.precision != precision:
            raise ValueError(
                f"precision is {precision!r:.60}, expected {layer.precision!r}: {module} is "
                "quantized already. Quantize a float model."
            )
        return layer
    spec = get_time_major_spec(make_config(module))
    weights = get_module_weights(module, spec.weight_shapes)
    expected_shapes = list(spec.weight_shapes.values())
    if weights is None or [weight.shape for weight in weights] != expected_shapes:
        raise make_shape_mismatch_error(module, spec.config)
    for name in (get_attribute_name(module, name) for name in spec.weight_names):
        if name in vars(module):  # A forward pre-hook sets it, so it may be stale.
            raise ValueError(
                f"{name} is computed by a hook, expected a parameter. Call prune.remove, "
                "remove_weight_norm or remove_spectral_norm first."
            )
    arrays = dict(zip(spec.weight_names, map(_to_numpy, weights), strict=True))
    return quantized.quantize(spec.config, arrays, precision)


def _convert_to_quantized(module: nn.Module, config: Config) -> None:
    """Removes the float weights of `module`, and makes it an instance of Quantized."""
    weight_names = get_time_major_spec(config).weight_names
    with torch.enable_grad():  # Reading a parametrized weight recomputes it.
        frozen_names = [
            name
            for name in weight_names
            if not getattr(module, get_attribute_name(module, name)).requires_grad
        ]
    _remove_parametrizations(module)
    for name in weight_names:
        module._parameters.pop(get_attribute_name(module, name), None)
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()
    float_class: type = type(convert.replace_class(module))
    module.__class__ = _get_quantized_class(float_class)
    module._fastlstm_frozen_names = frozen_names  # type: ignore[assignment]


def _remove_parametrizations(module: nn.Module) -> None:
    if not parametrize.is_parametrized(module):
        return
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    # weight_norm registers a hook for its legacy state dicts, and that hook cannot be pickled.
    hooks = module._load_state_dict_pre_hooks
    for key in [key for key, hook in hooks.items() if "weight_norm" in repr(vars(hook))]:
        del hooks[key]


def _to_numpy(tensor: Tensor) -> Array:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
