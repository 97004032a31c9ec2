"""Build a model file in memory from a run: trace the network, lower its precision and add the metadata."""

import logging
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import msgspec
import numpy as np

from edge_rgbd.data import synthetic
from edge_rgbd.data.prepared import Crops, select_example_rows
from edge_rgbd.export.precision import make_graph
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.model_format.contract import FORMAT, HeadInfo, ModelInfo
from edge_rgbd.model_format.editing import assemble, edit
from edge_rgbd.model_format.model_file import ModelFile, encode_probes
from edge_rgbd.model_format.stored_examples import encode_examples
from edge_rgbd.model_format.views import PatchInfo
from edge_rgbd.robot.refit import refit_thresholds
from edge_rgbd.runs.run import Run
from edge_rgbd.runs.stored_crops import StoredCrops, load_export_crops
from edge_rgbd.runtime.backends import open_backend
from edge_rgbd.runtime.verify import check_contract
from edge_rgbd.runtime.view_dependencies import check_view_dependencies
from edge_rgbd.vision.crops import Preprocessing, cut, prepare

logger = logging.getLogger(__name__)


def make_model(run: Run, recipe: Recipe, path: Path, crops: StoredCrops | None = None) -> ModelFile:
    """Return the model file for a run, without writing it or running the parity check.

    The thresholds and the camera come from the run's last calibration. An int8 file has its thresholds fitted again, on
    its own outputs for the crops of that calibration.

    Args:
        run: The trained and calibrated network to export.
        recipe: The target, the precision and the other export settings.
        path: Where the file will later be written.
        crops: The result of `load_export_crops`. The default is the run's own crops.

    Raises:
        InputError: If the run's crops cannot be read, or activations are too large for fp16.
        GateError: If the graph breaks the rules of the model format.
    """
    record, precision = run.record, recipe.chosen_precision
    crops = crops or load_export_crops(run, range_count=recipe.range_crops)
    proto = make_graph(run.network, recipe.target, precision, crops.ranges)
    check_contract(proto)
    info = ModelInfo(
        format=FORMAT,
        classes=record.classes,
        target=recipe.target,
        precision=precision,
        detector=record.policy.detector,
        false_reject=record.policy.false_reject,
        thresholds=record.thresholds,
        preprocessing=crops.preprocessing,
        camera=crops.camera,
        synthetic=record.data.synthetic,
        run_id=run.id,
        exported_by=f"edge-rgbd {version('edge-rgbd')}",
        class_ranges=record.class_ranges,
        patch=PatchInfo.from_side(views.patch_side) if (views := record.plan.architecture.views) else None,
        policy=record.policy,
        heads=HeadInfo(
            classifier="nearest_centroid" if record.plan.few_examples else "linear",
            feature_norm=run.network.rcfusion.feature_norm,
        ),
    )
    model = assemble(proto, info, _make_probes(crops.preprocessing), path)
    check_view_dependencies(model)
    model = _add_stored_examples(model, crops)
    if precision != "int8":
        return model
    logger.info("Fitting the thresholds again, on the int8 outputs for the calibration crops.")
    return refit_thresholds(model, crops.calibration, record.policy)


def _add_stored_examples(model: ModelFile, stored: StoredCrops) -> ModelFile:
    """Return a copy of a model with its embeddings of some crops, for `teach`. That needs training crops."""
    if not len(stored.examples):
        return model
    labels = stored.calibration.labels
    rows = select_example_rows(labels.tolist(), len(model.info.classes))
    crops = Crops.concatenate([stored.examples, stored.calibration[rows[labels[rows] >= 0]]])
    with closing(open_backend(model, "onnxruntime")) as backend:
        examples = crops.compute_examples(backend.run, model, np.arange(len(crops)) >= len(stored.examples))
    return edit(model, model.info, encoded_examples=encode_examples(examples))


def _make_probes(settings: Preprocessing) -> str:
    """Return four encoded synthetic crops, which the file carries so that a backend can be checked without data."""
    scene = synthetic.render_scene(np.random.default_rng(0), synthetic.CLASSES[:4])
    settings = msgspec.structs.replace(settings, normals="computed")
    crops = [
        prepare(cut(scene.rgb, box, 0), cut(scene.depth_mm, box, 0), synthetic.CAMERA, settings)
        for _, box in scene.objects
    ]
    return encode_probes(*map(np.stack, zip(*crops, strict=True)))
