"""Gets the weights that torch.nn's `forward` would use, or None if they do not match the Config."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fastlstm._core.config import Config, Shape
from fastlstm._core.native import get_parameter_shapes, select_sublayer_names


def get_module_weights(module: nn.Module, shapes: dict[str, Shape]) -> Sequence[Tensor] | None:
    """`module` is a layer or a cell. The keys of `shapes` are a layer's weight names."""
    if isinstance(module, nn.RNNBase):
        return get_layer_weights(module, len(shapes))
    return get_cell_weights(module, select_sublayer_names("_l0", shapes), shapes["weight_ih_l0"])


def get_layer_weights(layer: nn.RNNBase, weight_count: int) -> Sequence[Tensor] | None:
    """Returns `_flat_weights`, which users may assign, unless a named weight was replaced since."""
    weights: Sequence[Tensor | None] = layer._flat_weights
    named_weights = _get_named_tensors(layer, layer._flat_weights_names)
    references = layer._flat_weight_refs
    is_compiling = torch.compiler.is_compiling()
    if is_compiling and all(
        named is flat_weight for named, flat_weight in zip(named_weights, weights, strict=False)
    ):
        references = []  # They cannot change the result, and guards on them cause recompilation.
    for weight, reference in zip(named_weights, references):  # noqa: B905  `strict=` is slower.
        if weight is not None and reference is not None and reference() is not weight:
            weights = named_weights
            # Fake tensors must not leak into the module, and parametrized weights are recomputed
            # in each call.
            if not (is_compiling or parametrize.is_parametrized(layer)):
                layer._init_flat_weights()
            break
    for weight in weights:
        if weight is None:
            return None
    return weights if len(weights) == weight_count else None  # type: ignore[return-value]


def get_cell_weights(
    cell: nn.Module, names: Sequence[str], first_weight_shape: Shape
) -> Sequence[Tensor] | None:
    """torch.nn's cells use their tensors regardless of `input_size`, `hidden_size` and `bias`."""
    if "bias_ih" not in names:
        bias_ih, bias_hh = _get_named_tensors(cell, ("bias_ih", "bias_hh"))
        if bias_ih is not None or bias_hh is not None:
            return None
    weights = _get_named_tensors(cell, names)
    for weight in weights:
        if weight is None:
            return None
    return weights if weights[0].shape == first_weight_shape else None  # type: ignore[return-value, union-attr]


def get_attribute_name(module: nn.Module, weight_name: str) -> str:
    """Converts a layer's weight name to that of `module`: a cell's names have no layer suffix."""
    return weight_name if isinstance(module, nn.RNNBase) else weight_name.replace("_l0", "")


def get_expected_shapes(module: nn.Module, config: Config) -> dict[str, Shape]:
    shapes = get_parameter_shapes(config)
    return {get_attribute_name(module, name): shape for name, shape in shapes.items()}


def make_shape_mismatch_error(module: nn.Module, config: Config) -> ValueError:
    actual = {name: tuple(weight.shape) for name, weight in module.named_parameters()}
    return ValueError(
        f"The module has the parameters {actual}, but its attributes describe "
        f"{get_expected_shapes(module, config)}. Update the attributes or the parameters to match."
    )


def _get_named_tensors(module: nn.Module, names: Sequence[str]) -> list[Tensor | None]:
    """A faster getattr. Weight norm, pruning and weight dropout shadow or replace parameters."""
    parameters = module._parameters
    attributes = module.__dict__
    return [
        parameters[name]
        if name in parameters and name not in attributes
        else getattr(module, name, None)
        for name in names
    ]
