"""Run `edge-rgbd` with the arguments argv[2:], and with the substitutes of `ros_stand_ins.py`.

Each substitute message that would be published is appended as JSON to the file at argv[1]. The node, its subscriptions,
the markers, the image and `/diagnostics` are real.
"""

import json
import sys
from pathlib import Path

import ros_stand_ins

from edge_rgbd.cli import main
from edge_rgbd.sources import feed


def write(topic, fields):
    with Path(sys.argv[1]).open("a") as file:
        print(json.dumps([topic, fields], default=list), file=file)


def popen(command, **options):
    """Start the camera's process with the substitutes too."""
    script = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import ros_stand_ins, runpy; "
    script += f"ros_stand_ins.install(print); runpy.run_module({command[-1]!r}, run_name='__main__')"
    return start([command[0], "-c", script], **options)


start, feed.subprocess.Popen = feed.subprocess.Popen, lambda x, **k: (popen if "-m" in x else start)(x, **k)
ros_stand_ins.install(write)
main(sys.argv[2:])
