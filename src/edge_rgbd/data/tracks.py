"""Read and write a directory from `collect`: each track's crops under `tracks/`, and their labels in `tracks.csv`.

A track is one object, followed through a video. All of its crops share one label, and stay in one split.
"""

import csv
import io
import logging
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from edge_rgbd.console import format_list
from edge_rgbd.data.samples import SPLITS, UNKNOWN, Sample, Split, clean_label
from edge_rgbd.data.saving import get_crop_paths
from edge_rgbd.data.tables import Grid, read_grid
from edge_rgbd.errors import InputError
from edge_rgbd.listing import find_entry, list_entries, list_subdirectories

logger = logging.getLogger(__name__)

TABLE_FILE, TRACKS_DIRECTORY, PAGE_FILE = "tracks.csv", "tracks", "index.html"
# An empty file in `TRACKS_DIRECTORY`, which distinguishes it from the directory of a class named `tracks`.
MARKER_FILE = ".collected"
# The label of a track that is not to be used.
IGNORE = "_ignore"
# `dropped` lists the numbers of crops that are not to be used. `proposed` is a model's guess, which is never used as a
# label. Similar tracks have the same number under `looks_like`.
COLUMNS = ("track", "label", "dropped", "proposed", "looks_like")

# These patterns match cells that a spreadsheet would reinterpret, and that are therefore written after an apostrophe.
# The page uses `ESCAPED_LABEL` too, so it must also be valid JavaScript. It adds numbers, dates, times and booleans.
_FORMULA = r"(?![-+][0-9.,]+$)[-+=@]"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_TIME_OR_EXPONENT = r"[0-9][et](?=[-+0-9])|[ap]m$"
ESCAPED_LABEL = re.compile(
    rf"'*(?:[-+=@]|(?:true|false)$|(?=.*[0-9])(?:[-+0-9.,:/%$\u20ac\u00a3() ]|{_TIME_OR_EXPONENT}|{_MONTH})+$)", re.I
)
_ESCAPED_CELL = re.compile(rf"'*{_FORMULA}")

_SPECIAL_LABELS = {"unknown": UNKNOWN, "ignore": IGNORE, "ignored": IGNORE}
# A browser gives a download such a name if it already has a file called `tracks.csv`.
_DOWNLOAD_NAME = re.compile(r"tracks ?(\(\d+\)|-\d+)\.csv")
_HELD_OUT_SHARE = 0.2


@dataclass
class Track:
    """One track of the table.

    Attributes:
        number: The track's number, which is also the name of its directory.
        cells: The unescaped values of `COLUMNS` other than `track`.
        crops: The numbers of the crops that have both of their files.
        row_index: The index of its row in `TrackTable.grid`. A track that the file lacks has an index past the end.
    """

    number: int
    cells: dict[str, str]
    crops: list[int]
    row_index: int

    @property
    def label(self) -> str:
        """The class's name, `UNKNOWN`, `IGNORE`, or an empty string if the user has not decided."""
        label = clean_label(self.cells["label"])
        return _SPECIAL_LABELS.get(label.lower().lstrip("_"), label)

    @property
    def dropped(self) -> list[int]:
        """The numbers of the crops that the user has dropped."""
        return sorted({int(number) for number in re.findall(r"\d+", self.cells["dropped"])})


@dataclass(frozen=True)
class TrackTable:
    """The contents of `tracks.csv`, with the tracks that it lacks.

    Attributes:
        path: The file, which need not exist.
        grid: The file's cells, including the rows and columns that the user has added.
        tracks: The tracks in the file's order, and then those that only have a directory.
    """

    path: Path
    grid: Grid
    tracks: list[Track]

    @property
    def column_names(self) -> list[str]:
        """The file's column names, and then any of `COLUMNS` that it lacks."""
        return self.grid.column_names + [name for name in COLUMNS if name not in self.grid.column_names]

    def build_rows(self) -> list[list[str]]:
        """Return the escaped cells to write: those of `grid`, updated with `tracks`."""
        names = self.column_names
        rows = [*self.grid.rows, *([] for track in self.tracks if track.row_index >= len(self.grid.rows))]
        rows = [[f"'{cell}" if re.match(_FORMULA, cell) else cell for cell in row] for row in rows]
        rows = [row + [""] * (len(names) - len(row)) for row in rows]
        for name in COLUMNS:
            rows[self.grid.header_index][column := names.index(name)] = name
            for track in self.tracks:
                cell = str(track.number) if name == "track" else track.cells[name]
                rows[track.row_index][column] = f"'{cell}" if _needs_escape(name, cell) else cell
        return rows

    def encode_csv(self) -> bytes:
        """Return the file's new content. It starts with a byte order mark, without which Excel misreads accents."""
        csv.writer(text := io.StringIO()).writerows(self.build_rows())
        return text.getvalue().encode("utf-8-sig")


def _needs_escape(column_name: str, cell: str) -> bool:
    return bool((ESCAPED_LABEL if column_name in ("label", "proposed") else _ESCAPED_CELL).match(cell))


def is_collected(root: Path) -> bool:
    """Tell whether `collect` wrote this directory, even if it was stopped before it wrote the table."""
    directory = root / TRACKS_DIRECTORY
    return bool(list_entries(directory) and (find_entry(root, TABLE_FILE) or (directory / MARKER_FILE).exists()))


def get_track_directory(root: Path, number: int) -> Path:
    """Return the directory of a track's crops."""
    return root / TRACKS_DIRECTORY / f"{number:05}"


