"""The Python API for recognising objects with an exported model.

A frame is a camera's colour and depth images, and a crop is one object's part of a frame. Normals are the crop's depth,
colourised as surface normals, which is the form in which the network sees it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from edge_rgbd.errors import InputError
from edge_rgbd.finding.boxes import BoxProposer
from edge_rgbd.finding.region import Proposal, Proposer, Region, SearchStatus
from edge_rgbd.finding.search import Search
from edge_rgbd.limits import check_limit
from edge_rgbd.model_format.contract import Arrays
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.rejection.check import NO_DEPTH, CropCheck, Evidence
from edge_rgbd.rejection.rule import apply_crop_checks, get_checks, get_rejection_reasons, measure_crops
from edge_rgbd.runtime.backends import open_backend
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.crops import RawCrop, prepare
from edge_rgbd.vision.frame import Frame
from edge_rgbd.vision.images import describe_value


@dataclass(frozen=True)
class Prediction:
    """The result for one crop.

    Attributes:
        label: The accepted class name, or None if the crop is rejected.
        candidate: The most likely class name, whether or not it is accepted.
        confidence: The softmax probability of `candidate`, from 0 to 1. It plays no part in rejection.
        score: The distance from the crop's features to the mean features of `candidate`. Higher means less familiar.
        rejected: Whether the crop is rejected.
        reason: Why it is rejected, or None. `no depth` means too few depth readings, `unfamiliar` that `score` is over
            its threshold, `shape disagrees` that depth alone does not support `candidate`, `views disagree` that the
            crop does not support it with some part hidden, and `wrong size` that the object is much larger or smaller
            than those of that class.
        certified: Whether the crop is accepted and, with this depth, no colour image could get another label accepted.
            It does not mean that the label is right.
        patch_certified: Whether the crop is accepted and no sticker, of any colour and depth and up to the size that
            the model covers, could get another label accepted. It is always false without the patch guard.
    """

    label: str | None
    candidate: str
    confidence: float
    score: float
    rejected: bool
    reason: str | None
    certified: bool
    patch_certified: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Detection(Region, Prediction):
    """A `Prediction` for one object in a frame, with the object's location.

    Attributes:
        box: The object's x, y, width and height in the frame, in pixels.
        position_m: The mean x, y and z of its points, in metres. None if it has no depth. Positions are in the camera's
            optical frame, unless the frame has a `target`.
        size_m: The extent of its visible points along the camera's axes, in metres. None if it has no depth.
        mask: bool [box.height, box.width], the object's pixels within the box.
        center_m: The centre of a box around the whole object, which includes its hidden side. None if it has no depth.
        orientation: That box's rotation, as a quaternion (x, y, z, w). Its z axis points up from the supporting
            surface, and its x axis is along its longer side.
        extent_m: That box's size along its own axes, in metres.
        truncated: Whether the object touches the edge of the image, so that part of it may be missing.
        quarter_turns: How many times the crop was turned anticlockwise by 90 degrees to make it upright.
        appearance: A summary of the object's colours, by which a `Tracker` notices that it has been replaced.
        track_id: A number that stays with the object from frame to frame. It is None until a `Tracker` sets it.
        track_label: The label that the track's recent frames agree on, or None. It has no certificate.
    """

    track_id: int | None = field(default=None, kw_only=True)
    track_label: str | None = field(default=None, kw_only=True)


class Recognizer:
    """Finds and classifies objects with an exported model.

    Any thread may call it. Use it as a context manager, or call `close`, to free the backend.

    Args:
        model: The ONNX file, the directory that holds it, or a `ModelFile` that is already read.
        backend: What executes the model: `tensorrt`, `cuda`, `openvino` or `onnxruntime`. `auto` takes the fastest that
            works, but a named backend never falls back. The first use of `tensorrt` builds an engine, which can take
            minutes.

    Attributes:
        model: The model file.
        info: Its metadata, such as the thresholds, the preprocessing and the calibration camera.
        classes: The class names, in the order of the logits.
        backend: The name of the backend in use.
        details: The backend's versions and device.

    Raises:
        InputError: If the file is missing, damaged or too new, or if the backend's name is unknown.
        UnavailableError: If the backend is not installed or cannot start.
        GateError: If `backend` is `tensorrt` and the engine's outputs differ too much from the reference outputs.
    """

    def __init__(self, model: str | Path | ModelFile, backend: str = "auto") -> None:
        self.model = model if isinstance(model, ModelFile) else ModelFile.read(model)
        self.info = self.model.info
        self.classes = list(self.info.classes)
        self._shapes = self.model.input_shapes
        self._backend = open_backend(self.model, backend)
        self._crop_checks = get_checks(self.info.thresholds, CropCheck)
        self.backend = self._backend.name
        self.details = self._backend.details

    def prepare(
        self, rgb: np.ndarray, depth_mm: np.ndarray, camera: Camera | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Convert one raw crop to the two images that the network takes.

        Args:
            rgb: uint8 [H, W, 3], in RGB order.
            depth_mm: uint16 or float [H, W], in millimetres, registered to `rgb`. 0 and NaN mean no reading.
            camera: The intrinsics of the frame that the crop is from. The default is the calibration camera.

        Returns:
            The resized colour image and the normals, each uint8 [side, side, 3] with its side from
            `info.preprocessing`. The normals are all zero if the crop has too few depth readings.

        Raises:
            InputError: If an array has the wrong type or shape, if depth seems to be in metres, or if the model was
                trained on a dataset's own colourised depth.
        """
        return prepare(rgb, depth_mm, camera or self.info.camera, self.info.preprocessing)

    def run(self, rgb: np.ndarray, normals: np.ndarray) -> Arrays:
        """Run the graph on a batch of prepared crops, and return its raw outputs.

        Args:
            rgb: uint8 [N, side, side, 3], a stack of colour images from `prepare`. N may be 0.
            normals: uint8 [N, side, side, 3], the normals of the same crops. Their side may differ from the colour's.

        Returns:
            New arrays by output name. For C classes, every model has float32 `logits` [N, C], `score` [N] and
            `depth_probs` [N, C], and bool `reject` [N], `certified` [N] and `allowed` [N, C]. `depth_probs` are the
            class probabilities from depth alone, and `allowed` marks the labels that they permit. From format 2,
            there are also float32 `features` and `depth_features`, which the classifier and the depth head read. With
            the patch guard, there are `patch_scores`, `patch_allowed`, `patch_certified` and `patch_features`.

        Raises:
            InputError: If a batch has the wrong type or shape, or too many crops, or if their lengths differ.
            UnavailableError: If the backend fails or is closed.
        """
        for (name, shape), batch in zip(self._shapes.items(), (rgb, normals), strict=True):
            if not isinstance(batch, np.ndarray) or batch.dtype != np.uint8 or batch.shape[1:] != shape:
                raise InputError(f"{name} is {describe_value(batch)}; expected uint8 [N, {shape[0]}, {shape[1]}, 3]")
        if len(rgb) != len(normals):
            raise InputError(f"{len(rgb)} colour crops but {len(normals)} of normals")
        check_limit(len(rgb), "crops in one call")
        if not len(rgb):
            blank = self.run(*(np.zeros((1, *shape), np.uint8) for shape in self._shapes.values()))
            return {name: values[:0] for name, values in blank.items()}
        return self._backend.run(np.ascontiguousarray(rgb), np.ascontiguousarray(normals))

    def classify(self, rgb: np.ndarray, depth_mm: np.ndarray, camera: Camera | None = None) -> Prediction:
        """Classify one raw crop.

        Args:
            rgb: uint8 [H, W, 3], in RGB order.
            depth_mm: uint16 or float [H, W], in millimetres, registered to `rgb`. 0 and NaN mean no reading.
            camera: The intrinsics of the frame that the crop is from. The default is the calibration camera.

        Returns:
            The prediction. A crop with too few depth readings is rejected, and raises no error.

        Raises:
            InputError: If `prepare` refuses the arrays.
            UnavailableError: If the backend fails or is closed.
        """
        return self._classify([RawCrop(rgb, depth_mm, camera or self.info.camera)])[0][0]

    def detect(
        self,
        frame: Frame,
        search: Search | None = None,
        *,
        boxes: Sequence[Sequence[float]] | None = None,
        boxes_ignore_color: bool = False,
    ) -> list[Detection]:
        """Find the objects in a frame from its depth, and classify them as one batch.

        Args:
            frame: The colour image, the depth image and their camera.
            search: How to find objects. The default finds those that stand on a table, a shelf or the like.
            boxes: Boxes from your own detector, each as x, y, width and height in pixels. They replace the search.
            boxes_ignore_color: Set this only if colour has no influence on `boxes`. Otherwise an attacker could move
                them by changing colour, so their detections are never certified.

        Returns:
            One detection for each object, including rejected ones. They are nearest first, or in the order of `boxes`.

        Raises:
            InputError: If a box is malformed or outside the frame, if there are too many boxes, or if `prepare` refuses
                a crop.
            UnavailableError: If the backend fails or is closed.
        """
        search = search or Search()
        proposer: Proposer = search if boxes is None else BoxProposer(boxes, boxes_ignore_color, search.upright)
        return self.classify_proposal(frame, proposer.propose_regions(frame))[0]

    def search(self, frame: Frame, search: Search | None = None) -> tuple[SearchStatus, list[Detection]]:
        """Do what `detect` does, and also return a status that tells an empty scene from unusable depth.

        Args:
            frame: The colour image, the depth image and their camera.
            search: How to find objects. The default finds those that stand on a table, a shelf or the like.

        Returns:
            The status and the detections, nearest first. The status is `ok`, `no depth` if the frame, its region of
            interest or its table lacks readings, or `no surface` if no supporting surface was found in range or under
            the objects. Only a frame that is `ok` has detections.

        Raises:
            InputError: If the search's region is outside the frame, or if `prepare` refuses a crop.
            UnavailableError: If the backend fails or is closed.
        """
        return self.search_with_evidence(frame, search)[:2]

    def search_with_evidence(
        self, frame: Frame, search: Search | None = None
    ) -> tuple[SearchStatus, list[Detection], Evidence | None]:
        """Do what `search` does, and also return what the checks read, to work out what other thresholds would give.

        The evidence has one row for each detection. It is None if there are no detections.
        """
        proposal = (search or Search()).propose_regions(frame)
        return proposal.status, *self.classify_proposal(frame, proposal)

    def classify_proposal(self, frame: Frame, proposal: Proposal) -> tuple[list[Detection], Evidence | None]:
        """Classify a `Proposer`'s regions as one batch. Return their detections, and the evidence if there are any."""
        if not (regions := proposal.regions):
            return [], None
        predictions, evidence = self._classify([x.crop(frame, self.info.preprocessing.margin) for x in regions])
        if not proposal.ignores_color:
            predictions = [replace(x, certified=False, patch_certified=False) for x in predictions]
        if frame.target:
            regions = [region.apply_transform(frame.target.from_camera) for region in regions]
        return [Detection(**vars(p), **vars(region)) for p, region in zip(predictions, regions, strict=True)], evidence

    def _classify(self, crops: list[RawCrop]) -> tuple[list[Prediction], Evidence]:
        rgb, normals = zip(*(self.prepare(crop.rgb, crop.depth_mm, crop.camera) for crop in crops), strict=True)
        return self._predict(np.array(rgb), np.array(normals), measure_crops(crops, self._crop_checks))

    def predict(self, rgb: np.ndarray, normals: np.ndarray, facts: Arrays | None = None) -> list[Prediction]:
        """Classify a batch of prepared crops.

        Args:
            rgb: uint8 [N, side, side, 3], a stack of colour images from `prepare`.
            normals: uint8 [N, side, side, 3], the normals of the same crops.
            facts: Measurements of the raw crops, with N rows each, by the name of the check that needs them. Without
                them, only the graph's checks apply, so the size is not checked. `classify` applies every check.

        Returns:
            One prediction for each crop. A crop whose logits or score are NaN is rejected.

        Raises:
            InputError: If `run` refuses the batches.
            UnavailableError: If the backend fails or is closed.
        """
        return self._predict(rgb, normals, facts)[0]

    def _predict(
        self, rgb: np.ndarray, normals: np.ndarray, measurements: Arrays | None
    ) -> tuple[list[Prediction], Evidence]:
        outputs, thresholds = self.run(rgb, normals), self.info.thresholds
        evidence = Evidence(outputs, measurements or {}, self.info.class_ranges)
        logits, scores = outputs["logits"], outputs["score"]
        if self._crop_checks and measurements is not None:
            outputs = apply_crop_checks(evidence, thresholds)
        confidences = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
        reasons = get_rejection_reasons(evidence, outputs["reject"] | ~np.isfinite(confidences + scores), thresholds)
        predictions, patch_certified = [], outputs.get("patch_certified", [False] * len(logits))
        for row, best in enumerate(logits.argmax(1)):
            reason = reasons[row] if normals[row].any() else NO_DEPTH
            predictions.append(
                Prediction(
                    label=None if reason else self.classes[best],
                    candidate=self.classes[best],
                    confidence=float(confidences[row]),
                    score=float(scores[row]),
                    rejected=reason is not None,
                    reason=reason,
                    certified=reason is None and bool(outputs["certified"][row]),
                    patch_certified=reason is None and bool(patch_certified[row]),
                )
            )
        return predictions, evidence

    def close(self) -> None:
        """Free the backend. Later inference raises `UnavailableError`, but earlier results stay valid."""
        self._backend.close()

    def __enter__(self) -> "Recognizer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
