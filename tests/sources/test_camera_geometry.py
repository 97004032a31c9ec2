"""For every form of calibration, objects get their true positions and depth is registered to colour."""

import cv2
import numpy as np
import optics
import pytest
from bags import COLOR_TOPIC, DEPTH_TOPIC, Bag
from optics import LENSES, compute_ball_error_mm, render_depth
from support import write_image

from edge_rgbd import Camera, InputError, Search, open_source
from edge_rgbd.finding.search import find_objects

# Intrinsics are (fx, fy, cx, cy), and sizes are (width, height), all in pixels.
K, SIZE = (150.0, 150.0, 99.5, 74.5), (200, 150)
WIDE = (115.0, 115.0, 102.0, 73.0)
# The quaternion (x, y, z, w) of an optical frame (z ahead) relative to its body frame (x ahead).
BODY_TO_OPTICAL = (-0.5, 0.5, -0.5, 0.5)
RECT_COLOR, RECT_DEPTH = "/camera/rgb/image_rect_color", "/camera/depth_registered/image_rect"


def create_color_image(size=SIZE):
    return np.zeros((*size[::-1], 3), np.uint8)


def locate_ball(frame):
    (ball,) = find_objects(frame.depth_mm, frame.camera, Search(mode="nearest"))
    return ball.position_m


def assert_registered(frame, expected):
    """Check that the ball covers the same pixels as in the `expected` depth, and that the wall has no gaps."""
    ours, theirs = ((depth > 0) & (depth < 1200) for depth in (frame.depth_mm, expected))
    assert np.abs(np.argwhere(ours).mean(0) - np.argwhere(theirs).mean(0)).max() < 0.75
    assert (np.abs(frame.depth_mm - expected)[30:90, 40:130] < 2).all()
    assert compute_ball_error_mm(locate_ball(frame)) < 5


def write_bag(
    directory, depth, *, topics=(COLOR_TOPIC, DEPTH_TOPIC), frames=("optical", "optical"), size=SIZE, version=2
):
    """Build a bag with a black colour image and this depth. `topics` and `frames` are (colour, depth)."""
    bag = Bag(directory, version, with_infos=False).image(
        topics[0], create_color_image(size), "rgb8", frame_id=frames[0]
    )
    return bag.image(topics[1], depth, "32FC1", frame_id=frames[1])


@pytest.mark.parametrize("model", LENSES)
@pytest.mark.parametrize("version", [1, 2])
def test_positions_in_a_raw_image_allow_for_lens_distortion(tmp_path, model, version):
    d, model = LENSES[model], model.strip()
    bag = write_bag(tmp_path, render_depth(K, SIZE, d, model), version=version).info(
        COLOR_TOPIC, K, SIZE, d, model, p=WIDE
    )
    assert compute_ball_error_mm(locate_ball(*bag.read())) < 2


@pytest.mark.parametrize("model", LENSES)
@pytest.mark.parametrize("offset", [0, 0.032])
def test_depth_is_registered_through_both_lenses(tmp_path, model, offset):
    own, d, model = LENSES["rational_polynomial"], LENSES[model], model.strip()
    depth = render_depth(K, (240, 200), d, model, origin=(offset, 0, 0))
    bag = write_bag(tmp_path, depth, frames=("optical", "infrared")).link("optical", "infrared", offset)
    bag.info(COLOR_TOPIC, K, SIZE, own, "rational_polynomial").info(DEPTH_TOPIC, K, (240, 200), d, model)
    assert_registered(*bag.read(), render_depth(K, SIZE, own))


def test_rectified_topics_use_the_projection_matrix(tmp_path):
    bag = write_bag(tmp_path, render_depth(WIDE, SIZE), topics=(RECT_COLOR, RECT_DEPTH))
    (frame,) = bag.info(RECT_COLOR, K, SIZE, LENSES["plumb_bob"], p=WIDE).read()
    assert frame.camera == Camera(*WIDE)
    assert bag.read(rectified=False)[0].camera == Camera(*K, distortion=LENSES["plumb_bob"])


@pytest.mark.parametrize("has_own_info", [False, True])
def test_rectified_depth_is_registered_to_raw_colour(tmp_path, has_own_info):
    d, rotation = LENSES["plumb_bob"], cv2.Rodrigues(np.array([0.0, 0.03, 0.01]))[0]
    bag = write_bag(tmp_path, render_depth(WIDE, SIZE, rotation=rotation.T), topics=(COLOR_TOPIC, RECT_DEPTH))
    for topic in (COLOR_TOPIC, RECT_DEPTH)[: 1 + has_own_info]:
        bag.info(topic, K, SIZE, d, r=rotation, p=WIDE)
    assert_registered(*bag.read(), render_depth(K, SIZE, d))


