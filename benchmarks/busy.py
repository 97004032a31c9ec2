"""Measure how much slower training, export and `run` are while one other process keeps a core busy.

    python benchmarks/busy.py ../shared/data/tabletop --work /tmp/busy

On two cores, a fair share for the other process makes a command that uses both of them take 1.5 times as long.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from commands import command, print_table
from synthetic_inputs import write_video

FRAMES = 600


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the dataset to train on")
    parser.add_argument("--work", type=Path, required=True, help="a scratch folder")
    parser.add_argument("--preset", default="edge")
    parser.add_argument("--epochs", type=int, default=60)
    arguments = parser.parse_args()
    work = arguments.work.absolute() / "edge-rgbd-busy"
    run, video = work / "run", write_video(work / "video", FRAMES)
    training = "--preset", arguments.preset, "--epochs", arguments.epochs, "--overwrite"
    commands = {
        "`train`": ("train", arguments.data.absolute(), "--out", run, *training),
        "`export`, int8": ("export", run, "--out", work, "--target", "cpu", "--overwrite"),
    } | {
        f"`run`, {FRAMES} frames, `{backend}`": ("run", work, "--source", video, "--backend", backend, "--json")
        for backend in ("openvino", "onnxruntime")
    }
    columns = {"Alone": {}, "Beside a busy process": {}, "Slowdown": {}}
    for name, words in commands.items():
        alone = command(*words).seconds
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                beside = command(*words).seconds
            finally:
                other.kill()
        for cells, cell in zip(
            columns.values(), (f"{alone:.0f} s", f"{beside:.0f} s", f"{beside / alone:.1f}x"), strict=True
        ):
            cells[name] = cell
    print_table(columns)


if __name__ == "__main__":
    main()
