"""The commands that read frames from a camera or a recording, and the one that renders one. They need no PyTorch."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from edge_rgbd.cli import options as shared
from edge_rgbd.cli import source_options as sources
from edge_rgbd.errors import InputError, UnavailableError

logger = logging.getLogger(__name__)

commands = Typer()

# The name under which standard output is listed among the outputs of `run`, and reported if it fails.
_STDOUT = "Standard output"
# ROS drops messages until its nodes have found each other, and a short recording could be over by then.
_ROS_DISCOVERY_S = 3


@commands.command()
@shared.expand_option_groups
def run(
    *,
    model: shared.Model,
    source: sources.Name,
    backend: shared.Backend = "auto",
    search_options: shared.SearchOptions,
    only: Annotated[
        list[str] | None,
        Option(
            metavar="LABEL",
            help="Report only the accepted objects with this label. Repeat the option for several labels. By default, "
            "every object is reported, including the rejected ones.",
        ),
    ] = None,
    target_frame: Annotated[
        str | None,
        Option(
            metavar="FRAME",
            help="Give positions and oriented boxes in this ROS coordinate frame, such as `base_link`, using TF at "
            "each image's time. It needs `--source ros` or a bag. The default is the camera's optical frame.",
        ),
    ] = None,
    require: Annotated[
        list[str] | None,
        Option(
            metavar="certified|patch-certified",
            help="Reject every detection that lacks this certificate. `certified` means that no change to colour "
            "could get another label accepted, and `patch-certified` that no small sticker could. Repeat the option "
            "to require both. By default, neither is required.",
        ),
    ] = None,
    frames: sources.Frames = None,
    save: Annotated[
        Path | None,
        Option(
            help="Write a video with the boxes and labels to this .mp4, .mkv or .avi file. By default, no video is "
            "written."
        ),
    ] = None,
    save_rejected: Annotated[
        Path | None,
        Option(
            help="Add the colour and depth images of rejected objects to this dataset folder, as the class "
            "`rejected`, whatever --only reports. By default, they are not saved."
        ),
    ] = None,
    save_crops: Annotated[
        Path | None,
        Option(
            metavar="DATA",
            help="Add varied crops of every reported track to this folder, as `collect` does, so that you can label "
            "them and train on them. By default, they are not saved. --max-save-mb limits their disk use.",
        ),
    ] = None,
    max_save_mb: Annotated[
        int,
        Option(
            min=1,
            help="Stop adding to the directory of --save-crops or --save-rejected when it takes this many megabytes, "
            "including what it held before. Nothing is deleted, and detection continues.",
        ),
    ] = 1000,
    view: Annotated[
        bool,
        Option(
            "--view",
            help="Stream the images and detections to the Rerun viewer at --viewer. This needs the `view` extra.",
        ),
    ] = False,
    viewer: Annotated[
        str, Option(metavar="HOST:PORT", help="The address of the running Rerun viewer that --view connects to.")
    ] = "127.0.0.1:9876",
    publish: Annotated[
        bool,
        Option(
            "--publish",
            help="Publish the detections on ROS 2 topics under /edge_rgbd, a TF frame for each accepted object, and "
            "the status on /diagnostics. A recording then starts after a short pause, so that subscribers can connect.",
        ),
    ] = False,
    source_options: sources.SourceOptions,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the --save video if it already exists.")] = False,
    json: Annotated[bool, Option("--json", help="Print one line of JSON for each frame instead of a summary.")] = False,
) -> None:
    """Find and classify objects from a camera or a recording.

    This command reads MODEL and the frames of --source. A frame is a colour image with its depth image. It finds the
    objects in each frame's depth, labels or rejects each one, and tracks it from frame to frame.

    It prints the detections until the recording ends or you press Ctrl-C. It saves or sends them only if you give
    --save, --save-rejected, --save-crops, --view or --publish.
    """
    from edge_rgbd.console import status_line
    from edge_rgbd.robot import certificates, loop, pictures, text, video
    from edge_rgbd.runtime.recognizer import Recognizer

    search, outputs = search_options.build_search(), loop.Outputs()
    with ExitStack() as resources:
        recognizer = resources.enter_context(Recognizer(model, backend))
        certificates.check_certificates(require or (), recognizer.info)
        loop.check_labels(only or (), recognizer.classes)
        stop_requested = resources.enter_context(_handle_stop_signals())
        feed = resources.enter_context(source_options.open_source(source, target_frame))
        # A live camera updates one status line. A recording ends, so its lines are printed to stay on the screen.
        show = resources.enter_context(status_line()) if feed.live and not json else partial(print, flush=True)
        outputs.working[_STDOUT] = text.JsonLines() if json else text.Summary(show)
        if publish:
            from edge_rgbd.robot.publish import Publisher
            from edge_rgbd.sources.ros import open_node
            from edge_rgbd.sources.transforms import NODE_NAME

            node = resources.enter_context(open_node(NODE_NAME, source_options.ros_args or ()))
            outputs.working["--publish"] = Publisher(node, target_frame)
            if not feed.live:
                logger.info(f"Waiting {_ROS_DISCOVERY_S} s for ROS subscribers to connect.")
                time.sleep(_ROS_DISCOVERY_S)
        resources.callback(outputs.close)
        if save:
            outputs.working["--save"] = video.Video(save, overwrite=overwrite)
        if save_rejected:
            outputs.working["--save-rejected"] = pictures.RejectedCrops(save_rejected, max_save_mb)
        if save_crops:
            from edge_rgbd.robot.collecting.collector import Collector

            outputs.working["--save-crops"] = Collector(save_crops, recognizer.classes, max_save_mb)
        if view:
            from edge_rgbd.robot.view import View

            outputs.working["--view"] = View(viewer)
        try:
            counts = loop.run(
                recognizer,
                feed,
                outputs,
                search=search,
                require=require or (),
                only=only or (),
                frames=frames,
                should_stop=lambda: stop_requested() or not outputs.working,
            )
        except BrokenPipeError:
            counts = None
        if counts is None or _STDOUT in outputs.failed:
            # Python would otherwise fail again as it flushes standard output on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if counts is not None:
        logger.info(text.totals(counts, feed))
    if outputs.failed:
        raise UnavailableError(
            "an output failed during the run, so some results were not saved or sent; the cause is above"
        )


@commands.command()
@shared.expand_option_groups
def record(
    *,
    source: sources.Name,
    out: Annotated[Path, Option(help="Add the take to this dataset folder, which is created if it does not exist.")],
    label: Annotated[str | None, Option(help="The class name of the object. Give either this or --unknown.")] = None,
    unknown: Annotated[
        bool,
        Option(
            "--unknown",
            help="Record an object that belongs to no class and should be rejected, such as a hand. It is used for "
            "calibration and testing, never for training.",
        ),
    ] = False,
    count: Annotated[int, Option(min=1, help="Stop after saving this many crops.")] = 100,
    search_options: shared.SearchOptions,
    source_options: sources.SourceOptions,
    json: shared.Json = False,
) -> None:
    """Record one object and add its images to a dataset.

    Put one object in front of the camera, and turn and move it. This command reads frames from --source, and saves a
    crop from each frame that shows exactly one object. A crop is one object's part of a colour image and of its depth
    image. Near-duplicates are skipped.

    Each call writes one take (one recording of one object) to OUT/LABEL/take-N, and a contact sheet of thumbnails to
    OUT. It never overwrites a take. Record three takes of each object, in different places or lighting, so that
    training, calibration and test each get their own.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.data.samples import UNKNOWN
    from edge_rgbd.robot.record import record

    if (label is not None) == unknown:
        raise InputError("give either --label NAME or --unknown")
    search = search_options.build_search()
    with (
        _handle_stop_signals() as should_stop,
        source_options.open_source(source) as feed,
    ):
        result = record(
            feed,
            UNKNOWN if label is None else label,
            out,
            search=search,
            count=count,
            should_stop=should_stop,
        )
    show.print_record(result, show.Output(json, result))


