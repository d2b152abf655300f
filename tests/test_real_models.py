"""Trained weights on real images, against what the upstream code found in them."""

import json
import subprocess
import sys

import pytest
from measuring import CHECKPOINTS, coco_map, detect_val
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detbake import Detector, build_engine, evaluate, validate
from detbake.deploy.artifact_files import read_engine
from detbake.evaluation.metrics.fidelity import measure_fidelity
from detbake.graph.artifact import read_artifact
from tests.support import tensorrt_logs
from tests.support.commands import run
from tests.support.compare import assert_same, columns, count_matches
from tests.support.labels import write_formats
from tests.support.matrix import slow_except

UPSTREAM_MAP = {"yolo11n": 40.87, "yolov7-tiny": 39.00, "yolov5n": 29.81, "yolox_nano": 28.35}
# The aim is 96. Any change in rounding, such as another CPU's, moves the figure by about 1.
LEAST_AGREEMENT = {"yolo11n": 95, "yolov5n": 94, "yolox_nano": 94}


EXPORT_EACH = """
import sys, detbake
for checkpoint in sys.argv[1:]:
    print(detbake.export_onnx(checkpoint, "model.onnx", size=64).family)
"""


@pytest.mark.slow
def test_no_training_library_is_needed(data, tmp_path):
    """In a new process, since other tests put those libraries on this one's path."""
    files = [data / "weights" / file for file in CHECKPOINTS.values()]
    printed = subprocess.check_output([sys.executable, "-c", EXPORT_EACH, *files], cwd=tmp_path, text=True)
    assert printed.split() == ["yolo11", "yolov5", "yolov7", "yolox"]


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize(("precision", "share", "pixels", "score"), [("fp32", 0.99, 1, 0.005), ("fp16", 0.98, 2, 0.02)])
@pytest.mark.slow
def test_upstreams_detections_are_found(name, precision, share, pixels, score, data, exported, tmp_path):
    model, lines = exported(data / "weights" / CHECKPOINTS[name], precision=precision), tmp_path / "found.jsonl"
    assert run("predict", model, data / "coco/val", "--jsonl", lines).exit_code == 0
    expected, found = (
        [[json.loads(line)[key] for key in ("boxes", "scores", "class_ids")] for line in path.read_text().splitlines()]
        for path in (data / f"expected/{name}.jsonl", lines)
    )
    matched = sum(count_matches(*pair, pixels, score) for pair in zip(expected, found, strict=True))
    wanted, given = (sum(len(image[1]) for image in side) for side in (expected, found))
    assert matched >= share * wanted > 1000
    assert given - matched <= (1 - share) * wanted


@pytest.mark.parametrize("name", LEAST_AGREEMENT)
@pytest.mark.slow
def test_int8_keeps_the_accuracy_and_every_precision_builds(name, rtx, data, val_images, exported, tmp_path):
    checkpoint = data / "weights" / CHECKPOINTS[name]
    int8 = exported(checkpoint, precision="int8", calib=data / "coco/calib")
    reference, found = (detect_val(file, data, 0.001) for file in (exported(checkpoint), int8))
    assert coco_map(found, data) >= UPSTREAM_MAP[name] - 1.5
    assert read_artifact(int8)[1].quantization.int8_share >= 0.9
    assert measure_fidelity(reference, found, 0.25).agreement >= LEAST_AGREEMENT[name]
    for image in val_images[::5]:
        (tmp_path / image.name).symlink_to(image)
    result = validate(checkpoint, int8, exported(checkpoint), exported(checkpoint, precision="fp16"), images=tmp_path)
    assert [link.state for link in result.links] == ["passed"] * 3, result.verdict
    # Here and not in a test of its own, which another worker might run, and so calibrate again.
    files = {"fp32": exported(checkpoint), "fp16": exported(checkpoint, precision="fp16"), "int8": int8}
    with tensorrt_logs.replayed_in_builds() as builds:
        for precision, file in files.items():
            build_engine(file, engine := tmp_path / f"{precision}.engine")
            plan, metadata = read_engine(engine)
            assert (metadata.precision, len(plan) > 1_000_000) == (precision, True)
    assert len(builds) == 3


@pytest.mark.parametrize("name", UPSTREAM_MAP)
@pytest.mark.slow
def test_eval_gives_upstreams_map_and_pycocotools_figures(name, data, exported, tmp_path):
    labels = COCO(data / "coco/val.json")
    (tmp_path / "names.txt").write_text("\n".join(labels.cats[n]["name"] for n in sorted(labels.cats)))
    files = ["--json", tmp_path / "map.json", "--results", tmp_path / "results.json", "--names", tmp_path / "names.txt"]
    done = run("eval", exported(data / "weights" / CHECKPOINTS[name]), "--data", data / "coco/val.json", *files)
    figures = json.loads((tmp_path / "map.json").read_text())
    assert 100 * figures["map"] == pytest.approx(UPSTREAM_MAP[name], abs=0.1)
    assert f"{100 * figures['map']:.2f}" in done.stdout
    oracle = COCOeval(labels, labels.loadRes(str(tmp_path / "results.json")), "bbox")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    ours = [figures[key] for key in ("map", "map50", "map75", "map_small", "map_medium", "map_large")]
    assert ours == pytest.approx(oracle.stats[:6], abs=1e-9)
    assert figures["classes"]["person"]["map"] == pytest.approx(
        oracle.eval["precision"][:, :, 0, 0, -1].mean(), abs=1e-9
    )


@pytest.mark.slow
def test_the_three_label_formats_give_one_figure(data, exported, tmp_path):
    labels, model = COCO(data / "coco/val.json"), exported(data / "weights/yolov5n.pt")
    order, images = sorted(labels.cats), []
    for image in list(labels.imgs.values())[:40]:
        objects = [
            (*a["bbox"], order.index(a["category_id"])) for a in labels.imgToAnns[image["id"]] if not a["iscrowd"]
        ]
        boxes = [((x, y, x + width, y + height), class_id) for x, y, width, height, class_id in objects]
        images.append((data / "coco/val" / image["file_name"], image["width"], image["height"], boxes))
    formats = write_formats(tmp_path, images, [labels.cats[n]["name"] for n in order])
    coco, yolo, voc = (evaluate(model, source, images=tmp_path / "images/val").accuracy for source in formats.values())
    assert coco.map > 0.2
    assert [yolo.map, voc.map] == pytest.approx([coco.map] * 2, abs=1e-9)
    assert coco.best_f1 == yolo.best_f1 == voc.best_f1


@pytest.mark.parametrize("name", slow_except(["yolov5n"], ["yolo11n", "yolov5n", "yolox_nano"]))
def test_a_batch_gives_each_image_its_solo_result(name, true_batches, data, val_images, exported):
    checkpoint, images = data / "weights" / CHECKPOINTS[name], val_images[:5]
    solo = list(map(Detector(exported(checkpoint)), images))
    assert sum(map(len, solo)) > 10
    for expected, found in zip(solo, Detector(exported(checkpoint, batch=3)).stream(images), strict=True):
        assert_same(columns(expected), columns(found), least=0)
