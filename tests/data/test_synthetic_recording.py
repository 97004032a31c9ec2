"""The recordings of `edge-rgbd simulate`."""

import numpy as np
from support import compute_iou

from edge_rgbd import Search, open_source
from edge_rgbd.data.dataset import list_crops
from edge_rgbd.data.synthetic_recording import simulate
from edge_rgbd.finding.search import find_objects


def test_a_recording_is_a_source_whose_objects_move_a_little_and_lie_in_their_boxes(cli, tmp_path):
    result = cli("simulate", "--out", tmp_path, "--frames", 3, "--seed", 1, "--json")
    assert (result.code, result.json["frames"]) == (0, 3)
    listing = list_crops(tmp_path)
    assert listing.build_dataset().synthetic
    boxes = np.array([sample.box for sample in listing.samples]).reshape(3, len(result.json["classes"]), 4)
    assert 5 < np.abs(np.diff(boxes, axis=0)).max() < 25
    with open_source(tmp_path) as source:
        for frame, true_boxes in zip(source, boxes, strict=True):
            found = find_objects(frame.depth_mm, frame.camera, Search())
            assert all(max(compute_iou(box, region.box) for region in found) > 0.6 for box in true_boxes)


def test_the_seed_decides_the_recording(tmp_path):
    def simulate_files(name, seed):
        simulate(tmp_path / name, seed=seed, frames=1)
        return [path.read_bytes() for path in sorted((tmp_path / name).glob("frame_*"))]

    assert simulate_files("first", 1) == simulate_files("again", 1) != simulate_files("other", 2)


def test_a_directory_that_holds_files_is_refused_and_left_alone(cli, tmp_path):
    (tmp_path / "manifest.csv").write_text("mine")
    assert "is not empty" in cli("simulate", "--out", tmp_path).error
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_dataset_is_marked_as_synthetic_only_if_its_recording_is(cli, tmp_path):
    simulate(video := tmp_path / "video", frames=3)
    for _ in range(2):
        assert cli("collect", "--source", video, "--out", tmp_path / "data").code == 0
    assert (tmp_path / "data" / "SYNTHETIC.txt").exists()
    assert "not the demo's" in cli("demo", "--out", tmp_path).error
    (video / "SYNTHETIC.txt").unlink()
    assert cli("collect", "--source", video, "--out", tmp_path / "real").code == 0
    assert not (tmp_path / "real" / "SYNTHETIC.txt").exists()
