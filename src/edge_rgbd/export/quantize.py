"""Quantise an ONNX graph to int8 with static ranges, in the form that is fastest on TensorRT or on a CPU.

A stem is a backbone's first convolution. A Q/DQ pair is a QuantizeLinear node and the DequantizeLinear node after it.
"""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from edge_rgbd.console import progress, without_root_messages
from edge_rgbd.data.prepared import Crops
from edge_rgbd.export.qdq_placement import prune_pairs_for_tensorrt
from edge_rgbd.export.rounding import round_convolutions, round_stem
from edge_rgbd.model_format.contract import Target
from edge_rgbd.model_format.graph import drop_unused, find_module_nodes, set_constant
from edge_rgbd.models.backbones.normalisation import LEVELS_PER_UNIT, ZERO_LEVEL
from edge_rgbd.runtime.backends.onnxruntime_import import import_onnxruntime

# An activation's range is the mean of its extremes in batches of this size. A network with depthwise convolutions has
# rare large activations, and loses less if smaller batches make the range clip those.
_BATCH_SIZE, _DEPTHWISE_BATCH_SIZE = 16, 2
_INT8_OPERATORS = ("Conv", "Relu", "Add", "MaxPool", "AveragePool", "MatMul")


def quantize(
    model: onnx.ModelProto,
    node_groups: Sequence[Sequence[onnx.NodeProto]],
    stems: Mapping[str, onnx.NodeProto],
    crops: Crops,
    target: Target,
) -> tuple[onnx.ModelProto, set[str]]:
    """Return an int8 copy of an fp32 graph, and the names of the nodes that are quantised.

    TensorRT accepts only symmetric int8 with a float bias, and needs convolution outputs without a Q/DQ pair. On ONNX
    Runtime's CPU provider that form is slower than fp32, so the `cpu` target gets uint8 activations and a pair on every
    output.

    Args:
        model: The traced fp32 graph.
        node_groups: The nodes that may be quantised, in one group for each module, such as a backbone.
        stems: Each stem that can read uint8 pixels without loss, by the name of the graph input that feeds it.
        crops: The crops on which activation ranges are measured.
        target: `tensorrt` or `cpu`.
    """
    import_onnxruntime()
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    graph = model.graph
    groups = [_select_int8_nodes(graph, group) for group in node_groups]
    nodes = [node.name for group in groups for node in group]
    # A network with depthwise convolutions has few weights for each output, so plain rounding changes its features by a
    # third.
    sensitive = [x for group in groups if any(map(_is_grouped, group)) for x in group if x.op_type == "Conv"]

    on_cpu = target == "cpu"
    # With these parameters, one int8 step of a stem's input is exactly one grey level, so the input loses nothing.
    exact_input = {
        "scale": np.array(1 / LEVELS_PER_UNIT, np.float32),
        "zero_point": np.array(0, np.int8),
        "quant_type": QuantType.QInt8,
    }
    # The crops are sorted by class, so each batch takes every `count`-th crop to get a mix of the classes.
    count = math.ceil(len(crops) / (_DEPTHWISE_BATCH_SIZE if sensitive else _BATCH_SIZE))
    batches = (crops[start::count] for start in progress(range(count), "Measuring int8 ranges", total=count))
    feeds = ({"rgb": batch.rgb, "normals": batch.normals} for batch in batches)
    with tempfile.TemporaryDirectory() as directory:
        source, result = Path(directory, "fp32.onnx"), Path(directory, "int8.onnx")
        onnx.save(model, source)
        # The quantiser advises preprocessing the graph, but tracing has already done that work.
        with without_root_messages():
            quantize_static(
                source,
                result,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                quant_format=QuantFormat.QDQ,
                op_types_to_quantize=list(_INT8_OPERATORS),
                nodes_to_quantize=nodes,
                per_channel=True,
                # Without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits. Full 8-bit weights would saturate
                # that sum, so the CPU target gets 7-bit weights.
                reduce_range=on_cpu,
                activation_type=QuantType.QUInt8 if on_cpu else QuantType.QInt8,
                weight_type=QuantType.QInt8,
                extra_options={
                    "ActivationSymmetric": not on_cpu,
                    # Average the batches' minima and maxima, so that one outlier cannot widen the range for all.
                    "CalibMovingAverage": True,
                    "QuantizeBias": on_cpu,
                    "OpTypesToExcludeOutputQuantization": ["MatMul"],
                    "TensorQuantOverrides": {stem.input[0]: [dict(exact_input)] for stem in stems.values()},
                },
            )
        quantized = onnx.load(result)

    if sensitive:
        round_convolutions(quantized.graph, model, sensitive, crops)
    for name, stem in stems.items():
        round_stem(quantized.graph, graph, stem, getattr(crops, name))
        if on_cpu:
            _connect_uint8_input(quantized.graph, name, stem.input[0])
    if on_cpu:
        _compute_has_depth_on_bytes(quantized.graph)
    else:
        prune_pairs_for_tensorrt(quantized.graph, graph, nodes)
    drop_unused(quantized.graph)
    del quantized.metadata_props[:]
    del quantized.opset_import[:]
    quantized.opset_import.extend(model.opset_import)
    return quantized, set(nodes)


