"""Time an `edge-rgbd` command from a cold start, in a process of its own, and print tables of the results."""

import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

# A child's `ru_maxrss` would include this process's memory, so each reports its own peak as it exits.
REPORT_PEAK = """
import atexit, sys
from edge_rgbd.hardware import peak_memory_mb
atexit.register(lambda: print("\\n", peak_memory_mb(), file=sys.stderr))
"""
COMMAND_LINE = """
if "narrow" in sys.argv:
    import commands
    commands.add_narrow_preset()
from edge_rgbd.cli import main
main()
"""


class Cost(NamedTuple):
    seconds: float
    peak_mb: float

    def __str__(self):
        return f"{self.seconds:.3g} s, {self.peak_mb:.0f} MB"


def add_narrow_preset():
    from edge_rgbd.models.architecture import TrunkShape
    from edge_rgbd.training.presets import PRESETS, RESNET

    color, depth = (TrunkShape(side, (16, 16), (1, 1)) for side in (96, 64))
    architecture = replace(RESNET.architecture, color=color, depth=depth, projection_width=32)
    PRESETS["narrow"] = replace(RESNET, architecture=architecture, min_steps=0)


def command(*arguments, repeats=1, program=COMMAND_LINE):
    """Run a command, or another Python `program`, and return its shortest time and its peak memory.

    Exit code 1 is accepted, because a command whose gate fails has still done all of its work.
    """
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call = [sys.executable, "-c", REPORT_PEAK + program, *map(str, arguments)]
        done = subprocess.run(call, capture_output=True, text=True, cwd=Path(__file__).parent, check=False)
        times.append(time.perf_counter() - started)
        if done.returncode not in (0, 1) or "Traceback" in done.stderr:
            sys.exit(done.stderr)
    cost = Cost(min(times), float(done.stderr.split()[-1]))
    print(f"{' '.join(map(str, arguments))}: {cost}", file=sys.stderr, flush=True)
    return cost


def print_table(columns):
    print(f"\n| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name in dict.fromkeys(name for cells in columns.values() for name in cells):
        print(f"| {name} | {' | '.join(str(cells.get(name, '')) for cells in columns.values())} |", flush=True)
