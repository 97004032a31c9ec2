"""The options that say which camera or recording to read, and how. `run`, `record` and `collect` share them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from edge_rgbd.sources.feed import Source

HELP = (
    "Read frames from this source. Live sources are `kinect`, `azure-kinect`, `realsense` and `ros` (ROS 2 topics). "
    "Choose among several cameras with `kinect:N`, `azure-kinect:N` or `realsense:SERIAL`. A recording is a ROS bag, "
    "an Azure Kinect .mkv file, `realsense:FILE.db3`, or a folder of NAME.png and NAME_depth.png files."
)
Name = Annotated[str, Option(help=HELP)]
Frames = Annotated[int | None, Option(min=1, help="Stop after this many frames. By default, there is no limit.")]


@dataclass(frozen=True)
class SourceOptions:
    """The options that say how to read a source. Each field has the name of a field of `Settings`."""

    camera: Annotated[
        Path | None,
        Option(
            "--camera",
            help="Read the colour camera's intrinsics from this ROS, OpenCV, Open3D or BOP camera file. By default, "
            "they come from the driver, the camera_info topic or the folder's camera.yaml. A folder without one is "
            "assumed to come from a Kinect v1.",
        ),
    ] = None
    rectified: Annotated[
        bool | None,
        Option(
            "--rectified/--raw",
            help="Say whether lens distortion has already been removed from the images (--rectified) or not (--raw). "
            "By default, only ROS topics with `rect` in their name count as rectified.",
        ),
    ] = None
    depth_unit_mm: Annotated[
        float | None,
        Option(
            help="The distance that a value of 1 in a depth image stands for, in millimetres. It applies to folders, "
            "bags and ROS topics. The default is 1, or 1000 for floating-point images in metres, or the unit that a "
            "RealSense bag records."
        ),
    ] = None
    color_topic: Annotated[
        str | None,
        Option(
            help="Read colour images from this ROS topic, live or in a bag. By default, the topic is chosen "
            "automatically, and rectified images are preferred."
        ),
    ] = None
    depth_topic: Annotated[
        str | None,
        Option(
            help="Read depth images from this ROS topic, live or in a bag. By default, the topic is chosen "
            "automatically, and depth that is registered to colour is preferred."
        ),
    ] = None
    assume_aligned: Annotated[
        bool,
        Option(
            "--assume-aligned",
            help="Treat the depth image as covering exactly the same view as the colour image, whatever its size and "
            "its ROS frame_id. By default, depth is registered to colour using the calibration of the source.",
        ),
    ] = False
    ignore_gravity: Annotated[
        bool,
        Option(
            "--ignore-gravity",
            help="Work out which way is up from depth alone. By default, a ROS source's IMU tells that, or else its TF "
            "frame `map`, `world`, `odom`, `base_footprint` or `base_link`.",
        ),
    ] = False
    ros_args: Annotated[
        list[str] | None,
        Option(
            metavar="ARGUMENT...",
            help="Pass the following arguments, up to `--` or the end of the line, to the ROS 2 nodes. Examples are "
            "`-r __ns:=/left`, `-r /tf:=tf` and `-p use_sim_time:=true`. By default, there are none.",
        ),
    ] = None

    def open_source(self, source: str, target_frame: str | None = None) -> "Source":
        """Open a camera or a recording with these options."""
        from edge_rgbd.sources.feed import open_source
        from edge_rgbd.vision.camera import read_camera_info

        camera = read_camera_info(self.camera) if self.camera else None
        settings = asdict(self) | {"camera": camera, "ros_args": self.ros_args or (), "target_frame": target_frame}
        return open_source(source, **settings)


def rewrite_ros_arguments(arguments: list[str]) -> list[str]:
    """Rewrite each section `--ros-args A B [--]` of a command line as `--ros-args=A --ros-args=B`, which Typer parses.

    As in ROS, a section may be empty, repeated or anywhere on the line. The options are put after the command's name.
    """
    own_arguments, ros_options, is_in_section = [], [], False
    for argument in arguments:
        if argument == "--ros-args" or (is_in_section and argument == "--"):
            is_in_section = argument != "--"
        elif is_in_section:
            ros_options.append(f"--ros-args={argument}")
        else:
            own_arguments.append(argument)
    return [*own_arguments[:1], *ros_options, *own_arguments[1:]]
