"""Test `Recognizer`: its predictions, and how it handles bad arrays, bad model files and a failing backend."""

import json

import numpy as np
import onnx
import pytest
from support import save_sealed

from edge_rgbd import Frame, InputError, Recognizer
from edge_rgbd.data import synthetic
from edge_rgbd.errors import UnavailableError
from edge_rgbd.runtime.parity.replay import replay
from edge_rgbd.vision.crops import cut


@pytest.fixture(scope="module")
def recognizer(exported):
    return Recognizer(exported(), "onnxruntime")


@pytest.fixture(scope="module")
def objects():
    scene = synthetic.render_scene(np.random.default_rng(99), synthetic.CLASSES)
    return {label: (cut(scene.rgb, box, 0), cut(scene.depth_mm, box, 0)) for label, box in scene.objects}


def test_new_objects_are_recognised(recognizer, objects):
    predictions = {label: recognizer.classify(*crop) for label, crop in objects.items()}
    assert [p.candidate for p in predictions.values()] == list(objects)
    assert any(p.certified for p in predictions.values())


def test_every_rejection_has_its_reason(recognizer, crops, objects):
    rgb, depth_mm = objects["cone"]
    without_depth = recognizer.classify(rgb, 0 * depth_mm)
    assert (without_depth.label, without_depth.rejected, without_depth.reason, without_depth.certified) == (
        None,
        True,
        "no depth",
        False,
    )

    mismatched = np.concatenate([crops.rgb, crops.rgb[::-1]]), np.concatenate([crops.normals] * 2)
    outputs, predictions = recognizer.run(*mismatched), recognizer.predict(*mismatched)
    assert [p.rejected for p in predictions] == outputs["reject"].tolist()
    for p in predictions:
        assert (p.reason == "unfamiliar") == (p.score > recognizer.info.thresholds["score"])
        assert p.label == (None if p.rejected else p.candidate)
    assert {p.reason for p in predictions} == {None, "unfamiliar", "shape disagrees"}


def test_wrong_batches_are_refused(recognizer, crops):
    for rgb, normals in [
        (crops.rgb / 255, crops.normals),
        (crops.rgb[0], crops.normals[0]),
        (crops.rgb[:2], crops.normals),
    ]:
        with pytest.raises(InputError):
            recognizer.run(rgb, normals)


def edit_metadata(path, **changes):
    proto = onnx.load(path)
    entry = next(entry for entry in proto.metadata_props if entry.key == "edge_rgbd")
    entry.value = json.dumps(json.loads(entry.value) | changes)
    save_sealed(proto, path)


def strip_metadata(path):
    proto = onnx.load(path)
    del proto.metadata_props[:]
    save_sealed(proto, path)


def move_weights_out(path):
    onnx.save(onnx.load(path), path, save_as_external_data=True)
    save_sealed(onnx.load(path, load_external_data=False), path)