@pytest.mark.parametrize(
    ("k", "size"), [((75, 75, 49.5, 37), (100, 75)), (WIDE, SIZE), ((300, 300, 250, 150), (500, 300))]
)
def test_depth_with_the_colour_frame_id_uses_its_own_intrinsics(tmp_path, k, size):
    bag = write_bag(tmp_path, render_depth(k, size)).info(COLOR_TOPIC, K, SIZE).info(DEPTH_TOPIC, k, size)
    assert_registered(*bag.read(), render_depth(K, SIZE))


def test_binning_and_the_region_of_interest_adjust_the_intrinsics(tmp_path):
    # The sensor is read from (100, 60), and two of its pixels across and three down make one of the image's.
    sensor = (2 * K[0], 3 * K[1], 100 + 2 * K[2] + 0.5, 60 + 3 * K[3] + 1)
    bag = write_bag(tmp_path, render_depth(K, SIZE)).info(
        COLOR_TOPIC, sensor, (800, 600), binning=(2, 3), roi=(100, 60, 400, 450)
    )
    assert bag.read()[0].camera == Camera(*K)


def test_the_second_camera_of_a_stereo_pair_gives_positions_relative_to_its_frame_id(tmp_path):
    bag = write_bag(tmp_path, render_depth(K, SIZE), topics=(RECT_COLOR, RECT_DEPTH))
    (frame,) = bag.info(RECT_COLOR, K, SIZE, p=(*K, -K[0] * 0.12)).info(RECT_DEPTH, K, SIZE, p=K).read()
    ball = np.argwhere((frame.depth_mm > 0) & (frame.depth_mm < 1200)).mean(0)[::-1]
    np.testing.assert_allclose(ball, optics.project_points(optics.BALL - [0.12, 0, 0], K)[0], atol=1)
    assert compute_ball_error_mm(locate_ball(frame)) < 5


def test_a_calibration_that_changes_during_a_bag_is_followed(tmp_path):
    bag = Bag(tmp_path, with_infos=False)
    for ms, k in ((0, K), (33, WIDE)):
        bag.info(COLOR_TOPIC, k, SIZE).image(COLOR_TOPIC, create_color_image(), "rgb8", ms)
        bag.image(DEPTH_TOPIC, render_depth(k, SIZE), "32FC1", ms)
    assert [frame.camera.fx for frame in bag.read()] == [K[0], WIDE[0]]


@pytest.mark.parametrize("frames", [("optical", "sensor"), ("head", "head"), ("head", "optical"), ("head", "sensor")])
def test_images_stamped_with_a_body_frame_use_its_optical_frame(tmp_path, frames):
    bag = (
        write_bag(tmp_path, render_depth(K, SIZE), frames=frames).info(COLOR_TOPIC, K, SIZE).info(DEPTH_TOPIC, K, SIZE)
    )
    (frame,) = bag.link("head", "optical", 0, BODY_TO_OPTICAL).link("head", "sensor", 0).read()
    assert frame.frame_id == "optical"
    assert_registered(frame, render_depth(K, SIZE))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda bag: bag.link("optical", "other", 0, (0, 1, 0, 0)), "180 degrees apart"),
        (lambda bag: bag.info(COLOR_TOPIC, K, (400, 300)), "for 400x300 images, but the frame is 200x150"),
        (lambda bag: bag.info(COLOR_TOPIC, (0, 0, 0, 0), SIZE), "not calibrated"),
        (lambda bag: bag.info(COLOR_TOPIC, K, SIZE, (0.9,), "fov"), "unknown distortion model 'fov'"),
        (lambda bag: bag.info(DEPTH_TOPIC, K, (100, 75)), "depth camera_info is for 100x75"),
    ],
)
def test_inconsistent_geometry_is_refused(tmp_path, change, cause):
    bag = Bag(tmp_path, with_infos=False).info(COLOR_TOPIC, K, SIZE).info(DEPTH_TOPIC, K, SIZE)
    change(bag.link("optical", "other", 0.02))
    bag.image(COLOR_TOPIC, create_color_image(), "rgb8").image(
        DEPTH_TOPIC, render_depth(K, SIZE), "32FC1", frame_id="other"
    )
    with pytest.raises(InputError, match=cause):
        bag.read()


def write_frame_directory(directory, depth, camera_text=None):
    """Write one frame with a black colour image and this depth, and a camera file if its text is given."""
    write_image(directory / "0.png", create_color_image())
    np.save(directory / "0_depth.npy", depth)
    if camera_text:
        (directory / "camera.yaml").write_text(camera_text)
    return directory


