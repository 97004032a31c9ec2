"""Write the frame loop's results as text: JSON lines for programs, and a summary for people."""

import time
from collections import deque
from collections.abc import Callable, Mapping

import msgspec

from edge_rgbd.console import write_result
from edge_rgbd.robot.loop import Result, Sink, Status, describe
from edge_rgbd.runtime.recognizer import Detection
from edge_rgbd.sources.events import Stall
from edge_rgbd.sources.feed import Source


def caption(detection: Detection) -> str:
    """Return a detection's track and label for display. A rejected object shows the reason, and never a class."""
    track = "" if detection.track_id is None else f"#{detection.track_id} "
    if detection.label is None:
        return f"{track}rejected: {detection.reason}"
    certificates = ", certified" * detection.certified + ", patch-certified" * detection.patch_certified
    return track + detection.label + certificates


def totals(counts: Mapping[Status, int], source: Source) -> str:
    """Return a closing line with the number of frames processed, by status, and the number that were dropped."""
    others = ", ".join(f"{count} {status}" for status, count in counts.items() if status != "ok")
    processed = f"{sum(counts.values())} frames processed" + (f" ({others})" if others else "")
    unpaired = f" ({source.unpaired} of them colour or depth images that found no partner)" if source.unpaired else ""
    return f"{processed}, {source.dropped} dropped{unpaired}."


class JsonLines(Sink):
    """An output that writes one JSON object for each frame to standard output."""

    def result(self, result: Result) -> None:
        """Write the time in seconds, status, coordinate frame, detections without masks, latency and dropped count."""
        line = {
            "stamp": result.stamp_ns / 1e9,
            "status": result.status,
            "frame_id": result.frame_id,
            "detections": [
                {k: v for k, v in vars(detection).items() if k not in ("mask", "appearance")}
                for detection in result.detections
            ],
            "latency_ms": round(result.latency_ms, 2),
            "dropped": result.dropped,
        }
        write_result(msgspec.json.encode(line, enc_hook=list) + b"\n")


class Summary(Sink):
    """An output that describes each frame in a few lines of text, and passes that text to the function `show`."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show = show
        self._times: deque[float] = deque(maxlen=30)

    def result(self, result: Result) -> None:
        """Show the status, the rate over the last 30 frames and the latency, and then each object's position."""
        self._times.append(time.monotonic())
        rate = (len(self._times) - 1) / max(self._times[-1] - self._times[0], 1e-9)
        lines = [
            f"{result.stamp_ns / 1e9:.2f} s: {describe(result)}, {rate:.0f} frames/s, {result.latency_ms:.0f} ms, "
            f"{result.dropped} dropped"
        ]
        for detection in result.detections:
            position_m = detection.position_m
            location = "at x {:+.2f}, y {:+.2f}, z {:.2f} m".format(*position_m) if position_m else ""
            lines.append(f"  {caption(detection):50} {location}")
        self._show("\n".join(lines))

    def stall(self, stall: Stall) -> None:
        """Show why there are no frames, and start measuring the frame rate afresh."""
        self._times.clear()
        self._show(f"No camera: {stall.reason}")
