"""Converts the recurrent modules of an existing model to fastlstm's classes, and back."""

import warnings
from typing import Literal

from torch import nn
from torch.nn.utils import parametrize

from fastlstm._core.checks import scalar_checks
from fastlstm.torch import _originals
from fastlstm.torch._layer_spec import select_cell_options
from fastlstm.torch._modules.base import Accelerated
from fastlstm.torch._modules.mixins import REPLACEMENTS, get_accelerated_class
from fastlstm.torch._modules.options import make_config

# By overriding one of these, a subclass can change what a layer of torch.nn computes.
_LAYER_METHOD_NAMES = ("forward", "permute_hidden", "_update_flat_weights")
_SKIPPED_HINT = "Call fastlstm.torch.enable() instead, which applies to every module."


def accelerate[Model: nn.Module](
    model: Model, precision: Literal["int16", "int8"] | None = None
) -> Model:
    """Convert each of torch.nn's recurrent layers and cells in `model`, and return `model`.

    Only the class of a module changes. It stays the same object with the same parameters and
    hooks, so optimizers, tied weights and checkpoints remain valid. `model` may itself be such a
    module. A module that overrides `forward` is skipped, with a warning.

    `precision` applies to all of fastlstm's modules in `model`, including those converted earlier.
    With None, each module keeps its precision.
    """
    modules = list_modules(model)
    replaceable = [module for module in modules if is_replaceable(module)]
    accelerated = [module for module in modules if isinstance(module, Accelerated)]
    overrides = {}
    if scalar_checks.validate_choice("precision", precision, [None, "int16", "int8"]):
        overrides["precision"] = precision
    targets = replaceable + accelerated if overrides else replaceable
    # Validates all modules before modifying any.
    configs = [make_config(module, **overrides) for module in targets]
    warn_skipped_modules("accelerate", model, replaceable + accelerated, _SKIPPED_HINT)
    for module, config in zip(targets, configs, strict=True):
        replace_class(module)._configure_fastlstm(config)
    return model


def restore[Model: nn.Module](model: Model) -> Model:
    """Undo `accelerate`: restore the classes of the recurrent modules in `model`, and return it.

    A quantized module gets its dequantized weights as float32 parameters. A module with cell
    options, which torch.nn lacks, is skipped with a warning, as is a subclass of a fastlstm class.
    """
    accelerated = [module for module in list_modules(model) if isinstance(module, Accelerated)]
    for module in accelerated:
        module._dequantize_fastlstm()
        original_class = _get_original_class(module)
        if original_class is None or select_cell_options(module._fastlstm_options):
            message = f"restore left {module} unchanged, because torch.nn has no equivalent module."
            warnings.warn(message, stacklevel=2)
            continue
        module.__class__ = _add_parametrizations(module, original_class)
        del module._fastlstm_specs, module._fastlstm_options
    return model


def list_modules(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module.")
    return list(model.modules())


def is_replaceable(module: nn.Module) -> bool:
    if not isinstance(module, tuple(_originals.CELL_TYPES)):
        return False
    torch_class = _originals.get_torch_class(module)
    return all(
        getattr(getattr(module, name), "__func__", None) is getattr(torch_class, name)
        for name in (_LAYER_METHOD_NAMES if isinstance(module, nn.RNNBase) else ("forward",))
    )


def replace_class(module: nn.Module) -> Accelerated:
    """Sets the class of a replaceable module. The caller must then call `_configure_fastlstm`."""
    if not isinstance(module, Accelerated):
        replacement = get_accelerated_class(parametrize.type_before_parametrizations(module))
        module.__class__ = _add_parametrizations(module, replacement)
    assert isinstance(module, Accelerated)
    return module


def warn_skipped_modules(
    function_name: str, model: nn.Module, handled: list[nn.Module], hint: str
) -> None:
    """Warns if `model` has recurrent modules that are not in `handled`, or has none at all."""
    skipped = [
        f"{name or 'the model'} ({type(module).__name__})"
        for name, module in model.named_modules()
        if isinstance(module, nn.RNNBase | nn.RNNCellBase)
        and not any(module is other for other in handled)
    ]
    if skipped:
        problem = f"skipped {', '.join(skipped)}: it cannot replace an overridden forward"
    elif not handled:
        problem = "found no recurrent module of torch.nn. The model may create its modules lazily"
    else:
        return
    warnings.warn(f"fastlstm.torch.{function_name} {problem}. {hint}", stacklevel=3)


def _get_original_class(module: nn.Module) -> type | None:
    """Inverts `get_accelerated_class`. Returns None for a subclass of fastlstm's classes."""
    module_class = parametrize.type_before_parametrizations(module)
    if module_class in REPLACEMENTS.values():
        return _originals.get_torch_class(module)
    return vars(module_class).get("_fastlstm_original_class")


def _add_parametrizations(module: nn.Module, base_class: type) -> type:
    """Rebases the class in which PyTorch keeps the properties of parametrized weights, if any."""
    if not parametrize.is_parametrized(module):
        return base_class
    parametrized_class = type(module)
    return type(parametrized_class.__name__, (base_class,), dict(vars(parametrized_class)))
