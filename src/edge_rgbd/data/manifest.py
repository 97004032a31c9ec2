"""Read a dataset from a manifest: a CSV file with one row per crop.

A crop is one object's part of a colour image and of its depth image.
"""

import re
import unicodedata
from collections import defaultdict
from itertools import filterfalse
from pathlib import Path

from edge_rgbd.data.samples import SPLIT_SPELLINGS, SPLITS, Contents, Sample, clean_label
from edge_rgbd.data.tables import read_grid
from edge_rgbd.errors import InputError, prefix_errors
from edge_rgbd.vision.crops import Box

_REQUIRED = ("color", "depth", "label")
_COLUMNS = (*_REQUIRED, "split", "group", *Box._fields)
_COLUMN_SPELLINGS = {"colour": "color"}
# Columns with these names are ignored. Any other unknown column is an error, because it might be a misspelt split or
# box column.
_COMMENT_COLUMN = re.compile(r"|#.*|(note|comment|remark|description)s?|unnamed: \d+")


def read_manifest(path: Path) -> Contents:
    """List the crop of each row."""
    grid, samples = read_grid(path, _REQUIRED, _COLUMN_SPELLINGS), []
    for name in filterfalse(_COMMENT_COLUMN.fullmatch, grid.column_names):
        if name not in _COLUMNS:
            hint = f"the columns are {', '.join(_COLUMNS)}, and any that begins with # is ignored"
            raise InputError(f"{path}: unknown column {name!r}; {hint}")
        if grid.column_names.count(name) > 1:
            raise InputError(f"{path}: two columns are named {name!r}")
    for index, row in grid.iterate_rows():
        with prefix_errors(f"{path}, line {grid.line_numbers[index]}"):
            samples.append(_parse_row(row, path.parent))
    return Contents.from_candidates(samples)


def _parse_row(row: defaultdict[str, str], directory: Path) -> Sample:
    """Convert one row to a sample. Its paths are relative to `directory`."""
    for name in _REQUIRED:
        if not row[name]:
            raise InputError(f"no {name} is given")
    split = SPLIT_SPELLINGS.get(row["split"].lower())
    if row["split"] and not split:
        raise InputError(f"unknown split {row['split']!r}; the splits are {', '.join(SPLITS)}")
    color, depth = (_resolve_path(directory, row[name]) for name in ("color", "depth"))
    box_cells = [row[name] for name in Box._fields]
    box = Box.of(box_cells) if any(box_cells) else None
    return Sample(color, depth, clean_label(row["label"]), split, row["group"] or None, box)


def _resolve_path(directory: Path, cell: str) -> Path:
    """Return the path that a cell names, accepting backslashes and either Unicode form of an accent.

    macOS stores an accent as a character of its own, and other systems join it to its letter.
    """
    cell = cell.replace("\\", "/")
    forms = () if cell.isascii() else (cell, *(unicodedata.normalize(form, cell) for form in ("NFC", "NFD")))
    return directory / next((form for form in forms if (directory / form).is_file()), cell)
