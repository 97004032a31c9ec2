"""Measure the parity gate's errors for sound and for damaged fp16 files, on a CPU and on a simulated GPU.

    python benchmarks/fp16_margins.py DEPLOY [DEPLOY ...]

ONNX Runtime's CPU provider computes an fp16 file in fp32, so it shows little more than the rounding of the weights. A
GPU also rounds every activation, and may accumulate in fp16. The simulation does both: it rounds the running sum of a
matrix product or convolution after every 8 terms, as the smallest tensor core instruction does, and that of a depthwise
convolution after every term. The damaged file has 10% noise on each weight tensor of over 10,000 values.
"""

import sys
from functools import partial

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch.nn import functional

from edge_rgbd.model_format.graph import set_constant
from edge_rgbd.model_format.model_file import ModelFile, seal
from edge_rgbd.runtime.backends.base import run_in_batches
from edge_rgbd.runtime.backends.onnxruntime import OnnxRuntimeBackend
from edge_rgbd.runtime.parity.compare import compare
from edge_rgbd.runtime.parity.examples import FILE_NAME, Examples

TERMS_PER_ROUNDING = 8


def multiply_matrices(left, right, dtype, terms=TERMS_PER_ROUNDING):
    if dtype != np.float16:
        return left @ right
    total = torch.zeros((), dtype=torch.float16)
    for rows, columns in zip(left.split(terms, -1), right.split(terms, -2), strict=True):
        total = (rows @ columns).add_(total).half()
    return total.float()


def convolve(dtype, images, weight, bias=None, *, group, pads, strides, dilations, **_):
    (count, _, height, _), (channels, _, *kernel) = images.shape, weight.shape
    columns = functional.unfold(images, kernel, dilations or 1, pads[:2], strides).unflatten(1, (group, -1))
    terms = 1 if weight.shape[1] == 1 else TERMS_PER_ROUNDING
    sums = multiply_matrices(weight.reshape(group, channels // group, -1), columns, dtype, terms)
    sums = sums.reshape(count, channels, (height + 2 * pads[0] - kernel[0]) // strides[0] + 1, -1)
    return sums if bias is None else sums + bias[:, None, None]


def pool(function, _, images, *, kernel_shape, strides, pads, **__):
    return function(images, kernel_shape, strides, pads[:2])


def make_operator(name, function):
    """Return an ONNX operator that calls `function` on fp32 tensors, and rounds the result to its input's type."""

    def run(_, *inputs, **attributes):
        dtype = inputs[0].dtype
        return (function(dtype, *(torch.tensor(x).float() for x in inputs), **attributes).numpy().astype(dtype),)

    return type(name, (OpRun,), {"_run": run, "op_domain": ""})


# Every other operator is NumPy's, which rounds its result to fp16.
OPERATORS = {
    "MatMul": lambda dtype, left, right: multiply_matrices(left, right, dtype),
    "Conv": convolve,
    "Erf": lambda _, x: x.erf(),
    "LayerNormalization": lambda _, x, scale, bias, epsilon, **__: functional.layer_norm(
        x, scale.shape, scale, bias, float(epsilon)
    ),
    "MaxPool": partial(pool, functional.max_pool2d),
    "AveragePool": partial(pool, functional.avg_pool2d),
}


class SimulatedGpu:
    name = "simulated fp16"

    def __init__(self, model):
        operators = [make_operator(*item) for item in OPERATORS.items()]
        self.evaluator = ReferenceEvaluator(onnx.load_from_string(model.content), new_ops=operators)
        self.outputs, self.details = list(model.outputs), {}

    def run(self, rgb, normals):
        return run_in_batches(self.run_batch, rgb, normals, 4)

    def run_batch(self, rgb, normals):
        return dict(zip(self.outputs, self.evaluator.run(self.outputs, {"rgb": rgb, "normals": normals}), strict=True))


def add_weight_noise(model, share=0.1, min_size=10_000):
    """Return a copy of `model` in which each fp16 weight of the larger tensors has this relative Gaussian error."""
    proto, rng = onnx.load_from_string(model.content), np.random.default_rng(0)
    for tensor in proto.graph.initializer:
        weights = onnx.numpy_helper.to_array(tensor)
        if weights.dtype == np.float16 and weights.size > min_size:
            set_constant(proto.graph, tensor.name, (weights * rng.normal(1, share, weights.shape)).astype(np.float16))
    return ModelFile.from_bytes(seal(proto.SerializeToString()), model.path)


def main():
    print("| Model | Arithmetic | Largest error of `features` | of another output | Gate |\n|---|---|---|---|---|")
    for path in sys.argv[1:]:
        model = ModelFile.read(path)
        examples = Examples.read(model.path.with_name(FILE_NAME), model)
        backends = {
            "CPU": OnnxRuntimeBackend(model),
            "simulated GPU": SimulatedGpu(model),
            "damaged": OnnxRuntimeBackend(add_weight_noise(model)),
        }
        reports = [compare(model, backend, examples) for backend in backends.values()]
        for name, report in zip(backends, reports, strict=True):
            checks = [check for comparison in report.sets.values() for check in comparison.checks]
            errors = [(x.figure.split()[-3], x.value) for x in checks if x.figure.endswith("relative error")]
            groups = [v for k, v in errors if k == "features:"], [v for k, v in errors if k != "features:"]
            cells = " | ".join(f"{max(values, default=0):.2%}" for values in groups)
            print(f"| {model.path.parent.parent.name} | {name} | {cells} | {'passed' if report.passed else 'failed'} |")


if __name__ == "__main__":
    main()
