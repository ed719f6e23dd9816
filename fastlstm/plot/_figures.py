"""Creates figures, legends and labels."""

from collections.abc import Iterable

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text


def create_panels(panel_count: int, panel_height: float) -> tuple[Figure, list[Axes]]:
    """Returns a figure and its column of axes, which share x. `panel_height` is in inches."""
    figure, grid = pyplot.subplots(
        panel_count,
        sharex=True,
        squeeze=False,
        figsize=(9, panel_count * panel_height + 0.5),
        layout="constrained",
    )
    return figure, list(grid[:, 0])


def create_axes() -> Axes:
    """Returns the only axes of a new figure."""
    _, (ax,) = create_panels(1, panel_height=4)
    return ax


def get_figure(ax: Axes) -> Figure:
    """Returns the root figure, also if `ax` is in a subfigure."""
    figure: Figure = ax.figure.figure
    return figure


def disable_markup(texts: Iterable[Text]) -> None:
    """Prevents labels from the user from being parsed as mathtext or TeX."""
    for text in texts:
        text.set(parse_math=False, usetex=False)


def add_legend(ax: Axes, labeled_lines: list[tuple[str, Line2D]]) -> None:
    if not any(label for label, _ in labeled_lines):
        return
    # The texts are set afterwards, because `legend` omits labels that start with an underscore.
    legend = ax.legend([line for _, line in labeled_lines], [" "] * len(labeled_lines))
    for text, (label, _) in zip(legend.get_texts(), labeled_lines, strict=True):
        text.set_text(label)
    disable_markup(legend.get_texts())
