"""Write `tracks.csv` and the page on which the user labels the tracks.

A browser does not let a local page read `tracks.csv`, but it does let it load a script. The table is therefore also
written as a script, the snapshot, which an open page loads again before it saves.
"""

import json
import os
import time
from pathlib import Path

from edge_rgbd.data import tracks
from edge_rgbd.data.samples import UNKNOWN
from edge_rgbd.files import write_atomically, write_together
from edge_rgbd.reports.pages import render_page
from edge_rgbd.robot.collecting.history import History

_SNAPSHOT_FILE = f"{tracks.TRACKS_DIRECTORY}/.snapshot.js"


def write_table_and_page(root: Path, table: tracks.TrackTable, history: History) -> None:
    """Write the table, its snapshot and `index.html`. `history` must have every track of `table` that has crops."""
    # The table keeps the modification time of the user's last change. Comparing a download's time with that tells
    # which of the two has the newer labels, both in the page and for a file such as `tracks (1).csv`.
    now_ns = time.time_ns()
    modified_ns = min(table.path.stat().st_mtime_ns, now_ns) if table.path.exists() else now_ns
    write_atomically(table.path, table.encode_csv())
    os.utime(table.path, ns=(now_ns, modified_ns))
    snapshot = {
        "datasetId": history.dataset_id,
        "writtenMs": now_ns / 1e6,
        "tableModifiedMs": modified_ns / 1e6,
        "classes": history.classes,
        "columns": table.column_names,
        "rows": table.build_rows(),
        "tracks": [
            {
                "number": track.number,
                "collectedMs": history.tracks[track.number].collected_ms,
                "rowIndex": track.row_index,
                "crops": track.crops,
                "cells": track.cells | {"dropped": " ".join(map(str, track.dropped))},
            }
            for track in table.tracks
            if track.crops
        ],
    }
    settings = {
        "snapshotFile": _SNAPSHOT_FILE,
        "tracksDirectory": tracks.TRACKS_DIRECTORY,
        "tableFile": tracks.TABLE_FILE,
        "escapedLabel": tracks.ESCAPED_LABEL.pattern,
        "unknown": UNKNOWN,
        "ignore": tracks.IGNORE,
    }
    page = render_page("tracks.html", settings=settings, name=root.resolve().name)
    script = f"document.currentScript.snapshot = {json.dumps(snapshot, separators=(',', ':'))};\n"
    write_together({root / _SNAPSHOT_FILE: script.encode(), root / tracks.PAGE_FILE: page.encode(errors="replace")})
