"""The eager backend: the equations of docs/cells.md in torch operations.

It supports every transform, device and dtype. Sequences are (steps, batch, features) internally.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fastlstm._core.activation_names import Activation
from fastlstm._core.checks.call_checks import Axes
from fastlstm._core.config import Config
from fastlstm.reference import masks
from fastlstm.reference.functions import LAYER_NORM_EPSILON
from fastlstm.reference.masks import Salt
from fastlstm.torch._layer_spec import LayerSpec
from fastlstm.torch._layouts import Layout, StepTensors

_ALL_ROWS = slice(None)

# At a non-differentiable point, each has the same one-sided derivative as in the engine.
_ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "identity": lambda x, alpha, beta: x,
    "sigmoid": lambda x, alpha, beta: x.sigmoid(),
    "tanh": lambda x, alpha, beta: x.tanh(),
    "relu": lambda x, alpha, beta: x.relu(),
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "leaky_relu": lambda x, alpha, beta: torch.where(x < 0, alpha * x, x),
    "thresholded_relu": lambda x, alpha, beta: torch.where(x <= alpha, 0, x),
    "scaled_tanh": lambda x, alpha, beta: alpha * (beta * x).tanh(),
    "hard_sigmoid": lambda x, alpha, beta: functional.hardtanh(alpha * x + beta, 0.0, 1.0),
    "elu": lambda x, alpha, beta: torch.where(x < 0, alpha * x.clamp(max=0).expm1(), x),
    "softsign": lambda x, alpha, beta: functional.softsign(x),
    "softplus": lambda x, alpha, beta: -functional.logsigmoid(-x),
}


def _clip_values(x: Tensor, bound: float | None) -> Tensor:
    return x if bound is None else x.clamp(-bound, bound)


def _apply_activation(activation: Activation, x: Tensor, bound: float | None = None) -> Tensor:
    function = _ACTIVATION_FUNCTIONS[activation.name]
    return function(_clip_values(x, bound), activation.alpha, activation.beta)


class _Sublayer:
    """The weights of one direction of one layer, and its equations for one step."""

    def __init__(self, config: Config, direction: int, weights: dict[str, Tensor]) -> None:
        self.config = config
        self.weights = weights
        self.activations = config.get_activations(direction)
        # The rows of a GRU's weights for the gates r and z, and for the candidate n
        self.gate_rows = slice(None, 2 * config.hidden_size)
        self.candidate_rows = slice(2 * config.hidden_size, None)

    def run_step(self, x_projection: Tensor, h: Tensor, state: list[Tensor]) -> list[Tensor]:
        """`x_projection` is one step of `project_input`. `h` is state[0] after dropout."""
        if self.config.cell == "LSTM":
            return self.run_lstm_step(x_projection, h, state[1])
        if self.config.cell == "GRU":
            return [self.run_gru_step(x_projection, h, state[0])]
        preactivation = x_projection + self.apply_weights("hh", h, _ALL_ROWS)
        return [_apply_activation(self.activations[0], preactivation, self.config.gate_clip)]

    def run_lstm_step(self, x_projection: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        config = self.config
        stacked = x_projection + self.apply_weights("hh", h, _ALL_ROWS)
        chunks = stacked.chunk(len(config.gate_order), -1)
        preactivations = dict(zip(config.gate_order, chunks, strict=True))
        i = self.compute_lstm_gate("i", preactivations, c)
        f = 1 - i if config.coupled else self.compute_lstm_gate("f", preactivations, c)
        g = _apply_activation(self.activations[1], preactivations["g"], config.gate_clip)
        c = _clip_values(f * c + i * g, config.cell_clip)
        o = self.compute_lstm_gate("o", preactivations, c)
        h = o * _apply_activation(self.activations[2], self.apply_norm_and_bias("c", c, _ALL_ROWS))
        return [functional.linear(h, self.weights["weight_hr"]) if config.proj_size else h, c]

    def compute_lstm_gate(
        self, gate_name: str, preactivations: dict[str, Tensor], c: Tensor
    ) -> Tensor | int:
        if gate_name not in preactivations:
            return 1
        config = self.config
        preactivation = preactivations[gate_name]
        if config.peephole:
            first_row = config.gate_order.replace("g", "").index(gate_name) * config.hidden_size
            weight = self.weights["weight_ch"][first_row : first_row + config.hidden_size]
            peephole = functional.linear(c, weight) if weight.dim() == 2 else c * weight
            preactivation = preactivation + peephole
        return _apply_activation(self.activations[0], preactivation, config.gate_clip)

    def run_gru_step(self, x_projection: Tensor, h: Tensor, h_prev: Tensor) -> Tensor:
        gate_activation, candidate_activation = self.activations
        gate_clip = self.config.gate_clip
        gate_inputs = x_projection[:, self.gate_rows] + self.apply_weights("hh", h, self.gate_rows)
        r, z = _apply_activation(gate_activation, gate_inputs, gate_clip).chunk(2, -1)
        if self.config.reset_after:
            h_projection = r * self.apply_weights("hh", h, self.candidate_rows)
        else:
            h_projection = self.apply_weights("hh", r * h, self.candidate_rows)
        candidate_input = x_projection[:, self.candidate_rows] + h_projection
        n = _apply_activation(candidate_activation, candidate_input, gate_clip)
        return z * h_prev + (1 - z) * n

    def project_input(self, x: Tensor) -> Tensor:
        if self.config.cell == "GRU" and self.config.layer_norm:
            row_groups = (self.gate_rows, self.candidate_rows)
            return torch.cat([self.apply_weights("ih", x, rows) for rows in row_groups], -1)
        return self.apply_weights("ih", x, _ALL_ROWS)

    def apply_weights(self, suffix: str, x: Tensor, rows: slice) -> Tensor:
        """Applies `rows` of the matrix, the gain and the bias whose names end in `suffix`."""
        weight = self.weights[f"weight_{suffix}"]
        if self.config.gate_masks:  # x is (gates, ..., features).
            gate_weights = weight.reshape(len(x), -1, weight.shape[1])
            projection = torch.einsum("g...k,ghk->...gh", x, gate_weights).flatten(-2)[..., rows]
        else:
            projection = functional.linear(x, weight[rows])
        return self.apply_norm_and_bias(suffix, projection, rows)

    def apply_norm_and_bias(self, suffix: str, x: Tensor, rows: slice) -> Tensor:
        """Applies layer normalization if `layer_norm` is set, and then the bias if it exists."""
        if self.config.layer_norm:
            # Avoids functional.layer_norm, whose higher-order derivatives have had bugs.
            centered = x - x.mean(-1, keepdim=True)
            x = centered * (centered.square().mean(-1, keepdim=True) + LAYER_NORM_EPSILON).rsqrt()
            x = x * self.weights[f"gain_{suffix}"][rows]
        return x + self.weights[f"bias_{suffix}"][rows] if f"bias_{suffix}" in self.weights else x


class _TimeLoop:
    """The loop over timesteps, with the step masks and the seed that all sublayers share."""

    def __init__(
        self, spec: LayerSpec, axes: Axes, steps: StepTensors, x: Tensor, seed: int | None
    ) -> None:
        self.spec = spec
        self.axes = axes
        self.seed = seed
        self.device = x.device
        self.dtype = x.dtype
        lengths, mask, reset = (None if tensor is None else tensor.to(x.device) for tensor in steps)
        length_mask = None
        if lengths is not None:
            timesteps = torch.arange(axes.step_count, device=x.device)
            length_mask = (timesteps[:, None] < lengths)[..., None]
        self.active_mask = length_mask if mask is None else self.make_step_mask(mask, length_mask)
        self.reset_mask = None if reset is None else self.make_step_mask(reset, length_mask)

    def make_step_mask(self, flags: Tensor, length_mask: Tensor | None) -> Tensor:
        """Returns booleans of shape (steps, batch, 1), which are False in the padding."""
        step_mask = _to_time_major(self.axes, flags).bool()[..., None]
        return step_mask if length_mask is None else step_mask & length_mask

    def draw_mask(
        self, rate: float, sublayer_index: int, salt: int, step_count: int, width: int
    ) -> Tensor:
        """Each element is True with probability `rate`. A seed reproduces the engine's mask."""
        shape = (step_count, self.axes.batch_size, width)
        if self.seed is None:
            return torch.rand(shape, device=self.device) < rate
        return torch.from_numpy(masks.sample_mask(rate, self.seed, sublayer_index, salt, shape))

    def draw_dropout_scales(
        self, rate: float, sublayer_index: int, salt: int, step_count: int
    ) -> Tensor | None:
        if not (rate and self.spec.training):
            return None
        width = self.spec.state_widths[0]
        keep_mask = ~self.draw_mask(rate, sublayer_index, salt, step_count, width)
        return keep_mask.to(self.dtype) * (1 / (1 - rate) if rate < 1 else 0)

    def draw_zoneout_masks(self, sublayer_index: int) -> list[Tensor]:
        """Returns a mask for each state tensor, which is True where it keeps its previous value."""
        rate = self.spec.config.zoneout
        if not (rate and self.spec.training):
            return []
        step_count = self.axes.step_count
        return [
            self.draw_mask(rate, sublayer_index, Salt.ZONEOUT_H + state_index, step_count, width)
            for state_index, width in enumerate(self.spec.state_widths)
        ]

    def merge_states(
        self, t: int, state: list[Tensor], new_state: list[Tensor], zoneout_masks: list[Tensor]
    ) -> list[Tensor]:
        """Applies zoneout to `new_state`, and keeps `state` where step `t` is inactive."""
        rate = self.spec.config.zoneout
        if zoneout_masks:
            triples = zip(zoneout_masks, state, new_state, strict=True)
            new_state = [
                torch.where(mask[t], previous, candidate) for mask, previous, candidate in triples
            ]
        elif rate:
            pairs = zip(state, new_state, strict=True)
            new_state = [rate * previous + (1 - rate) * candidate for previous, candidate in pairs]
        if self.active_mask is not None:
            pairs = zip(state, new_state, strict=True)
            new_state = [
                torch.where(self.active_mask[t], candidate, previous)
                for previous, candidate in pairs
            ]
        return new_state

    def zero_inactive_steps(self, sequence: Tensor) -> Tensor:
        """Inactive steps may hold NaN, which a multiplication by zero would propagate."""
        return sequence if self.active_mask is None else torch.where(self.active_mask, sequence, 0)

    def run_sublayer(
        self, sublayer: _Sublayer, sublayer_index: int, x: Tensor, state: list[Tensor]
    ) -> list[Tensor]:
        """Returns y and the final state tensors."""
        config = self.spec.config
        step_count = self.axes.step_count
        is_reversed = config.reverse or sublayer_index % config.directions == 1
        recurrent_scales = self.draw_dropout_scales(
            config.recurrent_dropout, sublayer_index, Salt.RECURRENT_DROPOUT, step_count=1
        )
        zoneout_masks = self.draw_zoneout_masks(sublayer_index)
        x = self.zero_inactive_steps(x)
        h_scales = [None if recurrent_scales is None else recurrent_scales[0]] * step_count
        if config.gate_masks:  # For each gate, x holds its input and then its dropout scales for h.
            gate_blocks = torch.stack(x.chunk(len(config.gate_order), -1))
            x = gate_blocks[..., : -config.hidden_size]
            h_scales = list(gate_blocks[..., -config.hidden_size :].unbind(1))
        x_projections = sublayer.project_input(x).unbind()
        outputs = []
        for t in range(step_count - 1, -1, -1) if is_reversed else range(step_count):
            # reset[t] separates steps t - 1 and t, so in reverse it applies before step t - 1.
            reset_index = t + 1 if is_reversed else t
            if self.reset_mask is not None and reset_index < step_count:
                state = [torch.where(self.reset_mask[reset_index], 0, part) for part in state]
            h_scale = h_scales[t]
            h = state[0] if h_scale is None else state[0] * h_scale
            new_state = sublayer.run_step(x_projections[t], h, state)
            state = self.merge_states(t, state, new_state, zoneout_masks)
            outputs.append(state[0])
        if is_reversed:
            outputs.reverse()
        y = self.zero_inactive_steps(torch.stack(outputs) if step_count else state[0][None][:0])
        return [self.apply_output_dropout(sublayer_index, y), *state]

    def apply_output_dropout(self, sublayer_index: int, y: Tensor) -> Tensor:
        """As in torch.nn, `dropout` does not apply to the last layer."""
        config = self.spec.config
        if sublayer_index >= self.spec.sublayer_count - config.directions:
            return y
        step_count = self.axes.step_count
        scales = self.draw_dropout_scales(config.dropout, sublayer_index, Salt.DROPOUT, step_count)
        return y if scales is None else y * scales


