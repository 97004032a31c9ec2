"""Convert part of an ONNX graph to fp16.

TensorRT builds strongly typed engines, so a layer runs in fp16 only if the file stores it in that type.
"""

from collections.abc import Container

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edge_rgbd.console import progress
from edge_rgbd.data.prepared import Crops
from edge_rgbd.model_format.graph import copy_with_outputs, drop_unused, set_constant
from edge_rgbd.runtime.backends.onnxruntime import open_session

# Measured values must stay 8 times below fp16's largest, because other crops and attacks produce larger ones.
MAX_MAGNITUDE = float(np.finfo(np.float16).max) / 8
_BATCH_SIZE = 8


def measure_max_magnitude(model: onnx.ModelProto, node_names: Container[str], crops: Crops) -> float:
    """Return the largest magnitude of any weight, or any activation on `crops`, that these nodes read or write."""
    nodes = [node for node in model.graph.node if node.name in node_names]
    names = {name for node in nodes for name in (*node.input, *node.output)} & _find_fp32_values(model)
    session = open_session(copy_with_outputs(model, names).SerializeToString(), cuda=False)
    weights = {tensor.name for tensor in model.graph.initializer}
    starts, peaks = range(0, len(crops), _BATCH_SIZE), [0.0]
    for start in progress(starts, "Measuring fp16 ranges", total=len(starts)):
        batch = crops[start : start + _BATCH_SIZE]
        outputs = session.run(list(names - weights if start else names), {"rgb": batch.rgb, "normals": batch.normals})
        peaks += [max(values.max(), -values.min()) for values in outputs]
    return float(np.max(peaks))


def convert_to_fp16(model: onnx.ModelProto, node_names: Container[str]) -> None:
    """Make these nodes compute in fp16, in place. Their weights are converted, and casts join them to other nodes."""
    graph, fp32_values = model.graph, _find_fp32_values(model)
    weights = {tensor.name: tensor for tensor in graph.initializer}
    nodes: list[onnx.NodeProto] = []
    converted: set[str] = set()
    for node in graph.node:
        if node.name not in node_names or node.op_type == "Cast" or fp32_values.isdisjoint(node.input):
            nodes.append(node)
            continue
        for name in (x for x in node.input if x in fp32_values and x not in converted):
            if name in weights:
                set_constant(graph, f"{name}_fp16", numpy_helper.to_array(weights[name]).astype(np.float16))
            else:
                nodes.append(_make_cast(node, name, f"{name}_fp16", TensorProto.FLOAT16))
            converted.add(name)
        outputs = [name for name in node.output if name in fp32_values]
        converted.update(outputs)
        for names in (node.input, node.output):
            names[:] = [f"{name}_fp16" if name in fp32_values else name for name in names]
        # Each output is cast back. `drop_unused` then removes the casts that no fp32 node reads.
        nodes += [node, *(_make_cast(node, f"{name}_fp16", name, TensorProto.FLOAT) for name in outputs)]
    graph.ClearField("node")
    graph.node.extend(nodes)
    drop_unused(graph)


def _make_cast(neighbour: onnx.NodeProto, source: str, target: str, data_type: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], f"{neighbour.name}_to_{target}", to=data_type)


def _find_fp32_values(model: onnx.ModelProto) -> set[str]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.value_info, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return {name for name, data_type in types.items() if data_type == TensorProto.FLOAT}