def add_subgraph(path):
    proto = onnx.load(path)
    proto.graph.node[0].attribute.append(onnx.helper.make_attribute("body", onnx.GraphProto()))
    save_sealed(proto, path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: edit_metadata(path, format=3), "format 3 is newer"),
        (lambda path: edit_metadata(path, classes=["a", "b"]), "names 2 classes"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "truncated"),
        (move_weights_out, "external data"),
        (
            lambda path: edit_metadata(path, preprocessing={"color_px": 10**6, "normals_px": 32}),
            "not what its metadata",
        ),
        (add_subgraph, "subgraphs"),
        (strip_metadata, "no edge_rgbd metadata"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_a_bad_model_file_is_refused_with_its_path_and_the_cause(model, damage, cause):
    damage(model)
    with pytest.raises(InputError, match=f"model.onnx: .*{cause}"):
        Recognizer(model)


def test_a_model_trained_on_supplied_normals_refuses_raw_depth(model, objects):
    edit_metadata(model, preprocessing={"color_px": 40, "normals_px": 32, "normals": "supplied"})
    with pytest.raises(InputError, match="raw depth"):
        Recognizer(model, "onnxruntime").classify(*objects["cone"])


def test_parity_examples_that_are_damaged_or_of_another_model_are_refused(model):
    edit_metadata(model, run_id="another")
    with pytest.raises(InputError, match="belongs to another model"):
        replay(model)
    model.with_name("parity.npz").write_bytes(b"junk")
    with pytest.raises(InputError, match=r"parity\.npz: damaged"):
        replay(model)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize(
    "convert",
    [
        lambda rgb, depth: (np.ascontiguousarray(rgb[..., ::-1])[..., ::-1], np.asfortranarray(depth)),
        lambda rgb, depth: (rgb.transpose(2, 0, 1).copy().transpose(1, 2, 0), depth[::-1].copy()[::-1]),
        lambda rgb, depth: (read_only(rgb), read_only(depth)),
        lambda rgb, depth: (rgb, depth.astype(">u2")),
        lambda rgb, depth: (rgb, depth.astype(np.int64)),
        lambda rgb, depth: (rgb, np.where(depth, depth, np.nan)),
        lambda rgb, depth: (rgb, np.where(depth, depth, -np.inf).astype(np.float32)),
        lambda rgb, depth: (rgb, np.ma.masked_array(np.where(depth, depth, 500).astype(np.uint16), depth == 0)),
    ],
)
def test_any_layout_of_the_same_arrays_gives_the_same_answer(recognizer, objects, convert):
    assert recognizer.classify(*convert(*objects["cone"])) == recognizer.classify(*objects["cone"])
    scene = synthetic.render_scene(np.random.default_rng(99), ["cone"])
    pair = scene.rgb, scene.depth_mm
    (expected,), (found,) = (recognizer.detect(Frame(*x, synthetic.CAMERA)) for x in (pair, convert(*pair)))
    assert found == expected


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda rgb, depth: (rgb / 255, depth), "colour is float64"),
        (lambda rgb, depth: (rgb.transpose(2, 0, 1), depth), r"expected uint8 \[H, W, 3\]"),
        (lambda rgb, depth: (rgb.tolist(), depth), "colour is list"),
        (lambda rgb, depth: (rgb[:0], depth[:0]), "colour is uint8"),
        (lambda rgb, depth: (rgb, depth / 1000), "not metres"),
        (lambda rgb, depth: (rgb, None), "depth is NoneType"),
        (lambda rgb, depth: (rgb, depth[1:]), "must be registered"),
        (lambda rgb, depth: (np.broadcast_to(rgb[0, 0], (9999, 9999, 3)), np.broadcast_to(1e3, (9999, 9999))), "limit"),
    ],
)
def test_wrong_arrays_are_refused_with_the_cause(recognizer, objects, convert, cause):
    with pytest.raises(InputError, match=cause):
        recognizer.classify(*convert(*objects["cone"]))


@pytest.mark.parametrize("part", [np.s_[:1, :1], np.s_[20:22], np.s_[:, 20:21]])
def test_a_tiny_or_very_thin_crop_is_rejected(recognizer, objects, part):
    assert recognizer.classify(*(image[part] for image in objects["cone"])).reason == "no depth"


def test_an_empty_batch_is_accepted_and_a_huge_one_is_refused(recognizer, crops):
    assert recognizer.predict(crops.rgb[:0], crops.normals[:0]) == []
    with pytest.raises(InputError, match="1,000,000,000 crops in one call; the limit"):
        recognizer.run(*(np.broadcast_to(x[0], (10**9, *x.shape[1:])) for x in (crops.rgb, crops.normals)))


@pytest.mark.parametrize("part", ["color.trunk.conv1.weight", "centroids"])
def test_a_file_with_nan_in_it_is_refused(model, part):
    proto = onnx.load(model)
    (tensor,) = (x for x in proto.graph.initializer if x.name.endswith(part))
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.full(tensor.dims, np.nan, np.float32), tensor.name))
    save_sealed(proto, model)
    with pytest.raises(InputError, match=f"{part} is not finite"):
        Recognizer(model)


@pytest.mark.parametrize("output", ["logits", "score"])
def test_nan_from_a_backend_is_rejected_whatever_its_flag_says(model, crops, monkeypatch, output):
    recognizer = Recognizer(model, "onnxruntime")
    outputs = recognizer.run(crops.rgb, crops.normals)
    assert not outputs["reject"].all()
    outputs[output].reshape(len(crops), -1)[:, -1] = np.nan
    monkeypatch.setattr(recognizer, "run", lambda *_: outputs)
    assert all(p.rejected and not p.certified for p in recognizer.predict(crops.rgb, crops.normals))


def test_a_failing_backend_is_an_error(model, crops, monkeypatch):
    recognizer = Recognizer(model, "onnxruntime")
    monkeypatch.setattr("onnxruntime.InferenceSession.run", lambda *_: 1 / 0)
    with pytest.raises(UnavailableError, match="onnxruntime backend failed"):
        recognizer.predict(crops.rgb, crops.normals)
