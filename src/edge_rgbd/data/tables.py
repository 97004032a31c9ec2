"""Read CSV files in the forms in which people and spreadsheets save them."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from edge_rgbd.errors import InputError
from edge_rgbd.files import read_text


@dataclass(frozen=True)
class Grid:
    """Every cell of a CSV file, without surrounding whitespace.

    Attributes:
        rows: All rows, including the header, the title rows above it and empty rows.
        line_numbers: The line on which each row starts.
        header_index: The index of the header in `rows`.
        column_names: The header's cells in lower case and in their standard spelling.
    """

    rows: list[list[str]]
    line_numbers: list[int]
    header_index: int
    column_names: list[str]

    def iterate_rows(self) -> Iterator[tuple[int, defaultdict[str, str]]]:
        """Yield the index of each non-empty data row, and its cells by column name. A missing cell is empty."""
        for index, row in enumerate(self.rows):
            if index > self.header_index and any(row):
                yield index, defaultdict(str, zip(self.column_names, row, strict=False))


def read_grid(path: Path, required: Sequence[str], spellings: Mapping[str, str]) -> Grid:
    """Read a CSV file whose delimiter is a comma, a semicolon or a tab.

    Args:
        path: The file.
        required: Column names, of which the header is the first row to have at least two.
        spellings: The standard name for each alternative column name.

    Raises:
        InputError: There is no header, a quote is not closed, or a row is longer than the header.
    """
    # With the extra empty line, a quote that is not closed in the last row also spans several lines.
    lines = [*io.StringIO(read_text(path, "a list or record"), newline=""), "\n"]
    for delimiter in ",;\t":
        for header_index, (_, row) in enumerate(_parse_rows(path, lines, delimiter)):
            names = [spellings.get(cell.lower(), cell.lower()) for cell in row]
            if len(set(required) & set(names)) < 2:
                continue
            line_numbers, rows = map(list, zip(*_parse_rows(path, lines, delimiter), strict=True))
            for index in range(header_index + 1, len(rows)):
                start, end = line_numbers[index], line_numbers[index + 1] if index + 1 < len(rows) else len(lines) + 1
                values = [cell for name, cell in zip(names, rows[index], strict=False) if name in required]
                if end - start > 1 and _has_unclosed_quote(lines[start - 1 : end - 1], delimiter, values):
                    raise InputError(f'{path}, line {start}: a quote (") is not closed; close it or remove it')
                if any(rows[index][len(names) :]):
                    raise InputError(
                        f"{path}, line {start}: more cells than the header has; add a column to the header, or put "
                        f"quotes around a cell that contains {delimiter!r}"
                    )
            return Grid(rows, line_numbers, header_index, names)
    raise InputError(f"{path}: no header row with the columns {', '.join(required)}")


def _parse_rows(path: Path, lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader, line_number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            yield line_number, [cell.strip() for cell in row]
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line_number}: not CSV, or a quote is not closed ({error})") from error


def _has_unclosed_quote(row_lines: list[str], delimiter: str, required_values: list[str]) -> bool:
    """Tell whether a row that spans several lines has absorbed other rows, rather than having a multi-line cell."""
    try:
        next(csv.reader(row_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return any(delimiter in line for value in required_values for line in value.splitlines()[1:])
