"""Pair colour images with depth images by their time stamps.

An image's partner is the image of the other stream that it is paired with.
"""

import statistics
from bisect import insort
from collections import deque
from typing import Any, Literal, NamedTuple

from edge_rgbd.sources.events import Unpaired
from edge_rgbd.sources.timeline import Sample, SourceClock, Time, get_sample_stamp

Stream = Literal["color", "depth"]

# The largest time difference within a pair, in periods of the faster stream. In two unsynchronised streams, an image's
# nearest partner is at most half of that period away. The rest allows for jitter.
_TOLERANCE_PERIODS = 0.75
# The limits on that tolerance. The minimum is its value at 30 Hz. Images that are further apart than the maximum no
# longer show the same scene.
_MIN_TOLERANCE_NS, _MAX_TOLERANCE_NS = 25_000_000, 250_000_000
# A later image takes an earlier one's partner only if its time difference is under this fraction of the earlier one's.
# Otherwise streams that are half a period apart would lose an image whenever jitter changes which one is nearer.
_CLEARLY_NEARER_RATIO = 0.75
_MAX_WAITING_IMAGES = 30
# A stream's period is estimated from this many of its most recent intervals.
_INTERVAL_COUNT = 9
# Each epoch's stamps are offset by this much more, which sorts them after the previous epoch's and prevents pairs.
_EPOCH_OFFSET_NS = 2**80


class Pair(NamedTuple):
    """A colour image, its depth image, and the colour image's time."""

    color: Any
    depth: Any
    time: Time


class _Queue:
    """One stream's images that wait for a partner, and the stream's recent intervals."""

    def __init__(self) -> None:
        self.waiting: deque[Sample] = deque()
        self.intervals: deque[int] = deque(maxlen=_INTERVAL_COUNT)
        self.last_time = Time(-1, 0)

    @property
    def period_ns(self) -> int:
        """The median interval between images, or 0 before there has been one.

        The lower median is used, because lost images can only lengthen intervals.
        """
        return statistics.median_low(self.intervals or [0])


class Pairing:
    """Pairs each image with the one that is nearest in time in the other stream, using each at most once.

    The largest time difference that is allowed adapts to the streams' frame rates.

    Attributes:
        clock: The detector of clock resets. No pair spans a reset.
    """

    def __init__(self) -> None:
        self.clock = SourceClock()
        self._queues: dict[str, _Queue] = {"color": _Queue(), "depth": _Queue()}
        self._unpaired_count = 0

    def add(self, stream: Stream, stamp_ns: int, item: Any) -> list[Pair]:
        """Add the next image of a stream, and return the (colour, depth) pairs that are now complete.

        `item` is any object that stands for the image. It is returned unchanged in its pair.
        """
        self._enqueue_images(self.clock.add_image(stream, stamp_ns, item))
        return self._match_images(may_wait=True)

    def finish(self) -> list[Pair]:
        """Return the last pairs at the end of a recording, and count the remaining images as unpaired."""
        self._enqueue_images(self.clock.flush())
        pairs = self._match_images(may_wait=False)
        for queue in self._queues.values():
            self._discard_images(queue, len(queue.waiting))
        return pairs

    def take_unpaired(self) -> list[Unpaired]:
        """Return an event for the images that have found no partner since the last call, if there are any."""
        count, self._unpaired_count = self._unpaired_count, 0
        return [Unpaired(count)] if count else []

    def _enqueue_images(self, images: list[tuple[str, Time, Any]]) -> None:
        for stream, time, item in images:
            queue = self._queues[stream]
            if time > queue.last_time:
                if time.epoch == queue.last_time.epoch:
                    queue.intervals.append(time.stamp_ns - queue.last_time.stamp_ns)
                queue.last_time = time
            insort(queue.waiting, (time.epoch * _EPOCH_OFFSET_NS + time.stamp_ns, (item, time)), key=get_sample_stamp)
            self._discard_images(queue, len(queue.waiting) - _MAX_WAITING_IMAGES)

    def _match_images(self, *, may_wait: bool) -> list[Pair]:
        """Pair or discard the waiting images, oldest first, and return the pairs.

        With `may_wait`, images stay in their queues if a clearly nearer partner is expected next, or if their time
        difference cannot be judged until the frame rates are known.
        """
        color, depth = queues = list(self._queues.values())
        periods = [queue.period_ns for queue in queues if queue.intervals]
        tolerance_ns = min(max(_TOLERANCE_PERIODS * min(periods or [0]), _MIN_TOLERANCE_NS), _MAX_TOLERANCE_NS)
        knows_rates = all(len(queue.intervals) >= 2 for queue in queues)
        pairs = []
        while color.waiting and depth.waiting:
            earlier, later = sorted(queues, key=lambda queue: (queue.waiting[0][0], -len(queue.waiting)))
            later_ns = later.waiting[0][0]
            gap_ns = later_ns - earlier.waiting[0][0]
            has_next = len(earlier.waiting) > 1
            next_gap_ns = abs(later_ns - earlier.waiting[1][0]) if has_next else abs(earlier.period_ns - gap_ns)
            awaits_rates = gap_ns > _MIN_TOLERANCE_NS and not knows_rates
            if has_next and next_gap_ns <= _CLEARLY_NEARER_RATIO * gap_ns:
                self._discard_images(earlier, 1)
            elif may_wait and (next_gap_ns < _CLEARLY_NEARER_RATIO * gap_ns or awaits_rates):
                break
            elif gap_ns > tolerance_ns:
                self._discard_images(earlier, 1)
            else:
                (color_item, time), (depth_item, _) = color.waiting.popleft()[1], depth.waiting.popleft()[1]
                pairs.append(Pair(color_item, depth_item, time))
        return pairs

    def _discard_images(self, queue: _Queue, count: int) -> None:
        """Remove the queue's `count` oldest images, and count them as unpaired."""
        for _ in range(count):
            queue.waiting.popleft()
            self._unpaired_count += 1
