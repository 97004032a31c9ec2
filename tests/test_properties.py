"""Property-based tests with Hypothesis. The generated examples are the same on every run."""

import csv
import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from edge_rgbd import Camera, InputError, Recognizer, load_run
from edge_rgbd.attacks.judge import to_valid_examples
from edge_rgbd.data.manifest import read_manifest
from edge_rgbd.data.prepared import Crops
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.vision.crops import Preprocessing, prepare
from edge_rgbd.vision.images import encode_pair, read_depth, read_pair

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=80)
settings.load_profile("seeded")

CAMERA = Camera(525, 525, 320, 240)
generators = st.integers(0, 2**32).map(np.random.default_rng)
sides = st.integers(1, 150)
preprocessings = st.builds(
    Preprocessing, color_px=st.integers(8, 64), normals_px=st.integers(8, 64), fit=st.sampled_from(["stretch", "pad"])
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@st.composite
def raw_crops(draw):
    """Generate a random colour image and the depth of a noisy, tilted plane with some or all readings missing."""
    rng, shape = draw(generators), (draw(sides), draw(sides))
    depth = 1000 + np.tensordot(rng.uniform(-2, 2, 2), np.indices(shape), 1) + rng.normal(0, 2, shape)
    depth *= rng.random(shape) >= draw(st.sampled_from([0, 0.3, 0.95, 1]))
    return rng.integers(0, 256, (*shape, 3), np.uint8), depth.astype(np.uint16)


@given(raw_crops(), preprocessings, st.sampled_from([np.nan, np.inf, -1, 65535]))
def test_normals_are_unit_vectors_independent_of_colour_depth_scale_and_hole_value(crop, settings, hole):
    rgb, depth = crop
    color, normals = prepare(rgb, depth, CAMERA, settings)
    assert (color.shape, normals.shape) == ((settings.color_px,) * 2 + (3,), (settings.normals_px,) * 2 + (3,))
    assert color.dtype == normals.dtype == np.uint8
    if normals.any():
        np.testing.assert_allclose(np.linalg.norm(normals / 127.5 - 1, axis=2), 1, atol=0.01)
    np.testing.assert_array_equal(prepare(~rgb, np.where(depth, depth * 1.0, hole), CAMERA, settings)[1], normals)
    np.testing.assert_allclose(prepare(rgb, depth * 5, CAMERA, settings)[1].astype(int), normals, atol=1)


threats = st.builds(
    Threat,
    budget=st.floats(0, 300),
    norm=st.sampled_from(["linf", "l2"]),
    inputs=st.sampled_from(["color", "normals", "both"]),
    patch_side=st.none() | st.floats(0, 1),
    in_float=st.booleans(),
)


@given(threats, generators, st.sampled_from([0.5, 30, 1e9]), st.sampled_from([0, np.nan, np.inf]))
def test_any_attack_proposal_is_clipped_to_the_threat_model(threat, rng, noise_scale, bad_value):
    images = [rng.choice(np.uint8([0, 1, 128, 254, 255]), (3, side, side, 3)) for side in (12, 8)]
    points = np.concatenate([images[index].reshape(3, -1) for index in threat.attacked_inputs], axis=1)
    points = np.where(rng.random(points.shape) < 0.05, bad_value, points + rng.normal(0, noise_scale, points.shape))
    delivered = to_valid_examples(
        Crops(*images, np.zeros(3)), threat, torch.tensor(points).float(), torch.tensor(rng.random((3, 2)))
    )
    for index, (clean, attacked) in enumerate(zip(images, (delivered.rgb, delivered.normals), strict=True)):
        change = attacked.astype(float) - clean
        sizes = np.linalg.norm(change.reshape(3, -1), 2 if threat.norm == "l2" else np.inf, axis=1)
        assert (sizes <= (threat.budget * 1.0001 + 1e-3 if index in threat.attacked_inputs else 0)).all()
        assert attacked.dtype == np.uint8 or (threat.in_float and 0 <= attacked.min() <= attacked.max() <= 255)
        if threat.patch_side is not None:
            for axes in ((1, 3), (2, 3)):
                assert (change.any(axes).sum(1) <= round(threat.patch_side * clean.shape[1])).all()


@pytest.fixture(scope="module")
def network_and_model(run, exported):
    """The PyTorch network, and a recogniser for its fp32 ONNX export."""
    return load_run(run), Recognizer(exported("cpu", "fp32"), "onnxruntime")


@given(generators, st.integers(1, 9), st.sampled_from([0, 3, 30, 300]), st.booleans())
def test_onnx_reject_rule_matches_pytorch_and_the_documented_formula(
    network_and_model, crops, rng, count, noise, mixed
):
    (network, recognizer), rows = network_and_model, rng.integers(len(crops), size=(2, count))
    rgb, normals = (
        np.uint8(np.clip(x + rng.normal(0, noise, x.shape), 0, 255))
        for x in (crops.rgb[rows[0]], crops.normals[rows[int(mixed)]])
    )
    normals[rng.random(count) < 0.15] = 0
    expected, found, limits = network.run(rgb, normals), recognizer.run(rgb, normals), network.thresholds
    allowed = (found["depth_probs"] >= np.float32(limits["guard"])) & normals.any((1, 2, 3))[:, None]
    accepted = (found["score"] <= np.float32(limits["score"])) & allowed[np.arange(count), found["logits"].argmax(1)]
    np.testing.assert_equal(
        [found[name] for name in ("allowed", "reject", "certified")],
        [allowed, ~accepted, accepted & (allowed.sum(1) == 1)],
    )
    # Rounding may change the decision for a crop that is near a threshold or a tie, so those are not compared.
    margins = [expected["score"][:, None] - limits["score"], expected["depth_probs"] - limits["guard"]]
    clear = np.abs(np.hstack([*margins, np.diff(np.sort(expected["logits"]))[:, -1:]])).min(1) > 1e-3
    for name in ("allowed", "reject", "certified"):
        np.testing.assert_array_equal(found[name][clear], expected[name][clear])
    np.testing.assert_array_equal(recognizer.run(~rgb, normals)["allowed"], found["allowed"])


@given(raw_crops())
def test_a_recorded_crop_reads_back_unchanged(directory, crop):
    paths = directory / "c.png", directory / "d.png"
    for path, content in zip(paths, encode_pair(*crop), strict=True):
        path.write_bytes(content)
    np.testing.assert_equal(read_pair(*paths), crop)


labels = st.lists(st.text("aé杯,;\"'=#<\\", min_size=1, max_size=4), min_size=1, max_size=2).map(" ".join)


@given(
    st.lists(labels, min_size=1, max_size=4),
    st.permutations(["color", "depth", "label", "split"]),
    st.fixed_dictionaries(
        {
            "delimiter": st.sampled_from(",;\t"),
            "lineterminator": st.sampled_from(["\n", "\r\n", "\r"]),
            "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        }
    ),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from([[], [["My crops"], []]]),
)
def test_a_manifest_keeps_its_labels_however_it_is_saved(directory, names, columns, dialect, encoding, title):
    (directory / "x.png").touch()
    rows = [{"color": "x.png", "depth": ".\\x.png", "label": name, "split": "Val"} for name in names]
    text = io.StringIO()
    cells = ([row[column] for column in columns] for row in rows)
    csv.writer(text, **dialect).writerows([*title, [f"{column.title()} " for column in columns], *cells, [""] * 4])
    (directory / "m.csv").write_bytes(text.getvalue().encode(encoding))
    assert [(s.label, s.split) for s in read_manifest(directory / "m.csv").samples] == [
        (name, "calibration") for name in names
    ]


STORED = ROOT / "tests" / "stored" / "format-1"


@pytest.mark.parametrize(
    ("read", "sample"),
    [
        (Camera.from_file, ROOT / "calibration" / "kinect_v1.yaml"),
        (Recipe.from_file, ROOT / "export" / "tensorrt-fp16.toml"),
        (read_depth, STORED / "data" / "cone" / "take-1" / "00000_depth.png"),
        (ModelFile.read, STORED / "cpu" / "model.onnx"),
    ],
    ids=["camera", "recipe", "depth", "model"],
)
@given(rng=generators, length=st.integers(0, 8))
def test_a_damaged_file_is_read_or_gives_a_one_line_error_with_its_path(directory, read, sample, rng, length):
    content, path = bytearray(sample.read_bytes()), directory / sample.name
    start = rng.integers(len(content))
    content[start : start + rng.choice([0, length, len(content)])] = rng.integers(128, size=length, dtype="u1").data
    path.write_bytes(content)
    try:
        read(path)
    except InputError as error:
        (line,) = str(error).splitlines()
        assert line.startswith(f"{path}: ")
