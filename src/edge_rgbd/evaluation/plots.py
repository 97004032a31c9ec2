"""The plots and images of the evaluation and CKA reports. Those for HTML are data URIs, so a page is one file."""

import base64
import io

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from edge_rgbd.results.cka import Similarities
from edge_rgbd.results.evaluation import DEFENCE_TITLES, SecurityCurve, TradeOff

_COLORS = {"undefended": "#8a93a3", "detector": "#d9822b", "shipped": "#1a5fb4", "depth_alone": "#2a9d6f"}
# The side of the printable patch, in pixels.
_PRINT_PX = 1024


def encode_png_uri(rgb: np.ndarray) -> str:
    """Return a uint8 RGB image [H, W, 3] as a PNG data URI."""
    return _encode_data_uri("png", cv2.imencode(".png", rgb[..., ::-1])[1].tobytes())


def encode_printable_patch(patch: np.ndarray) -> bytes:
    """Return the bytes of a PNG of the uint8 RGB patch, enlarged for printing."""
    enlarged = cv2.resize(patch[..., ::-1], (_PRINT_PX, _PRINT_PX), interpolation=cv2.INTER_LINEAR)
    return cv2.imencode(".png", enlarged)[1].tobytes()


def plot_security_curve(curve: SecurityCurve) -> str:
    """Plot each defence's attack success rate against the threat's strength, and return an SVG data URI."""
    figure, axes = _create_axes(curve.axis, "wrong and accepted")
    points = curve.points
    for index, (defence, title) in enumerate(DEFENCE_TITLES.items()):
        shares = [point.wrong_accepted[defence] for point in points]
        low, value, high = np.array([(share.low, share.value, share.high) for share in shares]).T
        errors = np.maximum([value - low, high - value], 0)
        # Each line is shifted along x, so that the error bars do not overlap.
        x, zorder = np.arange(len(points)) + 0.03 * (index - 1.5), 3 if defence == "shipped" else 2
        axes.errorbar(x, value, errors, fmt="o-", ms=4, elinewidth=0.8, c=_COLORS[defence], label=title, zorder=zorder)
    axes.plot([point.rejected.value for point in points], ":", color="#7a3e9d", label="Rejected, as shipped")
    if ceilings := [point.ceiling.value for point in points if point.ceiling]:
        axes.plot(ceilings, "--", color="black", linewidth=1, label="Proven ceiling", zorder=4)
    tick_labels = ["any" if p.threat.is_unbounded and p.threat.patch_side is None else f"{p.level:g}" for p in points]
    axes.set_xticks(range(len(points)), tick_labels)
    axes.set_title(curve.title, fontsize=11)
    figure.legend(loc="outside lower center", ncols=3, fontsize=8, frameon=False)
    return _encode_svg_uri(figure)


def plot_tradeoff_curve(tradeoffs: list[TradeOff]) -> str:
    """Plot the share of colour-safe crops against the share of rejected ones, and return an SVG data URI.

    A crop is colour-safe if no change to its colour image can get a wrong label accepted.
    """
    figure, axes = _create_axes("clean crops rejected", "colour-safe")
    rejected, color_safe = [x.rejected.value for x in tradeoffs], [x.color_safe.value for x in tradeoffs]
    axes.plot(rejected, color_safe, "o-", color=_COLORS["shipped"])
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return _encode_svg_uri(figure)


def plot_heat_maps(result: Similarities) -> bytes:
    """Return the bytes of a PNG with a heat map of layer similarity (CKA) for each stream and kernel."""
    figure = Figure(figsize=(3.2 * len(result.maps) + 0.8, 3.5), layout="constrained")
    for axes, heat_map in zip(figure.subplots(1, len(result.maps)), result.maps, strict=True):
        image = axes.imshow(heat_map.similarity, vmin=0, vmax=1, origin="lower", cmap="inferno")
        layers = range(len(heat_map.similarity))
        title = f"{heat_map.stream}, {heat_map.kernel}: mean {heat_map.mean:.2f}"
        axes.set(title=title, xlabel="layer", xticks=layers, yticks=layers)
    figure.colorbar(image, ax=figure.axes, label="CKA")
    figure.suptitle(f"{result.crops} {'synthetic ' if result.synthetic else ''}crops")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def _create_axes(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.9, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label, ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def _encode_svg_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _encode_data_uri("svg+xml", buffer.getvalue())


def _encode_data_uri(subtype: str, content: bytes) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"
