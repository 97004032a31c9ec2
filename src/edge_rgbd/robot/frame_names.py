"""Name the TF frames of objects from a bounded set, because a tf2 listener never frees a frame's name."""

import re
from collections import defaultdict
from dataclasses import dataclass

from edge_rgbd.sources.timeline import CACHE_TIME_NS

# For each label, this many names hold a `track_id`, and this many more are reused.
POOL_SIZE = 100
# A name is reserved for this long after its last use, which leaves a margin over a listener's default cache time.
_RESERVATION_NS = 2 * CACHE_TIME_NS
# A longer step between two stamps may be a clock jump, during which no time has passed for the listeners.
_MAX_STEP_NS = 10**9


@dataclass
class _Lease:
    """The track that holds a name, the greatest stamp published under it, and the elapsed time at its last use."""

    track_id: int
    max_stamp_ns: int
    elapsed_ns: int


class FrameNames:
    """Names the first `POOL_SIZE` tracks like `mug_7`, and later ones from a pool of names like `mug_r7`.

    The two forms differ, so a name that a subscriber derives from a `track_id` never denotes another object.
    """

    def __init__(self) -> None:
        self._pools: defaultdict[str, list[_Lease]] = defaultdict(list)
        self._stamp_ns = self._elapsed_ns = 0

    def advance_time(self, stamp_ns: int) -> None:
        """Set the stamp of the frame whose objects are named next."""
        self._elapsed_ns += min(max(stamp_ns - self._stamp_ns, 0), _MAX_STEP_NS)
        self._stamp_ns = stamp_ns

    def assign_name(self, label: str, track_id: int) -> str | None:
        """Return a track's name under a label, or None if every name of that label is reserved."""
        label = re.sub(r"\W", "_", label)
        if track_id <= POOL_SIZE:
            return f"{label}_{track_id}"
        pool = self._pools[label]
        if (index := self._choose_index(pool, track_id)) is None:
            return None
        max_stamp_ns = max([self._stamp_ns, *(lease.max_stamp_ns for lease in pool[index : index + 1])])
        pool[index : index + 1] = [_Lease(track_id, max_stamp_ns, self._elapsed_ns)]
        return f"{label}_r{index + 1}"

    def _choose_index(self, pool: list[_Lease], track_id: int) -> int | None:
        """Return the index of the track's own lease, or else of an expired or a new one."""
        for index, lease in enumerate(pool):
            if lease.track_id == track_id:
                return index
        expired = [index for index, lease in enumerate(pool) if self._elapsed_ns - lease.elapsed_ns > _RESERVATION_NS]
        for index in expired:
            if self._stamp_ns - pool[index].max_stamp_ns > _RESERVATION_NS:
                return index
        # The other expired names were used before a clock reset. They come last, as some listeners keep their cache.
        return len(pool) if len(pool) < POOL_SIZE else min(expired, key=lambda x: pool[x].elapsed_ns, default=None)
