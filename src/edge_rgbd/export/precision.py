"""Make a network's ONNX graph in one precision. Its classifier says which modules may run in fp16 or int8."""

import logging

import onnx

from edge_rgbd.data.prepared import Crops
from edge_rgbd.errors import InputError
from edge_rgbd.export.fp16 import MAX_MAGNITUDE, convert_to_fp16, measure_max_magnitude
from edge_rgbd.export.quantize import quantize
from edge_rgbd.export.smoothing import apply_smoothquant
from edge_rgbd.export.trace import trace_network
from edge_rgbd.model_format.contract import Precision, Target
from edge_rgbd.model_format.graph import find_module_nodes
from edge_rgbd.models.network import Network

logger = logging.getLogger(__name__)


def make_graph(network: Network, target: Target, precision: Precision, range_crops: Crops) -> onnx.ModelProto:
    """Trace a network and lower its precision. Activation ranges are measured on `range_crops`.

    In an int8 graph for TensorRT, the layers that may run in int8 but are not quantised run in fp16.

    Raises:
        InputError: If `precision` is fp16, and an activation is too large for it.
    """
    logger.info(f"Tracing the network for {target}, in {precision}.")
    if precision == "fp32":
        return trace_network(network)
    model = trace_network(apply_smoothquant(network, range_crops) if precision == "int8" else network)

    def find_nodes(module: str) -> list[onnx.NodeProto]:
        return find_module_nodes(model.graph, f"rcfusion.{module}".rstrip("."))

    plan = network.rcfusion.plan_precision()
    fp32_nodes = {node.name for module in plan.fp32 for node in find_nodes(module)}
    groups = [[node for node in find_nodes(module) if node.name not in fp32_nodes] for module in plan.reduced]
    lowered, fp16_nodes = model, {node.name for group in groups for node in group}
    if precision == "int8":
        stems = {input_name: find_nodes(module)[0] for input_name, module in plan.byte_stems.items()}
        lowered, int8_nodes = quantize(model, groups, stems, range_crops, target)
        fp16_nodes -= int8_nodes
        if target == "cpu":
            return lowered

    magnitude = measure_max_magnitude(model, fp16_nodes, range_crops)
    if magnitude <= MAX_MAGNITUDE:
        logger.info(f"The largest value in fp16 is {magnitude:.0f}, and that type's limit is 65504.")
        convert_to_fp16(lowered, fp16_nodes)
    elif precision == "fp16":
        raise InputError(f"activations reach {magnitude:.3g}, too near fp16's limit; export with --precision fp32")
    else:
        logger.info(f"Activations reach {magnitude:.3g}, too near fp16's limit, so the layers outside int8 stay fp32.")
    return lowered
