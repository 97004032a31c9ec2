"""Work out from a graph's structure which tiles of which crops can influence each view of the patch guard.

Every element of every value gets a set of sources, as the bits of an integer: one bit for each tile of each of two
crops. Each operator passes those bits on to all elements that it could influence, whatever its weights are.
"""

from functools import reduce

import numpy as np
import onnx

from edge_rgbd.errors import GateError
from edge_rgbd.model_format.contract import INPUTS, Arrays
from edge_rgbd.model_format.graph import copy_with_outputs, find_downstream, find_upstream
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.rejection.patch_guard import PATCH_GUARD
from edge_rgbd.runtime.backends.onnxruntime import open_session
from edge_rgbd.vision.tiles import GRID

_ELEMENTWISE = ("Add", "Cast", "Div", "Exp", "GreaterOrEqual", "Mul", "Relu", "Sub")
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
_RESHAPING = ("Reshape", "Squeeze", "Unsqueeze")
_REDUCING = ("ReduceMax", "ReduceMean", "ReduceSum")


def check_view_dependencies(model: ModelFile) -> None:
    """Raise `GateError` if a path in the graph leads to a view from under its mask, or from another crop."""
    if model.info.patch is None:
        return
    tile_bits = (1 << np.arange(2 * GRID**2, dtype=np.int64)).reshape(2, GRID, GRID)
    permitted = tile_bits.reshape(2, -1)[:, model.info.patch.compute_visible_tiles()].sum(2)
    inputs = {
        name: np.broadcast_to(tile_bits.repeat(side // GRID, 1).repeat(side // GRID, 2)[..., None], (2, side, side, 3))
        for name, (side, _, _) in model.input_shapes.items()
    }
    sources = _propagate(onnx.load_from_string(model.content), inputs)
    for name in PATCH_GUARD.outputs:
        if sources[name].shape[:2] != permitted.shape or (sources[name] & ~permitted[..., None]).any():
            raise GateError(
                f"a path in the graph leads to a view of {name} from under its mask or from another crop, so the patch "
                "guard would prove nothing"
            )


def _propagate(proto: onnx.ModelProto, sources: Arrays) -> Arrays:
    """Return the sources of every value on the way to the patch guard's outputs, given those of the inputs."""
    graph = proto.graph
    needed = find_upstream(graph, PATCH_GUARD.outputs)
    variable = set().union(*(find_downstream(graph, name) for name in INPUTS))
    nodes = [node for node in graph.node if needed.intersection(node.output) & variable]
    # One real run gives every value's shape, and the values of indices and axes.
    names = [name for node in nodes for name in node.output]
    session = open_session(copy_with_outputs(proto, names).SerializeToString(), cuda=False)
    feed = {name: np.zeros(x.shape, np.uint8) for name, x in sources.items()}
    values = dict(zip(names, session.run(names, feed), strict=True))
    values |= {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer if x.name in needed}
    for node in nodes:
        # A value's shape depends on no pixel.
        if node.op_type != "Shape" and not sources.keys().isdisjoint(node.input):
            shape = values[node.output[0]].shape
            sources[node.output[0]] = np.broadcast_to(_propagate_node(node, sources, values, shape), shape)
    return sources


def _propagate_node(node: onnx.NodeProto, sources: Arrays, values: Arrays, shape: tuple[int, ...]) -> np.ndarray:
    """Return the sources of a node's output, in a form that broadcasts to its `shape`."""
    kind, options = node.op_type, {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
    variable = [name for name in node.input if name in sources]
    if kind in _ELEMENTWISE + _QUANTIZING:
        return reduce(np.bitwise_or, (sources[name] for name in variable))
    if kind == "Concat" and variable == list(node.input):
        return np.concatenate([sources[name] for name in variable], options["axis"])
    # The other operators are understood only if their weights, indices and axes are constant.
    if variable == node.input[:1]:
        bits = sources[variable[0]]
        if kind in _RESHAPING:
            return bits.reshape(shape)
        if kind == "Transpose":
            return bits.transpose(options.get("perm"))
        if kind == "Gather":
            return bits.take(values[node.input[1]], options.get("axis", 0))
        if kind in _REDUCING:
            axes = tuple(values[node.input[1]]) if node.input[1:] else None
            return np.asarray(np.bitwise_or.reduce(bits, axes or None)).reshape(shape)
        if kind in ("Gemm", "MatMul") and not options.get("transA"):
            return np.bitwise_or.reduce(bits, -1, keepdims=True)
        if kind == "Conv":
            groups = np.bitwise_or.reduce(bits.reshape(len(bits), options.get("group", 1), -1), 2)
            return groups.repeat(shape[1] // groups.shape[1], 1)[:, :, None, None]
    raise GateError(f"the patch guard's views depend on {node.name}, and what this {kind} reads cannot be verified")