def _select_int8_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Return those of one module's nodes that are to run in int8.

    In a transformer, which is recognised by its layer norms, those are only the linear layers. Its residual stream has
    a few channels that are far larger than the rest, so one int8 range for all channels would erase the others.
    """
    weights = {tensor.name for tensor in graph.initializer}
    is_transformer = any(node.op_type == "LayerNormalization" for node in nodes)
    operators = ("MatMul",) if is_transformer else _INT8_OPERATORS
    # A product of two activations, as in attention, has no weights and stays in floating point.
    return [n for n in nodes if n.op_type in operators and (n.op_type != "MatMul" or n.input[1] in weights)]


def _is_grouped(node: onnx.NodeProto) -> bool:
    return any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute)


def _connect_uint8_input(graph: onnx.GraphProto, name: str, normalised: str) -> None:
    """Connect the uint8 input `name` to its stem directly, in place of the float value `normalised`.

    Normalising an input and then quantising it gives the original bytes back, so both steps can be skipped. The bytes
    are only shifted to int8, because OpenVINO runs a stem in fp32 if its input has a zero point.
    """
    (node,) = (n for n in graph.node if n.op_type == "QuantizeLinear" and n.input[0] == normalised)
    zero = set_constant(graph, "zero_level", np.array(ZERO_LEVEL, np.uint8))
    _insert_before(
        graph,
        node,
        onnx.helper.make_node("Transpose", [name], [f"{name}_planes"], perm=[0, 3, 1, 2]),
        onnx.helper.make_node("DequantizeLinear", [f"{name}_planes", node.input[1], zero], [f"{name}_centred"]),
    )


def _compute_has_depth_on_bytes(graph: onnx.GraphProto) -> None:
    """Run the test for all-zero normals on the uint8 input, since nothing else still needs the normals as floats."""
    for node in [n for n in find_module_nodes(graph, "has_depth") if n.op_type == "ReduceMax"]:
        rows = set_constant(graph, "one_row_each", np.array([0, -1]))
        _insert_before(
            graph,
            node,
            onnx.helper.make_node("Reshape", ["normals", rows], ["normals_rows"]),
            onnx.helper.make_node("ReduceMax", ["normals_rows", node.input[1]], ["normals_peak"]),
        )
        node.CopyFrom(onnx.helper.make_node("Cast", node.input[:1], node.output, to=onnx.TensorProto.FLOAT))


def _insert_before(graph: onnx.GraphProto, node: onnx.NodeProto, *chain: onnx.NodeProto) -> None:
    """Insert a chain of nodes before `node`, and make the chain's last output that node's first input."""
    node.input[0] = chain[-1].output[0]
    position = list(graph.node).index(node)
    for link in reversed(chain):
        graph.node.insert(position, link)
