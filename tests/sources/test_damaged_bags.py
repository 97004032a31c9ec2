"""A truncated or corrupt bag gives its frames, or an error that names the file and the command that repairs it."""

import os
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest
from bags import COLOR_TOPIC, DEPTH, DEPTH_TOPIC, RGB, Bag
from support import require_tool

from edge_rgbd import InputError, open_source


def write_bag(directory, storage):
    """Write a bag of ten frames. Return its path, and the path of the file that holds its messages."""
    bag = Bag(directory, 1 if storage == "ROS1" else 2)
    for ms in range(0, 1000, 100):
        bag.image(COLOR_TOPIC, RGB, "rgb8", ms).image(DEPTH_TOPIC, DEPTH, "16UC1", ms)
    if storage == "ROS1":
        return bag.write(), bag.path
    return bag.write(storage=storage), next(bag.path.glob("a.*"))


@pytest.mark.parametrize(
    ("storage", "command"), [("MCAP", "mcap recover"), ("SQLITE3", ".recover"), ("ROS1", "rosbag reindex")]
)
def test_the_error_for_a_truncated_file_names_it_and_the_repair(tmp_path, storage, command):
    bag_path, file_path = write_bag(tmp_path, storage)
    for size in (file_path.stat().st_size * 3 // 4, 20, 8, 0):
        os.truncate(file_path, size)
        for source in {bag_path, file_path}:
            with pytest.raises(InputError, match=f"{re.escape(str(file_path))} cannot be read.*{command}"):
                list(open_source(source))


def test_the_frames_before_a_corrupt_record_are_read(tmp_path):
    _, file_path = write_bag(tmp_path, "ROS1")
    content = file_path.read_bytes()
    # Replace the opcode of the last message's record.
    before, _, after = content.rpartition(b"op=\x02")
    file_path.write_bytes(before + b"op=\xff" + after)
    frames = []
    with pytest.raises(InputError, match="rosbag reindex"):
        frames.extend(open_source(file_path))
    assert len(frames) == 9


def test_the_repair_of_a_truncated_sqlite3_bag_works(tmp_path):
    require_tool(shutil.which("sqlite3"), "sqlite3")
    bag_path, file_path = write_bag(tmp_path, "SQLITE3")
    os.truncate(file_path, file_path.stat().st_size * 3 // 4)
    with pytest.raises(InputError) as caught:
        list(open_source(bag_path))
    subprocess.run(re.search("`(.*?)`", str(caught.value))[1], shell=True, cwd=tmp_path, check=True)
    assert len(list(open_source(tmp_path / "recovered.db3"))) >= 5


def test_a_write_ahead_log_is_not_ignored(tmp_path):
    bag_path, file_path = write_bag(tmp_path, "SQLITE3")
    with closing(sqlite3.connect(file_path, isolation_level=None)) as recorder:
        recorder.executescript("PRAGMA journal_mode = WAL; UPDATE messages SET timestamp = timestamp + 1")
        with pytest.raises(InputError, match="wal_checkpoint"):
            list(open_source(bag_path))


def test_the_error_for_damaged_metadata_names_the_repair(tmp_path):
    bag_path, _ = write_bag(tmp_path, "MCAP")
    os.truncate(bag_path / "metadata.yaml", 100)
    with pytest.raises(InputError, match="ros2 bag reindex"):
        list(open_source(bag_path))


def test_a_crash_of_the_azure_kinect_sdk_is_an_error_that_names_the_repair(tmp_path, monkeypatch):
    """The double ends its process as it loads, as the SDK does when it opens a file that ends inside the header."""
    (tmp_path / "pyk4a.py").write_text("import os; os._exit(134)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "a.mkv").touch()
    with pytest.raises(InputError, match=r"exited with 134.*mkvmerge"):
        list(open_source(tmp_path / "a.mkv"))


def test_the_error_for_an_unclosed_ros1_bag_names_the_repair(tmp_path):
    (tmp_path / "a.bag.active").touch()
    with pytest.raises(InputError, match="rosbag reindex"):
        open_source(tmp_path / "a.bag.active")
