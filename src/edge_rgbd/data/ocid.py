"""Read the Object Clutter Indoor Dataset (OCID) in the form that RCFusion's authors distribute.

Its images are already cropped to single objects, and its depth is already encoded as colour images of surface normals.
The subset ARID20 is used for training, and ARID10 for testing.
"""

from pathlib import Path

from edge_rgbd.data.samples import Contents, Sample, Split
from edge_rgbd.errors import InputError
from edge_rgbd.files import read_text

# The directory that lists each subset's files and labels. Its presence identifies this layout.
LISTS = "split_files_and_labels"

_SUBSETS: dict[int, Split] = {20: "train", 10: "test"}


def read_ocid(root: Path) -> Contents:
    """List the crops of both subsets."""
    samples = []
    for subset, split in _SUBSETS.items():
        listing = root / LISTS / f"arid{subset}_clean_sync_instances.txt"
        crops = root / f"ARID{subset}_crops"
        for number, line in enumerate(read_text(listing, "a list or record").splitlines(), 1):
            if not line.strip():
                continue
            try:
                name, label = line.strip().rsplit(maxsplit=1)
            except ValueError as error:
                raise InputError(f"{listing}, line {number}: expected `<path> <label>`") from error
            color, depth = (crops / kind / name.lstrip("/") for kind in ("squared_rgb", "surfnorm++"))
            samples.append(Sample(color, depth, label, split, f"{subset}/{Path(name).parent}"))
    return Contents.from_candidates(samples)
