"""Share slow results between tests, and between the worker processes of one test run."""

import copy
import hashlib
import os
import pickle
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from filelock import FileLock

# The variable that names the directory of shared results. Child processes inherit it.
DIRECTORY_VARIABLE = "EDGE_RGBD_TEST_SHARED"


def get_shared_directory(name, build):
    """Return a directory that `build(directory)` has written. Only the first caller of each name calls `build`."""
    directory = Path(os.environ[DIRECTORY_VARIABLE], name)
    with FileLock(f"{directory}.lock"):
        if not (finished := Path(f"{directory}.finished")).exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            build(directory)
            finished.touch()
    return directory


def cache_crops(data_directory):
    """Decode each frame of the read-only `data_directory` only once, and preprocess each distinct crop only once."""
    from edge_rgbd.data import prepared

    read_pair, prepare, prepared_pairs = prepared.read_pair, prepared.prepare, {}
    read_cached_pair = cache(read_pair)

    def read_frame(color, depth, **options):
        is_read_only = color.parent == depth.parent == data_directory
        return copy.deepcopy((read_cached_pair if is_read_only else read_pair)(color, depth, **options))

    def prepare_cached(*arguments):
        if (key := hashlib.sha256(pickle.dumps(arguments)).digest()) not in prepared_pairs:
            prepared_pairs[key] = prepare(*arguments)
        return prepared_pairs[key]

    prepared.read_pair, prepared.prepare = read_frame, prepare_cached


def share_traces():
    """Make `torch.onnx.export` trace each network only once, as that is the slowest step of an export.

    The thresholds' values are inputs of the traced graph, so only whether each is None can change it.
    """
    import onnx
    import torch
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    # Each export would otherwise rebuild the same operator registry, in a quarter of a small network's tracing time.
    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
    export = torch.onnx.export

    def export_cached(module, inputs, **options):
        if not hasattr(module, "network"):
            return export(module, inputs, **options)
        are_off = {name: value is None for name, value in module.network.thresholds.items()}
        key = hashlib.sha256(
            repr(
                [module, getattr(module.network.rcfusion, "architecture", None), are_off, options["output_names"]]
            ).encode()
        )
        for tensor in (*module.parameters(), *module.buffers()):
            key.update(tensor.detach().numpy().tobytes())

        def write_trace(directory):
            onnx.save(export(module, inputs, **options).model_proto, directory / "graph.onnx")

        return SimpleNamespace(model_proto=onnx.load(get_shared_directory(key.hexdigest(), write_trace) / "graph.onnx"))

    torch.onnx.export = export_cached
