"""Run a command in a child process, and kill it at a chosen point or simulate a full disk."""

import multiprocessing
import os
import resource
import signal
import sys

from sharing import share_traces
from support import make_tiny_preset

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["edge_rgbd.demo", "edge_rgbd.evaluation.evaluate", "torch.onnx", "onnxscript"])


def start_command(directory, arguments, *, kill_at=None, max_file_bytes=None):
    """Start an `edge-rgbd` command, and count the files that it opens for writing, renames or removes in `directory`.

    Args:
        directory: The directory in which those changes are counted.
        arguments: The command line, without the program name.
        kill_at: Kill the process just before the change with this index, counted from 0.
        max_file_bytes: Make writes beyond this file size fail, as they would on a full disk.

    Returns:
        A function that waits for the process, and returns its exit code and the number of changes.
    """
    changes = _CONTEXT.Value("i", 0, lock=False)
    process = _CONTEXT.Process(
        target=_run_command, args=(str(directory), list(map(str, arguments)), changes, kill_at, max_file_bytes)
    )
    process.start()
    return lambda: (process.join(300), (process.exitcode, changes.value))[1]


def _run_command(directory, arguments, changes, kill_at, max_file_bytes):
    """Run the command in the child process, with a tiny network and a checkpoint after every epoch."""
    from edge_rgbd.cli import main
    from edge_rgbd.runs import checkpoint
    from edge_rgbd.training import presets

    presets.PRESETS["accurate"], checkpoint._WORK_PER_SAVE = make_tiny_preset(), 0
    share_traces()
    os.environ["EDGE_RGBD_CACHE"] = f"{directory}/cache"
    # The test's own output may go to a file that is already over the size limit, so write nothing to it.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    if max_file_bytes is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    def count_change(event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.remove")) and str(details[0]).startswith(directory):
            if changes.value == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            changes.value += 1

    sys.addaudithook(count_change)
    main(arguments)
