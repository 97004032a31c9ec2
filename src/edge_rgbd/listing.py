"""List the files in a user's directory in a stable order, without hidden and system files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from edge_rgbd.errors import InputError
from edge_rgbd.files import wrap_os_errors

_DIGITS = re.compile(r"\d+")
# Operating systems, file servers and archive tools create these directories. They never hold data.
_SYSTEM_DIRECTORIES = ("__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information", "@eaDir")


def get_natural_key(name: str) -> tuple[str, str]:
    """Return a sort key that compares digits as numbers, so that frame 9 comes before frame 10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(24), name), name


def list_entries(directory: Path) -> list[Path]:
    """Return a directory's visible entries in natural order. A path that is not a directory has none."""
    with wrap_os_errors(directory):
        paths = directory.iterdir() if directory.is_dir() else ()
        visible = [path for path in paths if not path.name.startswith(".") and path.name not in _SYSTEM_DIRECTORIES]
    return sorted(visible, key=lambda path: get_natural_key(path.name))


def list_files(directory: Path, *suffixes: str) -> list[Path]:
    """Return the visible files in a directory that have one of the lower-case `suffixes`, ignoring case."""
    return [path for path in list_entries(directory) if path.suffix.lower() in suffixes and path.is_file()]


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the visible directories in a directory."""
    return [path for path in list_entries(directory) if path.is_dir()]


def walk_files(directory: Path, parents: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Path]]:
    """Yield every visible file below a directory, as the names of the subdirectories that lead to it and its path.

    Symbolic links are followed, except those that point to an enclosing directory and would form a loop.
    """
    for path in list_entries(directory):
        if not path.is_dir():
            yield parents, path
        elif not (path.is_symlink() and any(map(path.samefile, path.absolute().parents))):
            yield from walk_files(path, (*parents, path.name))


def find_entry(directory: Path, *names: str) -> Path | None:
    """Return the path of the first of the lower-case `names` that is in the directory, ignoring case, or None."""
    paths = {path.name.lower(): path for path in list_entries(directory)}
    return next((paths[name] for name in names if name in paths), None)


def to_utf8_path(path: str | Path) -> str:
    """Return an absolute path for a C library. OpenCV and the camera SDKs crash on one that is not UTF-8."""
    try:
        return os.fsencode(Path(path).absolute()).decode()
    except UnicodeDecodeError as error:
        raise InputError(f"{str(Path(path).absolute())!a}: this path is not UTF-8; use another name") from error