@commands.command()
@shared.expand_option_groups
def collect(
    *,
    out: Annotated[Path, Option(metavar="DATA", help="Add the tracks to this folder, which is created if need be.")],
    source: Annotated[
        str | None, Option(help=f"{sources.HELP} Without a source, only index.html is written again from tracks.csv.")
    ] = None,
    model: Annotated[
        Path | None,
        Option(
            help="Let this model propose labels, and group the tracks that look alike. A proposal is never used until "
            "you confirm it. By default, nothing is proposed."
        ),
    ] = None,
    backend: shared.Backend = "auto",
    frames: sources.Frames = None,
    search_options: shared.SearchOptions,
    source_options: sources.SourceOptions,
    json: shared.Json = False,
) -> None:
    """Collect crops of many objects from one video, to be labelled one object at a time.

    Move the camera around a scene. This command reads frames from --source until they end or you press Ctrl-C. It
    follows each object as a track, and saves varied crops of each track.

    Then open DATA/index.html, or DATA/tracks.csv in a spreadsheet, and name each track. `train` and `teach` read the
    folder as it is. Collecting again adds tracks, and keeps your labels.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.robot.collecting.collect import collect
    from edge_rgbd.runtime.recognizer import Recognizer

    search = search_options.build_search()
    with (
        Recognizer(model, backend) if model else nullcontext() as recognizer,
        _handle_stop_signals() as should_stop,
        source_options.open_source(source) if source else nullcontext() as feed,
    ):
        result = collect(feed, out, recognizer=recognizer, search=search, frames=frames, should_stop=should_stop)
    show.print_collect(result, show.Output(json, result))


@commands.command()
def simulate(
    out: Annotated[Path, Option(help="Write the recording to this folder, which must be new or empty.")],
    seed: Annotated[
        int,
        Option(
            min=0,
            help="The random seed for the table, the light, the places of the objects and the camera's path. Another "
            "seed shows the same objects in another room.",
        ),
    ] = 0,
    frames: Annotated[int, Option(min=1, help="Render this many frames.")] = 20,
    json: shared.Json = False,
) -> None:
    """Render a synthetic recording, to try the other commands without a camera.

    A simulated Kinect v1 moves around a table with five objects: `ball`, `bowl`, `box`, `cone` and `red_can`.

    This command writes the frames to --out as a folder that --source reads, with its camera.yaml. It also writes the
    true box of each object to manifest.csv, so that `score` can read the same folder.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.data.synthetic_recording import simulate

    result = simulate(out, seed=seed, frames=frames)
    show.print_simulate(result, show.Output(json, result))


@contextmanager
def _handle_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether Ctrl-C or SIGTERM has arrived.

    The first signal lets the current frame finish, so that output files are closed properly. A second signal raises
    `KeyboardInterrupt` at once.
    """
    stop_requested = threading.Event()

    def request_stop(*_: object) -> None:
        if stop_requested.is_set():
            raise KeyboardInterrupt
        stop_requested.set()

    previous = {number: signal.signal(number, request_stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop_requested.is_set
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
