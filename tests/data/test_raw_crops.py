"""Each sample may have its own camera and depth unit, and an attack may change a crop before preprocessing."""

from dataclasses import replace

import numpy as np
from support import write_image

from edge_rgbd import Camera
from edge_rgbd.attacks.raw_crops import apply_threat
from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.data.prepared import prepare_crops, read_raw_crops
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.vision.crops import Preprocessing, prepare
from edge_rgbd.vision.images import read_depth

SETTINGS = Preprocessing(color_px=24, normals_px=24)


def test_a_samples_own_camera_and_depth_unit_are_used(small):
    dataset, other = read_dataset(small), Camera(900, 900, 320, 240)
    plain = dataset.samples[0]
    fine = write_image(small / "fine.png", np.uint16(10 * read_depth(plain.depth)))
    samples = [plain, replace(plain, camera=other), replace(plain, depth=fine, depth_unit_mm=0.1)]
    raw = read_raw_crops(dataset, samples, dataset.classes, SETTINGS).crops
    assert [crop.camera for crop in raw] == [dataset.camera, other, dataset.camera]
    np.testing.assert_allclose(raw[2].depth_mm, raw[0].depth_mm, rtol=1e-6)
    normals = prepare_crops(dataset, samples, dataset.classes, SETTINGS).normals
    np.testing.assert_array_equal(normals[1], prepare(raw[0].rgb, raw[0].depth_mm, other, SETTINGS)[1])
    assert (normals[1] != normals[0]).any()


def test_a_patch_erases_depth_at_each_crops_own_position_and_leaves_the_originals(small):
    dataset = read_dataset(small)
    raw = read_raw_crops(dataset, dataset.samples[:1] * 2, dataset.classes, SETTINGS)
    clean = raw.prepare()
    changed = apply_threat(Threat(budget=255, patch_side=0.4, blanks_depth=True), raw, np.array([[0, 0], [1, 1]]))
    differs = (changed.normals != clean.normals).any(3)
    assert [[x[:9, :9].any(), x[-9:, -9:].any()] for x in differs] == [[True, False], [False, True]]
    np.testing.assert_array_equal(raw.prepare().normals, clean.normals)
