"""A dataset's whole frames must have the image size that its camera intrinsics were calibrated for."""

import pytest
from support import write_image

from edge_rgbd import Camera, InputError
from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.data.prepared import prepare_crops
from edge_rgbd.vision.crops import Preprocessing
from edge_rgbd.vision.images import read_pair


def prepare_directory(directory):
    """Read a dataset and preprocess all of its crops."""
    dataset = read_dataset(directory)
    return prepare_crops(dataset, dataset.samples, dataset.classes, Preprocessing(color_px=16, normals_px=16))


def test_a_camera_file_for_another_size_is_refused(small):
    camera = Camera(525, 525, 319.5, 239.5)
    (small / "camera.yaml").write_bytes(camera.to_yaml(640, 480))
    assert len(prepare_directory(small)) == 60
    (small / "camera.yaml").write_bytes(camera.to_yaml(848, 480))
    with pytest.raises(InputError, match=r"scene_0000.*for 848x480 images, but the frame is 640x480"):
        prepare_directory(small)


def test_frames_that_are_too_large_for_the_assumed_camera_are_refused(small):
    paths = small / "scene_0000.jpg", small / "scene_0000_depth.png"
    for path, image in zip(paths, read_pair(*paths), strict=True):
        write_image(path, image.repeat(2, 0).repeat(2, 1).astype("uint8" if image.ndim == 3 else "uint16"))
    with pytest.raises(InputError, match="1280x960 is not a Kinect v1's"):
        prepare_directory(small)
