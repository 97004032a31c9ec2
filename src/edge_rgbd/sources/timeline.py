"""Keep messages from before and after a clock reset apart, although their time stamps may be equal.

A clock is reset when a simulation restarts or a bag loops. An epoch is the period between two resets. The image streams
define the epochs. Every other stream, such as a TF link, may see a reset earlier or later than they do, or not at all.
"""

import statistics
from bisect import bisect_left, insort
from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

# How long samples are kept. This is the default cache time of tf2.
CACHE_TIME_NS = 10 * 10**9
# The maximum delay of an out-of-order message.
_MAX_REORDER_NS = 10**9
# A sample that is at most this late is out of order, unless its stamp repeats an earlier one.
_MAX_JITTER_NS = 10**8
# The maximum time by which one stream lags behind another.
_MAX_LAG_NS = 2 * 10**9
_RECENT_STAMP_COUNT, _MAX_SEGMENT_COUNT = 64, 8

# A time stamp in nanoseconds, and a message or a part of one.
Sample = tuple[int, Any]
get_sample_stamp = itemgetter(0)


class Time(NamedTuple):
    """A time stamp, and the number of clock resets before it."""

    epoch: int
    stamp_ns: int


@dataclass
class _ImageStream:
    """One image stream's epoch, its recent stamps in ascending order, and its images that await classification."""

    epoch: int = 0
    stamps_ns: list[int] = field(default_factory=list)
    pending: list[Sample] = field(default_factory=list)

    def count_reset_evidence(self) -> int:
        """Count the pending images that do not fill a recent gap in the stamps, as an out-of-order image would."""
        if not self.pending:
            return 0
        period_ns = statistics.median_low([end - start for start, end in pairwise(self.stamps_ns)] or [0])
        return sum(
            self.stamps_ns[-1] - stamp_ns > max(_MAX_REORDER_NS / 2, 3 * period_ns)
            or min(abs(stamp_ns - other_ns) for other_ns in self.stamps_ns) <= 0.75 * period_ns
            for stamp_ns, _ in self.pending
        )


class SourceClock:
    """Detects clock resets in the image streams, and assigns each image to an epoch.

    An image whose stamp steps back is pending until later images show whether it was out of order or followed a reset.

    Attributes:
        epoch: The number of resets so far.
    """

    def __init__(self) -> None:
        self.epoch = 0
        self._streams: defaultdict[str, _ImageStream] = defaultdict(_ImageStream)
        self._previous_end_ns = self._jump_ns = self._latest_ns = 0

    def add_image(self, name: str, stamp_ns: int, image: Any) -> list[tuple[str, Time, Any]]:
        """Add the next image of the stream `name`. Return (name, time, image) of each one whose epoch is now known."""
        stream, released = self._streams[name], []
        if stream.pending and stamp_ns < stream.pending[-1][0]:
            released += self._release_pending(name)
        last_ns = stream.stamps_ns[-1] if stream.stamps_ns else -1
        # A driver that has lost its camera may repeat its last image. One that sets no stamps always sends zero.
        if stamp_ns and stamp_ns == (stream.pending[-1][0] if stream.pending else last_ns):
            return released
        if stamp_ns < last_ns or (stamp_ns == last_ns and stream.pending):
            stream.pending.append((stamp_ns, image))
            # One such image may be a duplicate or have a corrupt stamp, so a reset takes two.
            evidence_count = sum(other.count_reset_evidence() for other in self._streams.values())
            return released + self.flush() if evidence_count + (stream.epoch < self.epoch) >= 2 else released
        released += self._release_pending(name, may_be_reset=False)
        if stream.epoch < self.epoch and self.is_after_reset(stamp_ns):
            stream.epoch, stream.stamps_ns = self.epoch, []
        stream.pending.append((stamp_ns, image))
        return released + self._release_pending(name, may_be_reset=False)

    def flush(self) -> list[tuple[str, Time, Any]]:
        """Classify the pending images without waiting for more, and return them as `add_image` does."""
        return [image for name in self._streams for image in self._release_pending(name)]

    def is_after_reset(self, stamp_ns: int) -> bool:
        """Return whether a stamp is in the current epoch, although its stream has not stepped back since the reset.

        Such a stream is either lagging, or was silent for longer than the clock jumped.
        """
        end_ns = self._previous_end_ns
        return stamp_ns < end_ns - _MAX_LAG_NS or min(stamp_ns, self._latest_ns) > end_ns

    def may_be_after_reset(self, stamp_ns: int) -> bool:
        """Return whether such a stamp follows the previous epoch's images, and is near the current epoch's too."""
        return self._previous_end_ns < stamp_ns < self._latest_ns + self._jump_ns / 2

    def _release_pending(self, name: str, *, may_be_reset: bool = True) -> list[tuple[str, Time, Any]]:
        stream = self._streams[name]
        if may_be_reset and stream.count_reset_evidence():
            if stream.epoch == self.epoch:
                self.epoch, self._previous_end_ns = self.epoch + 1, stream.stamps_ns[-1]
                self._jump_ns = self._previous_end_ns - stream.pending[0][0]
            stream.epoch, stream.stamps_ns = self.epoch, []
        pending, stream.pending = stream.pending, []
        stream.stamps_ns = sorted({*stream.stamps_ns, *map(get_sample_stamp, pending)})[-_RECENT_STAMP_COUNT:]
        if pending and stream.epoch == self.epoch:
            self._latest_ns = stream.stamps_ns[-1]
        return [(name, Time(stream.epoch, stamp_ns), image) for stamp_ns, image in pending]


