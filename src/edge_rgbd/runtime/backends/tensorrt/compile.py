"""Compile an ONNX model file into a serialised TensorRT engine."""

from pathlib import Path
from typing import Any

from edge_rgbd.errors import InputError, UnavailableError
from edge_rgbd.files import read_bytes, write_atomically
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runtime.backends.base import MAX_BATCH
from edge_rgbd.runtime.backends.tensorrt import library


def check_target(model: ModelFile) -> None:
    """Raise `InputError` for an int8 model that was exported for the CPU, as TensorRT cannot read its quantisation."""
    if model.info.target == "cpu" and model.info.precision == "int8":
        raise InputError(
            f"{model.path} was exported for cpu, in a form of int8 that TensorRT cannot take: "
            "edge-rgbd export RUN --out DIR --target tensorrt"
        )


def compile_engine(model: ModelFile, trt: Any, timing_cache: Path | None = None) -> bytes:
    """Build an engine for batches of 1 to `MAX_BATCH` crops, and return its bytes.

    The engine is strongly typed, so the model file alone decides each layer's precision. `trt` is the TensorRT module,
    and `timing_cache` is a file in which kernel timings are kept to speed up later builds.
    """
    check_target(model)
    logger, version = library.get_logger(trt), library.format_version(trt)
    builder = library.create_object(trt, "Builder")
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model.content):
        errors = " | ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise InputError(f"{model.path}: {version} cannot parse it: {errors}")

    config = builder.create_builder_config()
    # TF32 would round the fp32 centroid distances to a mantissa of ten bits.
    config.clear_flag(trt.BuilderFlag.TF32)
    if trt.__name__ == library.RTX:
        # Otherwise the engine may allocate memory during inference, which a CUDA graph cannot capture.
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    profile = builder.create_optimization_profile()
    for name, shape in model.input_shapes.items():
        profile.set_shape(name, min=(1, *shape), opt=(1, *shape), max=(MAX_BATCH, *shape))
    config.add_optimization_profile(profile)

    # TensorRT-RTX does not time kernels while it builds, so it has no timing cache.
    timings = None
    if timing_cache and trt.__name__ != library.RTX:
        stored = read_bytes(timing_cache, "a model file") if timing_cache.exists() else b""
        timings = config.create_timing_cache(stored)
        if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):
            timings = config.create_timing_cache(b"")
            config.set_timing_cache(timings, ignore_mismatch=False)

    logger.take_errors()
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise UnavailableError(f"{model.path}: {version} could not build it: {logger.take_errors()}")
    if timing_cache and timings is not None:
        write_atomically(timing_cache, bytes(config.get_timing_cache().serialize()))
    return bytes(engine)
