"""The CSV reader of forecast.py, classify.py and ladder.py, and its command-line options.

Each ValueError names the invalid column or value, and the option that resolves it.
"""

import argparse
from collections.abc import Iterable

import duckdb
import pandas as pd

MISSING_VALUES = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL"]
# By decimal mark. The last three are the space, no-break space and narrow no-break space.
THOUSANDS_SEPARATORS = {".": "[,' \xa0\u202f]", ",": "[.' \xa0\u202f]"}
DUCKDB_SETTINGS = {
    "header": False,
    "all_varchar": True,  # The id "007" is not 7, and the label "NA" is not a missing value.
    "quote": '"',
    "escape": '"',
    "comment": "",  # A row may start with "#N/A".
    "null_padding": True,
    "strict_mode": False,  # Accepts mixed line endings.
    "hive_partitioning": False,  # A directory named "a=1" adds no column.
    "sample_size": -1,
    "parallel": False,
}
LAYOUT_HINT = (
    "Pass --skip-rows for lines above the header, or --separator if the fields are split wrongly: "
    "decimal commas need --separator ';' --decimal ,"
)


def add_format_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("file format")
    group.add_argument(
        "--decimal", choices=".,", help="the decimal mark; the other one separates thousands"
    )
    group.add_argument("--separator", help="the field delimiter; detected by default")
    group.add_argument("--encoding", default="utf-8", choices=["utf-8", "utf-16", "latin-1"])
    group.add_argument("--skip-rows", type=int, help="the number of lines above the header")


def read_table(options: argparse.Namespace) -> pd.DataFrame:
    """Returns the cells of `options.file` as text. The index skips each empty row."""
    settings = DUCKDB_SETTINGS | {"encoding": options.encoding}
    if options.separator:
        settings["delim"] = options.separator
    # Without `skip`, DuckDB may split at decimal commas and parse the header as a title.
    if options.skip_rows or options.decimal == ",":
        settings["skip"] = options.skip_rows or 0
    placeholders = ", ".join(f"{name} = ?" for name in settings)
    query = f"FROM read_csv(?, {placeholders})"
    try:
        cells = duckdb.execute(query, [options.file, *settings.values()]).df()
    except duckdb.Error as error:
        cause = str(error).partition("\n\n")[0]
        raise ValueError(
            f"{cause}\nCheck the path, --encoding and --separator, or save the file as UTF-8."
        ) from error
    cells = cells.fillna("").astype(str)
    cells = cells.apply(lambda column: column.str.strip().str.normalize("NFC"))
    cells = cells[(cells != "").any(axis=1)]
    if len(cells) < 2:
        raise ValueError(
            f"the file has {len(cells)} non-empty rows, expected a header and at least 1 data row"
        )
    # A title above the header fills only the first column.
    header_index = (cells.iloc[:, 1:] != "").any(axis=1).argmax()
    return apply_header(cells.iloc[header_index + 1 :], list(cells.iloc[header_index]))


def apply_header(rows: pd.DataFrame, header: list[str]) -> pd.DataFrame:
    """Names the columns. An unnamed column is dropped if it is empty or holds row numbers."""
    if rows.empty:
        raise ValueError(
            f"the file has 0 data rows below the header {header!r:.200}, expected at least 1. "
            f"{LAYOUT_HINT}"
        )
    row_numbers = [str(number) for number in range(len(rows) + 1)]
    columns = {}
    for index, name in enumerate(header):
        values = rows.iloc[:, index]
        if not name and (
            (values == "").all() or list(values) in (row_numbers[:-1], row_numbers[1:])
        ):
            continue
        if not any(header[index:]):
            raise ValueError(
                f"a row has a value in field {index + 1}, expected only the named fields of the "
                f"header {header!r:.200}. {LAYOUT_HINT}"
            )
        name = name or f"column{index + 1}"
        if name.casefold() in map(str.casefold, columns):
            raise ValueError(
                f"the header {header!r:.200} has the duplicate name {name!r:.60}, expected unique "
                f"names. {LAYOUT_HINT}"
            )
        columns[name] = values
    return pd.DataFrame(columns)


def find_column(table: pd.DataFrame, name: str, option: str) -> str:
    """Returns the column that `option` names, in any letter case."""
    for column in table:
        if column.casefold() == name.casefold():
            return column
    raise ValueError(
        f"the file has no column {name!r:.60}, expected one of {list(table)!r:.200} as {option}. "
        "Pass --skip-rows if those names are not the header"
    )


def select_columns(table: pd.DataFrame, names: list[str] | None, option: str) -> list[str]:
    """Returns the columns that `option` names. It may be omitted if `table` has one column."""
    if names:
        return [find_column(table, name, option) for name in names]
    if table.columns.empty:
        raise ValueError(
            f"the file has 0 unused columns for {option}, expected at least 1. {LAYOUT_HINT}"
        )
    if len(table.columns) > 1:
        raise ValueError(
            f"{option} is unset and has {len(table.columns)} candidate columns, expected 1: "
            f"{list(table)!r:.200} may include a time, an index or comments. "
            f"Pass {option} NAME for each column to use"
        )
    return list(table)


def match_numbers(values: Iterable[str], mark: str | None = None) -> pd.Series:
    """Returns a mask of the values that are numbers with that decimal mark, by default either."""
    if mark is None:
        return match_numbers(values, ".") | match_numbers(values, ",")
    integer = rf"([0-9]+|[1-9][0-9]{{0,2}}({THOUSANDS_SEPARATORS[mark]}[0-9]{{3}})+)"
    pattern = rf"[-+]?({integer}([{mark}][0-9]*)?|[{mark}][0-9]+)([eE][-+]?[0-9]+)?"
    return pd.Series(values, dtype=str).str.fullmatch(pattern)


def parse_numbers(column: pd.Series, decimal: str | None) -> pd.Series:
    """Converts a column of text to numbers, with NaN for each of MISSING_VALUES."""
    values = column[~column.isin(MISSING_VALUES)]
    if values.empty:
        raise ValueError(f"column {column.name!r} is empty, expected numbers")
    mark = decimal or "."
    other_mark = "," if mark == "." else "."
    invalid = values[~match_numbers(values, mark)]
    if not invalid.empty:
        hint = "Correct the cell, or check --skip-rows, --separator and --decimal"
        if match_numbers(invalid, other_mark).iloc[0]:
            hint = f"If the decimal mark is {other_mark!r}, pass --decimal {other_mark}"
        raise ValueError(
            f"column {column.name!r:.60} contains {invalid.iloc[0]!r:.60}, expected a number. "
            f"{hint}"
        )
    values_with_mark = values[values.str.contains("[.,]")]
    if decimal is None and not values_with_mark.empty and match_numbers(values, other_mark).all():
        raise ValueError(
            f"column {column.name!r:.60} contains {values_with_mark.iloc[0]!r:.60}, whose "
            "separator may mark decimals or thousands; expected --decimal to be set. "
            "--decimal . reads 1,064 as 1064, and --decimal , reads 1.064 as 1064"
        )
    digits = values.str.replace(THOUSANDS_SEPARATORS[mark], "", regex=True)
    return pd.to_numeric(digits.str.replace(mark, ".")).reindex(column.index)


def parse_columns(table: pd.DataFrame, decimal: str | None) -> pd.DataFrame:
    return pd.DataFrame({name: parse_numbers(table[name], decimal) for name in table})