ROS_FILE = """image_width: 200
image_height: 150
camera_matrix: {rows: 3, cols: 3, data: [150, 0, 99.5, 0, 150, 74.5, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients: {rows: 1, cols: 5, data: [-0.2, 0.05, 0.002, -0.001, 0]}
rectification_matrix: {rows: 3, cols: 3, data: [1, 0, 0, 0, 1, 0, 0, 0, 1]}
projection_matrix: {rows: 3, cols: 4, data: [115, 0, 102, 0, 0, 115, 73, 0, 0, 0, 1, 0]}
"""
OPENCV_FILE = """%YAML:1.0
---
cameraMatrix: !!opencv-matrix
  data: [150, 0, 99.5, 0, 150, 74.5, 0, 0, 1]
distCoeffs: !!opencv-matrix
  data: [-2.0e-01, 0.05, 0.002, -0.001, 0.]
"""
TOPIC_ECHO_FILE = """height: 600
width: 800
distortion_model: plumb_bob
d: [-0.2, 0.05, 0.002, -0.001, 0]
k: [300, 0, 299.5, 0, 300, 209.5, 0, 0, 1]
binning_x: 2
binning_y: 2
roi: {x_offset: 100, y_offset: 60, height: 300, width: 400, do_rectify: false}
---
"""


@pytest.mark.parametrize("text", [ROS_FILE, OPENCV_FILE, TOPIC_ECHO_FILE])
def test_lens_distortion_is_read_from_each_camera_file_format(tmp_path, text):
    (frame,) = open_source(write_frame_directory(tmp_path, render_depth(K, SIZE, LENSES["plumb_bob"]), text))
    assert compute_ball_error_mm(locate_ball(frame)) < 2


def test_a_camera_file_gives_its_projection_matrix_for_rectified_images(tmp_path, cli, exported):
    source = write_frame_directory(tmp_path, render_depth(WIDE, SIZE), ROS_FILE)
    (found,) = cli("run", exported(), "--source", source, "--rectified", "--find", "nearest", "--json").json[
        "detections"
    ]
    assert compute_ball_error_mm(found["position_m"]) < 2
    bag = write_bag(tmp_path, render_depth(WIDE, SIZE), topics=(RECT_COLOR, RECT_DEPTH)).write()
    result = cli("run", exported(), "--source", bag, "--camera", source / "camera.yaml", "--find", "nearest", "--json")
    assert result.json["detections"] == [found]


@pytest.mark.parametrize("model", LENSES)
def test_lens_distortion_survives_writing_and_reading_a_camera_file(tmp_path, model):
    camera = Camera(*K, distortion=LENSES[model], fisheye=model == "equidistant")
    (tmp_path / "camera.yaml").write_bytes(camera.to_yaml(*SIZE))
    assert Camera.from_file(tmp_path / "camera.yaml") == camera


@pytest.mark.parametrize(("text", "size"), [(ROS_FILE.replace("200", "220"), "220x150"), (None, "640x480")])
def test_frames_of_another_size_than_their_camera_are_refused(tmp_path, text, size):
    with pytest.raises(InputError, match=f"for {size} images, but the frame is 200x150"):
        list(open_source(write_frame_directory(tmp_path, render_depth(K, SIZE), text)))


@pytest.mark.parametrize("kind", ["directory", "bag"])
def test_smaller_depth_is_enlarged_if_it_is_declared_aligned(tmp_path, kind):
    small = render_depth((60, 60, 39.5, 29.5), (80, 60))
    small[:5, :5] = 0
    source = write_frame_directory(tmp_path, small) if kind == "directory" else write_bag(tmp_path, small).write()
    with pytest.raises(InputError, match="--assume-aligned"):
        list(open_source(source, camera=Camera(*K)))
    (frame,) = open_source(source, camera=Camera(*K), assume_aligned=True)
    assert_registered(frame, render_depth(K, SIZE))
    # No reading is invented between the ball and the wall, or between a hole and its surroundings.
    assert not ((frame.depth_mm > 1100) & (frame.depth_mm < 1399)).any()
    assert frame.depth_mm[frame.depth_mm > 0].min() >= small[small > 0].min()


def test_depth_with_another_aspect_ratio_is_refused_even_if_declared_aligned(tmp_path):
    with pytest.raises(InputError, match="other proportions"):
        list(
            open_source(
                write_frame_directory(tmp_path, render_depth(K, (100, 90))), camera=Camera(*K), assume_aligned=True
            )
        )


@pytest.mark.parametrize(
    "model", ["brown_conrady", "inverse_brown_conrady", "modified_brown_conrady", "kannala_brandt4"]
)
def test_realsense_lens_models_agree_with_the_sdk(model):
    rs = pytest.importorskip("pyrealsense2")
    from edge_rgbd.sources.realsense import convert_intrinsics
    from edge_rgbd.vision.lens import pixel_rays

    lens = rs.intrinsics()
    lens.width, lens.height, lens.fx, lens.fy, lens.ppx, lens.ppy = *SIZE, *K
    lens.model, lens.coeffs = (
        getattr(rs.distortion, model),
        [-0.056, 0.066, -0.0007, 0.0005, 0 if "4" in model else -0.02],
    )
    x, y = pixel_rays(Camera.from_info(convert_intrinsics(lens), rectified=False), SIZE[::-1])
    np.testing.assert_allclose(rs.rs2_project_point_to_pixel(lens, [x[10, 190], y[10, 190], 1]), [190, 10], atol=0.05)
