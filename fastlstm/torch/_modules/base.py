"""Keeps a module's specs consistent with its attributes, and exposes its options as attributes."""

import warnings
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from fastlstm._core.checks.recorded_options import (
    BATCH_FIRST_KEY,
    OPTIONS_KEY,
    check_recorded_options,
)
from fastlstm._core.config import Config
from fastlstm._core.native import get_parameter_shapes
from fastlstm._core.saving.pickled_state import PickledState
from fastlstm.torch import _internals, _originals
from fastlstm.torch._layer_spec import (
    TORCH_LAYER_FIELDS,
    LayerSpec,
    extract_options,
    get_time_major_spec,
    select_cell_options,
)
from fastlstm.torch._modules import options
from fastlstm.torch._modules.options import (
    ALL_OPTION_NAMES,
    OPTION_NAMES,
    get_torch_fields,
    make_config,
)

type StateDict = dict[str, Tensor]

_INTERCEPTED_NAMES = ALL_OPTION_NAMES | {*TORCH_LAYER_FIELDS, "mode", "nonlinearity", "qconfig"}


class Accelerated(nn.Module):
    """The base class of all modules of fastlstm.torch.

    It is also mixed into user-defined subclasses, so its names contain "fastlstm" to avoid clashes.
    """

    # For evaluation and for training. None while the size attributes are inconsistent.
    _fastlstm_specs: tuple[LayerSpec, LayerSpec] | None
    # The options with non-default values. They are stored separately, because user attributes may
    # have the same names.
    _fastlstm_options: dict[str, object]
    # Names that always refer to options, even if a subclass assigns them
    _fastlstm_reserved_names: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not self._is_fastlstm_option(name):
                raise
        specs = self._fastlstm_specs
        return getattr(specs[0].config if specs else make_config(self), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _INTERCEPTED_NAMES and "_fastlstm_options" in self.__dict__:
            if name in ALL_OPTION_NAMES and self._is_fastlstm_assignment(name, value):
                self._set_fastlstm_option(name, value)
                return
            self._update_fastlstm_config(name, value)
        super().__setattr__(name, value)  # type: ignore[arg-type]

    def __getstate__(self) -> PickledState:
        """The state of torch.nn's module, and the options. The specs are derived from both."""
        state = dict(super().__getstate__())  # type: ignore[no-untyped-call]
        state.pop("_fastlstm_specs", None)
        state["fastlstm_options"] = state.pop("_fastlstm_options", {})
        return state

    def __setstate__(self, state: PickledState) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        attributes = vars(self)
        if "_fastlstm_names" in attributes:
            self._upgrade_fastlstm_version_1()
        # A pickle of torch.nn's module has no options. It gets here if torch.nn is monkey-patched.
        attributes.setdefault("_fastlstm_options", attributes.pop("fastlstm_options", {}))
        try:
            self._configure_fastlstm(make_config(self))
        except ValueError:  # The size attributes are inconsistent.
            self._fastlstm_specs = None

    def _upgrade_fastlstm_version_1(self) -> None:
        from fastlstm._migration.torch_modules import upgrade_attributes

        reserved_names = self._fastlstm_reserved_names
        config = upgrade_attributes(vars(self), get_torch_fields(self), reserved_names)
        self._configure_fastlstm(config)
        self._sync_fastlstm_nonlinearity(config)
        if isinstance(self, nn.RNNBase):
            self._init_flat_weights()

    def _save_to_state_dict(self, destination: StateDict, prefix: str, keep_vars: bool) -> None:
        """Records the options, which shapes do not determine: a coupled LSTM has a GRU's shapes."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata = getattr(destination, "_metadata", None)  # A caller's plain dict has none.
        if metadata is None:
            return
        local_metadata = metadata.setdefault(prefix.removesuffix("."), {})
        if cell_options := select_cell_options(self._fastlstm_options):
            local_metadata[OPTIONS_KEY] = deepcopy(cell_options)
        if isinstance(self, nn.RNNBase) and self.batch_first:
            local_metadata[BATCH_FIRST_KEY] = True

    def _load_from_state_dict(
        self,
        state_dict: StateDict,
        prefix: str,
        local_metadata: dict[str, dict[str, object]],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Rejects weights that were saved with different cell options."""
        try:
            if OPTIONS_KEY in local_metadata and any(key.startswith(prefix) for key in state_dict):
                check_recorded_options(make_config(self), local_metadata)
        except ValueError as error:
            error_msgs.append(f"In {prefix.removesuffix('.') or 'the module'}: {error}")
            return
        self._load_fastlstm_packed_weights(state_dict, prefix, missing_keys, error_msgs)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_fastlstm_packed_weights(
        self, state_dict: StateDict, prefix: str, missing_keys: list[str], error_messages: list[str]
    ) -> None:
        """A hook for Quantized, whose weights are not parameters."""

    # nn.Module rejects a name for which `hasattr` is true, as it is for an option, unless the name
    # is already in `_modules`, `_parameters` or `_buffers`. So these three insert it first.

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if self._is_fastlstm_option(name):
            self._modules[name] = None
        super().add_module(name, module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if self._is_fastlstm_option(name):
            self._parameters[name] = None
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if self._is_fastlstm_option(name):
            self._buffers[name] = None
        super().register_buffer(name, tensor, persistent)

    def _configure_fastlstm(self, config: Config) -> None:
        _internals.allow_in_dynamo(Accelerated)
        self._fastlstm_specs = (
            get_time_major_spec(config, training=False),
            get_time_major_spec(config, training=True),
        )
        self._fastlstm_options = extract_options(config, get_torch_fields(self))

    def _dequantize_fastlstm(self) -> None:
        """A hook for Quantized, which converts itself to a module with float parameters."""

    def _sync_fastlstm_nonlinearity(self, config: Config) -> None:
        """Writes the activation to `nonlinearity` and `mode` of torch.nn's RNN and RNNCell."""
        if config.cell == "RNN":
            activation_name = config.activations[0].name
            self.__dict__["nonlinearity"] = activation_name
            if isinstance(self, nn.RNNBase):
                self.__dict__["mode"] = "RNN_RELU" if activation_name == "relu" else "RNN_TANH"

    def _is_fastlstm_option(self, name: str) -> bool:
        return (
            name in ALL_OPTION_NAMES
            and "_fastlstm_options" in self.__dict__
            and name in OPTION_NAMES[_originals.get_torch_class(self)]
            and not options.has_regular_attribute(self, name)
        )

    def _is_fastlstm_assignment(self, name: str, value: object) -> bool:
        """Whether an assignment sets an option or a user attribute. Raises if that is ambiguous."""
        if options.has_regular_attribute(self, name) or options.contains_torch_objects(value):
            return False
        if name in self._fastlstm_options or name in self._fastlstm_reserved_names:
            return True
        subclass = options.find_assigning_subclass(self, name)
        if subclass is None:
            return True
        if not self._is_fastlstm_option(name):
            return False
        raise AttributeError(
            f"{name}={value!r:.60} is ambiguous: {name} is an option of fastlstm, and a method of "
            f"{subclass.__name__} may assign an attribute with that name. To keep the attribute, "
            f"add `{name} = None` to the class body. To set the option, pass {name}= to the "
            f"constructor of fastlstm.torch.{_originals.get_torch_class(self).__name__}."
        )

    def _set_fastlstm_option(self, name: str, value: object) -> None:
        torch_class = _originals.get_torch_class(self)
        if name not in OPTION_NAMES[torch_class]:
            raise AttributeError(
                f"{torch_class.__name__} has no option {name}, expected one of "
                f"{', '.join(OPTION_NAMES[torch_class])}."
            )
        config = make_config(self, **{name: value})
        if get_parameter_shapes(config) != get_parameter_shapes(make_config(self)):
            required_shapes = get_parameter_shapes(config)
            actual_shapes = get_parameter_shapes(make_config(self))
            changed_names = [
                key
                for key in actual_shapes | required_shapes
                if actual_shapes.get(key) != required_shapes.get(key)
            ]
            raise AttributeError(
                f"{name}={value!r:.60} changes the shapes or presence of the parameters "
                f"{', '.join(changed_names)}, expected a value that preserves them. Pass it to the "
                "constructor of a new module."
            )
        self._configure_fastlstm(config)
        if name == "activations":
            self._sync_fastlstm_nonlinearity(config)

    def _update_fastlstm_config(self, name: str, value: object) -> None:
        """Applies an assignment to one of torch.nn's attributes, or raises if it has no effect."""
        is_layer = isinstance(self, nn.RNNBase)
        is_rnn = isinstance(self, _originals.RNN | _originals.RNNCell)
        if name in get_torch_fields(self):
            try:
                self._configure_fastlstm(make_config(self, **{name: value}))
            except ValueError:
                # Pruning assigns the sizes one at a time, so only a call requires them to agree.
                if self._fastlstm_specs and name not in options.SIZE_FIELDS:
                    raise
                self._fastlstm_specs = None
        elif is_rnn and name == ("mode" if is_layer else "nonlinearity"):
            self._set_fastlstm_option("activations", options.parse_rnn_activation(name, value))
        elif is_rnn and name == "nonlinearity" and value != self.nonlinearity:
            raise AttributeError(
                f"nonlinearity={value!r:.60} would have no effect in torch.nn.RNN. "
                "Assign mode ('RNN_TANH' or 'RNN_RELU') or activations, which updates nonlinearity."
            )
        elif is_layer and name == "mode" and value != self.mode:
            raise AttributeError(
                f"mode is {value!r:.60}, expected {self.mode!r}. Create a new module."
            )
        elif name == "qconfig":  # quantize_dynamic only assigns this on classes that it skips.
            warnings.warn(
                f"torch.ao.quantization leaves fastlstm's {type(self).__name__} in float. Use "
                "fastlstm.torch.quantize for it.",
                stacklevel=3,
            )
