"""`collect` and `run --save-crops`, and the table of labels."""

import csv
import os
import shutil
import subprocess
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from collected import add_tracks, read_labels, read_rows, write_tracks
from support import ROOT, make_scene, require_tool, write_frames

from edge_rgbd import InputError
from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.data.tracks import read_track_table
from edge_rgbd.robot.collecting.collect import collect
from edge_rgbd.robot.collecting.similarity import group_similar_tracks


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Six objects under a rising light, with one repeated frame. A seventh thing shows in a single frame."""
    still = make_scene(100)
    frames = [replace(still, rgb=(still.rgb * gain).astype(np.uint8)) for gain in (0.4, 0.6, 0.6, 0.8, 1)]
    frames[1] = replace(frames[1], depth_mm=still.depth_mm.copy())
    frames[1].depth_mm[420:460, 40:90] = np.median(still.depth_mm[420:460, 40:90]) - 80
    return write_frames(tmp_path_factory.mktemp("video"), frames)


def test_each_object_gets_one_track_of_varied_crops_and_no_proposal_is_a_label(cli, exported, video, tmp_path):
    result = cli("collect", "--source", video, "--out", tmp_path, "--model", exported(), "--json")
    assert (result.json["new_tracks"], result.json["new_crops"], result.json["unlabelled"]) == (6, 24, 6)
    assert any(track.cells["proposed"] for track in read_track_table(tmp_path).tracks)
    with pytest.raises(InputError, match="no track has a label yet"):
        read_dataset(tmp_path)


def test_collecting_again_and_saving_crops_from_run_keep_all_that_the_user_typed(cli, exported, video, tmp_path):
    cli("collect", "--source", video, "--out", tmp_path)
    (tmp_path / "tracks.csv").write_text("Track;Label;Dropped;Notes\n2;tasse à café;1 3;blurred\n1;'=a;;\n", "utf-8")
    crops = {path: path.read_bytes() for path in tmp_path.rglob("*.png")}
    assert cli("run", exported(), "--source", video, "--save-crops", tmp_path).code == 0
    assert cli("collect", "--source", video, "--out", tmp_path, "--json").json["tracks"] == 18
    first, second, *others = read_track_table(tmp_path).tracks
    assert (first.label, first.dropped, second.label) == ("tasse à café", [1, 3], "=a")
    assert read_rows(tmp_path)[1][:4] == ["2", "tasse à café", "1 3", "blurred"]
    assert [(track.number, track.label, len(track.crops)) for track in others] == [(n, "", 4) for n in range(3, 19)]
    assert all(path.read_bytes() == content for path, content in crops.items())
    assert ",'=a," in (tmp_path / "tracks.csv").read_text("utf-8")


def test_tracks_that_were_saved_before_a_crash_are_listed_afterwards(cli, video, tmp_path):
    cli("collect", "--source", video, "--out", tmp_path)
    (tmp_path / "tracks.csv").unlink()
    assert cli("collect", "--out", tmp_path, "--json").json["tracks"] == 6


def test_collect_and_record_refuse_directories_that_they_would_spoil(cli, video, small, tmp_path):
    assert "which `collect` did not write" in cli("collect", "--source", video, "--out", small).error
    assert (
        "no object was seen in 3 frames"
        in cli("collect", "--source", video, "--out", tmp_path / "a", "--frames", 2).error
    )
    root = write_tracks(tmp_path / "b", ["mug", "mug"])
    assert "written by `collect`" in cli("record", "--source", video, "--out", root, "--label", "mug").error
    (root / "tracks.csv").write_text(broken := "track,label\n1,mug\n1,cup\n")
    assert "line 3: track 1 has two rows" in cli("collect", "--source", video, "--out", root).error
    assert (root / "tracks.csv").read_text() == broken


def test_each_track_stays_in_one_split_and_special_labels_are_no_classes(tmp_path):
    dataset = read_dataset(write_tracks(tmp_path, ["a"] * 6 + ["b"] * 3 + ["c", "c", "d", "", "Ignore", "unknown"]))
    splits = defaultdict(list)
    for label, _, split in dict.fromkeys((x.label, x.group, x.split) for x in dataset.samples + dataset.unknown):
        splits[label].append(split)
    assert splits == {
        "a": ["train"] * 4 + ["calibration", "test"],
        "b": ["train", "train", "calibration"],
        "c": ["train", "train"],
        "d": ["train"],
        "_unknown": ["calibration"],
    }


def test_without_a_class_of_three_tracks_only_one_track_is_kept_from_training(tmp_path):
    dataset = read_dataset(write_tracks(tmp_path, ["a", "a", "b", "b", "c"]))
    assert {x.group for x in dataset.samples if x.split != "train"} == {"track 1"}


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace("\n1;", "\n1,00;"),
        lambda text: text.replace(",", "\t"),
        lambda text: "My tracks,,,,\n\n" + text.replace("track,label", " Track , LABEL") + ",,,,\n",
        lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
    ],
)
def test_the_table_is_read_in_the_forms_that_spreadsheets_save(tmp_path, resave):
    clean, table = read_dataset(write_tracks(tmp_path, ["mug", "mug", "tasse à café"])).samples, tmp_path / "tracks.csv"
    table.write_bytes(resave(table.read_text("utf-8")).encode())
    assert read_dataset(tmp_path).samples == clean


def test_a_newer_download_beside_the_table_is_an_error(tmp_path):
    write_tracks(tmp_path, ["mug"])
    os.utime(shutil.copy(tmp_path / "tracks.csv", tmp_path / "tracks (1).csv"), (4e9, 4e9))
    with pytest.raises(InputError, match=r"tracks \(1\).csv is newer"):
        read_dataset(tmp_path)


def test_tracks_are_grouped_by_their_features_but_not_across_proposals():
    features = dict(enumerate(np.array([[1, 0], [0, 1], [2, 0.1], [1, 0.1], [-1, 0]]), 1))
    assert group_similar_tracks(features, {1: "mug", 4: "cup"}) == {1: 1, 3: 1}
    assert group_similar_tracks({}, {1: "mug", 2: "cup", 5: "mug"}) == {1: 1, 5: 1}


def test_collect_keeps_every_cell_in_its_position(tmp_path):
    write_tracks(tmp_path, ["", "", ""])
    rows = [
        ["Shelf A", "", "", "", "", "", "", "", "", ""],
        ["Notes", "track", "", "label", "Notes", "", "Empty", "dropped", "proposed", "looks_like"],
        ["chipped", "2", "-5", "box", 'two\nlines, "quoted"', "007", "", "0, 1", "", ""],
        ["", "", "", "", "", "", "", "", "", ""],
        ["a row without a track", "", "", "", "", "", "", "", "", ""],
        ["deleted", "9", "", "can", "", "", "", "", "cup", "2"],
        ["", "1", "", "'007", "'=A1", "", "", "", "", ""],
    ]
    with (tmp_path / "tracks.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    for _ in range(2):
        collect(None, tmp_path)
        assert read_rows(tmp_path) == [*rows, ["", "3", *[""] * 8]]
    assert read_labels(tmp_path) == ["box", "can", "007", ""]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('track,label\n1,"box\n2,can\n', "line 2: a quote"),
        ('track,label\n1,box\n2,"can', "line 3: a quote"),
        ('track,label\n1,"box\n2,"can"\n', "line 2: a quote"),
        ('track;label\n1;"box\n2;can"\n', "line 2: a quote"),
        ('track,label,notes\n1,box,"chipped\n2,can,\n', "line 2: a quote"),
        ("track,label\n1,box, red\n", "line 2: more cells than the header"),
        ("track,label,Label\n1,box,can\n", "two columns are named 'label'"),
        ("track,label\n,box\n", "line 2: the track is ''"),
    ],
)
def test_an_ambiguous_table_is_an_error_and_is_not_rewritten(tmp_path, text, message):
    (write_tracks(tmp_path, ["", ""]) / "tracks.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        collect(None, tmp_path)
    assert (tmp_path / "tracks.csv").read_text() == text


def test_labels_survive_a_round_trip_through_libreoffice(tmp_path):
    require_tool(executable := shutil.which("soffice"), "libreoffice-calc")
    labels = ["007", "1.10", "1e5", "3/4", "50%", "true", "Mar 1", "1 pm", "(5)", "$5", "=1+1", "-5", "'90s", "é;ü"]
    root = write_tracks(tmp_path / "data", labels)
    (root / "tracks.csv").write_text((root / "tracks.csv").read_text("utf-8").replace("007,", "007,0 2"), "utf-8")
    collect(None, root)
    # Import with the detection of dates and other special numbers, and export with semicolons.
    options = ["--infilter=CSV:44,34,76,1,,1033,false,true", "--convert-to", "csv:Text - txt - csv (StarCalc):59,34,76"]
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    command = [executable, profile, "--headless", *options, "--outdir", tmp_path, root / "tracks.csv"]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    (tmp_path / "tracks.csv").replace(root / "tracks.csv")
    assert read_labels(root) == labels
    assert read_track_table(root).tracks[0].dropped == [0, 2]


def test_rows_that_an_older_table_lacks_return_with_their_proposals_and_numbers_are_not_reused(tmp_path):
    add_tracks(tmp_path, ["mug"])
    older_table = (tmp_path / "tracks.csv").read_bytes()
    add_tracks(tmp_path, ["cup", "cup", "can"])
    expected = read_rows(tmp_path)[:-1]
    (tmp_path / "tracks.csv").write_bytes(older_table)
    shutil.rmtree(tmp_path / "tracks/00004")
    add_tracks(tmp_path, ["box"])
    assert read_rows(tmp_path) == [*expected, ["5", "", "", "box", ""]]
    assert expected[-1] == ["3", "", "", "cup", "2"]


def test_a_download_is_still_reported_as_newer_after_collect_has_rewritten_the_table(tmp_path):
    os.utime(write_tracks(tmp_path, [""]) / "tracks.csv", (1e9, 1e9))
    collect(None, tmp_path)
    os.utime(shutil.copy(tmp_path / "tracks.csv", tmp_path / "tracks(1).csv"), (1.1e9, 1.1e9))
    with pytest.raises(InputError, match="is newer"):
        collect(None, tmp_path)


def test_collect_leaves_the_table_of_format_2_unchanged(tmp_path):
    stored = ROOT / "tests/stored/format-2/collected"
    collect(None, root := shutil.copytree(stored, tmp_path / "data"))
    assert (root / "tracks.csv").read_bytes() == (stored / "tracks.csv").read_bytes()


def test_saving_stops_at_the_disk_limit_which_includes_earlier_files_and_detection_continues(
    cli, exported, video, tmp_path
):
    def run_with_limit(*options):
        result = cli("run", exported(), "--source", video, "--max-save-mb", 1, "--json", *options)
        assert (result.code, len(result.out.splitlines()), result.err.count("limit of 1 MB")) == (0, 5, 1)
        return {path: path.read_bytes() for path in tmp_path.rglob("*.png")}

    write_tracks(tmp_path, ["mug"])
    (tmp_path / "notes.bin").write_bytes(bytes(700_000))
    crops = run_with_limit("--save-crops", tmp_path)
    assert 6 < len(crops) < 6 + 48
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) <= 1e6
    assert all(track.crops for track in read_track_table(tmp_path).tracks)
    (tmp_path / "notes.bin").write_bytes(bytes(1_000_000))
    assert run_with_limit("--save-crops", tmp_path) == crops
    assert read_labels(tmp_path)[0] == "mug"
    (tmp_path / "other").mkdir()
    (tmp_path / "notes.bin").rename(tmp_path / "other/notes.bin")
    assert run_with_limit("--save-rejected", tmp_path / "other", "--require", "certified") == crops
