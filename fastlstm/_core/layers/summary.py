"""Formats the text of a layer's `summary`."""

import math

from fastlstm._core.config import Config, Shape
from fastlstm._core.native import get_parameter_shapes, select_sublayer_names


def format_summary(config: Config, title: str) -> str:
    leading_axes = "batch, steps" if config.batch_first else "steps, batch"
    sublayer_count = config.num_layers * config.directions
    state_shapes = ", ".join(
        f"{name} ({sublayer_count}, batch, {size})" for name, size in config.state_widths.items()
    )
    all_shapes = get_parameter_shapes(config)
    parameter_count = sum(map(math.prod, all_shapes.values()))
    lines = [
        title,
        f"  x           ({leading_axes}, {config.input_size})",
        f"  y           ({leading_axes}, {config.directions * config.output_size})",
        f"  state       {state_shapes}",
        f"  units       {config.hidden_size}; all steps share their weights, so any length works",
    ]
    for layer_index in range(config.num_layers):
        lines += _format_layer(config, all_shapes, layer_index)
    lines.append(f"  parameters  {parameter_count:,}")
    if config.bias and not _has_reset_after(config):
        merged_count = (
            parameter_count - sublayer_count * len(config.gate_order) * config.hidden_size
        )
        lines[-1] += f" ({merged_count:,} with the two biases merged, as in Keras)"
    return "\n".join(lines)


def _has_reset_after(config: Config) -> bool:
    """Whether the reset gate scales W_hn h + b_hn, so that the ih and hh terms cannot be merged."""
    return config.cell == "GRU" and config.reset_after


def _format_layer(config: Config, all_shapes: dict[str, Shape], layer_index: int) -> list[str]:
    suffix = f"_l{layer_index}"
    shapes = {name: all_shapes[name + suffix] for name in select_sublayer_names(suffix, all_shapes)}
    column_count, input_size = shapes["weight_ih"]
    row_count = input_size + config.output_size
    terms = [f"{row_count}×{column_count}"]
    if config.bias:
        terms.append(f"2×{column_count}")
    terms += [
        "×".join(map(str, shape))
        for name, shape in shapes.items()
        if name not in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    ]
    formula = f"2 directions × ({' + '.join(terms)})" if config.bidirectional else " + ".join(terms)
    parameter_count = config.directions * sum(map(math.prod, shapes.values()))
    gates = f"{len(config.gate_order)}×{config.hidden_size} ({', '.join(config.gate_order)})"
    label = "weights" if config.layer_norm or _has_reset_after(config) else "fused matrix"
    return [
        f"  layer {layer_index:<5} {label} [{row_count}, {column_count}]: "
        f"{input_size} inputs + {config.output_size} recurrent, to {gates}",
        *(f"    {name + suffix:<14}{shape}" for name, shape in shapes.items()),
        f"    {formula} = {parameter_count:,}",
    ]
