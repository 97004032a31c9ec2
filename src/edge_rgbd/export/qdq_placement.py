"""Place Q/DQ pairs as TensorRT's developer guide recommends, under "Q/DQ Layer-Placement Recommendations".

A Q/DQ pair is a QuantizeLinear node and the DequantizeLinear node that reads it. ONNX Runtime's quantiser puts one on
every input and output of an operator. TensorRT fuses Conv, Add, Relu and the next QuantizeLinear into one int8 kernel,
and a pair between any two of the first three prevents that.
"""

from collections.abc import Container

import onnx

from edge_rgbd.model_format.graph import find_upstream


def prune_pairs_for_tensorrt(quantized: onnx.GraphProto, original: onnx.GraphProto, int8_nodes: Container[str]) -> None:
    """Bypass each Q/DQ pair on an activation that TensorRT does not need in int8.

    Args:
        quantized: The graph to edit in place. The bypassed nodes stay in it until `drop_unused` removes them.
        original: The graph before quantisation.
        int8_nodes: The names of the nodes of `original` that were quantised.
    """
    needed = _find_int8_activations(original, int8_nodes)
    sources = {node.output[0]: node.input[0] for node in quantized.node if node.op_type == "QuantizeLinear"}
    bypassed = {
        node.output[0]: sources[node.input[0]]
        for node in quantized.node
        if node.op_type == "DequantizeLinear" and node.input[0] in sources and sources[node.input[0]] not in needed
    }
    for node in quantized.node:
        node.input[:] = [bypassed.get(value, value) for value in node.input]


def _find_int8_activations(graph: onnx.GraphProto, int8_nodes: Container[str]) -> set[str]:
    """Return the names of the activations that need a Q/DQ pair.

    Those are the inputs of int8 convolutions and matrix products, the inputs of average pooling, and the skip input of
    each residual addition. Max pooling needs no pair of its own. It commutes with quantisation, so TensorRT moves the
    next pair across it.
    """
    needed = set()
    for node in graph.node:
        if node.op_type == "AveragePool" or (node.op_type in ("Conv", "MatMul") and node.name in int8_nodes):
            needed.add(node.input[0])
        elif node.op_type == "Add" and node.name in int8_nodes:
            # Both inputs can come from a convolution, where a block downsamples. The skip is the shorter branch.
            needed.add(min(node.input, key=lambda value: len(find_upstream(graph, [value]))))
    return needed
