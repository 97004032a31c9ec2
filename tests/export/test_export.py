"""Export writes a valid model file for every target and precision, and its parity gate catches a damaged file."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from support import ROOT, make_tiny_preset, save_sealed

from edge_rgbd import InputError, Recognizer, load_run
from edge_rgbd.errors import GateError
from edge_rgbd.export import model as export_model
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.precision import make_graph
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.model_format.contract import CalibrationPolicy
from edge_rgbd.model_format.graph import set_constant
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.rejection.fitting import fit_thresholds
from edge_rgbd.runs.run import open_run
from edge_rgbd.runtime.backends.tensorrt import library
from edge_rgbd.runtime.backends.tensorrt.compile import compile_engine
from edge_rgbd.runtime.parity.examples import Examples
from edge_rgbd.runtime.parity.replay import check_parity, replay
from edge_rgbd.runtime.verify import check_contract
from edge_rgbd.training.calibrate import calibrate
from edge_rgbd.training.train import train

pytestmark = pytest.mark.slow

KINDS = [(target, precision) for target in ("tensorrt", "cpu") for precision in ("fp32", "fp16", "int8")]


@pytest.mark.parametrize(("target", "precision"), KINDS)
def test_every_target_and_precision_gives_the_documented_inputs_and_outputs(exported, crops, target, precision):
    path = exported(target, precision)
    assert {p.name for p in path.parent.iterdir()} >= {
        "model.onnx",
        "parity.npz",
        "report.json",
        "report.html",
    }
    assert str(ROOT).encode() not in path.read_bytes()
    proto = onnx.load(path)
    check_contract(proto)
    types = {tensor.name: tensor.data_type for tensor in proto.graph.initializer}
    assert {types[name] for name in ("score_threshold", "guard_threshold", "network.centroids")} == {
        onnx.TensorProto.FLOAT
    }
    assert (onnx.TensorProto.FLOAT16 in types.values()) == (
        precision == "fp16" or (target, precision) == ("tensorrt", "int8")
    )
    assert (onnx.TensorProto.INT8 in types.values()) == (precision == "int8")

    recognizer = Recognizer(path, "onnxruntime")
    assert (recognizer.info.target, recognizer.info.precision) == (target, precision)
    outputs = recognizer.run(crops.rgb[:5], crops.normals[:5])
    assert {name: (str(x.dtype), x.shape) for name, x in outputs.items()} == {
        "logits": ("float32", (5, 6)),
        "reject": ("bool", (5,)),
        "certified": ("bool", (5,)),
        "score": ("float32", (5,)),
        "depth_probs": ("float32", (5, 6)),
        "allowed": ("bool", (5, 6)),
        "features": ("float32", (5, 64)),
        "depth_features": ("float32", (5, 48)),
    }
    noise = np.random.default_rng(0).integers(0, 256, crops.rgb[:5].shape, np.uint8)
    np.testing.assert_array_equal(recognizer.run(noise, crops.normals[:5])["depth_probs"], outputs["depth_probs"])
    assert not recognizer.run(crops.rgb[:5], 0 * crops.normals[:5])["allowed"].any()


def test_an_fp32_file_matches_the_pytorch_network(exported, run, crops):
    expected = load_run(run).run(crops.rgb, crops.normals)
    for name, values in Recognizer(exported(), "onnxruntime").run(crops.rgb, crops.normals).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-3)


def test_int8_thresholds_are_refitted_on_the_file_and_the_run_is_unchanged(exported, run):
    opened = open_run(run)
    recognizer = Recognizer(exported("cpu", "int8"), "onnxruntime")
    crops = opened.load_crops(opened.read_dataset(), "calibration")
    assert recognizer.run(crops.rgb, crops.normals)["reject"].sum() == int(0.1 * (len(crops) + 1)) - 2
    assert recognizer.info.thresholds != opened.record.thresholds
    assert recognizer.info.run_id == opened.id


def test_a_graph_whose_allowed_output_depends_on_colour_is_refused(exported):
    proto = onnx.load(exported())
    softmax = next(node for node in proto.graph.node if node.op_type == "Softmax")
    softmax.input[0] = "logits"
    with pytest.raises(GateError, match="from rgb to allowed"):
        check_contract(proto)


def test_an_operator_outside_the_allow_list_is_caught(exported):
    proto = onnx.load(exported())
    next(node for node in proto.graph.node if node.op_type == "Tanh").op_type = "Mish"
    with pytest.raises(GateError, match="Mish"):
        check_contract(proto)


def test_activations_near_fp16s_limit_are_refused_in_fp16_and_stay_fp32_in_int8(run, crops):
    network = load_run(run)
    with torch.no_grad():
        network.rcfusion.depth.trunk.bn1.weight *= 1e4
    with pytest.raises(InputError, match="--precision fp32"):
        make_graph(network, "tensorrt", "fp16", crops)
    graph = make_graph(network, "tensorrt", "int8", crops).graph
    assert onnx.TensorProto.FLOAT16 not in {tensor.data_type for tensor in graph.initializer}


def first_weights(proto):
    """Return the 7x7 stem kernel that has the fewest output channels."""
    kernels = [t for t in proto.graph.initializer if list(t.dims[1:]) == [3, 7, 7]]
    return min(kernels, key=lambda tensor: tensor.dims[0])


def damage_weights(proto):
    tensor = first_weights(proto)
    weights = numpy_helper.to_array(tensor).copy()
    weights[:2] = 0
    set_constant(proto.graph, tensor.name, weights)


def swap_channels(proto):
    tensor = first_weights(proto)
    set_constant(proto.graph, tensor.name, numpy_helper.to_array(tensor)[:, ::-1])


def scale_constant(name, factor):
    """Return a function that multiplies the named constant of a graph by `factor`."""

    def apply(proto):
        tensor = next(t for t in proto.graph.initializer if t.name == name)
        set_constant(proto.graph, name, np.array(numpy_helper.to_array(tensor) * factor, np.float32))

    return apply


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize(
    ("damage", "figure"),
    [
        (damage_weights, "error"),
        (swap_channels, "accuracy"),
        (scale_constant("score_threshold", 1.3), "reject rule"),
        (scale_constant("score_threshold", 0.7), "reject rule"),
        (scale_constant("guard_threshold", 0.8), "reject rule"),
    ],
)
def test_the_gate_fails_a_damaged_file(exported, tmp_path, precision, damage, figure):
    path = shutil.copytree(exported("cpu", precision).parent, tmp_path / "copy") / "model.onnx"
    assert replay(path, backend="onnxruntime").passed
    proto = onnx.load(path)
    damage(proto)
    save_sealed(proto, path)
    report = replay(path, backend="onnxruntime")
    assert not report.passed
    assert any(figure in failure for failure in report.failures), report.failures


@pytest.mark.parametrize(
    ("precision", "name", "wrong", "passes"),
    [
        ("int8", "patch", "original", True),
        ("int8", "patch", "file", False),
        ("int8", "patch", "both", False),
        ("int8", "pgd", "original", False),
        ("fp32", "patch", "original", False),
    ],
)
def test_labels_may_differ_only_where_a_patch_fools_the_original_and_not_the_int8_file(
    exported, precision, name, wrong, passes
):
    model = ModelFile.read(exported("cpu", precision))
    examples = Examples.read(model.path.with_name("parity.npz"), model)
    part = examples.sets[name]
    with Recognizer(model.path, "onnxruntime") as recognizer:
        logits = recognizer.run(part.rgb, part.normals)["logits"]
    part.original["logits"] = np.roll(logits, 1, axis=1)
    part.labels[:] = np.roll(logits, ("original", "file", "both").index(wrong), axis=1).argmax(1)
    report = check_parity(model, examples, "onnxruntime")
    assert next(x for x in report.sets[name].checks if x.figure == "label: crops that differ").passed == passes
    count = len(logits)
    assert any(f"not the file on {count} of {count} crops" in note for note in report.notes) == passes


def test_a_failed_gate_writes_no_model_and_moves_the_earlier_one_to_previous(exported, run, tmp_path, monkeypatch, cli):
    out = shutil.copytree(exported().parent, tmp_path / "out")
    assert "--overwrite" in cli("export", run, "--out", out).error
    # The graph and the metadata get the same too-lenient threshold, so only the comparison with PyTorch can catch it.
    monkeypatch.setattr(
        "edge_rgbd.robot.refit.fit_thresholds",
        lambda scores, _: fit_thresholds(scores, CalibrationPolicy(detector="centroid", false_reject=0)),
    )
    result = cli("export", run, "--out", out, "--target", "cpu", "--overwrite", "--json")
    assert result.code == 1
    assert "parity failed" in result.error
    assert "Try" in result.error
    assert result.json["model"] is None
    assert not list(out.glob("*.onnx"))
    assert "No model was written" in (out / "report.html").read_text()
    assert (out / "previous" / "model.onnx").read_bytes() == exported().read_bytes()


def test_a_full_disk_leaves_the_earlier_export_whole(exported, run, tmp_path, monkeypatch):
    out = shutil.copytree(exported().parent, tmp_path / "out")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    successful_syncs = iter(range(3))

    def fsync(_):
        if next(successful_syncs, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        export(run, out, Recipe(target="cpu", attack_steps=1), overwrite=True)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def test_the_gates_attacks_have_an_effect_and_the_report_notes_too_few_crops(exported):
    report = replay(exported("cpu", "int8"), backend="onnxruntime")
    model = ModelFile.read(exported("cpu", "int8"))
    margins = {}
    for name, part in Examples.read(model.path.with_name("parity.npz"), model).sets.items():
        logits, is_true = part.original["logits"], np.arange(len(model.info.classes)) == part.labels[:, None]
        margins[name] = np.mean(logits[is_true] - np.where(is_true, -np.inf, logits).max(1))
    # Whether a label changes depends on how much this small network learned to use colour, which differs by processor.
    for name in ("pgd", "patch"):
        assert margins[name] < 0.95 * margins["clean"]
        assert report.sets[name].original["rejected"] > report.sets["clean"].original["rejected"] + 0.1
    assert any("Too few crops" in note for note in report.notes)


def test_the_centroid_detector_exports_and_the_report_escapes_class_names(data, tmp_path):
    header, *rows = (data / "manifest.csv").read_text().splitlines()[:61]
    text = "\n".join([header, *(row.replace("scene_", f"{data}/scene_", 2) for row in rows)])
    (tmp_path / "m.csv").write_text(text.replace(",cone,", ",<b>cone[/red],"))
    train(tmp_path / "m.csv", tmp_path / "run", preset=make_tiny_preset(), epochs=1, weights="none")
    calibrate(tmp_path / "run", detector="centroid")
    report = export(tmp_path / "run", tmp_path / "out", Recipe(precision="fp32", attack_steps=1))
    assert report.passed
    assert report.parity.sets["clean"].model["certified"] == 0
    assert "&lt;b&gt;cone[/red]" in (tmp_path / "out" / "report.html").read_text()


@pytest.fixture(scope="module", params=["resnet", "paper"])
def full_size_run(request, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    header, *rows = (data / "manifest.csv").read_text().splitlines()[:19]
    (directory / "m.csv").write_text("\n".join([header, *(row.replace("scene_", f"{data}/scene_", 2) for row in rows)]))
    # The two streams of `paper` have the same layers, and each is several times as large as all of `resnet`.
    options = {"inputs": "normals" if request.param == "paper" else "both", "weights": "none"}
    train(directory / "m.csv", directory / "run", preset=request.param, epochs=1, trunk_epochs=0, **options)
    return open_run(directory / "run")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_tensorrt_compiles_both_presets(full_size_run, precision, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    model = export_model.make_model(full_size_run, Recipe(precision=precision), tmp_path)
    assert len(compile_engine(model, library.import_tensorrt(rtx=True))) > len(model.content) / 10


def test_a_recipe_may_have_a_bom_crlf_capitals_and_hyphens(tmp_path):
    (tmp_path / "r.toml").write_bytes('\ufeffTarget = "CPU"\r\n\r\n  range-crops = 64\r\n'.encode())
    assert Recipe.from_file(tmp_path / "r.toml") == Recipe(target="cpu", range_crops=64)


def test_the_shipped_recipes_load():
    recipes = {path.stem: Recipe.from_file(path) for path in (ROOT / "export").glob("*.toml")}
    assert {name: (r.target, r.chosen_precision) for name, r in recipes.items()} == {
        "tensorrt-fp16": ("tensorrt", "fp16"),
        "tensorrt-int8": ("tensorrt", "int8"),
        "cpu-int8": ("cpu", "int8"),
    }


@pytest.mark.parametrize("text", ['precison = "int8"', 'target = "gpu"', "range_crops = 0", "target = cpu"])
def test_a_faulty_recipe_is_an_error(tmp_path, text):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(InputError, match=r"r\.toml"):
        Recipe.from_file(tmp_path / "r.toml")
