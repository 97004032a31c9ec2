"""Read the Washington RGB-D Object Dataset (Lai et al. 2011).

An instance is one physical object. The dataset defines ten trials: train/test splits that each leave one instance of
every class out for testing.
"""

import logging
import re
from dataclasses import replace
from pathlib import Path

from edge_rgbd.data.samples import Contents, Sample
from edge_rgbd.data.split_names import parse_split
from edge_rgbd.errors import InputError
from edge_rgbd.files import read_text
from edge_rgbd.listing import walk_files
from edge_rgbd.vision.camera import Camera

logger = logging.getLogger(__name__)

CAMERA = Camera(570.3, 570.3, 320.0, 240.0, "kinect_v1")
TRIALS_FILE = "testinstance_ids.txt"

# Only every fifth video frame is used, as in the dataset's evaluation protocol.
_FRAME_STEP = 5
# File names are LABEL_INSTANCE_VIDEO_FRAME_crop.png for colour, and end in _depthcrop.png for depth.
_NAME = re.compile(r"(?P<crop>(?P<instance>(?P<label>.+)_\d+)_\d+_(?P<frame>\d+))_(depth)?crop\.png")


class UnfilledTrialError(InputError):
    """The data lacks the instances to give every class both training and test crops in the requested trial."""


def is_washington(root: Path) -> bool:
    """Return whether there are crops with this dataset's names in `CLASS/INSTANCE/`, and not in `SPLIT/CLASS/`."""
    names = ((path, _NAME.fullmatch(path.name)) for path in root.glob("*/*/*_depthcrop.png"))
    return any(
        name and (path.parent.name == name["instance"] or not any(map(parse_split, path.parts[-3:-1])))
        for path, name in names
    )


def read_washington(root: Path) -> Contents:
    """List every fifth frame, without splits. Each class's directory that has an image is expected to have a crop."""
    candidates, class_directories = dict[Path, Sample](), set[str]()
    for directories, path in walk_files(root):
        if directories and path.suffix.lower() == ".png":
            class_directories.add(directories[0])
        if len(directories) == 2 and (name := _NAME.fullmatch(path.name)) and int(name["frame"]) % _FRAME_STEP == 1:
            color, depth = (path.with_name(f"{name['crop']}_{kind}.png") for kind in ("crop", "depthcrop"))
            candidates[color] = Sample(color, depth, name["label"], group=name["instance"])
    contents = Contents.from_candidates(candidates.values())
    return replace(contents, expected_labels=class_directories - {x.color.parts[-3] for x in contents.samples})


def apply_trial(root: Path, samples: list[Sample], trial: int | None) -> list[Sample]:
    """Return the samples with the test instances of one official trial as the test split.

    Without `trial`, the first trial for which the data has enough instances is used. If there is none, or the list of
    trials is missing, the samples get no split.
    """
    listing = next((file for file in (root / TRIALS_FILE, root.parent / TRIALS_FILE) if file.is_file()), None)
    if listing is None:
        if trial is not None:
            raise InputError(f"{root}: --trial needs the dataset's {TRIALS_FILE} in or beside this directory")
        return samples

    trials = _read_trials(listing)
    if trial is not None and trial not in trials:
        raise InputError(f"{listing}: no trial {trial}; it has {', '.join(map(str, trials))}")
    for number in trials if trial is None else [trial]:
        chosen = [replace(s, split="test" if s.group in trials[number] else "train") for s in samples]
        tested, trained = ({s.label for s in chosen if s.split == split} for split in ("test", "train"))
        if tested == trained:
            logger.info(f"Using the train/test split of Washington trial {number}.")
            return chosen
        lack = f"the data cannot fill trial {number}: too few instances of {', '.join(sorted(tested ^ trained))}"
        if trial is not None:
            raise UnfilledTrialError(f"{listing}: {lack}")
        logger.warning(f"Skipped: {lack}")
    return samples


def _read_trials(path: Path) -> dict[int, set[str]]:
    """Return the names of the test instances of each trial, by trial number."""
    text = read_text(path, "a list or record")
    _, *parts = re.split(r"\*+\s*trial\s+(\d{1,9})\s*\*+", text, flags=re.IGNORECASE)
    if not parts:
        raise InputError(f"{path}: no line such as `****** trial 1 ******`")
    return {int(number): set(names.split()) for number, names in zip(parts[::2], parts[1::2], strict=True)}
