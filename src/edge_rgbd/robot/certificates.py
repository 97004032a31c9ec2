"""Reject the detections that lack a certificate which the user requires."""

from collections.abc import Collection
from dataclasses import replace

from edge_rgbd.errors import InputError
from edge_rgbd.model_format.contract import ModelInfo
from edge_rgbd.rejection.depth_guard import DEPTH_GUARD
from edge_rgbd.rejection.patch_guard import PATCH_GUARD
from edge_rgbd.runtime.recognizer import Detection

# The guard that gives each certificate.
_GUARDS = {"certified": DEPTH_GUARD, "patch-certified": PATCH_GUARD}


def check_certificates(required: Collection[str], info: ModelInfo) -> None:
    """Raise `InputError` if a certificate is unknown, or if this model can never give it."""
    for name in required:
        if name not in _GUARDS:
            raise InputError(f"--require {name}: expected {' or '.join(_GUARDS)}")
        if info.thresholds.get(_GUARDS[name].name) is None:
            raise InputError(
                f"--require {name}: this model lacks the guard that gives that certificate, so it would reject "
                "everything; train one with the default preset and detector"
            )


def reject_uncertified(detection: Detection, required: Collection[str]) -> Detection:
    """Return the detection as it is if it is rejected or has every required certificate, or else a rejected copy."""
    missing = [name for name in required if not getattr(detection, _GUARDS[name].certified_output)]
    if detection.rejected or not missing:
        return detection
    reason = f"not {missing[0]}"
    return replace(detection, label=None, rejected=True, reason=reason, certified=False, patch_certified=False)
