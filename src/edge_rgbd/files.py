"""Read users' files within size limits, and write files so that an interruption never leaves one incomplete."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from edge_rgbd.errors import InputError, one_line
from edge_rgbd.limits import FILE_BYTES, FileKind, check_limit

T = TypeVar("T")

LOCK_FILE = ".lock"

# The name of a temporary file that `write_together` has not yet renamed to its final name.
_PARTIAL = re.compile(r"\..+\.[0-9a-f]{32}\.partial")


@contextmanager
def wrap_os_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` from reading a user's file into an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def read_bytes(path: Path, kind: FileKind) -> bytes:
    """Read a whole file. Raise `InputError` if it is unreadable or exceeds the size limit for its kind."""
    with wrap_os_errors(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        check_limit(size, f"bytes in {kind}", path)
        # A pipe or a device reports no size, so it is read only up to the limit.
        content = file.read(size or FILE_BYTES[kind] + 1)
    check_limit(len(content), f"bytes in {kind}", path)
    return content


def read_text(path: Path, kind: FileKind) -> str:
    """Read a whole UTF-8 file. Raise `InputError` if it is unreadable, not UTF-8 or too large for its kind."""
    try:
        return read_bytes(path, kind).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def read_prefix(path: Path, max_bytes: int) -> bytes:
    """Read at most the first `max_bytes` of a file, to detect its format."""
    with wrap_os_errors(path), path.open("rb") as file:
        return file.read(max_bytes)


@contextmanager
def wrap_parse_errors(path: str | Path) -> Iterator[None]:
    """Turn a failure to parse or validate JSON, TOML or YAML into an `InputError` that starts with `path`."""
    try:
        yield
    except RecursionError as error:
        raise InputError(f"{path}: the values are nested too deeply") from error
    except (msgspec.DecodeError, yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: {one_line(error).removeprefix(f'{path}: ')}") from error


def read_json(path: Path, kind: type[T]) -> T:
    """Decode a JSON file as the type `kind`. Raise `InputError` with the JSON path of any mismatch."""
    with wrap_parse_errors(path):
        return msgspec.json.decode(read_text(path, "a list or record"), type=kind, strict=False)


def parse_yaml(text: str) -> Any:
    """Parse the first YAML document. Tags are ignored, and every scalar stays a string, even `no` or `007`."""
    values: list[Any] = [next(yaml.load_all(text, Loader=yaml.BaseLoader), {})]
    for value in values:
        if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
            raise InputError(f"{value!a} has a surrogate escape; write the character itself")
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        # Aliases let a small file expand exponentially.
        check_limit(len(values), "values in a YAML file")
    return values[0]


def write_atomically(path: Path, content: bytes) -> None:
    """Write one file so that an interruption leaves either its old or its new content."""
    write_together({path: content})


def write_together(contents: dict[Path, bytes]) -> None:
    """Write several files, and replace none until all of the new contents are on disk.

    Each content goes to a temporary file first. Those are then renamed in the order of `contents`.
    """
    partials = {path: path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial") for path in contents}
    try:
        for path, partial in partials.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        for partial in partials.values():
            with suppress(OSError):
                partial.unlink()


def check_overwrite(path: Path, *, overwrite: bool) -> None:
    """Raise `InputError` if a command's output exists and `overwrite` is false.

    Call this again after locking the directory, because another process may have written the file meanwhile.
    """
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; choose another --out, or pass --overwrite")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock an output directory, and delete the temporary files that a killed command left in it.

    Raises:
        InputError: Another process holds the lock.
    """
    from filelock import FileLock, Timeout

    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK_FILE).acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"{directory}: another process is working here") from error
    with lock:
        remove_partial_files(directory)
        yield


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that an interrupted `write_together` left in a directory."""
    for path in directory.iterdir():
        if _PARTIAL.fullmatch(path.name):
            path.unlink()


def get_cache_directory() -> Path:
    """Return the directory for TensorRT engines and temporary crops: `$EDGE_RGBD_CACHE`, or the user's cache."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("EDGE_RGBD_CACHE") or user_cache_path("edge-rgbd"))


def compute_sha256(content: bytes) -> str:
    """Return the SHA-256 hash as 64 hexadecimal digits."""
    return hashlib.sha256(content).hexdigest()


def to_json(value: object) -> bytes:
    """Encode a value, which may hold dataclasses and msgspec structs, as indented JSON with a final newline."""
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"


class _Versioned(msgspec.Struct):
    """The one field that every version of our JSON files has."""

    format: int


def decode_custom_type(kind: Any, value: object) -> object:
    """Decode a field whose type msgspec does not know. Such a type has a class method `from_json`."""
    return kind.from_json(value)


def from_versioned_json(text: str, kind: type[T], *, newest: int, path: Path) -> T:
    """Decode one of our own JSON files, such as `run.json`, as the type `kind`.

    The `format` number is read first, because a file from a later release may have any structure.

    Raises:
        InputError: The format is above `newest`, or the text is invalid. The message names `path`.
    """
    try:
        found = msgspec.json.decode(text, type=_Versioned).format
        if found > newest:
            raise InputError(f"{path}: format {found} is newer than format {newest}; upgrade edge-rgbd")
        return msgspec.json.decode(text, type=kind, dec_hook=decode_custom_type)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: damaged ({error})") from error
