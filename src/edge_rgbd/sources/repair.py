"""Name the command that repairs a truncated or corrupt recording."""

import shlex
from pathlib import Path

_REPAIRS = {
    ".mcap": "`mcap recover {path} -o recovered.mcap`",
    ".db3": "`sqlite3 {path} 'PRAGMA writable_schema=ON' .dump | sed 's/^ROLLBACK/COMMIT/' | sqlite3 recovered.db3` "
    "(or `.recover` instead of `.dump`, if your sqlite3 supports it)",
    ".bag": "`rosbag reindex {path}`",
    ".active": "`rosbag reindex {path} && rosbag fix {path} recovered.bag`",
    ".mkv": "`mkvmerge -o recovered.mkv {path}`",
}


def format_repair_hint(path: Path) -> str:
    """Return a sentence that tells how to repair a recording's file, or the metadata of a bag's directory."""
    if path.is_dir():
        return f"If its metadata.yaml is damaged, delete that file or run `ros2 bag reindex {shlex.quote(str(path))}`"
    repair = _REPAIRS[path.suffix.lower()].format(path=shlex.quote(str(path)))
    return f"If it is truncated or corrupt, repair it with {repair}"
