"""Markdown output, with table columns that are also aligned in a terminal."""

from collections.abc import Sequence

MULTIPLICATION_SIGN = "\N{MULTIPLICATION SIGN}"


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Left-aligns the first column, and right-aligns the others, which are numeric."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    delimiter_row = ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])]

    def format_row(cells: Sequence[str]) -> str:
        numeric_cells = map(str.rjust, cells[1:], widths[1:], strict=True)
        return "| " + " | ".join([cells[0].ljust(widths[0]), *numeric_cells]) + " |"

    return "\n".join(map(format_row, [header, delimiter_row, *rows]))


def format_microseconds(seconds: float, thread_count: int | None = None) -> str:
    microseconds = seconds * 1e6
    text = f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:,.0f}"
    return text if thread_count is None else f"{text} ({thread_count})"


def format_ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}{MULTIPLICATION_SIGN}"


def print_section(title: str, *blocks: str) -> None:
    print(f"\n### {title}", *filter(None, blocks), sep="\n\n", flush=True)
