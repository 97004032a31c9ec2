"""Verify that an exported graph is valid for TensorRT 10.3, and that colour cannot influence the depth guard."""

import onnx

from edge_rgbd.errors import GateError
from edge_rgbd.model_format.graph import check_operators, find_downstream
from edge_rgbd.rejection.check import COLOR_ONLY, Guard
from edge_rgbd.rejection.rule import get_all_checks


def check_contract(model: onnx.ModelProto) -> None:
    """Raise `GateError` if the graph has an operator that is not known to work, or if colour can influence a guard.

    A guard is a check that limits which labels may be accepted. Only guards that claim to ignore colour are tested.
    """
    check_operators(model)
    influenced = find_downstream(model.graph, "rgb")
    for guard in get_all_checks():
        if isinstance(guard, Guard) and guard.covers(COLOR_ONLY) and guard.allowed_output in influenced:
            raise GateError(
                f"a path in the graph leads from rgb to {guard.allowed_output}, so that guard would prove nothing"
            )
