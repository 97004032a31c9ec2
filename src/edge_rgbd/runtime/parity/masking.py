"""Test the patch guard's views by experiment, from the raw crop to the outputs of the backend in use."""

import numpy as np

from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.rejection.patch_guard import PATCH_GUARD
from edge_rgbd.runtime.backends.base import Backend
from edge_rgbd.vision.crops import prepare

# The sides of the test crops, in pixels. Preprocessing enlarges the first, and shrinks the last in two steps.
_SIDES = (37, 102, 467)


def count_changed_views(model: ModelFile, backend: Backend) -> int:
    """Replace everything under each view's mask in a few random raw crops, and count the views whose scores change."""
    info, rng, changed = model.info, np.random.default_rng(0), 0
    assert info.patch
    for side in _SIDES:
        hidden = info.patch.compute_hidden_pixels(side, side)
        rgb, other_rgb = (rng.integers(0, 256, (side, side, 3), dtype=np.uint8) for _ in range(2))
        depth_mm = (rng.normal(900, 3, (side, side)) * (rng.random((side, side)) > 0.3)).astype(np.uint16)
        other_mm = rng.choice(np.array([0, 40, 900, 60000], np.uint16), (side, side))
        # Row v of each batch tests view v. The other rows change too, which would show any statistic of the batch.
        clean = [prepare(rgb, depth_mm, info.camera, info.preprocessing)] * len(hidden)
        covered_crops = ((np.where(x[..., None], other_rgb, rgb), np.where(x, other_mm, depth_mm)) for x in hidden)
        covered = [prepare(*crop, info.camera, info.preprocessing) for crop in covered_crops]
        before, after = (
            backend.run(*map(np.stack, zip(*batch, strict=True)))[PATCH_GUARD.output] for batch in (clean, covered)
        )
        changed += int((before != after).any(2).diagonal().sum())
    return changed
