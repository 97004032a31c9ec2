"""A model file's checksum: its last metadata entry, which holds the SHA-256 of every byte before that entry.

The checksum covers bytes and not a parsed message, so it does not depend on how a protobuf library serialises.
"""

import hashlib
from pathlib import Path

from edge_rgbd.errors import InputError
from edge_rgbd.model_format.contract import CHECKSUM_KEY

_KEY = CHECKSUM_KEY.encode()
# Protobuf's tag and length bytes. Those before the key introduce the `ModelProto.metadata_props` entry and its key, and
# those after it introduce the value.
_BEFORE_KEY, _AFTER_KEY = b"\x72\x54\x0a\x10", b"\x12\x40"
_HEADER = _BEFORE_KEY + _KEY + _AFTER_KEY
_SHA256_HEX_DIGITS = 64
_ENTRY_BYTES = len(_HEADER) + _SHA256_HEX_DIGITS
# An entry counts as the checksum, possibly a damaged one, if this many of its key's 16 bytes are right.
_MIN_MATCHING_KEY_BYTES = 12


def append_checksum(content: bytes) -> bytes:
    """Append the checksum entry to a serialised model that has none."""
    return content + _make_entry(content)


def verify_checksum(content: bytes, path: Path) -> bool:
    """Return whether the file ends with a checksum entry. Raise `InputError` if that entry is damaged or wrong."""
    entry = content[-_ENTRY_BYTES:]
    if not _is_checksum_entry(entry):
        return False
    if entry != _make_entry(memoryview(content)[:-_ENTRY_BYTES]):
        raise make_mismatch_error(path)
    return True


def make_mismatch_error(path: Path) -> InputError:
    """Return the error to raise for a file whose checksum does not match its content."""
    return InputError(
        f"{path}: damaged or edited, because its checksum ({CHECKSUM_KEY}) does not match its content; "
        "copy the file again, or export it again"
    )


def _make_entry(covered: bytes | memoryview) -> bytes:
    return _HEADER + hashlib.sha256(covered).hexdigest().encode()


def _is_checksum_entry(entry: bytes) -> bool:
    """Return whether these bytes are a checksum entry, even one with a damaged key.

    Damage to the key must not turn the check off.
    """
    key = entry[len(_BEFORE_KEY) :][: len(_KEY)]
    if sum(found == expected for found, expected in zip(key, _KEY, strict=False)) >= _MIN_MATCHING_KEY_BYTES:
        return True
    # Another program may have written an entry of the same size. Its key is printable text, unlike an overwritten one.
    is_text = key.isascii() and key.decode().isprintable()
    return entry.startswith(_BEFORE_KEY + key + _AFTER_KEY) and not is_text
