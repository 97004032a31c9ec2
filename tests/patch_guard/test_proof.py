"""The patch guard's proof, from the raw crop to the scores of the view that hides a sticker."""

import math

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from support import make_scene

from edge_rgbd import Recognizer
from edge_rgbd.data.synthetic import CAMERA
from edge_rgbd.errors import GateError
from edge_rgbd.model_format.editing import assemble, edit
from edge_rgbd.model_format.graph import set_constant
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.model_format.views import PatchInfo, compute_covered_side
from edge_rgbd.runtime.parity.examples import Examples
from edge_rgbd.runtime.parity.replay import check_parity
from edge_rgbd.runtime.view_dependencies import check_view_dependencies
from edge_rgbd.vision.crops import BOTH_BY_TILE, WHOLE_CROP, Preprocessing, prepare
from edge_rgbd.vision.tiles import to_tiles

DEPTHS = np.array([0, np.nan, np.inf, -5, 35, 400, 900, 9000, 65534, 65535, 1e30], np.float32)


def stickered_crops(count, side=0.25, seed=0):
    """Yield a raw crop, a copy of it with a random sticker, and bool [H, W] that marks the sticker."""
    rng, shown = np.random.default_rng(seed), make_scene(100)
    for _ in range(count):
        height, width = np.exp(rng.uniform(math.log(3), math.log(470), 2)).astype(int)
        top, left = rng.integers(0, 481 - height), rng.integers(0, 641 - width)
        rgb, depth_mm = (x[top : top + height, left : left + width] for x in (shown.rgb, shown.depth_mm))
        # Some crops have so few readings that the sticker decides whether they are rejected.
        depth_mm = np.float32(depth_mm * (rng.random(depth_mm.shape) < rng.choice([1, 1, 0.8, 0.3, 0.12])))
        if rng.random() < 0.2:
            depth_mm[:, : width * 7 // 8] = 0
        rows, columns = (
            math.ceil(side * x) if rng.random() < 0.7 else rng.integers(0, side * x) + 1
            for x in (max(height, 4), max(width, 4))
        )
        y, x = rng.integers(0, height - rows + 1), rng.integers(0, width - columns + 1)
        sticker = np.zeros((height, width), bool)
        sticker[y : y + rows, x : x + columns] = True
        values = rng.choice(DEPTHS, sticker.shape if rng.random() < 0.5 else ())
        other_rgb = np.where(sticker[..., None], rng.integers(0, 256, rgb.shape, np.uint8), rgb)
        yield (rgb, depth_mm), (other_rgb, np.where(sticker, values, depth_mm)), sticker


def count_changed_views(recognizer, count):
    """Count the stickers that no mask hides, or that change the scores of a view whose mask hides them."""
    failures = 0
    for clean, stickered, sticker in stickered_crops(count):
        before, after = (
            recognizer.run(*(x[None] for x in recognizer.prepare(*crop, CAMERA)))["patch_scores"][0]
            for crop in (clean, stickered)
        )
        hiding = recognizer.info.patch.compute_hidden_pixels(*sticker.shape)[:, sticker].all(1)
        failures += not hiding.any() or not np.array_equal(before[hiding], after[hiding])
    return failures


def with_graph(model, change):
    proto = onnx.load_from_string(model.content)
    change(proto.graph)
    return assemble(proto, model.info, model.encoded_probes, model.path)


def narrow_the_masks(graph):
    """Let each view also read the first tile under its mask, in place of another."""
    (node,) = (x for x in graph.node if x.op_type == "Gather" and x.name.startswith("rcfusion.views"))
    info = PatchInfo.from_side(0.25)
    tiles = info.compute_visible_tiles()
    tiles[:, 0] = info.compute_hidden_pixels(4, 4).reshape(9, -1).argmax(1)
    set_constant(graph, node.input[1], tiles.ravel())


def subtract_a_mean(axis):
    """Return an edit that subtracts, from the tiles' features, their mean over this axis."""

    def change(graph):
        (node,) = (x for x in graph.node if x.op_type == "Gather" and x.name.startswith("rcfusion.views"))
        axes, position = set_constant(graph, "axes_of_mean", np.array([axis])), list(graph.node).index(node)
        graph.node.insert(position, onnx.helper.make_node("Sub", [node.input[0], "tile_mean"], ["centred_tiles"]))
        graph.node.insert(position, onnx.helper.make_node("ReduceMean", [node.input[0], axes], ["tile_mean"]))
        node.input[0] = "centred_tiles"

    return change


@pytest.mark.parametrize(("side", "views"), [(0.1, 9), (0.25, 9), (0.26, 4), (0.5, 4)])
def test_some_mask_hides_every_sticker(side, views):
    info = PatchInfo.from_side(side)
    assert len(info.masks) == views and compute_covered_side(views) >= side
    for width in range(1, 100):
        hidden, length = info.compute_hidden_pixels(1, width)[:, 0], math.ceil(compute_covered_side(views) * width)
        assert all(hidden[:, x : x + length].all(1).any() for x in range(width - length + 1))


@pytest.mark.parametrize(
    ("target", "precision", "backend"),
    [
        ("cpu", "int8", "openvino"),
        ("cpu", "int8", "onnxruntime"),
        ("cpu", "fp32", "openvino"),
        ("tensorrt", "fp16", "onnxruntime"),
        ("tensorrt", "int8", "onnxruntime"),
    ],
)
def test_a_sticker_never_changes_the_view_that_hides_it(guarded, target, precision, backend):
    assert count_changed_views(Recognizer(guarded(target, precision), backend), 300) == 0


def test_that_test_fails_with_narrower_masks_or_with_preprocessing_of_the_whole_crop(guarded):
    model = ModelFile.read(guarded("cpu", "fp32"))
    whole = replace(model.info, preprocessing=replace(model.info.preprocessing, version=WHOLE_CROP))
    stated = replace(model.info.patch, masks=[(x, y, 0.4, 0.4) for x, y, _, _ in model.info.patch.masks])
    for broken in (
        with_graph(model, narrow_the_masks),
        edit(model, whole),
        edit(model, replace(model.info, patch=stated)),
    ):
        assert count_changed_views(Recognizer(broken, "onnxruntime"), 60) > 5


@pytest.mark.parametrize("fit", ["stretch", "pad"])
@pytest.mark.parametrize(("color_px", "normals_px"), [(84, 64), (128, 64), (224, 224)])
def test_preprocessing_confines_a_sticker_to_two_by_two_tiles(fit, color_px, normals_px):
    settings, moved = Preprocessing(color_px=color_px, normals_px=normals_px, version=BOTH_BY_TILE, fit=fit), 0
    for clean, stickered, _ in stickered_crops(200, seed=color_px):
        pairs = zip(prepare(*clean, CAMERA, settings), prepare(*stickered, CAMERA, settings), strict=True)
        changed = np.any([to_tiles((a != b).any(2)).any((1, 2)) for a, b in pairs], axis=0).reshape(4, 4)
        assert all(np.ptp(x) < 2 for x in np.nonzero(changed) if len(x))
        moved += changed.any()
    assert moved > 100


@pytest.mark.parametrize("change", [narrow_the_masks, subtract_a_mean(0), subtract_a_mean(1)])
def test_export_finds_a_leak_both_in_the_structure_and_by_experiment(guarded, change):
    directory = guarded("cpu", "fp32")
    broken = with_graph(ModelFile.read(directory), change)
    with pytest.raises(GateError, match="from under its mask or from another crop"):
        check_view_dependencies(broken)
    report = check_parity(broken, Examples.read(directory / "parity.npz", broken), "onnxruntime")
    assert any("views that change with what they hide" in failure for failure in report.failures)


def test_an_operator_whose_reach_is_unknown_is_refused(guarded):
    def change(graph):
        next(x for x in graph.node if x.op_type == "Exp" and x.output[0] == "patch_scores").op_type = "Softmax"

    with pytest.raises(GateError, match="what this Softmax reads cannot be verified"):
        check_view_dependencies(with_graph(ModelFile.read(guarded("cpu", "fp32")), change))
