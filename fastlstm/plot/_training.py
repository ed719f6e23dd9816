"""Plots of gradient norms and of losses."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastlstm._core.checks import array_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.gradients import Gradients
from fastlstm.plot._figures import add_legend, create_axes, get_figure

_MAX_LINEAR_SCALE_RATIO = 10  # A loss whose max / min exceeds this selects a log scale.


def gradient_flow(grads: Gradients | Mapping[str, Gradients], *, ax: Axes | None = None) -> Figure:
    """Plots the norm of the gradient at h for each step, on a log scale.

    A sloped line indicates vanishing or exploding gradients. Steps with a norm of 0 are omitted.
    `grads` is the result of `backward`, or a mapping from names to such results.
    """
    curves: list[tuple[str, Array]] = []
    for name, gradients in (grads if isinstance(grads, Mapping) else {"": grads}).items():
        if not isinstance(gradients, Gradients):
            raise TypeError(
                f"grads contains a {type(gradients).__name__}, expected the result of backward."
            )
        has_sublayers = len(gradients.step_norms) > 1
        for index, norms in enumerate(gradients.step_norms):
            label = f"{name} sublayer {index}".strip() if has_sublayers else str(name)
            curves.append((label, np.where(np.isfinite(norms) & (norms > 0), norms, np.nan)))
    ax = ax or create_axes()
    add_legend(ax, [(label, ax.plot(norms)[0]) for label, norms in curves])
    ax.set(xlabel="step", ylabel="norm of the gradient at h", yscale="log")
    return get_figure(ax)


def training_curves(model: object, *, ax: Axes | None = None) -> Figure:
    """Plots the losses by epoch, of a fitted model or of a mapping from names to loss lists."""
    history = getattr(model, "history_", model)
    if not isinstance(history, Mapping):
        raise TypeError(f"model is a {type(model).__name__}, expected a fitted model or a mapping.")
    curves = {
        name: array_checks.as_real_array(str(name), losses)
        for name, losses in history.items()
        if len(losses)
    }
    ax = ax or create_axes()
    labeled_lines = [
        (str(name), ax.plot(np.arange(1, len(losses) + 1), losses, marker=".")[0])
        for name, losses in curves.items()
    ]
    add_legend(ax, labeled_lines)
    uses_log_scale = any(
        losses.min() > 0 and losses.max() > _MAX_LINEAR_SCALE_RATIO * losses.min()
        for losses in curves.values()
    )
    ax.set(xlabel="epoch", ylabel="loss", yscale="log" if uses_log_scale else "linear")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return get_figure(ax)
