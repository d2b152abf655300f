"""ONNX files that other tools exported."""

import copy
import json

import cv2
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

from detbake import Detector, InputError, build_engine, export_onnx
from detbake.images.scenes import make_scene
from detbake.models.loading import load_checkpoint
from tests.support import seeded
from tests.support.compare import assert_same, columns, count_matches
from tests.support.matrix import slow_except

IMAGE = make_scene(seeded.SIZE, 7).pixels


def traced(module, path, opset=12):
    torch.onnx.export(module.eval(), torch.zeros(1, 3, *seeded.SIZE), path, opset_version=opset, dynamo=False)
    return path


def v5_export(model, path, change=lambda head: None):
    """As YOLOv5's and YOLOv7's export scripts do it."""
    module = copy.deepcopy(model.module)
    module.model[-1].export = model.family == "yolov5"
    module.model[-1].concat, module.model[-1].inplace = True, False
    change(module.model[-1])
    return traced(module, path)


def assert_finds_the_same(model, file, **options):
    conf = float(model.detect(IMAGE, 0.05)[1][:60][-2:].mean())
    metadata = export_onnx(file, file.with_name("ours.onnx"), conf=conf, **options)
    assert metadata.family == model.family
    assert_same(model.detect(IMAGE, conf), columns(Detector(file.with_name("ours.onnx"))(IMAGE, "rgb")), least=20)
    return metadata


@pytest.mark.slow
def test_yolox_nano_gives_the_detections_of_its_checkpoint(data, val_images, exported):
    files = exported(data / "weights/yolox_nano.onnx", family="yolox"), exported(data / "weights/yolox_nano.pth")
    from_onnx, from_checkpoint = (list(Detector(file).stream(val_images)) for file in files)
    upstream = map(json.loads, (data / "expected/yolox_nano.jsonl").read_text().splitlines())
    for found, twin, line in zip(from_onnx, from_checkpoint, upstream, strict=True):
        assert_same(columns(twin), columns(found), least=0)
        expected = [line[key] for key in ("boxes", "scores", "class_ids")]
        assert count_matches(expected, columns(found), 1, 0.005) == len(found)
    assert sum(map(len, from_onnx)) > 1000


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        pytest.param("v8", {"opset": 12}, {"size": seeded.SIZE, "dynamic_size": True}, marks=pytest.mark.slow),
        ("11", {}, {"batch": "dynamic"}),
        pytest.param("11-one-class", {"dynamic": True}, {"batch": 2}, marks=pytest.mark.slow),
        pytest.param("11", {"nms": True, "batch": 2}, {}, marks=pytest.mark.slow),
        pytest.param("26", {"nms": False}, {}, marks=pytest.mark.slow),
        pytest.param("v8", {}, {"target": "cpu"}, marks=pytest.mark.slow),
    ],
)
def test_ultralytics_exports(name, theirs, ours, seeded_model, tmp_path):
    from ultralytics import YOLO

    model = seeded_model(name)
    (tmp_path / "a.pt").write_bytes(model.path.read_bytes())
    YOLO(tmp_path / "a.pt").export(format="onnx", imgsz=seeded.SIZE, **theirs)
    assert len(assert_finds_the_same(model, tmp_path / "a.onnx", **ours).class_names) == model.module.model[-1].nc


@pytest.mark.parametrize(
    ("name", "options"),
    [("v5", {}), pytest.param("v5-p2", {}, marks=pytest.mark.slow), ("v7-fused", {"family": "yolov7"})],
)
def test_anchors_are_measured(name, options, seeded_model, tmp_path):
    model = seeded_model(name)
    assert_finds_the_same(model, v5_export(model, tmp_path / "a.onnx"), **options)


@pytest.mark.parametrize("decoded", slow_except([False], [True, False]))
def test_yolox_with_one_class(decoded, seeded_model, tmp_path):
    model = seeded_model("x-one-class")
    module = copy.deepcopy(model.module)
    module.head.decode_in_inference = decoded
    assert_finds_the_same(model, traced(module, tmp_path / "a.onnx", opset=11))


