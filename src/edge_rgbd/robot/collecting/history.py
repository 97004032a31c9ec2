"""What `collect` records about a directory, apart from the labels. `tracks.csv` can be replaced without losing it."""

import uuid
from pathlib import Path

import msgspec

from edge_rgbd.data.tracks import TRACKS_DIRECTORY, TrackTable
from edge_rgbd.files import from_versioned_json, read_text, write_atomically

_HISTORY_FILE, _FORMAT = Path(TRACKS_DIRECTORY, ".history.json"), 3


class TrackRecord(msgspec.Struct):
    """The time of the collection that added a track, or 0 if unknown, and the initial values of two of its cells."""

    collected_ms: int
    proposed: str
    looks_like: str


class History(msgspec.Struct):
    """The record of a collected directory.

    Attributes:
        format: The version of this structure.
        dataset_id: A random identifier, which differs even if one recording is collected twice into the same path.
        classes: The classes of the last model that was used, which the page suggests as labels.
        tracks: Every track that the directory has ever had, by its number.
    """

    format: int = _FORMAT
    dataset_id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    classes: list[str] = msgspec.field(default_factory=list)
    tracks: dict[int, TrackRecord] = msgspec.field(default_factory=dict)

    @classmethod
    def read_file(cls, root: Path) -> "History":
        """Return the history of a directory, or an empty one if it has none."""
        if not (path := root / _HISTORY_FILE).exists():
            return cls()
        return from_versioned_json(read_text(path, "a list or record"), cls, newest=_FORMAT, path=path)

    def write_file(self, root: Path) -> None:
        """Store the history in a directory."""
        write_atomically(root / _HISTORY_FILE, msgspec.json.encode(self))

    def merge_table(self, table: TrackTable, now_ms: int) -> None:
        """Record the tracks of `table` that have no record yet, and fill in the cells of those that its file lacks."""
        for track in table.tracks:
            has_row = track.row_index < len(table.grid.rows)
            record = TrackRecord(0 if has_row else now_ms, track.cells["proposed"], track.cells["looks_like"])
            if track.crops:
                record = self.tracks.setdefault(track.number, record)
            if not has_row:
                track.cells |= {"proposed": record.proposed, "looks_like": record.looks_like}
