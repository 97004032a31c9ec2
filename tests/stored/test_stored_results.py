"""`check` gives the same verdicts on the result files of format 2, which have no `kind`.

The release with that format wrote `format-2/results` for the model in `format-2/guarded`, from synthetic data.
`check.json` there is its own report on those results.
"""

import json
from pathlib import Path

import pytest

from edge_rgbd.errors import InputError
from edge_rgbd.files import to_json
from edge_rgbd.robot.checking.check import check

STORED = Path(__file__).with_name("format-2")
RESULTS = STORED / "results"


def get_verdicts(report):
    keys = "verdict", "value", "share", "is_proven"
    return [(*(row[key] for key in keys), row["source"] and Path(row["source"]).name) for row in report["rows"]]


def test_stored_results_get_the_verdicts_of_their_release(tmp_path):
    report = json.loads(to_json(check(STORED / "guarded", RESULTS / "requirements.toml", [RESULTS], tmp_path)))
    assert get_verdicts(report) == get_verdicts(json.loads((RESULTS / "check.json").read_text()))
    assert len(report["sources"]) == 4


def test_a_stored_teach_report_is_a_parity_result_of_its_own_model_only(tmp_path):
    (requirements := tmp_path / "requirements.toml").write_text("parity = true")
    assert check(STORED / "taught", requirements, [STORED / "taught"], tmp_path / "own").passed
    with pytest.raises(InputError, match="it is a result of the model file"):
        check(STORED / "cpu", requirements, [STORED / "taught"], tmp_path / "other")
