"""Converts other frameworks' weight arrays, and builds layers from them."""

from collections.abc import Mapping
from types import ModuleType
from typing import Protocol, runtime_checkable

import numpy as np

from fastlstm._core.checks import array_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.layers.recurrent import Recurrent
from fastlstm._core.saving.saveable import deserialize

# The order of the gates in each framework's weights, in the letters of `Config.gate_order`.
TORCH_GATE_ORDER = {"LSTM": "ifgo", "GRU": "rzn", "RNN": "h"}

ONNX_GATE_ORDER = {"LSTM": "iofg", "GRU": "zrn", "RNN": "h"}
TF1_GATE_ORDER = "igfo"


def reorder_gates(
    array: Array, source_order: str, target_order: str, ops: ModuleType = np
) -> Array:
    """Permutes the gate blocks along axis 0. A gate missing from `source_order` becomes zeros.

    `ops` provides `split`, `zeros_like` and `concatenate` for the framework of `array`.
    """
    if source_order == target_order:
        return array
    blocks = dict(zip(source_order, ops.split(array, len(source_order)), strict=True))
    target_blocks = [
        blocks[gate] if gate in blocks else ops.zeros_like(blocks[source_order[0]])
        for gate in target_order
    ]
    reordered: Array = ops.concatenate(target_blocks)
    return reordered


def infer_cell_type(row_count: int, hidden_size: int) -> str:
    """Returns "LSTM", "GRU" or "RNN", whichever has weight matrices of `row_count` rows."""
    for cell, gate_order in TORCH_GATE_ORDER.items():
        if row_count == len(gate_order) * hidden_size:
            return cell
    raise ValueError(
        f"The weights have {row_count} pre-activations for hidden_size={hidden_size}, expected 4 "
        "per unit (LSTM), 3 (GRU) or 1 (RNN)."
    )


def convert_bfloat16(bits: Array) -> Array:
    """Converts bfloat16 to float32. NumPy has no bfloat16, so `bits` has dtype uint16."""
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)


@runtime_checkable
class _TorchTensor(Protocol):
    requires_grad: bool

    def cpu(self) -> object: ...


def as_weight_array(name: str, value: object, ndim: int | None = None) -> Array:
    """Returns `value` as a float32 array, or as a float64 array if it has double precision."""
    if isinstance(value, _TorchTensor):
        value = value.cpu()
    elif getattr(getattr(value, "dtype", None), "name", None) == "bfloat16":  # From ml_dtypes
        value = np.asarray(value).astype(np.float32)
    array = array_checks.as_real_array(name, value)
    if array.dtype.kind != "f" and array.itemsize < 4:
        raise ValueError(
            f"{name} has dtype {array.dtype}, expected weights that are not quantized."
        )
    if ndim not in (None, array.ndim):
        raise ValueError(f"{name} has shape {array.shape}, expected {ndim} axes.")
    is_double = array.dtype.kind == "f" and array.itemsize >= 8
    return array.astype(np.float64 if is_double else np.float32, copy=False)


def get_common_dtype(tensors: Mapping[str, Array]) -> str:
    """Returns the name of the dtype to which all `tensors` promote."""
    return np.result_type(*{array.dtype for array in tensors.values()}).name


def make_layer(cell: str, tensors: Mapping[str, Array], **arguments: object) -> Recurrent:
    """Builds a layer, by default in the dtype of `tensors`. Validates their names and shapes."""
    arguments.setdefault("dtype", get_common_dtype(tensors))
    layer: Recurrent = deserialize({"kind": cell, "arguments": arguments}, dict(tensors))
    return layer
