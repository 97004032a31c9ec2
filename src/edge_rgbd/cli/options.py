"""Arguments and options that several commands share, with their help texts."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

if TYPE_CHECKING:
    from edge_rgbd.finding.search import Search


def declare_camera(default_help: str) -> Any:
    """Return the `--camera` option of a command. `default_help` says which intrinsics it uses without the option."""
    summary = "Read the camera intrinsics from this ROS, OpenCV, Open3D or BOP camera file."
    return Option("--camera", help=f"{summary} {default_help}")


RunDirectory = Annotated[
    Path,
    Argument(
        metavar="RUN",
        help="The run: a folder that `train` wrote, which holds a trained and calibrated PyTorch network.",
    ),
]
Model = Annotated[
    Path,
    Argument(metavar="MODEL", help="The model: a model.onnx file that `export` wrote, or the folder that holds it."),
]
Json = Annotated[
    bool,
    Option(
        "--json", help="Print the result as one JSON object on standard output, and all other text on standard error."
    ),
]
Overwrite = Annotated[
    bool,
    Option(
        "--overwrite",
        help="Replace earlier results in the --out folder. Without this, the command refuses to replace them.",
    ),
]
Backend = Annotated[
    str,
    Option(
        help="The backend, which is the library that executes the model: `tensorrt` or `cuda` (ONNX Runtime) on an "
        "NVIDIA GPU, or `openvino` or `onnxruntime` on the CPU. `auto` takes the first of these that suits the model "
        "and works here."
    ),
]
Device = Annotated[
    str,
    Option(
        help="The device on which PyTorch runs: `cpu`, `cuda`, or `cuda:N` for GPU number N. `auto` takes a GPU if "
        "there is one."
    ),
]
MovedData = Annotated[
    Path | None,
    Option(
        "--data",
        help="Read crops from this dataset folder or CSV manifest. Use it if the run's data has moved, or for new "
        "data of the same classes. The default is the data that the run was last calibrated on.",
    ),
]
DepthUnit = Annotated[
    float | None,
    Option(
        help="The distance that a value of 1 in a depth image stands for, in millimetres. The default is 1, or 1000 "
        "for floating-point images whose values are small enough to be metres."
    ),
]


@dataclass(frozen=True)
class RunOptions:
    """The options with which a command reads data for a run, and executes the run's network."""

    camera: Annotated[
        Path | None,
        declare_camera(
            "By default, they come from an earlier --camera for the same data, then from a camera.yaml beside the "
            "data, and then from the run."
        ),
    ] = None
    depth_unit_mm: Annotated[
        float | None,
        Option(
            help="The distance that a value of 1 in a depth image stands for, in millimetres. The default is the unit "
            "that the run has recorded."
        ),
    ] = None
    device: Device = "auto"

    def read_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments `camera`, `depth_unit_mm` and `device` for a library function."""
        return read_camera_arguments(self.camera, self.depth_unit_mm) | {"device": self.device}


@dataclass(frozen=True)
class SearchOptions:
    """The options that control how objects are found in a frame."""

    find: Annotated[
        Literal["table", "nearest", "roi"],
        Option(
            help="How objects are found in the depth image. `table` finds the objects on tables, on shelves and in "
            "totes, `nearest` finds one object held up to the camera, and `roi` treats the whole --roi rectangle as "
            "one object."
        ),
    ] = "table"
    roi: Annotated[
        str | None,
        Option(
            metavar="X,Y,WIDTH,HEIGHT",
            help="Keep only objects whose centre is in this region of interest, given in pixels from the image's top "
            "left corner. The default is the whole frame.",
        ),
    ] = None
    max_distance_m: Annotated[float, Option(help="Ignore everything further from the camera than this, in metres.")] = (
        2.5
    )
    max_size_m: Annotated[
        float, Option(help="With `--find table`, ignore objects wider or taller than this, in metres.")
    ] = 0.6
    upright: Annotated[
        bool,
        Option(
            "--upright/--as-seen",
            help="Turn the crops of a camera that is mounted sideways or upside down so that they are upright. Give "
            "--as-seen if the model was trained on crops that are not upright.",
        ),
    ] = True

    def build_search(self) -> "Search":
        """Validate the options, and convert them to a `Search`."""
        from edge_rgbd.finding.search import Search
        from edge_rgbd.vision.crops import Box

        return Search(
            mode=self.find,
            roi=Box.of(self.roi.split(",")) if self.roi else None,
            max_distance_m=self.max_distance_m,
            max_size_m=self.max_size_m,
            upright=self.upright,
        )


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command so that Typer sees each dataclass parameter as one option per field, at the same position."""
    parameters = signature(command).parameters
    groups: dict[str, Any] = {name: x.annotation for name, x in parameters.items() if is_dataclass(x.annotation)}
    group_fields = {name: signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def call_with_groups(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in group_fields[name]})
        command(**values)

    expanded = [
        parameter.replace(kind=Parameter.KEYWORD_ONLY)
        for name in parameters
        for parameter in group_fields.get(name, {name: parameters[name]}).values()
    ]
    call_with_groups.__signature__ = Signature(expanded)  # type: ignore[attr-defined]
    call_with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in expanded}
    return call_with_groups


def read_camera_arguments(path: Path | None, depth_unit_mm: float | None) -> dict[str, Any]:
    """Return the keyword arguments `camera` and `depth_unit_mm`. The `--camera` file gives the default of the unit."""
    from edge_rgbd.vision.camera import Camera
    from edge_rgbd.vision.camera_info import CameraInfo

    camera = Camera.from_file(path) if path else None
    if path and depth_unit_mm is None:
        depth_unit_mm = CameraInfo.from_file(path).depth_unit_mm
    return {"camera": camera, "depth_unit_mm": depth_unit_mm}
