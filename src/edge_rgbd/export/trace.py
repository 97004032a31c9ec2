"""Trace the PyTorch network into an ONNX graph, including the rule that accepts or rejects each prediction."""

import ast
import gc
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.fx import config as fx_config

from edge_rgbd.export.attention import disable_fused_attention, split_packed_projections
from edge_rgbd.model_format.contract import INPUTS, IR_VERSION, OPSET, get_threshold_constant
from edge_rgbd.model_format.graph import set_constant
from edge_rgbd.models.network import Network, to_float_nchw
from edge_rgbd.rejection.rule import get_graph_limits


class _Uint8Network(nn.Module):
    """Wraps the network to take uint8 [N, H, W, 3] images and the thresholds, and to return the file's outputs."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, rgb: Tensor, normals: Tensor, limits: list[Tensor]) -> tuple[Tensor, ...]:
        by_check = dict(zip(get_graph_limits(self.network.thresholds), limits, strict=True))
        outputs = self.network(to_float_nchw(rgb), to_float_nchw(normals), by_check)
        return tuple(getattr(outputs, name) for name in self.network.output_names)


def trace_network(network: Network) -> onnx.ModelProto:
    """Return the network as an fp32 ONNX graph with uint8 inputs and a dynamic batch size.

    Each node is named `MODULE/OPERATION`, so that later steps can find it by the module that made it. `network` itself
    is not changed.
    """
    network = network.copy_for_inference().to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    disable_fused_attention(network)
    # The example batch has two crops, because torch.export treats an axis of size 1 as constant.
    examples = tuple(torch.zeros(2, side, side, 3, dtype=torch.uint8) for side in network.rcfusion.input_px)
    # The thresholds are traced as inputs, because the exporter would rename constants and merge equal ones.
    limits = get_graph_limits(network.thresholds)
    batch = torch.export.Dim("N", min=1)
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), _speed_up_tracing():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            _Uint8Network(network).eval(),
            (*examples, [torch.tensor(float(limit)) for limit in limits.values()]),
            input_names=[*INPUTS, *map(get_threshold_constant, limits)],
            output_names=network.output_names,
            dynamic_shapes=({0: batch}, {0: batch}, [None] * len(limits)),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    model.ir_version = IR_VERSION
    graph = model.graph
    del graph.input[len(INPUTS) :]
    for name, limit in limits.items():
        set_constant(graph, get_threshold_constant(name), np.array(limit, np.float32))
    for node in graph.node:
        node.name = f"{_get_module_name(node)}/{node.name}"
    split_packed_projections(graph)
    # Remove the exporter's annotations. They may include file paths of the computer that ran the export.
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del item.metadata_props[:]
    return model


@contextmanager
def _speed_up_tracing() -> Iterator[None]:
    """Pause garbage collection and the recording of stack traces, which would take half of the time of tracing."""
    # Older versions of PyTorch do not have this setting, and ignore it.
    was_enabled, skipped_traces = gc.isenabled(), getattr(fx_config, "do_not_emit_stack_traces", False)
    gc.disable()
    fx_config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        fx_config.do_not_emit_stack_traces = skipped_traces
        if was_enabled:
            gc.enable()


def _get_module_name(node: onnx.NodeProto) -> str:
    """Return the name, within the network, of the innermost module that made a node, or an empty string."""
    properties = {entry.key: entry.value for entry in node.metadata_props}
    scopes = ast.literal_eval(properties.get("pkg.torch.onnx.name_scopes", "[]"))
    modules = [name for name in scopes if name.startswith("network.")]
    return modules[-1].removeprefix("network.") if modules else ""
