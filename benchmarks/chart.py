"""The README's chart: fastlstm's speedup over the peers in each case."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.cases import MODES, format_mode
from benchmarks.markdown import MULTIPLICATION_SIGN
from benchmarks.peer_tables import BASELINE_TITLES, Comparison

COLORS = {
    "inference": "#2b6cb0",
    "training": "#c05621",
    "int16_training": "#b7791f",
    "int8_training": "#c53030",
    "int16": "#2f855a",
    "int8": "#6b46c1",
}


def save_chart(comparisons: Sequence[Comparison], caption: str, path: Path) -> None:
    """Plots one bar chart per mode. The suffix of `path` selects the file format."""
    speedups = {
        (row.mode, row.case.name): row.speedup for row in comparisons if row.speedup is not None
    }
    if not speedups:
        raise SystemExit(
            "--chart requires fastlstm, at least one peer and at least one fixed case."
        )
    names = list(dict.fromkeys(name for _, name in speedups))
    modes = [mode for mode in MODES if (mode, names[0]) in speedups]

    figure = Figure(figsize=(3 + 2.2 * len(modes), 1.1 + 0.25 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(modes), sharey=True, squeeze=False)[0]
    for panel, mode in zip(panels, modes, strict=True):
        values = [speedups[mode, name] for name in names]
        bars = panel.barh(names, values, height=0.7, color=COLORS[mode])
        # A white background keeps a label readable where it overlaps the line at ratio 1.
        background = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        label_format = "{:.1f}" + MULTIPLICATION_SIGN
        panel.bar_label(bars, fmt=label_format, padding=3, fontsize=9, bbox=background)
        panel.axvline(1, color="black", linewidth=0.8, linestyle="--")
        title = f"{format_mode(mode)}\nagainst {BASELINE_TITLES[mode]}"
        panel.set_title(title, loc="left", fontsize=10)
        panel.set(xlim=(0, 1.15 * max(1, *speedups.values())), ylim=(len(names) - 0.4, -0.6))
        panel.set_xticks([1], [f"1{MULTIPLICATION_SIGN}"])
        panel.tick_params(length=0, labelsize=9)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(caption, fontsize=9, color="#555555")

    # Text elements instead of paths reduce the SVG's size. Fixed ids and no date reduce its diffs.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastlstm"}):
        figure.savefig(path, dpi=110, metadata={"Date": None})
