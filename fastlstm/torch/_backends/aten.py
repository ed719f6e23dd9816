"""The aten backend: torch.nn's operators, which support cuDNN and ONNX export but no options."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fastlstm._core.checks.call_checks import Axes
from fastlstm.torch._layer_spec import LayerSpec
from fastlstm.torch._layouts import Layout, PackedLayout, StepTensors


def supports_call(spec: LayerSpec, layout: Layout, axes: Axes, steps: StepTensors) -> bool:
    if spec.aten_operator_name is None or steps.mask is not None or steps.reset is not None:
        return False
    if not layout.has_time_axis:
        return not spec.config.proj_size
    if steps.lengths is None:
        return bool(axes.step_count)
    # pack_padded_sequence reads the values of `lengths`.
    has_values = not (torch.compiler.is_exporting() or steps.lengths.is_meta)
    return has_values and axes.is_batched and bool(axes.step_count) and bool(axes.batch_size)


def run_layer(
    spec: LayerSpec,
    layout: Layout,
    axes: Axes,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    lengths: Tensor | None,
) -> list[Tensor]:
    """Returns y and the final state tensors."""
    if not axes.is_batched:
        batch_axis = 0 if layout.batch_first else -2
        axes = axes._replace(is_batched=True)
        x = x.unsqueeze(batch_axis)
        state = [part.unsqueeze(-2) for part in state]
        y, *final_state = run_layer(spec, layout, axes, x, state, weights, lengths)
        return [y.squeeze(batch_axis), *(part.squeeze(-2) for part in final_state)]
    with torch.autocast("cpu", enabled=False):
        if not layout.has_time_axis:
            return _call_cell_operator(spec, x, state, weights)
        if isinstance(layout, PackedLayout):
            return _run_packed(spec, PackedSequence(x, *layout.packing), state, weights)
        if lengths is not None:
            x = layout.to_canonical(x)
            y, *final_state = _run_with_lengths(spec, axes, x, state, weights, lengths)
            return [layout.from_canonical(y), *final_state]
        return _call_layer_operator(spec, [x], state, weights, batch_first=layout.batch_first)


def _call_cell_operator(
    spec: LayerSpec, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]
) -> list[Tensor]:
    operator = getattr(torch, f"{spec.aten_operator_name}_cell")
    new_state = operator(x, _make_hx(state), *weights)
    return [new_state, new_state] if isinstance(new_state, Tensor) else [new_state[0], *new_state]


def _call_layer_operator(
    spec: LayerSpec,
    inputs: list[Tensor],
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch_first: bool | None = None,
) -> list[Tensor]:
    """`inputs` is [x], or [data, batch_sizes] for packed input, where `batch_first` is None."""
    config = spec.config
    operator = getattr(torch, str(spec.aten_operator_name))
    options = [config.bias, config.num_layers, config.dropout, spec.training, config.bidirectional]
    if batch_first is not None:
        options.append(batch_first)
    y, *final_state = operator(*inputs, _make_hx(state), list(weights), *options)
    # Under tracing, aten::lstm can return a state with an extra axis.
    return [
        y,
        *(
            final if final.dim() == initial.dim() else final.reshape(initial.shape)
            for final, initial in zip(final_state, state, strict=True)
        ),
    ]


def _run_packed(
    spec: LayerSpec, x: PackedSequence, state: Sequence[Tensor], weights: Sequence[Tensor]
) -> list[Tensor]:
    state = _permute_state(state, x.sorted_indices)
    y, *final_state = _call_layer_operator(spec, [x.data, x.batch_sizes], state, weights)
    return [y, *_permute_state(final_state, x.unsorted_indices)]


def _run_with_lengths(
    spec: LayerSpec,
    axes: Axes,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    lengths: Tensor,
) -> list[Tensor]:
    # Packing rejects length 0, so such a sequence runs one step on zeros, which is discarded.
    is_nonempty = (lengths > 0).to(x.device)[:, None]
    clamped_lengths = lengths.clamp(min=1).cpu().long()
    x = torch.where(is_nonempty, x, 0)
    packed_x = pack_padded_sequence(x, clamped_lengths, enforce_sorted=False)
    y_data, *final_state = _run_packed(spec, packed_x, state, weights)
    y, _ = pad_packed_sequence(PackedSequence(y_data, *packed_x[1:]), total_length=axes.step_count)
    final_state = [
        torch.where(is_nonempty, final, initial)
        for final, initial in zip(final_state, state, strict=True)
    ]
    return [torch.where(is_nonempty, y, 0), *final_state]


def _permute_state(state: Sequence[Tensor], indices: Tensor | None) -> list[Tensor]:
    return [part if indices is None else part.index_select(1, indices) for part in state]


def _make_hx(state: Sequence[Tensor]) -> Tensor | list[Tensor]:
    return list(state) if len(state) == 2 else state[0]
