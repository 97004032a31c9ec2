"""Read a bag in the order in which it was written, if the recorder's own clock was reset.

With `--use-sim-time`, recording times repeat after a simulation reset. rosbags sorts messages by those times, which
would interleave the episodes. It has no option for another order, so this module adapts its storage readers.
"""

import statistics
from collections.abc import Iterator
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from rosbags.highlevel import AnyReader
from rosbags.rosbag2.storage_mcap import McapReader
from rosbags.rosbag2.storage_sqlite3 import Sqlite3Reader

# A recorder's threads may write messages this far out of order.
_MAX_JITTER_NS = 10**7


class _IndexEntry(NamedTuple):
    """An entry of a ROS 1 bag's index that sorts by position. The names of the fields are rosbags'."""

    chunk_pos: int
    offset: int
    time: int


def has_clock_reset(reader: AnyReader, topic: str) -> bool:
    """Return whether the recording times of an image topic jump back. Those of a shuffled bag do so too often."""
    times_ns = [time_ns for storage in _list_storages(reader) for time_ns in _list_recording_times(storage, topic)]
    steps_ns = [later - earlier for earlier, later in pairwise(times_ns)]
    backward_ns = [-step for step in steps_ns if step < 0]
    period_ns = statistics.median_low([step for step in steps_ns if step > 0] or [0])
    return max(backward_ns, default=0) > 1.5 * period_ns and 3 * len(backward_ns) <= len(steps_ns)


def use_write_order(reader: AnyReader) -> None:
    """Make `reader.messages` yield the messages in the order of the files, and of their positions in each file."""
    for storage in _list_storages(reader):
        if isinstance(storage, McapReader):
            vars(storage)["messages"] = storage.messages_scan
        elif isinstance(storage, Sqlite3Reader):
            vars(storage)["messages"] = partial(_select_rows, storage)
        else:
            storage.indexes = {key: _sort_by_position(entries) for key, entries in storage.indexes.items()}
    vars(reader)["messages"] = _chain_messages


def _chain_messages(connections: list[Any]) -> Iterator[Any]:
    for owner, own_connections in groupby(connections, lambda connection: connection.owner):
        yield from owner.messages(list(own_connections))


def _list_storages(reader: AnyReader) -> list[Any]:
    """Return the reader of each file of a bag."""
    storages = [getattr(bag, "storage", bag) for bag in reader.readers]
    return [file for storage in storages for file in getattr(storage, "storages", [storage])]


def _list_recording_times(storage: Any, topic: str) -> list[int]:
    """Return the times of a topic's messages in write order, or of an MCAP file's chunks if those are in order."""
    connections = [connection for connection in storage.connections if connection.topic == topic]
    if isinstance(storage, Sqlite3Reader):
        return [time_ns for _, time_ns, _ in _select_rows(storage, connections, data_column="NULL")]
    if not isinstance(storage, McapReader):
        return [x.time for x in _sort_by_position([y for each in connections for y in storage.indexes[each.id]])]
    chunks = [chunk for chunk in storage.chunks if any(chunk.channel_count.get(x.id) for x in connections)]
    if chunks[1:] and all(x.message_end_time < y.message_start_time + _MAX_JITTER_NS for x, y in pairwise(chunks)):
        return [chunk.message_start_time for chunk in chunks]
    return [time_ns for _, time_ns, _ in storage.messages_scan(connections)]


def _select_rows(storage: Any, connections: list[Any], *_: object, data_column: str = "data") -> Iterator[Any]:
    """Yield (connection, recording time in ns, serialised message) in the order of an SQLite file's rows."""
    by_id = {connection.id: connection for connection in connections}
    query = f"SELECT topic_id, timestamp, {data_column} FROM messages WHERE topic_id IN ({','.join('?' * len(by_id))})"
    return ((by_id[key], *fields) for key, *fields in storage.dbconn.execute(f"{query} ORDER BY id", tuple(by_id)))


def _sort_by_position(entries: list[Any]) -> list[_IndexEntry]:
    return sorted(_IndexEntry(entry.chunk_pos, entry.offset, entry.time) for entry in entries)
