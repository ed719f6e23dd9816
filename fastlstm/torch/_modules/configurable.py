"""The constructor step, parameters and repr of the public classes, which accept cell options."""

import torch
from torch import nn

from fastlstm._core.config import Config
from fastlstm.torch import _originals
from fastlstm.torch._layer_spec import replace_dtype
from fastlstm.torch._modules.base import Accelerated
from fastlstm.torch._modules.options import OPTION_NAMES, RATE_AND_CLIP_OPTIONS, make_config
from fastlstm.torch._modules.weights import get_expected_shapes


class _ConfigDescriptor:
    """`module.config`, as on NumPy layers. Unlike a property, a user attribute can shadow it."""

    def __get__(self, module: Configurable | None, owner: type) -> Config:
        if module is None:
            return self  # type: ignore[return-value]
        is_float64 = any(weight.dtype == torch.float64 for weight in module.parameters())
        return replace_dtype(make_config(module), "float64" if is_float64 else "float32")


class Configurable(Accelerated):
    """A module whose constructor accepts cell options."""

    _fastlstm_reserved_names = RATE_AND_CLIP_OPTIONS
    config = _ConfigDescriptor()

    def _init_fastlstm_options(self, arguments: dict[str, object]) -> None:
        """Applies the options among a constructor's `arguments`, after torch.nn's `__init__`."""
        option_names = OPTION_NAMES[_originals.get_torch_class(self)]
        config = make_config(self, **{name: arguments[name] for name in option_names})
        self._configure_fastlstm(config)
        self._sync_fastlstm_nonlinearity(config)
        shapes = get_expected_shapes(self, config)
        parameters = dict(self.named_parameters())
        # Keeping torch.nn's parameters gives the same initial weights for the same seed.
        if shapes == {name: parameter.shape for name, parameter in parameters.items()}:
            return
        template = next(iter(parameters.values()))
        for name in parameters:
            delattr(self, name)
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(template.new_empty(shape)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform within ±1/√H, as in torch.nn. The gains of layer normalization are set to 1."""
        super().reset_parameters()  # type: ignore[misc]
        for name, parameter in self.named_parameters():
            if name.startswith("gain"):
                nn.init.ones_(parameter)

    def extra_repr(self) -> str:
        if self._fastlstm_specs is None:
            return super().extra_repr()
        arguments = make_config(self).get_arguments()
        sizes = [str(arguments.pop(name)) for name in ("input_size", "hidden_size")]
        return ", ".join(sizes + [f"{name}={value!r}" for name, value in arguments.items()])