@dataclass
class _Segment:
    """Samples in ascending order, with no clock jump between them.

    Attributes:
        is_assigned: Whether `epoch` is final. Otherwise the segment may belong to a reset that no image has shown yet.
    """

    epoch: int
    samples: list[Sample]
    is_assigned: bool

    @property
    def end_ns(self) -> int:
        return self.samples[-1][0]

    def is_continued_by(self, stamp_ns: int) -> bool:
        """Return whether a stamp follows the samples without a jump, or is only slightly out of order."""
        if stamp_ns >= self.end_ns:
            return stamp_ns - self.end_ns <= CACHE_TIME_NS
        next_ns = self.samples[bisect_left(self.samples, stamp_ns, key=get_sample_stamp)][0]
        return self.end_ns - stamp_ns <= _MAX_JITTER_NS and next_ns != stamp_ns


class History:
    """The recent samples of one stream, such as a TF link or an IMU, split into segments wherever its stamps jump."""

    def __init__(self, clock: SourceClock) -> None:
        self._clock = clock
        self._segments: deque[_Segment] = deque(maxlen=_MAX_SEGMENT_COUNT)
        # How far this stream was ahead of the images at the last lookup.
        self._lead_ns = 0

    @property
    def latest(self) -> Any:
        """The newest value, of any epoch."""
        return self._segments[-1].samples[-1][1]

    def add(self, stamp_ns: int, value: Any) -> None:
        """Add the stream's next sample."""
        segments, epoch = self._segments, self._clock.epoch
        if not segments:
            segments.append(_Segment(epoch, [], is_assigned=True))
        elif self._update_epoch() < epoch:
            if not segments[-1].is_continued_by(stamp_ns) or self._clock.is_after_reset(stamp_ns):
                segments.append(_Segment(epoch, [], is_assigned=True))
            elif self._clock.may_be_after_reset(stamp_ns):
                return
        else:
            while self._merge_late_samples(stamp_ns):
                pass
            if not segments[-1].is_continued_by(stamp_ns):
                segments.append(_Segment(epoch, [], is_assigned=stamp_ns > segments[-1].end_ns))
        samples = segments[-1].samples
        if samples and samples[-1][0] == stamp_ns:
            samples.pop()
        insort(samples, (stamp_ns, value), key=get_sample_stamp)
        del samples[: max(bisect_left(samples, stamp_ns - CACHE_TIME_NS, key=get_sample_stamp) - 1, 0)]

    def get_samples(self, time: Time) -> list[Sample]:
        """Return the samples, in ascending order, that are on the same clock as an image. There may be none yet."""
        self._update_epoch()
        segments = [segment for segment in self._segments if segment.epoch == time.epoch]
        if not segments:
            return []
        newest = segments[-1]
        if (
            len(segments) > 1
            and len(newest.samples) == 1
            and 0 < segments[-2].end_ns - newest.end_ns <= _MAX_REORDER_NS
        ):
            samples = segments[-2].samples.copy()
            insort(samples, newest.samples[0], key=get_sample_stamp)
            return samples
        # This stream has jumped and the images have not. They are either lagging, or have missed the jump. Choose the
        # segment under which the stream's lead over them changes least.
        leads_ns, later_duration_ns = [], 0
        for segment in reversed(segments):
            if segment is newest or segment.samples[0][0] <= time.stamp_ns <= segment.end_ns + _MAX_JITTER_NS:
                leads_ns.append((segment.end_ns + later_duration_ns - time.stamp_ns, segment))
            later_duration_ns += segment.end_ns - segment.samples[0][0]
        lead_ns, segment = min(leads_ns, key=lambda entry: abs(entry[0] - self._lead_ns))
        if segment.samples[0][0] <= time.stamp_ns <= segment.end_ns:
            self._lead_ns, segment.is_assigned = lead_ns, True
        return segment.samples

    def _update_epoch(self) -> int:
        """Return the newest segment's epoch, which is the current one if this stream was reset before the images."""
        newest = self._segments[-1]
        if newest.epoch < self._clock.epoch and not newest.is_assigned:
            newest.epoch, newest.is_assigned = self._clock.epoch, True
        return newest.epoch

    def _merge_late_samples(self, stamp_ns: int) -> bool:
        """Merge the last two segments if `stamp_ns` resumes the earlier one, and return whether it does.

        The later segment then held out-of-order samples. After a reset, it would pass the other's end in regular steps.
        """
        if len(self._segments) < 2:
            return False
        previous, newest = self._segments[-2], self._segments[-1]
        is_resumed = newest.end_ns <= previous.end_ns < stamp_ns and previous.is_continued_by(stamp_ns)
        if previous.epoch != newest.epoch or not is_resumed:
            return False
        max_step_ns = max((end[0] - start[0] for start, end in pairwise(newest.samples)), default=0)
        if stamp_ns - newest.end_ns <= 1.5 * max_step_ns:
            return False
        previous.samples = sorted(dict(self._segments.pop().samples + previous.samples).items())
        return True
