"""The RealSense source, tested with the real SDK and its software device."""

import numpy as np
import pytest

from edge_rgbd import open_source
from edge_rgbd.errors import InputError, UnavailableError

rs = pytest.importorskip("pyrealsense2")

FRAMES = 5


def record_software_camera(path):
    """Record a simulated camera with the real SDK.

    Colour is BGR. Depth is in units of 0.25 mm, and its sensor is 50 mm to one side of the colour sensor.
    """
    device = rs.software_device()
    lens = rs.intrinsics()
    lens.width, lens.height, lens.fx, lens.fy, lens.ppx, lens.ppy = 64, 48, 50, 50, 31.5, 23.5
    sensors, profiles = [device.add_sensor("Depth"), device.add_sensor("Color")], []
    kinds = [(rs.stream.depth, rs.format.z16, 2), (rs.stream.color, rs.format.bgr8, 3)]
    for uid, (sensor, kind) in enumerate(zip(sensors, kinds, strict=True)):
        stream = rs.video_stream()
        stream.type, stream.fmt, stream.bpp = kind
        stream.uid, stream.width, stream.height, stream.fps, stream.intrinsics = uid, 64, 48, 30, lens
        profiles.append(sensor.add_video_stream(stream, True))
    sensors[0].add_read_only_option(rs.option.depth_units, 0.00025)
    shift = rs.extrinsics()
    shift.rotation, shift.translation = [1, 0, 0, 0, 1, 0, 0, 0, 1], [0.05, 0, 0]
    profiles[0].register_extrinsics_to(profiles[1], shift)

    depth = np.full((48, 64), 4000, np.uint16)
    depth[20:30, 20:30] = 2000
    images = [depth, np.full((48, 64, 3), (30, 100, 200), np.uint8)]
    recorder = rs.recorder(str(path), device)
    for sensor, profile in zip(sensors, profiles, strict=True):
        sensor.open(profile)
        sensor.start(lambda frame: None)
    for number in range(1, FRAMES + 1):
        for sensor, profile, image, kind in zip(sensors, profiles, images, kinds, strict=True):
            frame = rs.software_video_frame()
            frame.pixels, frame.bpp, frame.stride, frame.depth_units = image, kind[2], 64 * kind[2], 0.00025
            frame.timestamp, frame.frame_number, frame.profile = (
                1000 * number / 30,
                number,
                profile.as_video_stream_profile(),
            )
            frame.domain = rs.timestamp_domain.hardware_clock
            sensor.on_video_frame(frame)
    for sensor in sensors:
        sensor.stop()
        sensor.close()
    del recorder


def test_a_recording_yields_every_frame_aligned_and_in_millimetres(tmp_path):
    record_software_camera(tmp_path / "r.db3")
    frames = list(open_source(f"realsense:{tmp_path / 'r.db3'}"))
    assert [round(30 * frame.stamp) for frame in frames] == list(range(1, FRAMES + 1))
    assert frames[0].rgb[0, 0].tolist() == [200, 100, 30]
    assert np.nonzero(np.abs(frames[0].depth_mm - 500) < 1)[1].mean() == pytest.approx(24.5 + 5, abs=1)


def test_the_error_for_a_truncated_recording_names_the_repair(tmp_path):
    record_software_camera(path := tmp_path / "r.db3")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match="repair it with `sqlite3"):
        list(open_source(f"realsense:{path}"))


def test_an_unknown_serial_number_is_an_error():
    with pytest.raises(UnavailableError), open_source("realsense:no-such-serial") as source:
        list(source)
