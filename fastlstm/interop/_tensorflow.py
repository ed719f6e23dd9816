"""Imports TensorFlow 1's LSTM cells, whose weights are one fused kernel."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastlstm._core.checks import array_checks, scalar_checks
from fastlstm._core.layers.recurrent import Recurrent
from fastlstm.interop._weights import (
    TF1_GATE_ORDER,
    TORCH_GATE_ORDER,
    as_weight_array,
    make_layer,
    reorder_gates,
)


def from_tf1(
    kernel: ArrayLike,
    bias: ArrayLike,
    *,
    forget_bias: float,
    cell_clip: float | None = None,
    peepholes: Sequence[ArrayLike] | None = None,
    projection: ArrayLike | None = None,
    batch_first: bool = False,
) -> Recurrent:
    """Converts an LSTMBlockCell, BasicLSTMCell or LSTMCell. The state is (h, c), not (c, h).

    Args:
        kernel: (I + H, 4H), or (I + P, 4H) with a projection. The gate order is i, g, f, o.
        bias: (4H,).
        forget_bias: The constant that the cell added to the forget gate's pre-activation.
            Checkpoints do not store it. TensorFlow's default is 1.0.
        cell_clip: The bound on abs(c). None or a value <= 0 disables clipping. The raw ops
            LSTMBlockCell and BlockLSTM default to 3.0.
        peepholes: w_i_diag, w_f_diag and w_o_diag, each (H,).
        projection: projection/kernel, (H, P).
        batch_first: Whether x is (B, T, I), which is the default of `dynamic_rnn`.
    """
    fused_kernel = as_weight_array("kernel", kernel, 2)
    fused_bias = as_weight_array("bias", bias)
    hidden_size = fused_kernel.shape[1] // 4
    tensors = {}
    if projection is not None:
        tensors["weight_hr_l0"] = as_weight_array("projection", projection, 2).T
    proj_size = len(tensors.get("weight_hr_l0", ()))
    input_size = len(fused_kernel) - (proj_size or hidden_size)
    if fused_kernel.shape[1] % 4 or min(input_size, hidden_size) < 1:
        raise ValueError(f"kernel has shape {fused_kernel.shape}, expected (I + H, 4H).")
    array_checks.check_shape("bias", fused_bias, (4 * hidden_size,), "4H")
    if peepholes is not None:
        diagonals = as_weight_array("peepholes", peepholes)
        array_checks.check_shape("peepholes", diagonals, (3, hidden_size), "gates i f o, H")
        tensors["weight_ch_l0"] = diagonals.ravel()

    gate_order = TORCH_GATE_ORDER["LSTM"]
    weights = reorder_gates(fused_kernel.T, TF1_GATE_ORDER, gate_order)
    forget_biases = np.full(hidden_size, scalar_checks.validate_real("forget_bias", forget_bias))
    tensors |= {
        "weight_ih_l0": weights[:, :input_size],
        "weight_hh_l0": weights[:, input_size:],
        "bias_ih_l0": reorder_gates(fused_bias, TF1_GATE_ORDER, gate_order),
        "bias_hh_l0": reorder_gates(forget_biases, "f", gate_order),
    }
    is_clipped = cell_clip is not None and scalar_checks.validate_real("cell_clip", cell_clip) > 0
    return make_layer(
        "LSTM",
        tensors,
        input_size=input_size,
        hidden_size=hidden_size,
        batch_first=batch_first,
        proj_size=proj_size,
        peephole=None if peepholes is None else "diagonal",
        cell_clip=cell_clip if is_clipped else None,
        dtype=fused_kernel.dtype.name,
    )
