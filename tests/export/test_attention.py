"""The exported attention of timm's transformers has neither pattern that TensorRT 10.3 is reported to miscompile."""

import numpy as np
import onnx
import pytest
import timm
import torch

from edge_rgbd.export.attention import disable_fused_attention, split_packed_projections
from edge_rgbd.model_format.contract import OPSET
from edge_rgbd.runtime.backends.onnxruntime import open_session

SIDE_PX = 32
ONE_BLOCK = {"img_size": SIDE_PX, "depth": 1, "embed_dim": 24, "num_heads": 2}
# These differ in how they unpack the projection: by `unbind` or by indexing, from three parts or from two.
MODELS = {
    "vit_tiny_patch16_224": ONE_BLOCK,
    "eva02_tiny_patch14_224": ONE_BLOCK | {"patch_size": 16},
    "swin_tiny_patch4_window7_224": {"img_size": SIDE_PX, "depths": (2,), "num_heads": (4,), "window_size": 4},
    "pvt_v2_b0": {"depths": (1,), "embed_dims": (16,), "num_heads": (2,), "sr_ratios": (2,), "mlp_ratios": (1,)},
    "visformer_tiny": {"img_size": SIDE_PX, "depth": (1, 1, 1), "embed_dim": 48},
}


def count_unsafe_patterns(model):
    """Return the number of packed reshapes, and of attention products with two scaled operands."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = {
        x.name: [axis.dim_value for axis in x.type.tensor_type.shape.dim] for x in (*graph.value_info, *graph.output)
    }
    producers = {value: node for node in graph.node for value in node.output}

    def is_scaled(value):
        node = producers.get(value)
        if node and node.op_type in ("Transpose", "Reshape", "Cast"):
            return is_scaled(node.input[0])
        return bool(node) and node.op_type == "Mul" and any(np.prod(shapes.get(x, [])) == 1 for x in node.input)

    reshaped = [shapes[node.output[0]] for node in graph.node if node.op_type == "Reshape"]
    packed = [shape for shape in reshaped if len(shape) == 5 and {2, 3} & {shape[1], shape[2]}]
    return len(packed), sum(node.op_type == "MatMul" and all(map(is_scaled, node.input)) for node in graph.node)


def trace_module(module, images):
    options = {"dynamic_shapes": ({0: torch.export.Dim("N")},), "opset_version": OPSET, "verbose": False}
    return torch.onnx.export(module, (images,), input_names=["images"], **options).model_proto


def test_a_plain_export_has_both_patterns():
    module = timm.create_model("vit_tiny_patch16_224", **ONE_BLOCK).eval()
    assert count_unsafe_patterns(trace_module(module, torch.rand(2, 3, SIDE_PX, SIDE_PX))) == (1, 1)


@pytest.mark.parametrize("name", MODELS)
def test_the_rewritten_graph_has_neither_pattern_and_the_same_outputs(name):
    module, images = timm.create_model(name, **MODELS[name]).eval(), torch.rand(5, 3, SIDE_PX, SIDE_PX)
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    expected = module(images).detach().numpy()
    disable_fused_attention(module)
    model = trace_module(module, images[:2])
    assert count_unsafe_patterns(model)[0] > 0
    split_packed_projections(model.graph)
    assert count_unsafe_patterns(model) == (0, 0)
    (actual,) = open_session(model.SerializeToString(), cuda=False).run(None, {"images": images.numpy()})
    np.testing.assert_allclose(actual, expected, atol=1e-3)
