"""TensorRT's int8 graph has its QuantizeLinear/DequantizeLinear (Q/DQ) pairs where NVIDIA recommends.

The expected positions are counted from each architecture.
"""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from msgspec.structs import replace
from support import make_tiny_preset

from edge_rgbd.data.prepared import Crops
from edge_rgbd.export.precision import make_graph
from edge_rgbd.model_format.contract import Thresholds
from edge_rgbd.models.architecture import TrunkShape
from edge_rgbd.models.network import Network
from edge_rgbd.models.rcfusion import RCFusion
from edge_rgbd.runtime.backends.tensorrt import library
from edge_rgbd.runtime.backends.tensorrt.compile import compile_engine
from edge_rgbd.runtime.verify import check_contract

# One stream is enough, since both are built alike. The first block keeps its size and the second downsamples.
NARROW = TrunkShape(48, (8, 16), (1, 1))
RESNET = replace(make_tiny_preset().architecture, color=NARROW, depth=NARROW, inputs="normals")
PAPER = replace(make_tiny_preset("paper").architecture, depth=TrunkShape(64, (4, 8), (1, 1)), inputs="normals")
ALEXNET = replace(RESNET, backbone="alexnet", depth=TrunkShape(64))

# Each tuple names the operators that feed one kind of addition, in sorted order. "Q" marks a Q/DQ pair after one.
IDENTITY, DOWNSAMPLE, MAPPING = ("Conv", "MaxPool Q"), ("Conv", "Conv Q"), ("Conv", "Relu Q")


def make_int8_graph(architecture):
    """Return the int8 graph for TensorRT of an untrained network with this architecture."""
    rcfusion = RCFusion(architecture, 3)
    # Add noise, because the exporter would merge or drop weights that are initialised to a constant.
    for parameter in rcfusion.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    network = Network(rcfusion, "abc", torch.zeros(3, architecture.gru_hidden_size), Thresholds(score=1.0, guard=0.5))
    sides = architecture.color.input_px, architecture.depth.input_px
    images = (np.random.default_rng(0).integers(0, 256, (2, side, side, 3), np.uint8) for side in sides)
    return make_graph(network, "tensorrt", "int8", Crops(*images, np.zeros(2, int)))


@pytest.mark.parametrize(
    ("architecture", "int8_convolutions", "additions"),
    [
        (RESNET, 6 + 2, [IDENTITY, DOWNSAMPLE]),
        (PAPER, 6 + 5, [IDENTITY, DOWNSAMPLE]),
        (ALEXNET, 5 + 5, []),
        (replace(RESNET, manifold=True), 6 + 2, [IDENTITY, MAPPING, DOWNSAMPLE, MAPPING]),
    ],
    ids=["resnet", "paper", "alexnet", "manifold"],
)
def test_pairs_are_where_nvidias_guide_puts_them(architecture, int8_convolutions, additions):
    model = make_int8_graph(architecture)
    nodes, stored = model.graph.node, {tensor.name: tensor for tensor in model.graph.initializer}
    producers = {value: node for node in nodes for value in node.output}

    def source(value):
        """Return a constant's data type, or else the operator that computes a value, with " Q" for a pair."""
        if value in stored:
            return onnx.TensorProto.DataType.Name(stored[value].data_type)
        node = producers[value]
        if node.op_type == "DequantizeLinear":
            return source(node.input[0])
        return f"{source(node.input[0])} Q" if node.op_type == "QuantizeLinear" else node.op_type

    def sources(operator):
        return [[source(value) for value in node.input] for node in nodes if node.op_type == operator]

    assert {inputs[0] for inputs in sources("Relu")} <= {"Conv", "Add"}
    assert all(inputs[0].endswith(" Q") for inputs in sources("AveragePool"))
    residual = [tuple(sorted(inputs)) for inputs in sources("Add") if "Conv" in " ".join(inputs)]
    assert Counter(residual) == Counter(additions)

    # The trunk's and the projections' convolutions are int8. A manifold mapping's three stay fp32.
    int8 = [inputs for inputs in sources("Conv") if inputs[1] == "INT8"]
    assert (len(int8), len(sources("Conv")) - len(int8)) == (int8_convolutions, 3 * additions.count(MAPPING))
    assert all(inputs[0].endswith(" Q") and inputs[2] == "FLOAT" for inputs in int8)

    for pair in (node for node in nodes if node.op_type == "QuantizeLinear"):
        # A second reader of the float value would keep the QuantizeLinear from being fused into its producer.
        assert [node for node in nodes if pair.input[0] in node.input] == [pair]
        (dequantize,) = (node for node in nodes if pair.output[0] in node.input)
        assert {node.op_type for node in nodes if dequantize.output[0] in node.input} & {"Conv", "Add", "AveragePool"}
        # The only convolution with a pair on its output is the 1x1 shortcut, not the 3x3 of the main branch.
        if (producer := producers[pair.input[0]]).op_type == "Conv":
            assert stored[producers[producer.input[1]].input[0]].dims[2:] == [1, 1]

    check_contract(model)
    shapes = {x.name: [axis.dim_value for axis in x.type.tensor_type.shape.dim[1:]] for x in model.graph.input}
    info = SimpleNamespace(target="tensorrt", precision="int8")
    file = SimpleNamespace(path="model.onnx", content=model.SerializeToString(), info=info, input_shapes=shapes)
    assert compile_engine(file, library.import_tensorrt(rtx=True))
