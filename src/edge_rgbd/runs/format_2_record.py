"""Convert between a `CalibrationPolicy` and the keys that `run.json` has for it in formats 1 and 2."""

from pathlib import Path
from typing import Any

import msgspec

from edge_rgbd.files import from_versioned_json
from edge_rgbd.model_format.contract import Bounds, CalibrationPolicy, Detector
from edge_rgbd.runs.plan import Plan


class _Record(msgspec.Struct, frozen=True, kw_only=True):
    classes: list[str]
    plan: Plan
    detector: Detector
    false_reject: float
    wrong_accepted: float | None
    strictest_thresholds: dict[str, float] = {}


def add_policy(text: str, *, newest: int, path: Path) -> str:
    """Return the text of a `run.json` with the key `policy`, which is derived from the other keys if it is missing."""
    record = from_versioned_json(text, _Record, newest=newest, path=path)
    policy = msgspec.structs.replace(
        record.plan.make_policy(record.detector, len(record.classes)),
        false_reject=record.false_reject,
        wrong_accepted=record.wrong_accepted,
        # The familiarity check's entry bounds its threshold on both sides.
        bounds={
            name: Bounds(strictest=threshold, loosest=threshold if name == "score" else None)
            for name, threshold in record.strictest_thresholds.items()
        },
    )
    return msgspec.json.encode({"policy": policy} | msgspec.json.decode(text)).decode()


def flatten_policy(policy: CalibrationPolicy) -> dict[str, Any]:
    """Return the keys for a policy that every `run.json` of format 2 must have."""
    return {
        "detector": policy.detector,
        "false_reject": policy.false_reject,
        "wrong_accepted": policy.wrong_accepted,
        "strictest_thresholds": {name: x.strictest for name, x in policy.bounds.items() if x.strictest is not None},
    }
