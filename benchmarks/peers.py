"""The standard ways to deploy a PyTorch network, each with its best settings. `routes.py` times them against ours.

They do less work than our model file: they compute only the logits, from input that is already float and
channels-first.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnxruntime
import torch
from onnxruntime import quantization

from edge_rgbd.console import logger
from edge_rgbd.errors import UnavailableError
from edge_rgbd.runtime.backends.onnxruntime import open_session
from edge_rgbd.runtime.backends.openvino import import_openvino
from edge_rgbd.runtime.backends.tensorrt import library

NAMES = ["rgb", "normals"]


def as_float(images):
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32) / 255


@dataclass(frozen=True)
class Route:
    """One way to run the network. `infer` takes the colour and normals batches, and returns the logits."""

    name: str
    infer: Callable
    feed: Callable = as_float
    """Turns a uint8 batch into what `infer` takes. It is not timed."""
    gpu: bool = False
    ours: bool = False


class Logits(torch.nn.Module):
    """The network without its reject rule."""

    def __init__(self, network):
        super().__init__()
        self.rcfusion = network.copy_for_inference().rcfusion

    def forward(self, rgb, normals):
        return self.rcfusion(rgb, normals)[0]


def standard_routes(network, crops, batches, folder):
    """Yield every standard route that this machine supports. `crops` are used to calibrate int8 quantisation."""
    module = Logits(network).eval()
    samples = [{"rgb": as_float(crops.rgb[[n]]), "normals": as_float(crops.normals[[n]])} for n in range(len(crops))]
    yield pytorch(module, "cpu", torch.float32)
    if torch.cpu._is_avx512_bf16_supported():
        yield pytorch(module, "cpu", torch.bfloat16)

    fp32 = export(module, crops, folder / "fp32.onnx")
    yield ort(
        "torch.onnx.export, ONNX Runtime fp32",
        onnxruntime.InferenceSession(fp32, providers=["CPUExecutionProvider"]),
    )
    int8 = quantize_static(fp32, samples, folder)
    yield ort("ONNX Runtime quantize_static", onnxruntime.InferenceSession(int8, providers=["CPUExecutionProvider"]))

    core = import_openvino().Core()
    import nncf

    yield openvino("OpenVINO, its own choice of float", core, core.read_model(fp32), batches, {})
    compressed = nncf.quantize(core.read_model(fp32), nncf.Dataset(samples), subset_size=len(samples))
    yield openvino("NNCF, OpenVINO int8", core, compressed, batches, {})
    yield openvino("NNCF, OpenVINO int8, rest in fp32", core, compressed, batches, {"INFERENCE_PRECISION_HINT": "f32"})
    if torch.cuda.is_available():
        yield from gpu_routes(module, crops, batches, folder)


def pytorch(module, device, dtype):
    module = copy.deepcopy(module).to(device, memory_format=torch.channels_last)
    lower_precision(module, dtype)

    @torch.inference_mode()
    def infer(rgb, normals):
        return module(rgb.to(device), normals.to(device)).cpu().numpy()

    def feed(images):
        return torch.tensor(as_float(images)).contiguous(memory_format=torch.channels_last)

    return Route(f"PyTorch {device}, {str(dtype).removeprefix('torch.')}", infer, feed, gpu=device == "cuda")


def lower_precision(module, dtype):
    for name in module.rcfusion.plan_precision().reduced:
        module.rcfusion.get_submodule(name).to(dtype)
    return module


def export(module, crops, path):
    examples = tuple(torch.tensor(as_float(images[:2])) for images in (crops.rgb, crops.normals))
    shapes = [{0: torch.export.Dim("N")}] * 2
    options = {"opset_version": 18, "external_data": False, "verbose": False}
    torch.onnx.export(
        module, examples, path, input_names=NAMES, output_names=["logits"], dynamic_shapes=shapes, **options
    )
    return path


def ort(name, session, gpu=False):
    return Route(name, lambda rgb, normals: session.run(None, {"rgb": rgb, "normals": normals})[0], gpu=gpu)


def quantize_static(path, samples, folder):
    class Reader(quantization.CalibrationDataReader):
        get_next = staticmethod(lambda remaining=iter(samples): next(remaining, None))  # noqa: B008

    quantization.quant_pre_process(path, folder / "prepared.onnx", skip_symbolic_shape=True)
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        folder / "prepared.onnx", folder / "int8.onnx", Reader(), per_channel=True, activation_type=unsigned
    )
    return folder / "int8.onnx"


def openvino(name, core, model, batches, settings):
    requests = {}
    for size in batches:
        fixed = model.clone()
        fixed.reshape({port: [size, *(axis.get_length() for axis in port.partial_shape[1:])] for port in fixed.inputs})
        requests[size] = core.compile_model(
            fixed, "CPU", {"PERFORMANCE_HINT": "LATENCY"} | settings
        ).create_infer_request()
    return Route(name, lambda rgb, normals: requests[len(rgb)].infer([rgb, normals], share_inputs=True)[0])


def gpu_routes(module, crops, batches, folder):
    torch.backends.cudnn.benchmark = True
    yield pytorch(module, "cuda", torch.float16)
    fp16 = export(lower_precision(copy.deepcopy(module), torch.float16), crops, folder / "fp16.onnx").read_bytes()
    try:
        yield ort("ONNX Runtime CUDA, fp16", open_session(fp16, cuda=True), gpu=True)
    except UnavailableError as error:
        logger.info(f"Skipped ONNX Runtime CUDA: {error}")
    if library.can_execute():
        yield plain_tensorrt(library.import_tensorrt(), fp16, batches)


def build_plain_engine(trt, content, size):
    logger = library.get_logger(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(content):
        raise RuntimeError(parser.get_error(0))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for tensor in map(network.get_input, range(2)):
        profile.set_shape(tensor.name, *[(size, *tuple(tensor.shape)[1:])] * 3)
    config.add_optimization_profile(profile)
    return builder.build_serialized_network(network, config)


def plain_tensorrt(trt, content, batches):
    """Return a route with one TensorRT engine for each batch size, which uses PyTorch's tensors as its buffers."""
    runtime, stream = trt.Runtime(library.get_logger(trt)), torch.cuda.Stream()
    engines = {size: runtime.deserialize_cuda_engine(build_plain_engine(trt, content, size)) for size in batches}
    contexts = {size: engine.create_execution_context() for size, engine in engines.items()}

    def infer(rgb, normals, _alive=(runtime, engines)):
        context = contexts[len(rgb)]
        with torch.cuda.stream(stream):
            tensors = {"rgb": rgb.cuda(non_blocking=True), "normals": normals.cuda(non_blocking=True)}
            for name, tensor in tensors.items():
                context.set_input_shape(name, tuple(tensor.shape))
            tensors["logits"] = torch.empty(tuple(context.get_tensor_shape("logits")), device="cuda")
            for name, tensor in tensors.items():
                context.set_tensor_address(name, tensor.data_ptr())
            if not context.execute_async_v3(stream.cuda_stream):
                raise RuntimeError("TensorRT could not enqueue")
            return tensors["logits"].cpu().numpy()

    return Route(
        "plain TensorRT engine, fp16",
        infer,
        lambda images: torch.tensor(as_float(images)).pin_memory(),
        gpu=True,
    )
