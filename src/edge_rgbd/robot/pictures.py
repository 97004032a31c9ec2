"""Draw detections on frames, and save the crops of rejected objects."""

from pathlib import Path

import cv2
import numpy as np

from edge_rgbd.data.saving import DiskQuota
from edge_rgbd.data.takes import Take
from edge_rgbd.robot.loop import Result, Sink
from edge_rgbd.robot.text import caption
from edge_rgbd.runtime.recognizer import Detection

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_WHITE, _RED = (255, 255, 255), (200, 40, 30)


def color_of(detection: Detection) -> tuple[int, int, int]:
    """Return the RGB colour for a detection: red if rejected, green if certified, and blue if only accepted.

    Certified means that no change to the colour image could get another label accepted.
    """
    return _RED if detection.rejected else (20, 130, 60) if detection.certified else (30, 90, 200)


def annotate(rgb: np.ndarray, detections: list[Detection]) -> np.ndarray:
    """Return a copy of an image, uint8 [H, W, 3] RGB, with each detection's box and caption drawn on it."""
    picture = np.array(rgb, order="C")
    scale = 0.4 * max(rgb.shape[0] / 480, 1)
    for detection in detections:
        cv2.rectangle(picture, detection.box, color_of(detection), 2)
    for detection in detections:
        text = caption(detection)
        (width, height), below = cv2.getTextSize(text, _FONT, scale, 1)
        x, y = min(detection.box.x, rgb.shape[1] - width - 4), max(detection.box.y, height + below + 2)
        cv2.rectangle(picture, (x, y - height - below - 2), (x + width + 4, y), color_of(detection), cv2.FILLED)
        cv2.putText(picture, text, (x + 2, y - below), _FONT, scale, _WHITE, 1, cv2.LINE_AA)
    return picture


def picture_of(result: Result) -> np.ndarray:
    """Return the colour image of a result that has one, with its detections, or with its status if that is not `ok`."""
    assert result.frame
    picture = annotate(result.frame.rgb, result.detections)
    return picture if result.status == "ok" else with_banner(picture, result.status)


def with_banner(rgb: np.ndarray, text: str) -> np.ndarray:
    """Draw a warning across the top of a picture, in place, and return the picture."""
    scale = max(rgb.shape[0] / 480, 0.5)
    rgb[: round(48 * scale)] = _RED
    return cv2.putText(rgb, text, (round(16 * scale), round(34 * scale)), _FONT, scale, _WHITE, 2, cv2.LINE_AA)


class RejectedCrops(Sink):
    """An output that saves rejected crops as a dataset with the one class `rejected`, skipping near-duplicates."""

    def __init__(self, directory: Path, max_mb: float) -> None:
        self._take = Take(directory, "rejected", DiskQuota(directory, max_mb))

    def result(self, result: Result) -> None:
        """Save the frame's rejected crops, without a margin, as `record` does."""
        for detection in result.rejections:
            if result.frame:
                self._take.add(result.frame, detection)

    def close(self) -> None:
        """Write the contact sheet, which is one image with thumbnails of the saved crops."""
        self._take.finish()
