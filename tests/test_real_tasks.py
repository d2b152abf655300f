"""Trained models with masks, keypoints and rotated boxes in FP32, against Ultralytics with the same weights."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detbake import Detector, evaluate

slow = pytest.mark.slow


@pytest.fixture
def paired(upstream, data, exported):
    """Yields each image's detections and Ultralytics' result, cut to the rows that pair off, in the same order."""
    from ultralytics import YOLO

    def pair(name, images, head=None, **options):
        weights = data / f"weights/{name}.pt"
        model, paired_off, total = YOLO(weights), 0, 0
        for found in Detector(exported(weights, **({"set": {"head": head}} if head else {}))).stream(images):
            (result,) = model.predict(found.source, conf=0.25, rect=False, verbose=False, **options)
            theirs = result.boxes if result.obb is None else result.obb
            total += max(len(found), len(theirs))
            if len(found) and len(theirs):
                boxes = theirs.xyxy.numpy().clip(0, (found.width, found.height) * 2)
                moves = np.abs(boxes[:, None] - found.boxes).max(axis=2)
                moves += 100 * np.abs(theirs.conf.numpy()[:, None] - found.scores)
                moves[theirs.cls.numpy()[:, None] != found.class_ids] = np.inf
                rows = np.flatnonzero(moves.min(axis=1) < 2)
                paired_off += len(rows)
                yield found[moves.argmin(axis=1)[rows]], result[rows.tolist()]
        print(f"{name}: {paired_off} of {total} detections pair off")
        assert paired_off >= max(0.99 * total, 5)

    return pair


@pytest.mark.parametrize("count", [4, pytest.param(None, marks=slow)])
def test_masks(count, paired, val_images):
    ious = [
        (ours & theirs).sum() / (ours | theirs).sum()
        for found, result in paired("yolov8n-seg", val_images[:count], retina_masks=True)
        for ours, theirs in zip(found.masks, result.masks.data.numpy() > 0, strict=True)
    ]
    print(f"mean IoU {np.mean(ious):.4f} of {len(ious)} masks")
    assert np.mean(ious) >= 0.98


@pytest.mark.parametrize("count", [4, pytest.param(None, marks=slow)])
def test_keypoints(count, paired, data):
    labels = json.loads((data / "coco/val-keypoints.json").read_text())
    people = [entry["image_id"] for entry in labels["annotations"] if entry["num_keypoints"]]
    images = sorted(labels["images"], key=lambda image: -people.count(image["id"]))[:count]
    sides = [
        (found.keypoints, result.keypoints.data.numpy())
        for found, result in paired("yolo11n-pose", [data / "coco/val" / image["file_name"] for image in images])
    ]
    ours, theirs = (np.concatenate(side) for side in zip(*sides, strict=True))
    moves = np.linalg.norm(ours[..., :2] - theirs[..., :2], axis=2)[theirs[..., 2] >= 0.5]
    print(f"{np.mean(moves <= 1):.2%} of {len(moves)} confident keypoints within 1 px, the worst {moves.max():.4f}")
    assert np.mean(moves <= 1) >= 0.99
    np.testing.assert_allclose(ours[..., 2], theirs[..., 2], atol=0.005)


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (1, {"nms": False}),
        pytest.param(None, {"nms": False}, marks=slow),
        pytest.param(None, {"head": "one2many"}, marks=slow),
    ],
    ids=["one image", "the NMS-free head", "the head with NMS"],
)
def test_rotated_boxes(count, options, paired, data):
    images = [data / "aerial/P1888.png", *sorted((data / "aerial/dota8/images").rglob("*.jpg"))][:count]
    moves = np.concatenate(
        [
            np.linalg.norm(found.corners[:, None] - result.obb.xyxyxyxy.numpy()[:, :, None], axis=3).min(2).max(1)
            for found, result in paired("yolo26n-obb", images, **options)
        ]
    )
    print(f"{np.mean(moves <= 1):.2%} of {len(moves)} boxes with every corner within 1 px, the worst {moves.max():.4f}")
    assert np.mean(moves <= 1) >= 0.99


@slow
@pytest.mark.parametrize(
    ("name", "labels", "kind", "key", "ultralytics"),
    [
        ("yolov8n-seg", "val-instances", "segm", "mask_map", 30.7),
        ("yolo11n-pose", "val-keypoints", "keypoints", "keypoint_map", 49.7),
    ],
)
def test_map_is_ultralytics_and_is_what_pycocotools_makes_of_the_results(
    name, labels, kind, key, ultralytics, data, exported
):
    labels = data / f"coco/{labels}.json"
    result, truth = evaluate(exported(data / f"weights/{name}.pt"), labels, images=data / "coco/val"), COCO(labels)
    official = COCOeval(truth, truth.loadRes(result.coco_results()), kind)
    official.evaluate()
    official.accumulate()
    official.summarize()
    print(f"{key} {100 * result.to_dict()[key]:.2f}, map {100 * result.accuracy.map:.2f}")
    assert result.to_dict()[key] == pytest.approx(official.stats[0], abs=1e-6)
    assert 100 * official.stats[0] == pytest.approx(ultralytics, abs=0.3)


def test_rotated_map_from_dotas_own_file(data, exported):
    accuracy = evaluate(exported(data / "weights/yolo26n-obb.pt"), data / "aerial/P1888.txt").accuracy
    print(accuracy.field_figures())
    assert sum(row.labels for row in accuracy.classes.values()) == 64 and accuracy.fields["rotated"].map50 > 0.8
