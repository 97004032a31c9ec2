"""Read the JSON results of other commands, and verify that they belong to one model file."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from edge_rgbd.errors import InputError
from edge_rgbd.files import decode_custom_type, read_json
from edge_rgbd.listing import list_files
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.results.evaluation import Evaluation
from edge_rgbd.results.export import ExportReport
from edge_rgbd.robot.checking.format_2 import upgrade_result
from edge_rgbd.robot.scoring.report import Score
from edge_rgbd.robot.teaching.report import TeachReport
from edge_rgbd.runtime.bench.measure import BenchReport
from edge_rgbd.runtime.parity.compare import ParityReport

_RESULT_TYPES: dict[str, Any] = {
    x.kind: x for x in (Score, Evaluation, ParityReport, BenchReport, ExportReport, TeachReport)
}


@dataclass(frozen=True)
class ResultFiles:
    """The results of each kind, by the paths of their files."""

    score: dict[Path, Score] = field(default_factory=dict)
    evaluate: dict[Path, Evaluation] = field(default_factory=dict)
    parity: dict[Path, ParityReport] = field(default_factory=dict)
    bench: dict[Path, BenchReport] = field(default_factory=dict)


def read_result_files(paths: Iterable[str | Path], model: ModelFile) -> ResultFiles:
    """Read result files, and those in directories. The reports of `export` and `teach` count as parity results.

    Raises:
        InputError: If a path holds no result, or a result is damaged or belongs to another model file.
    """
    results = ResultFiles()
    for path in map(Path, paths):
        files = list_files(path, ".json") if path.is_dir() else [path]
        if not (decoded := {file: result for file in files if (result := _read_result(file))}):
            raise InputError(
                f"{path}: no result of `score`, `evaluate`, `parity` or `bench`; give what their --out wrote"
            )
        for file, result in decoded.items():
            if result.model_sha256 != model.sha256:
                subject = f"the model file {x[:12]}" if (x := result.model_sha256) else "the PyTorch network alone"
                raise InputError(
                    f"{file}: it is a result of {subject}, but {model.path} is {model.sha256[:12]}; measure this file"
                )
            getattr(results, result.kind)[file] = result
    return results


def _read_result(path: Path) -> Score | Evaluation | ParityReport | BenchReport | None:
    """Decode a JSON file as the type that its `kind` names. Return None for any other file."""
    if not isinstance(fields := read_json(path, object), dict):
        return None
    fields = fields if "kind" in fields else upgrade_result(fields)
    if (kind := str(fields["kind"])) not in _RESULT_TYPES:
        return None
    try:
        result = msgspec.convert(fields, _RESULT_TYPES[kind], dec_hook=decode_custom_type)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: damaged, or of another release ({error}); run `{kind}` again") from error
    return result.parity if isinstance(result, ExportReport | TeachReport) else result
