"""The `forward` of layers and of cells as mixins, and the classes that are generated from them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol, overload

from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastlstm._core.saving.pickled_state import PickledState
from fastlstm.torch import _originals
from fastlstm.torch._arguments import FinalState, TensorState, get_final_state
from fastlstm.torch._backends.native import Outputs
from fastlstm.torch._functional import run_module
from fastlstm.torch._layer_spec import LayerSpec, select_cell_options
from fastlstm.torch._layouts import BATCH_FIRST, ONE_STEP, PADDED, PackedLayout
from fastlstm.torch._modules.base import Accelerated
from fastlstm.torch._modules.options import make_config
from fastlstm.torch._modules.weights import (
    get_cell_weights,
    get_layer_weights,
    make_shape_mismatch_error,
)

type LayerResult = tuple[Tensor | PackedSequence, FinalState]

# The public class for each class of torch.nn, filled by `register_replacement`
REPLACEMENTS: dict[type, type[Accelerated]] = {}


# The public classes declare `forward` and `__call__` with these two protocols. Generic mixins would
# add typing.Generic to the MRO, which can conflict with the bases of a user-defined subclass.


class LayerForward[State](Protocol):
    @overload
    def __call__(
        self,
        input: Tensor,
        hx: TensorState | None = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> tuple[Tensor, State]: ...

    @overload
    def __call__(
        self, input: PackedSequence, hx: TensorState | None = None
    ) -> tuple[PackedSequence, State]: ...


class CellForward[State](Protocol):
    def __call__(
        self,
        input: Tensor,
        hx: TensorState | None = None,
        *,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> State: ...


class _Mixin(Accelerated):
    def __setstate__(self, state: PickledState) -> None:
        if "fastlstm_subclass" in state:  # See `get_accelerated_class`.
            self.__class__ = get_accelerated_class(state["fastlstm_subclass"])
            state = state["state"]
        super().__setstate__(state)


class AcceleratedLayer(_Mixin):
    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: TensorState | None = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> LayerResult:
        """Returns the output and the final state, as torch.nn's layers do.

        Args:
            input: (T, B, I), or (B, T, I) with `batch_first`, or (T, I), or a PackedSequence.
            hx: h, or (h, c) for an LSTM, each (L * D, B, width). None means zeros.
            lengths: (B,) length of each sequence, in any order. The output is zero in the padding.
            mask: Booleans shaped like the first two axes of the input. False skips a step: the
                state is unchanged, and the output is zero.
            reset: Booleans of the same shape. True sets the state to zero before that step.
        """
        specs = self._fastlstm_specs
        spec = specs[1 if self.training else 0] if specs else None
        weights = get_layer_weights(self, len(spec.weight_names)) if spec else None  # type: ignore[arg-type]
        if spec is None or weights is None:
            _validate_torch_nn_call(self, lengths, mask, reset)
            return super().forward(input, hx)  # type: ignore[no-any-return]
        return call_layer(run_module, spec, self, input, hx, weights, lengths, mask, reset)


class AcceleratedCell(_Mixin):
    def forward(
        self,
        input: Tensor,
        hx: TensorState | None = None,
        *,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> FinalState:
        """Returns the next state, as torch.nn's cells do.

        Args:
            input: (B, I), or (I,) for one sequence.
            hx: h, or (h, c) for an LSTM, each (B, width). None means zeros.
            mask: (B,) booleans. False leaves the state of that sequence unchanged.
            reset: (B,) booleans. True sets the state of that sequence to zero before the step.
        """
        specs = self._fastlstm_specs
        spec = specs[1 if self.training else 0] if specs else None
        weights = None
        if spec:
            weights = get_cell_weights(self, spec.sublayer_weight_names, spec.first_weight_shape)
        if spec is None or weights is None:
            _validate_torch_nn_call(self, mask, reset)
            return super().forward(input, hx)  # type: ignore[no-any-return]
        return get_final_state(run_module(spec, ONE_STEP, input, hx, weights, None, mask, reset))


def call_layer(
    router: Callable[..., Outputs],
    spec: LayerSpec,
    layer: nn.Module,
    input: Tensor | PackedSequence,
    hx: TensorState | None,
    weights: Sequence[Tensor],
    lengths: ArrayLike | None,
    mask: ArrayLike | None,
    reset: ArrayLike | None,
) -> LayerResult:
    """Adapts a layer's `forward` to `router`, which is `run_module` or `run_quantized`."""
    if not isinstance(input, PackedSequence):
        layout = BATCH_FIRST if layer.batch_first else PADDED
        outputs = router(spec, layout, input, hx, weights, lengths, mask, reset)
        return outputs[0], get_final_state(outputs)
    if not (lengths is None and mask is None and reset is None):
        step_arguments = {"lengths": lengths, "mask": mask, "reset": reset}
        names = ", ".join([name for name, value in step_arguments.items() if value is not None])
        raise ValueError(
            f"input is a PackedSequence, expected a padded tensor when passing {names}."
        )
    packed_layout = PackedLayout(input, spec.config)
    outputs = router(spec, packed_layout, input.data, hx, weights, packed_layout.lengths)
    return PackedSequence(outputs[0], *input[1:]), get_final_state(outputs)


def has_custom_forward(module: nn.Module) -> bool:
    """Whether `module.forward` is neither torch.nn's nor that of a mixin."""
    torch_class = _originals.get_torch_class(module)
    standard_methods = (torch_class.forward, AcceleratedLayer.forward, AcceleratedCell.forward)
    return getattr(module.forward, "__func__", None) not in standard_methods


def _validate_torch_nn_call(module: Accelerated, *step_arguments: ArrayLike | None) -> None:
    """torch.nn runs some modules whose attributes and weights disagree, but has no extensions."""
    has_step_arguments = any(argument is not None for argument in step_arguments)
    if has_step_arguments or select_cell_options(module._fastlstm_options):
        raise make_shape_mismatch_error(module, make_config(module))


def register_replacement[Module: Accelerated](public_class: type[Module]) -> type[Module]:
    """Registers `public_class` as the replacement of its base class in torch.nn."""
    (torch_class,) = (base for base in public_class.__bases__ if base in _originals.CELL_TYPES)
    REPLACEMENTS[torch_class] = public_class
    return public_class


@cache
def get_accelerated_class(original_class: type) -> type:
    """Returns the replacement of a torch.nn class, or adds a mixin to a user-defined subclass."""
    if original_class in REPLACEMENTS:
        return REPLACEMENTS[original_class]

    def reduce_module(module: Accelerated, protocol: int) -> tuple[object, ...]:
        # Pickle cannot import a generated class. So it creates an empty instance of a public class,
        # whose `__setstate__` then changes `__class__`.
        state = {"fastlstm_subclass": original_class, "state": module.__getstate__()}
        return object.__new__, (REPLACEMENTS[_originals.get_torch_class(module)],), state

    mixin = AcceleratedLayer if issubclass(original_class, nn.RNNBase) else AcceleratedCell
    members = {"__reduce_ex__": reduce_module, "_fastlstm_original_class": original_class}
    return type(original_class.__name__, (mixin, original_class), members)
