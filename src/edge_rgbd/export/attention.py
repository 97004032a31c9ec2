"""Export attention without the two patterns that TensorRT 10.3, which is JetPack 6's, is reported to miscompile.

One is the product of a query and a key that are both scaled, which is how PyTorch exports its fused attention
(NVIDIA/TensorRT issues 4328 and 4333). The other is the packed reshape of the query, key and value to
[N, tokens, 3, heads, width].
"""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import nn

from edge_rgbd.model_format.graph import drop_unused, set_constant


def disable_fused_attention(module: nn.Module) -> None:
    """Make each of timm's attention layers use explicit operations, which scale only one operand."""
    for layer in module.modules():
        if hasattr(layer, "fused_attn"):
            layer.fused_attn = False  # type: ignore[assignment]


def split_packed_projections(graph: onnx.GraphProto) -> None:
    """Slice the query, key and value from the channels of their projection, before they are reshaped into heads.

    This replaces each selection along the packed axis of `Reshape(projection)`, with or without a `Transpose` between.
    """
    producers = {value: node for node in graph.node for value in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {x.name: [axis.dim_value or -1 for axis in x.type.tensor_type.shape.dim] for x in graph.value_info}

    def read_scalar(name: str) -> int | None:
        values = numpy_helper.to_array(constants[name]) if name in constants else np.empty(0)
        return int(values.item()) if values.size == 1 else None

    def find_selection(node: onnx.NodeProto) -> tuple[str, int | None, int | None]:
        """Return the value, the axis and the index that a node selects. The last two are None if it selects none."""
        source = producers.get(node.input[0]) if node.input else None
        if node.op_type == "Gather" and node.input[1] in constants and not constants[node.input[1]].dims:
            return node.input[0], next((x.i for x in node.attribute), 0), read_scalar(node.input[1])
        if node.op_type == "Squeeze" and node.input[1:] and source:
            if source.op_type == "Split":
                return source.input[0], read_scalar(node.input[1]), list(source.output).index(node.input[0])
            if source.op_type == "Slice":
                return source.input[0], read_scalar(node.input[1]), read_scalar(source.input[1])
        return "", None, None

    def rewrite_node(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        value, axis, index = find_selection(node)
        shape = shapes.get(value, [])
        order, reshape = list(range(len(shape))), producers.get(value)
        if reshape and reshape.op_type == "Transpose":
            order, shape = list(reshape.attribute[0].ints), shapes.get(reshape.input[0], [])
            reshape = producers.get(reshape.input[0])
        if axis is None or index is None or not reshape or reshape.op_type != "Reshape" or len(shape) < 5:
            return [node]
        packed_axis, source = order[axis], shapes.get(reshape.input[0], [])
        size, count, output = math.prod(shape[packed_axis:]), shape[packed_axis], node.output[0]
        # The projection's channel axis starts where the packed axis does. Only the batch size may be unknown.
        channel_axis = next((x for x in reversed(range(len(source))) if math.prod(source[x:]) == size > 0), None)
        if channel_axis is None or source[channel_axis] % count or shape.count(-1) > 1:
            return [node]
        width = source[channel_axis] // count
        start, heads_shape = index % count * width, shape[:packed_axis] + shape[packed_axis + 1 :]
        arguments = {"start": [start], "end": [start + width], "axis": [channel_axis], "shape": heads_shape}
        *bounds, new_shape = (set_constant(graph, f"{output}_{k}", np.array(v, np.int64)) for k, v in arguments.items())
        new_order = [x - (x > packed_axis) for x in order if x != packed_axis]
        return [
            helper.make_node("Slice", [reshape.input[0], *bounds], [f"{output}_flat"], f"{node.name}_slice"),
            helper.make_node("Reshape", [f"{output}_flat", new_shape], [f"{output}_heads"], f"{node.name}_reshape"),
            helper.make_node("Transpose", [f"{output}_heads"], [output], node.name, perm=new_order),
        ]

    nodes = [new for node in graph.node for new in rewrite_node(node)]
    graph.ClearField("node")
    graph.node.extend(nodes)
    drop_unused(graph)
