import json
import os
import struct
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from measuring import coco_map, detect_val

from detbake import InputError, export_onnx
from detbake.models.loading import load_checkpoint
from tests.support import opencv_darknet
from tests.support.commands import run
from tests.support.matrix import slow_except

STOCK = {
    "yolov1-tiny": (108_399_820, 20, (64,)),
    "yolov1": (789_312_992, 20, (64,)),
    "yolov2-tiny": (44_948_600, 80, (32,)),
    "yolov2": (203_934_264, 80, (32,)),
    "yolov3-spp": (252_209_544, 80, (32, 16, 8)),
    "yolov3-tiny": (35_434_956, 80, (32, 16)),
    "yolov3": (248_007_048, 80, (32, 16, 8)),
    "yolov4-tiny": (24_251_276, 80, (32, 16)),
    "yolov4": (257_717_640, 80, (8, 16, 32)),
}
"""The length of the file that Darknet itself saves for each cfg, its classes, and its strides."""


@pytest.fixture
def copied(recorded_model, tmp_path):
    """A small network's weights, with `change` made to the text of its cfg."""

    def copy(change=lambda text: text, name="model.weights"):
        source = recorded_model("yolov4-tiny")
        (tmp_path / "model.cfg").write_bytes(change(source.with_suffix(".cfg").read_text()).encode())
        (tmp_path / name).write_bytes(source.read_bytes())
        return tmp_path / name

    return copy


def heads(path):
    return torch.cat([head.flatten() for head in load_checkpoint(path).model.network(torch.ones(1, 3, 64, 64))])


@pytest.mark.parametrize("name", slow_except([name for name in STOCK if "tiny" in name], STOCK))
def test_every_stock_cfg_loads(name, data, tmp_path):
    length, classes, strides = STOCK[name]
    with (tmp_path / "a.weights").open("wb") as file:
        file.write(struct.pack("<3i", 0, 2, 0))
        file.truncate(length)
    model = load_checkpoint(tmp_path / "a.weights", cfg=data / f"darknet/{name}.cfg").model
    assert (model.classes, model.decoder.strides) == (classes, strides)
    assert model.nms.rule == ("diou" if "v4" in name else "iou")


@pytest.mark.slow
def test_yolo_fastest_scores_as_in_opencv(data, val_images, upstream, exported, tmp_path):
    weights = data / "darknet/yolo-fastest-1.1.weights"
    # Left alone, the importer zeroes every score under 0.2.
    cfg = weights.with_suffix(".cfg").read_text().replace("[yolo]", "[yolo]\nthresh=0.001")
    (tmp_path / "a.cfg").write_text(cfg)
    command = [sys.executable, opencv_darknet.__file__, tmp_path / "a.cfg", weights, "320", *val_images]
    lines = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(upstream / "opencv4")}).splitlines()
    ours = detect_val(exported(weights, conf=0.001), data, 0.001)
    theirs = [
        replace(found, boxes=np.reshape(boxes, (-1, 4)), scores=np.array(scores), class_ids=np.array(classes))
        for found, (boxes, scores, classes) in zip(ours, map(json.loads, lines), strict=True)
    ]
    print(f"mAP {coco_map(ours, data):.2f}, and {coco_map(theirs, data):.2f} in OpenCV")
    assert coco_map(ours, data) == pytest.approx(coco_map(theirs, data), abs=0.5)
    assert coco_map(theirs, data) > 8


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("=", " = ").replace("\n", "  # a remark, café\n\n; another\n\t"),
        lambda text: text.replace("size=3\n", "size=3\nsize=5\n").replace("344,319", "344,319,"),
    ],
)
def test_a_cfg_as_people_save_it(change, copied):
    assert torch.equal(heads(copied()), heads(copied(change)))