def run_layer(
    spec: LayerSpec,
    layout: Layout,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    steps: StepTensors,
    seed: int | None = None,
) -> list[Tensor]:
    """Returns y and the final state tensors. An empty `state` means zeros."""
    config = spec.config
    axes = layout.get_axes(config, x)
    loop = _TimeLoop(spec, axes, steps, x, seed)
    state_axes = (spec.sublayer_count, axes.batch_size)
    state = [part.reshape(*state_axes, part.shape[-1]) for part in state]
    state = state or [x.new_zeros(*state_axes, width) for width in spec.state_widths]
    weight_iterator = iter(weights)
    y = _to_time_major(axes, layout.to_canonical(x))
    sublayer_outputs = []
    with torch.autocast("cpu", enabled=False):
        for index, (_, direction, _) in enumerate(config.iter_sublayers()):
            named_weights = {name: next(weight_iterator) for name in spec.sublayer_weight_names}
            sublayer = _Sublayer(config, direction, named_weights)
            initial_state = [part[index] for part in state]
            sublayer_outputs.append(loop.run_sublayer(sublayer, index, y, initial_state))
            if direction + 1 == config.directions:
                layer_outputs = sublayer_outputs[-config.directions :]
                y = torch.cat([outputs[0] for outputs in layer_outputs], -1)
    final_state = [
        torch.stack([outputs[1 + state_index] for outputs in sublayer_outputs])
        for state_index in range(len(state))
    ]
    if axes.batch_first:
        y = y.transpose(0, 1)
    elif not axes.is_batched:
        y = y[:, 0]
        final_state = [part[:, 0] for part in final_state]
    final_state = [layout.state_from_canonical(part) for part in final_state]
    return [layout.from_canonical(y), *final_state]


def compute_gradients(
    function: Callable[..., list[Tensor]],
    inputs: Sequence[Tensor],
    d_outputs: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Runs a backward pass through `function` that can itself be differentiated or batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Without aliases, the gradient through a state that depends on the weights counts twice.
        aliases = [tensor.view_as(tensor) for tensor in inputs]
        outputs = function(*aliases)
    differentiable_pairs = [
        (output, d_output)
        for output, d_output in zip(outputs, d_outputs, strict=True)
        if d_output is not None and output.requires_grad
    ]
    gradients = iter(
        torch.autograd.grad(
            [output for output, _ in differentiable_pairs],
            [alias for alias in aliases if alias.requires_grad],
            [d_output for _, d_output in differentiable_pairs],
            create_graph=create_graph,
            materialize_grads=True,
        )
    )
    return [next(gradients) if alias.requires_grad else None for alias in aliases]


def _to_time_major(axes: Axes, tensor: Tensor) -> Tensor:
    if axes.batch_first:
        return tensor.transpose(0, 1)
    return tensor if axes.is_batched else tensor[:, None]
