"""Search, edit and check an exported ONNX graph, whose nodes are in topological order."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import numpy_helper

from edge_rgbd.errors import GateError
from edge_rgbd.model_format.contract import IR_VERSION, OPSET

# The operators that a graph may use, all of which TensorRT 10.3's parser accepts. Newer releases accept more, so
# compiling a graph with the installed TensorRT does not prove that 10.3 can compile it.
TENSORRT_OPERATORS = {
    "Add", "And", "ArgMax", "AveragePool", "Cast", "Clip", "Concat", "Conv", "DequantizeLinear", "Div", "Erf", "Exp",
    "Expand", "Gather", "GatherElements", "Gemm", "Greater", "GreaterOrEqual", "HardSigmoid", "LayerNormalization",
    "Less", "LessOrEqual", "MatMul", "MaxPool", "Mul", "Not", "QuantizeLinear", "ReduceL2", "ReduceMax", "ReduceMean",
    "ReduceSum", "Relu", "Reshape", "Shape", "Sigmoid", "Slice", "Softmax", "Split", "Squeeze", "Sub", "Tanh",
    "Transpose", "Unsqueeze",
}  # fmt: skip


def find_downstream(graph: onnx.GraphProto, source: str) -> set[str]:
    """Return the names of `source` and of every value that depends on it, even if only on its shape."""
    reached = {source}
    for node in graph.node:
        if reached.intersection(node.input):
            reached.update(node.output)
    return reached


def find_upstream(graph: onnx.GraphProto, results: Iterable[str]) -> set[str]:
    """Return the names of `results` and of every value that they depend on."""
    needed = set(results)
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
    return needed


def drop_unused(graph: onnx.GraphProto) -> None:
    """Remove the nodes, constants and type annotations that no output of the graph depends on."""
    needed = find_upstream(graph, (output.name for output in graph.output))
    for node in [node for node in graph.node if not needed.intersection(node.output)]:
        graph.node.remove(node)
    for values in (graph.initializer, graph.value_info):
        for index in reversed(range(len(values))):
            if values[index].name not in needed:
                del values[index]


def copy_with_outputs(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """Return a copy of a model that computes these intermediate values in place of its outputs."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    del result.graph.output[:]
    result.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    drop_unused(result.graph)
    return result


def set_constant(graph: onnx.GraphProto, name: str, value: np.ndarray) -> str:
    """Add a constant (an ONNX initializer) to the graph, or replace the one of that name. Return the name."""
    tensor = numpy_helper.from_array(value, name)
    existing = next((old for old in graph.initializer if old.name == name), None)
    (existing or graph.initializer.add()).CopyFrom(tensor)
    return name


def find_module_nodes(graph: onnx.GraphProto, module: str) -> list[onnx.NodeProto]:
    """Return the nodes that came from a module of the network, such as `rcfusion.color.trunk`, or from within it.

    Export names each node `MODULE/OPERATION`.
    """
    return [node for node in graph.node if node.name.startswith((f"{module}/", f"{module}."))]


def check_operators(model: onnx.ModelProto) -> None:
    """Raise `GateError` unless the graph is valid ONNX, in an opset and with operators that TensorRT 10.3 takes."""
    onnx.checker.check_model(model, full_check=True)
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    if opsets != {"": OPSET} or model.ir_version > IR_VERSION:
        raise GateError(f"the graph has opsets {opsets} and IR {model.ir_version}; expected {OPSET} and {IR_VERSION}")
    if unknown := {node.op_type for node in model.graph.node} - TENSORRT_OPERATORS:
        raise GateError(f"the network uses operators that were never checked for TensorRT 10.3: {sorted(unknown)}")