def test_the_cfg_of_a_snapshot_is_found_and_the_old_header_is_read(copied):
    expected, path = heads(copied()), copied(name="model_best.weights")
    path.write_bytes(struct.pack("<4i", 0, 1, 0, 0) + path.read_bytes()[20:])
    assert torch.equal(heads(path), expected)
    with pytest.raises(InputError, match=r"no other\.cfg beside it; give it with --cfg"):
        load_checkpoint(copied(name="other.weights"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-4], "4 bytes fewer"),
        (lambda data: data + b"\0", "1 bytes more"),
        (lambda data: b"<html>" * 9, "not a Darknet weights file"),
        (lambda data: b"", "not a Darknet weights file"),
        (lambda data: data[:-4] + struct.pack("<f", np.nan), "holds NaN"),
    ],
)
def test_weights_that_do_not_fit(change, message, copied):
    path = copied()
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        load_checkpoint(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("classes=3", "classes=4", r"line \d+, \[yolo\]: 3 anchors and 4 classes need filters=27"),
        ("[maxpool]", "[lstm]", r"line \d+, \[lstm\]: this kind of layer is not read"),
        ("activation=leaky", "activation=selu", "the activation selu is not read"),
        ("pad=1", "pad=1\nantialiasing=1", "the option antialiasing is not read"),
        ("pad=1", "pad=1\nbin_output=1", "the option bin_output is not read"),
        ("=greedynms", "=cornersnms", "cornersnms is not reproduced"),
        ("channels=3", "channels=4", "1 or 3 channels"),
        ("stride=2", "stride=two", "stride=two is not whole numbers"),
        ("stride=2", "stride=0", "stride must be one number of at least 1"),
        ("layers=-1\n", "layers=90\n", "layers must name earlier layers"),
        ("mask = 3,4,5", "mask=3,4,9", "do not hold the pairs"),
        ("filters=64", "filters=640000000", "bytes fewer than the network"),
        ("[net]", "[net]\nwidth 416", "line 2 is neither"),
        ("[net]", "[conv]", "does not start with"),
    ],
)
def test_a_cfg_that_cannot_be_used(old, new, message, copied):
    with pytest.raises(InputError, match=message):
        load_checkpoint(copied(lambda text: text.replace(old, new)))


def test_a_set_placement_is_darknet_s_own_letterbox(copied):
    told = load_checkpoint(copied(), overrides={"placement": "center"}).model
    recorded = load_checkpoint(copied(lambda text: text.replace("[net]", "[net]\nletter_box=1"))).model
    assert (told.preprocess, told.assumptions) == (recorded.preprocess, ())


def test_a_one_channel_cfg_takes_grey(tmp_path):
    (tmp_path / "a.cfg").write_text(
        "[net]\nwidth=8\nheight=8\nchannels=1\n[convolutional]\nfilters=6\nactivation=linear\n"
        "[yolo]\nanchors=4,4\nclasses=1\n"
    )
    (tmp_path / "a.weights").write_bytes(struct.pack("<4i12f", 0, 1, 0, 0, *[0] * 6, *[1] * 6))
    red_green_blue = torch.eye(3).view(3, 3, 1, 1)
    boxes = load_checkpoint(tmp_path / "a.weights").model.network(red_green_blue)[0]
    assert boxes[:, 0].flatten().tolist() == pytest.approx([0.299, 0.587, 0.114])


def test_yolov1_keeps_its_size(recorded_model, tmp_path):
    with pytest.raises(InputError, match="takes only 448x448, because its connected layers"):
        export_onnx(recorded_model("yolov1-tiny"), tmp_path / "a.onnx", size=416)


def test_the_export_says_what_it_assumes_and_what_the_plugin_cannot_do(copied, tmp_path):
    done = run("export", copied(), "-o", tmp_path / "a.onnx", "--nms", "plugin")
    assert "images are stretched" in done.stderr
    assert "cannot do this model's DIoU suppression" in done.stderr
    assert "plugin; conf 0.25, IoU 0.45" in done.stdout
