"""Assemble a model file, and replace its thresholds, heads or metadata. None of this needs PyTorch.

The heads are the weights that can change without retraining a backbone: the classifiers and the class centroids.
"""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
import onnx
from onnx import numpy_helper

from edge_rgbd.errors import InputError
from edge_rgbd.model_format.contract import (
    EMBEDDING_OUTPUTS,
    EXAMPLES_KEY,
    HEADS,
    METADATA_KEY,
    PROBES_KEY,
    Arrays,
    ModelInfo,
    get_threshold_constant,
)
from edge_rgbd.model_format.graph import drop_unused, find_downstream, set_constant
from edge_rgbd.model_format.model_file import ModelFile, seal


def assemble(
    proto: onnx.ModelProto, info: ModelInfo, encoded_probes: str, path: Path, encoded_examples: str = ""
) -> ModelFile:
    """Add the metadata and the checksum to a graph. Nothing is written: `path` is where the file will be."""
    metadata = {METADATA_KEY: msgspec.json.encode(info).decode(), PROBES_KEY: encoded_probes}
    onnx.helper.set_model_props(proto, metadata | ({EXAMPLES_KEY: encoded_examples} if encoded_examples else {}))
    return ModelFile.from_bytes(seal(proto.SerializeToString()), path)


def read_heads(model: ModelFile) -> Arrays:
    """Return the weights of the heads that a model has, by the names in `contract.HEADS`."""
    constants = {tensor.name: tensor for tensor in onnx.load_from_string(model.content).graph.initializer}
    names = {name: _get_head_constant(name) for name in HEADS}
    return {name: numpy_helper.to_array(constants[found]) for name, found in names.items() if found in constants}


def edit(
    model: ModelFile,
    info: ModelInfo,
    *,
    limits: Mapping[str, float] | None = None,
    heads: Mapping[str, np.ndarray] | None = None,
    encoded_examples: str | None = None,
) -> ModelFile:
    """Return a copy of a model with other metadata and constants. The original stays as it is.

    Args:
        model: The model to copy.
        info: The copy's metadata.
        limits: New values for the graph's threshold constants, by the name of the rejection check.
        heads: New weights, by the names in `contract.HEADS`. Each must have a row for each of `info`'s classes, and
            otherwise the shape of the old weights. All heads must be given if the number of classes changes.
        encoded_examples: New stored examples, from `encode_examples`.

    Raises:
        InputError: If the graph has no such constant, or has it in another shape.
    """
    proto = onnx.load_from_string(model.content)
    values = {get_threshold_constant(name): np.array(limit) for name, limit in (limits or {}).items()}
    values |= {_get_head_constant(name): weights for name, weights in (heads or {}).items()}
    shapes = {tensor.name: tuple(tensor.dims) for tensor in proto.graph.initializer}
    if len(info.classes) != len(model.info.classes):
        resized = {_get_head_constant(name) for name in HEADS} & shapes.keys()
        if resized - values.keys():
            raise InputError(f"{model.path}: all of its heads must be replaced to change the number of classes")
        shapes |= {name: (len(info.classes), *shapes[name][1:]) for name in resized}
        _set_class_count(proto.graph, len(info.classes))
    for name, value in values.items():
        if shapes.get(name) != value.shape:
            raise InputError(f"{model.path}: its graph has no constant {name} of shape {list(value.shape)}")
        set_constant(proto.graph, name, value.astype(np.float32))
    return assemble(proto, info, model.encoded_probes, model.path, encoded_examples or model.encoded_examples)


def _set_class_count(graph: onnx.GraphProto, count: int) -> None:
    """Change every shape in the graph whose last axis is the classes, apart from those of the heads' weights."""
    for output in graph.output:
        axes = output.type.tensor_type.shape.dim
        if len(axes) > 1 and output.name not in EMBEDDING_OUTPUTS:
            axes[-1].dim_value = count
    constants = {tensor.name: tensor for tensor in graph.initializer}
    after_head = find_downstream(graph, _get_head_constant("patch_head_weight"))
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[0] in after_head:
            # The old shape's constant may be shared with a node that has nothing to do with the classes.
            shape = [*numpy_helper.to_array(constants[node.input[1]])[:-1], count]
            node.input[1] = set_constant(graph, f"{node.output[0]}_shape", np.array(shape, np.int64))
    del graph.value_info[:]
    drop_unused(graph)


def _get_head_constant(name: str) -> str:
    if name not in HEADS:
        raise InputError(f"unknown head {name!r}; the heads are {', '.join(HEADS)}")
    return f"network.{HEADS[name]}"