@pytest.mark.parametrize(
    ("name", "theirs", "kept"),
    [
        (
            "v8",
            {"nms": True, "conf": 0.05, "iou": 0.4, "max_det": 25, "agnostic_nms": True},
            (0.05, 0.4, 25, True, False),
        ),
        pytest.param(
            "v8",
            {"nms": True, "conf": 0.1, "iou": 0.8, "dynamic": True},
            (0.1, 0.8, 300, False, False),
            marks=pytest.mark.slow,
        ),
        ("26", {"nms": False, "max_det": 20}, (0.25, 1, 20, False, True)),
        pytest.param(
            "26",
            {"nms": False, "max_det": 20, "agnostic_nms": True},
            (0.25, 1, 20, False, False),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_ultralytics_settings_are_kept(name, theirs, kept, seeded_model, tmp_path):
    from ultralytics import YOLO

    (tmp_path / "a.pt").write_bytes(seeded_model(name).path.read_bytes())
    file = YOLO(tmp_path / "a.pt").export(format="onnx", imgsz=seeded.SIZE, simplify=False, **theirs)
    nms = export_onnx(file, tmp_path / "b.onnx").nms
    assert (nms.conf, nms.iou, nms.max_det, nms.agnostic, nms.multi_label) == kept
    rows = ort.InferenceSession(file).run(None, {"images": seeded.as_batch(IMAGE).numpy()})[0][0]
    rows = rows[rows[:, 4] >= nms.conf]
    expected = rows[:, :4].clip(0, seeded.SIZE[::-1] * 2), rows[:, 4], rows[:, 5]
    assert_same(expected, columns(Detector(tmp_path / "b.onnx")(IMAGE, "rgb")), least=10)


@pytest.mark.parametrize(("name", "max_wh"), [("v7-fused", 640), ("v7-one-class", 0)])
def test_yolov7_end2end(name, max_wh, seeded_model, tmp_path):
    model = seeded_model(name)
    from yolov7.models.experimental import End2End

    module = copy.deepcopy(model.module)
    module.model[-1].inplace = False
    if hasattr(module.model[-1], "fuseforward"):
        with torch.no_grad():
            module.fuse()
    file = traced(End2End(module, 40, 0.3, 0.2, max_wh, n_classes=module.model[-1].nc), tmp_path / "a.onnx")
    nms = export_onnx(file, tmp_path / "b.onnx").nms
    assert (nms.conf, nms.iou, nms.max_det) == (0.2, 0.3, 40)
    session = ort.InferenceSession(file)
    [rows] = session.run(None, {session.get_inputs()[0].name: seeded.as_batch(IMAGE).numpy()})
    expected = rows[:, 1:5].clip(0, seeded.SIZE[::-1] * 2), rows[:, 6], rows[:, 5]
    assert_same(expected, columns(Detector(tmp_path / "b.onnx")(IMAGE, "rgb")), least=10)


@pytest.mark.parametrize(
    ("config", "channels", "batch"),
    [pytest.param("yolo12n.yaml", 3, 2, marks=pytest.mark.slow), ("yolov8n.yaml", 1, 1)],
)
def test_yolo12_and_one_channel(config, channels, batch, upstream, tmp_path):
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    module = DetectionModel(config, channels, nc=3, verbose=False)
    # Norms fitted to fewer scenes make the network so steep that FP32's own rounding fails the export's check.
    images = [make_scene((128, 128), seed).pixels for seed in range(8)]
    scaled = [image / np.float32(255) for image in images]
    planes = [cv2.cvtColor(each, cv2.COLOR_RGB2GRAY)[..., None] for each in scaled] if channels == 1 else scaled
    scenes = torch.tensor(np.stack(planes)).permute(0, 3, 1, 2).contiguous()
    image, pixels = images[1], scenes[1:2]
    for norm in (layer for layer in module.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        module.train()(scenes)
        module.eval().model[-1].export, module.model[-1].format = True, "onnx"
        table = module(pixels)[0]
    torch.onnx.export(module, pixels, tmp_path / "a.onnx", opset_version=17, dynamo=False)
    export_onnx(tmp_path / "a.onnx", tmp_path / "b.onnx", batch=batch, nms="none")
    scores = ort.InferenceSession(tmp_path / "b.onnx").run(["scores"], {"images": np.stack([image] * batch)})[0]
    np.testing.assert_allclose(scores[-1], table[4:].T, rtol=0.003, atol=2e-7)
    assert table[4:, :256].std() > 0.03 * table[4:, :256].mean()


@pytest.mark.slow
def test_a_published_file_with_a_root_and_one_box_a_class(data, val_images, exported):
    file = data / "third-party/yolox-with-nms.onnx"
    session, detector, count = ort.InferenceSession(file), Detector(exported(file)), 0
    for path in val_images[:16]:
        image = cv2.resize(cv2.imread(str(path)), (416, 416))
        [rows] = session.run(None, {"images": image.transpose(2, 0, 1)[None].astype(np.float32)})
        assert_same((rows[:, 3:].clip(0, 416), rows[:, 2], rows[:, 1]), columns(detector(image, "bgr")), least=0)
        count += len(rows)
    assert count >= 10


def test_yolox_weights_for_normalised_input_are_recognised(data, tmp_path):
    model = onnx.load(data / "weights/yolox_nano.onnx")
    name = next(node for node in model.graph.node if node.op_type == "Conv").input[1]
    weights = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights) * np.float32(58), name))
    onnx.save(model, tmp_path / "a.onnx")
    loaded = load_checkpoint(tmp_path / "a.onnx")
    assert (loaded.family, loaded.model.assumptions[0].flag) == ("yolox-legacy", "--family yolox")
    assert load_checkpoint(data / "weights/yolox_nano.onnx").family == "yolox"


@pytest.mark.slow
def test_a_published_fp16_file(data, val_images, exported):
    detector, matched, count = Detector(exported(data / "third-party/yolov5n-fp16.onnx")), 0, 0
    for path, line in zip(val_images[:10], (data / "expected/yolov5n.jsonl").read_text().splitlines(), strict=False):
        expected = [json.loads(line)[key] for key in ("boxes", "scores", "class_ids")]
        matched, count = matched + count_matches(expected, columns(detector(path)), 2, 0.02), count + len(expected[1])
    assert matched >= 0.95 * count > 20  # its weights were rounded to FP16 after fusing


@pytest.mark.slow
def test_int8_is_as_good_as_from_the_checkpoint(rtx, data, tmp_path):
    (tmp_path / "images").mkdir()
    for image in sorted((data / "coco/calib").iterdir())[:24]:
        (tmp_path / "images" / image.name).symlink_to(image)
    options = {"precision": "int8", "calib": tmp_path / "images", "min_agreement": 0, "size": 256}
    from_checkpoint, from_onnx = (
        export_onnx(data / f"weights/yolox_nano.{kind}", tmp_path / "a.onnx", **options).quantization.fidelity
        for kind in ("pth", "onnx")
    )
    assert from_onnx.agreement >= from_checkpoint.agreement - 2 * from_checkpoint.agreement_error > 50
    assert build_engine(tmp_path / "a.onnx", tmp_path / "a.engine").precision == "int8"


@pytest.mark.slow
def test_a_modified_decode_is_kept(seeded_model, tmp_path):
    def shift_the_grid(head):
        make = head._make_grid
        head.dynamic, head._make_grid = True, lambda *level: (make(*level)[0] + 0.5, make(*level)[1])

    model = seeded_model("v5")
    export_onnx(v5_export(model, tmp_path / "a.onnx", shift_the_grid), tmp_path / "b.onnx", batch=2)
    stock, found = model.detect(IMAGE, 0.25), columns(Detector(tmp_path / "b.onnx")(IMAGE, "rgb"))
    assert count_matches(stock, found, 1, 1e-3) == 0
    assert count_matches(stock, found, 16.1, 1e-3) > 10  # half of the coarsest cell


def test_a_family_that_contradicts_the_head(data):
    with pytest.raises(InputError, match="head of yolox or yolox-legacy, not of yolov8"):
        load_checkpoint(data / "weights/yolox_nano.onnx", "yolov8")


def test_files_that_cannot_be_used(exported, tmp_path):
    with pytest.raises(InputError, match="already a detbake export"):
        load_checkpoint(exported())
    with pytest.raises(InputError, match="it holds no anchors"):
        load_checkpoint(traced(torch.nn.Conv2d(3, 18, 32, 32), tmp_path / "raw.onnx"))
    with pytest.raises(InputError, match="it has no convolution"):
        load_checkpoint(traced(torch.nn.ReLU(), tmp_path / "other.onnx"))


def test_weights_outside_the_files_folder_are_not_read(tmp_path):
    (tmp_path / "inner").mkdir()
    np.zeros(18 * 3 * 32 * 32, np.float32).tofile(tmp_path / "private")
    model = onnx.load(traced(torch.nn.Conv2d(3, 18, 32, 32), tmp_path / "inner/a.onnx"))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../private")
    model.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "inner/a.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="external weights cannot be read"):
        load_checkpoint(tmp_path / "inner/a.onnx")
