"""Plot the latencies that `edge-rgbd bench` measured."""

import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from edge_rgbd.files import write_atomically
from edge_rgbd.runtime.bench.measure import BenchReport


def save_plot(report: BenchReport, path: Path) -> None:
    """Write a PNG with two bar charts of each backend's latency: by batch size, and by stage for one crop."""
    panels = {
        "Inference": {r.backend: {f"batch {b.batch}": b.latency for b in r.batches} for r in report.backends},
        "One crop, by stage": {r.backend: r.stages for r in report.backends},
    }
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{report.machine['cpu']}, {report.machine['cores']} cores. Bars: p50. Whiskers: p99.")
    for axes, (title, backends) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        width = 0.8 / len(backends)
        for index, (backend, latencies) in enumerate(backends.items()):
            p50, p99 = np.array([(latency.p50_ms, latency.p99_ms) for latency in latencies.values()]).T
            positions = np.arange(len(p50))
            axes.bar(positions - 0.4 + (index + 0.5) * width, p50, width, yerr=[0 * p50, p99 - p50], label=backend)
            axes.set_xticks(positions, list(latencies))
        axes.set(title=title, ylabel="ms")
        axes.legend(loc="upper left")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    write_atomically(path, buffer.getvalue())
