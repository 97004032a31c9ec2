"""The names that public datasets give to colour and depth files, and the forms in which they store intrinsics."""

import json

import pytest
from support import make_scene, write_frames

from edge_rgbd import Camera, InputError, open_source
from edge_rgbd.vision.camera_info import CameraInfo
from edge_rgbd.vision.pairs import match_files


def list_pairs(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    matches = match_files(root)
    pairs, lone = matches.pairs, matches.lone.values()
    return [tuple(str(path.relative_to(root)) for path in pair) for pair in pairs.values()], [x.name for x in lone]


@pytest.mark.parametrize(
    ("color", "depth", "companion"),
    [
        ("{n}/color.png", "{n}/depth.png", "{n}/mask.png"),
        ("frame-00{n}.color.png", "frame-00{n}.depth.png", "frame-00{n}.label.png"),
        ("color_{n}.png", "depth_{n}.npy", "segmask_{n}.png"),
        ("image/{n}.jpg", "depth/{n}.png", "confidence/{n}.png"),
        ("results/frame00{n}.jpg", "results/depth00{n}.png", "results/semantic00{n}.png"),
        ("color_00{n}.jpg", "aligned_depth_to_color_00{n}.png", "labels_00{n}.png"),
        ("left00{n}.png", "depth00{n}.png", "right00{n}.png"),
        ("JPEGImages/{n}.jpg", "depth_maps/{n}.png", "masks/{n}.png"),
        ("rgb/00{n}.png", "depth/00{n}.png", "mask_visib/00{n}_000001.png"),
        ("{n}_color.png", "{n}_depth.png", "{n}_coord.png"),
        ("{n}.jpg", "{n}_depth.png", "{n}_depth_vis.png"),
    ],
)
def test_frames_are_paired_in_order_and_their_other_images_are_no_broken_pairs(tmp_path, color, depth, companion):
    names = [form.format(n=n) for n in (10, 9) for form in (color, depth, companion)]
    assert list_pairs(tmp_path, names) == ([(color.format(n=n), depth.format(n=n)) for n in (9, 10)], [])


@pytest.mark.parametrize("form", [lambda ms: f"{1305031102 + ms / 1000:.6f}", lambda ms: f"{1305031102000 + ms}000"])
def test_files_that_are_named_by_time_get_their_nearest_partner_once(tmp_path, form):
    names = [f"rgb/{form(ms)}.png" for ms in (10, 43, 76, 109)] + [f"depth/{form(ms)}.png" for ms in (0, 38, 105, 400)]
    pairs, lone = list_pairs(tmp_path, names)
    assert pairs == [(names[0], names[4]), (names[1], names[5]), (names[3], names[6])]
    assert lone == [f"{form(76)}.png", f"{form(400)}.png"]


def test_frame_numbers_are_never_paired_with_their_neighbours(tmp_path):
    assert list_pairs(tmp_path, ["rgb/000001.png", "depth/000002.png", "mask/000003.png"])[0] == []
    assert len(match_files(tmp_path).lone) == 3


def test_dropped_colour_and_dropped_depth_of_adjacent_frames_are_not_paired(tmp_path):
    stamps = [f"{1305031102 + index / 60:.6f}" for index in range(8)]
    names = [f"rgb/{x}.png" for x in stamps if x != stamps[3]] + [f"depth/{x}.png" for x in stamps if x != stamps[4]]
    assert list_pairs(tmp_path, names)[1] == [f"{stamps[4]}.png", f"{stamps[3]}.png"]


ROBOFLOW = "rf." + "0123456789abcdef" * 2


@pytest.mark.parametrize(
    ("color", "depth"),
    [
        (f"images/a_png.{ROBOFLOW}.jpg", "depth/a.png"),
        (f"a_rgb_png_jpg.{ROBOFLOW}.jpg", "a_depth.exr"),
        (f"shot-1-_jpg.{ROBOFLOW}.jpg", "shot (1)_depth.npy"),
        (f"valid/images/1305031102-175304_png.{ROBOFLOW}.jpg", "depth/1305031102.160407.png"),
        ("images/0f3c9a1e-color_7.png", "depth/depth_7.png"),
        ("images/48151623__my%20cup.png", "depth/my cup.png"),
        ("images/default/a.png", "depth/a.png"),
        ("obj_train_data/frame_000007.PNG", "depth/000007.png"),
        ("val2017/a.jpg", "depth/val/a.png"),
        ("a.png.jpg", "a_depth.png"),
    ],
)
def test_colour_image_that_a_tool_renamed_or_moved_is_paired(tmp_path, color, depth):
    assert list_pairs(tmp_path, [color, depth]) == ([(color, depth)], [])


@pytest.mark.parametrize(
    "names",
    [
        ["20260105-0001.png", "0001_depth.png"],
        ["train/0.png", "test/0_depth.png"],
        ["test/0.png", "0_depth.png", "test/1.png", "test/1_depth.png"],
        ["monday/0.png", "depth/0.png"],
    ],
)
def test_depth_of_another_frame_is_not_paired(tmp_path, names):
    assert sorted(list_pairs(tmp_path, names)[1]) == sorted(name.rpartition("/")[2] for name in names[:2])


def test_exr_depth_is_used_only_without_another_format(tmp_path):
    assert list_pairs(tmp_path, ["0.png", "0_depth.exr", "0_depth.png"]) == ([("0.png", "0_depth.png")], [])


def test_two_candidates_for_one_image_are_an_error(tmp_path):
    with pytest.raises(InputError, match="could both be the same image"):
        list_pairs(tmp_path, ["color_0.png", "depth_0.png", "depth_0.npy"])


K = [600, 0, 320.5, 0, 610, 240, 0, 0, 1]


@pytest.mark.parametrize("resave", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("open3d.json", json.dumps({"intrinsic_matrix": [600, 0, 0, 0, 610, 0, 320.5, 240, 1]}, indent="\t")),
        ("camera.json", json.dumps({"cam_K": K})),
        ("scene_camera.json", json.dumps({"0": {"cam_K": K, "view_level": 0}, "1": {"cam_K": K, "view_level": 1}})),
        ("camera.json", json.dumps({"fx": 600, "fy": 610, "ppx": 320.5, "ppy": 240})),
        ("k.txt", "6.0e+02 0 3.205e+02\n0 610 240\n0 0 1\n"),
        ("k.txt", "# fx fy cx cy\n600 610 320.5 240"),
        ("k.txt", "600 0 320.5 0\n0 610 240 0\n0 0 1 0\n0 0 0 1"),
        ("k.txt", "[[600. 0. 320.5]\n [0. 610. 240.]\n [0. 0. 1.]]"),
        ("k.csv", "600,0,320.5\n0,610,240\n0,0,1\n"),
        ("k.csv", "600;0;320,5\n0;610;240\n0;0;1\n"),
    ],
)
def test_each_form_of_intrinsics_gives_the_same_camera(tmp_path, name, text, resave):
    (tmp_path / name).write_bytes(resave(text).encode())
    assert Camera.from_file(tmp_path / name) == Camera(600, 610, 320.5, 240)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("k.txt", "1 0 0 0.2\n0 1 0 0\n0 0 1 0\n0 0 0 1", "cannot describe a camera"),
        ("k.txt", "600 610 320", "the keys fx, fy, cx and cy"),
        ("scene_camera.json", json.dumps({"0": {"cam_K": K}, "1": {"cam_K": [500, *K[1:]]}}), "different intrinsics"),
    ],
)
def test_a_file_that_is_not_one_cameras_intrinsics_is_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        Camera.from_file(tmp_path / name)


@pytest.mark.parametrize("depth_scale", [0.5, 0.0005, 2000])
def test_a_directories_camera_file_gives_its_depth_unit(tmp_path, depth_scale):
    write_frames(tmp_path, [rendered := make_scene(0)])
    (tmp_path / "camera.json").write_text(json.dumps({"cam_K": K, "depth_scale": depth_scale}))
    assert CameraInfo.from_file(tmp_path / "camera.json").depth_unit_mm == 0.5
    for settings, factor in (({}, 0.5), ({"depth_unit_mm": 1}, 1)):
        with open_source(tmp_path, **settings) as source:
            assert next(iter(source)).depth_mm.max() == factor * rendered.depth_mm.max()


def test_a_camera_file_that_is_given_as_an_option_gives_its_depth_unit_too(cli, exported, small, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"cam_K": K, "depth_scale": 0.5}))
    arguments = "score", exported(), small, "--camera", tmp_path / "c.json", "--json"
    stated, half, whole = (
        cli(*arguments, *more).json for more in ((), ("--depth-unit-mm", 0.5), ("--depth-unit-mm", 1))
    )
    assert stated == half != whole
