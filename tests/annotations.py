"""Write the boxes of a manifest in the COCO, YOLO and BOP formats."""

import json
import shutil
from itertools import groupby

import imagesize

SPLIT_NAMES = {"train": "train", "calibration": "val", "test": "test"}


def iterate_frames(dataset):
    """Yield the number, the name of the split, and the boxes of each frame."""
    for number, (_, samples) in enumerate(groupby(dataset.samples, lambda sample: sample.color)):
        boxes = list(samples)
        yield number, SPLIT_NAMES[boxes[0].split], boxes


def write_file(path, content):
    """Write text, JSON, or a copy of a file or of a link."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, type(path)):
        shutil.copyfile(content, path, follow_symlinks=False)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


def write_camera(dataset, root):
    write_file(root / "camera.yaml", dataset.camera.to_yaml(640, 480).decode())
    return root


def write_coco(dataset, root):
    categories = [{"id": 10 + index, "name": name} for index, name in enumerate(dataset.classes)]
    files = {split: {"images": [], "annotations": [], "categories": categories} for split in SPLIT_NAMES.values()}
    for number, split, boxes in iterate_frames(dataset):
        # The images of different splits have the same names, as they often do.
        name = len(files[split]["images"])
        write_file(root / f"{split}2017" / f"{name}.jpg", boxes[0].color)
        write_file(root / f"{split}2017" / f"{name}_depth.png", boxes[0].depth)
        files[split]["images"].append({"id": number, "file_name": f"{name}.jpg", "width": 640, "height": 480})
        files[split]["annotations"] += [
            {"image_id": number, "category_id": 10 + dataset.classes.index(x.label), "bbox": x.box, "iscrowd": 0}
            for x in boxes
        ]
    for split, content in files.items():
        write_file(root / "annotations" / f"instances_{split}2017.json", content)
    return write_camera(dataset, root)


def write_yolo(dataset, root):
    for number, split, boxes in iterate_frames(dataset):
        write_file(root / "images" / split / f"{number}.jpg", boxes[0].color)
        write_file(root / "depth" / split / f"{number}.png", boxes[0].depth)
        (columns, rows), lines = imagesize.get(boxes[0].color), []
        for sample in boxes:
            x, y, width, height = sample.box
            shares = (x + width / 2) / columns, (y + height / 2) / rows, width / columns, height / rows
            lines.append(f"{dataset.classes.index(sample.label)} " + " ".join(f"{share:.6f}" for share in shares))
        write_file(root / "labels" / split / f"{number}.txt", "\n".join(lines) + "\n")
    names = "".join(f"  {index}: {name}\n" for index, name in enumerate(dataset.classes))
    write_file(root / "data.yaml", f"train: images/train\nval: images/val\ntest: images/test\nnames:\n{names}")
    return write_camera(dataset, root)


def write_bop(dataset, root):
    camera, files = dataset.camera, {}
    for number, split, boxes in iterate_frames(dataset):
        write_file(root / split / "000001" / "rgb" / f"{number:06}.jpg", boxes[0].color)
        write_file(root / split / "000001" / "depth" / f"{number:06}.png", boxes[0].depth)
        entries = {
            "gt": [{"obj_id": 1 + dataset.classes.index(x.label)} for x in boxes],
            "gt_info": [{"bbox_visib": x.box, "visib_fract": 0.9} for x in boxes],
            "camera": {"cam_K": [camera.fx, 0, camera.cx, 0, camera.fy, camera.cy, 0, 0, 1], "depth_scale": 1.0},
        }
        for name, entry in entries.items():
            files.setdefault(root / split / "000001" / f"scene_{name}.json", {})[number] = entry
    for path, content in files.items():
        write_file(path, content)
    return root


WRITERS = {"coco": write_coco, "yolo": write_yolo, "bop": write_bop}
