"""Stream annotated frames to a Rerun viewer. The robot connects to the viewer, and opens no port of its own."""

import socket
from collections import deque

import cv2
import numpy as np
import rerun as rr

from edge_rgbd.errors import InputError, UnavailableError
from edge_rgbd.finding.oriented_box import Metres
from edge_rgbd.robot.loop import Result, Sink
from edge_rgbd.robot.pictures import color_of, with_banner
from edge_rgbd.robot.text import caption
from edge_rgbd.runtime.recognizer import Detection
from edge_rgbd.sources.events import Stall
from edge_rgbd.vision.frame import Frame
from edge_rgbd.vision.points import deproject

_POINT_STRIDE_PX = 6
_TRAIL_FRAMES = 30


class View(Sink):
    """An output that sends each frame and its boxes to the Rerun viewer at `address`, given as HOST:PORT.

    Raises:
        InputError: If the address is malformed.
        UnavailableError: If nothing accepts a connection there.
    """

    def __init__(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal():
            raise InputError(f"--viewer {address}: expected HOST:PORT")
        try:
            socket.create_connection((host, int(port)), timeout=3).close()
        except OSError as error:
            raise UnavailableError(
                f"no Rerun viewer at {address}: start `rerun` on your computer, and log in to the robot with "
                f"`ssh -R {port}:127.0.0.1:{port}`"
            ) from error
        self._stream = rr.RecordingStream("edge-rgbd")
        self._stream.connect_grpc(f"rerun+http://{address}/proxy")
        self._trails: deque[dict[int | None, Metres]] = deque(maxlen=_TRAIL_FRAMES)

    def result(self, result: Result) -> None:
        """Send the frame as a JPEG image with labelled boxes, and in 3D. Clear the view if it was unreadable."""
        detections = result.detections
        if result.frame is None:
            self._clear()
            return
        rgb = result.frame.rgb if result.status == "ok" else with_banner(result.frame.rgb.copy(), result.status)
        jpeg = cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
        self._stream.log("camera", rr.EncodedImage(contents=jpeg.tobytes(), media_type="image/jpeg"))
        boxes = rr.Boxes2D(
            mins=[detection.box[:2] for detection in detections],
            sizes=[detection.box[2:] for detection in detections],
            labels=[caption(detection) for detection in detections],
            colors=[color_of(detection) for detection in detections],
        )
        self._stream.log("camera/detections", boxes)
        self._show_in_3d(result.frame, [detection for detection in detections if detection.center_m])

    def _show_in_3d(self, frame: Frame, detections: list[Detection]) -> None:
        """Send the frame's points, each object's oriented box, and the path that its centre has recently taken."""
        every = np.s_[::_POINT_STRIDE_PX, ::_POINT_STRIDE_PX]
        xyz = deproject(frame.depth_mm, frame.camera, every)
        points = xyz[:, xyz[2] > 0].T + np.array([*frame.camera.origin_m, 0])
        if frame.target:
            points = cv2.transform(points[None], frame.target.from_camera[:3])[0] if len(points) else points
        self._stream.log("scene", rr.ViewCoordinates.RIGHT_HAND_Z_UP if frame.target else rr.ViewCoordinates.RDF)
        self._stream.log("scene/points", rr.Points3D(points, colors=frame.rgb[every][xyz[2] > 0]))
        colors = [color_of(detection) for detection in detections]
        boxes = rr.Boxes3D(
            centers=np.reshape([detection.center_m for detection in detections], (-1, 3)),
            sizes=np.reshape([detection.extent_m for detection in detections], (-1, 3)),
            quaternions=np.reshape([detection.orientation for detection in detections], (-1, 4)),
            labels=[caption(detection) for detection in detections],
            colors=colors,
        )
        self._stream.log("scene/boxes", boxes)
        self._trails.append({detection.track_id: detection.center_m for detection in detections if detection.center_m})
        paths = [[past[track] for past in self._trails if track in past] for track in self._trails[-1]]
        self._stream.log("scene/tracks", rr.LineStrips3D(paths, colors=colors))

    def _clear(self) -> None:
        self._trails.clear()
        for path in ("camera", "scene"):
            self._stream.log(path, rr.Clear(recursive=True))

    def stall(self, stall: Stall) -> None:
        """Clear the view, so that it does not keep showing an old frame."""
        self._clear()

    def close(self) -> None:
        """Disconnect from the viewer."""
        self._stream.disconnect()