def read_track_table(root: Path) -> TrackTable:
    """Read a directory's table and list its crops. Raise `InputError` if the table is invalid or ambiguous."""
    path = _find_table(root)
    grid = read_grid(path, COLUMNS[:2], {"looks like": "looks_like"}) if path else Grid([[]], [1], 0, [])
    while len(grid.rows) > 1 and not any(grid.rows[-1]):
        grid.rows.pop()
    if repeated := next((name for name in COLUMNS if grid.column_names.count(name) > 1), None):
        raise InputError(f"{path}: two columns are named {repeated!r}; rename one")
    tracks: dict[int, Track] = {}
    for index, row in grid.iterate_rows():
        location = f"{path}, line {grid.line_numbers[index]}"
        if not (row["track"] or row["label"] or row["dropped"]):
            continue
        # A spreadsheet may have formatted an integer with a thousands separator, or with decimals.
        if not (match := re.fullmatch(r"(\d{1,9}(?:[ ,.'\u00a0\u202f]\d{3}){,2})(?:[.,]00?)?", row["track"])):
            raise InputError(f"{location}: the track is {row['track']!r}; expected its number")
        if (number := int(re.sub(r"\D", "", match[1]))) in tracks:
            raise InputError(f"{location}: track {number} has two rows; remove one")
        if not re.fullmatch(r"(\d{1,9}( +|[,;] +|;|$))*", row["dropped"]):
            raise InputError(f"{location}: `dropped` is {row['dropped']!r}; expected numbers with spaces between them")
        cells = {x: row[x].removeprefix("'") if _needs_escape(x, row[x]) else row[x] for x in COLUMNS[1:]}
        tracks[number] = Track(number, cells, _list_crops(root, number), index)
    unlisted = {int(x.name) for x in list_subdirectories(root / TRACKS_DIRECTORY) if x.name.isdecimal()} - tracks.keys()
    for index, number in enumerate(sorted(unlisted), len(grid.rows)):
        tracks[number] = Track(number, dict.fromkeys(COLUMNS[1:], ""), _list_crops(root, number), index)
    return TrackTable(path or root / TABLE_FILE, grid, list(tracks.values()))


def _find_table(root: Path) -> Path | None:
    table = find_entry(root, TABLE_FILE)
    for download in (path for path in list_entries(root) if _DOWNLOAD_NAME.fullmatch(path.name.lower())):
        if table is None or download.stat().st_mtime > table.stat().st_mtime:
            raise InputError(
                f"{download} is newer than {TABLE_FILE}, and may hold your labels; rename it to {TABLE_FILE}, or "
                "remove it"
            )
    return table


def _list_crops(root: Path, track_number: int) -> list[int]:
    directory = get_track_directory(root, track_number)
    names = {entry.name for entry in list_entries(directory)}
    numbers = sorted(int(name[:-4]) for name in names if re.fullmatch(r"\d+\.png", name))
    return [number for number in numbers if all(path.name in names for path in get_crop_paths(directory, number))]


def read_tracks(root: Path) -> list[Sample]:
    """List the crops of the labelled tracks. Raise `InputError` if no track has a label yet."""
    tracks = read_track_table(root).tracks
    if not any(track.label for track in tracks):
        raise InputError(
            f"{root}: no track has a label yet. Name the tracks in {PAGE_FILE} and move the {TABLE_FILE} that it saves "
            f"into this directory, or fill in the column `label` of {TABLE_FILE}"
        )
    if unlabelled := [track.number for track in tracks if not track.label]:
        logger.info(f"Skipped: {len(unlabelled)} tracks have no label ({format_list(unlabelled, 10)}).")
    by_label = defaultdict[str, dict[int, list[int]]](dict)
    for track in (track for track in tracks if track.label not in ("", IGNORE)):
        if not track.crops:
            logger.warning(f"Skipped: track {track.number} has the label {track.label!r}, but no crops.")
        elif kept := sorted(set(track.crops) - set(track.dropped)):
            by_label[track.label][track.number] = kept
    splits = _choose_splits(by_label)
    return [
        Sample(*get_crop_paths(get_track_directory(root, number), crop), label, splits[number], f"track {number}")
        for label, crops_by_track in sorted(by_label.items())
        for number, crops in sorted(crops_by_track.items())
        for crop in crops
    ]


def _choose_splits(by_label: dict[str, dict[int, list[int]]]) -> dict[int, Split]:
    """Give each track a split. The tracks of a class may be different objects, so the longest go to training.

    A class needs three tracks to give one to calibration, and four to give one to testing. If no class has three, then
    one track must still be found for calibration.
    """
    splits: dict[int, Split] = {}
    for label, tracks in by_label.items():
        ordered = sorted(tracks, key=lambda number: (-len(tracks[number]), number))
        if label == UNKNOWN:
            splits |= {number: "test" if index % 3 == 2 else "calibration" for index, number in enumerate(ordered)}
            continue
        held_out_count = max(round(_HELD_OUT_SHARE * len(ordered)), 1)
        held_out: list[Split] = list(SPLITS[1 : max(len(ordered) - 1, 1)])
        train_count = len(ordered) - held_out_count * len(held_out)
        splits |= dict(zip(ordered, [*SPLITS[:1] * train_count, *held_out * held_out_count], strict=True))
    candidates = [
        (len(x), number)
        for label, tracks in by_label.items()
        if label != UNKNOWN and len(tracks) == 2
        for number, x in tracks.items()
    ]
    if candidates and all(len(tracks) < 3 for label, tracks in by_label.items() if label != UNKNOWN):
        splits[shortest := min(candidates)[1]] = "calibration"
        logger.warning(f"No class has three tracks, so track {shortest} calibrates, and is not trained on.")
    return splits
