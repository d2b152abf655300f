"""Mask, keypoint and rotated mAP against pycocotools and OpenCV, from every format of labels."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detbake import InputError
from detbake.core.fields import Field, Masks
from detbake.evaluation.metrics.accuracy import coco_results, measure_accuracy
from detbake.labels.dataset import Label
from detbake.labels.reading import read_dataset
from detbake.labels.shapes import mask_of
from tests.support.kinds import KEYPOINTS, MASKS, ROTATED, detections

SIZE, NAMES = (200, 300), ["small car", "b"]


def corners(box):
    return cv2.boxPoints((box[:2].tolist(), box[2:4].tolist(), float(np.degrees(box[4]))))


@pytest.fixture
def found():
    results = [detections(25, seed=seed) for seed in range(4)]
    return [replace(each, class_ids=np.arange(25) % 2, scores=each.scores - n / 999) for n, each in enumerate(results)]


def labels_near(found, field, count=17):
    """COCO's annotations for most of the detections, each a little off."""
    rng, rows = np.random.default_rng(0), []
    for image, result in enumerate(found):
        for row in rng.permutation(len(result))[:14]:
            x, y = result.boxes[row, :2].tolist()
            entry = {"image_id": image, "category_id": int(result.class_ids[row]), "bbox": [x, y, 40, 40], "iscrowd": 0}
            if field is MASKS:
                outlines = cv2.findContours(result.masks[row].astype("B"), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
                polygon = max(outlines[0], key=len)[:, 0] + 0.5
                entry["segmentation"] = [(polygon + rng.uniform(-0.4, 0.4, polygon.shape)).ravel().tolist()]
            elif field is ROTATED:
                box = result.rotated_boxes[row] + rng.normal(0, (1, 1, 2, 1, 0.1))
                entry["segmentation"] = [corners(box).ravel().tolist()]
            else:
                points = (result.keypoints[row, :count, :2] + rng.normal(0, rng.uniform(0, 4), (count, 2))).clip(1)
                flags = rng.integers(0, 3, (count, 1)) * (rng.random() < 0.8)
                entry["keypoints"] = (np.hstack([points, flags]) * (flags > 0)).ravel().tolist()
                entry["num_keypoints"] = int(np.count_nonzero(flags))
            rows.append({"id": len(rows) + 1, "area": 0.53 * 1600, **entry})
    return rows


def write_coco(folder, annotations):
    for image in range(4):
        Image.new("RGB", SIZE[::-1]).save(folder / f"{image}.png")
    images = [{"id": n, "file_name": f"{n}.png", "height": SIZE[0], "width": SIZE[1]} for n in range(4)]
    categories = [{"id": n, "name": name} for n, name in enumerate(NAMES)]
    (folder / "a.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return folder / "a.json"


def write_text(folder, annotations, row_of, header=""):
    for image in range(4):
        lines = (" ".join(map(str, row_of(entry))) + "\n" for entry in annotations if entry["image_id"] == image)
        (folder / f"{image}.txt").write_text(header + "".join(lines))
    return folder


def write_yolo(folder, annotations, width=3, **settings):
    def row_of(entry):
        if "segmentation" in entry:
            return entry["category_id"], *(np.reshape(entry["segmentation"], (-1, 2)) / SIZE[::-1]).flat
        (x, y, w, h), points = entry["bbox"], np.reshape(entry["keypoints"], (-1, 3)) / (300, 200, 1)
        return entry["category_id"], (x + w / 2) / 300, (y + h / 2) / 200, w / 300, h / 200, *points[:, :width].flat

    (write_text(folder, annotations, row_of) / "set.yaml").write_text(
        yaml.safe_dump({"val": ".", "names": NAMES, **settings})
    )
    return folder / "set.yaml"


def measured(labels, found, *fields):
    dataset, found = read_dataset(labels), only(found, *fields)
    return measure_accuracy(dataset, found, dataset.categories_for(NAMES))


def only(found, *fields):
    return [replace(each, columns={field: each.columns[field] for field in fields}) for each in found]


def by_pycocotools(labels, found, field, kind, prepare=lambda evaluation: None):
    results = list(coco_results(read_dataset(labels), only(found, field), np.arange(2)))
    truth = COCO(labels)
    evaluation = COCOeval(truth, truth.loadRes(json.loads(json.dumps(results))), kind)
    prepare(evaluation)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert 0.03 < evaluation.stats[0] < 0.9
    return pytest.approx(evaluation.stats[:3].tolist(), abs=1e-9)


def figures(accuracy):
    return list(accuracy.field_figures().values())


def test_polygons_cover_the_pixels_that_pycocotools_gives_them():
    rng = np.random.default_rng(0)
    for trial in range(300):
        parts = [rng.uniform(-9, 50, 2 * rng.integers(3, 9)).round(trial % 3).tolist() for _ in range(1 + trial % 2)]
        runs = mask_of(Label((0, 0, 9, 9), 0, segmentation=parts), (30, 41), "here")
        assert (
            Masks((30, 41), [runs]).rle(0)["counts"]
            == coco_mask.merge(coco_mask.frPyObjects(parts, 30, 41))["counts"].decode()
        )


def test_mask_map(found, tmp_path):
    annotations = labels_near(found, MASKS)
    expected = by_pycocotools(labels := write_coco(tmp_path, annotations), found, MASKS, "segm")
    assert figures(measured(labels, found, MASKS)) == expected
    assert figures(measured(write_yolo(tmp_path, annotations), found, MASKS)) == expected
    annotations[0].update(iscrowd=1, segmentation={"size": SIZE, "counts": [0, 30000, 30000]})
    for entry in annotations[1:20]:
        rle = coco_mask.frPyObjects(entry["segmentation"], *SIZE)[0]
        entry["segmentation"] = rle | {"counts": rle["counts"].decode()}
    with_crowd = figures(measured(write_coco(tmp_path, annotations), found, MASKS))
    assert with_crowd == by_pycocotools(labels, found, MASKS, "segm") and with_crowd != expected


@pytest.mark.parametrize(("count", "words"), [(17, "COCO's sigmas"), (5, "a sigma of 1/5")])
def test_keypoint_map(count, words, found, tmp_path):
    def sigmas(values):
        return lambda evaluation: values and setattr(evaluation.params, "kpt_oks_sigmas", np.array(values))

    annotations, field = labels_near(found, KEYPOINTS, count), Field("keypoints", (count, 3), "keypoints")
    found = [replace(each, class_ids=np.arange(25) // 22, columns={field: each.keypoints[:, :count]}) for each in found]
    labels = write_coco(tmp_path, annotations)
    expected = by_pycocotools(labels, found, field, "keypoints", sigmas([0.2] * 5 if count == 5 else None))
    assert figures(accuracy := measured(labels, found, field)) == expected
    assert words in accuracy.fields["keypoint"].protocol
    for width in (2, 3):
        yolo = write_yolo(tmp_path, annotations, width, kpt_shape=[count, width])
        assert figures(measured(yolo, found, field)) == expected
    own = write_yolo(tmp_path, annotations, kpt_oks_sigmas=[0.04] * count)
    assert figures(measured(own, found, field)) == by_pycocotools(
        labels, found, field, "keypoints", sigmas([0.04] * count)
    )


def test_rotated_map(found, tmp_path):
    def with_opencvs_iou(evaluation):
        def iou(result, label):
            first, second = corners(np.array(result["rbox"])), np.reshape(label["corners"], (4, 2)).astype("f")
            shared = cv2.intersectConvexConvex(first, second)[0]
            return shared / (cv2.contourArea(first) + cv2.contourArea(second) - shared)

        def table(*key):
            results = sorted(evaluation._dts[key], key=lambda result: -result["score"])
            return np.array([[iou(result, label) for label in evaluation._gts[key]] for result in results])

        evaluation.computeIoU = table

    def dota_row(entry):
        return *entry["segmentation"][0], NAMES[entry["category_id"]].replace(" ", "-"), entry["iscrowd"]

    annotations = [entry | {"corners": entry["segmentation"]} for entry in labels_near(found, ROTATED)]
    expected = by_pycocotools(labels := write_coco(tmp_path, annotations), found, ROTATED, "bbox", with_opencvs_iou)
    assert figures(measured(labels, found, ROTATED)) == expected
    assert figures(measured(write_yolo(tmp_path, annotations), found, ROTATED)) == expected
    for entry in annotations[::5]:
        entry["iscrowd"] = 1
    difficult = by_pycocotools(write_coco(tmp_path, annotations), found, ROTATED, "bbox", with_opencvs_iou)
    dota = write_text(tmp_path, annotations, dota_row, "imagesource:GoogleEarth\r\ngsd:null\r\n")
    assert figures(measured(dota, found, ROTATED)) == difficult
    (tmp_path / "labelTxt").mkdir(), (tmp_path / "images").mkdir()
    for file in list(tmp_path.glob("?.???")):
        file.rename(tmp_path / ("images" if file.suffix == ".png" else "labelTxt") / file.name)
    for source in (tmp_path, tmp_path / "labelTxt"):
        assert figures(measured(source, found, ROTATED)) == difficult
    assert [image.path.name for image in read_dataset(tmp_path / "labelTxt/2.txt").images] == ["2.png"]


@pytest.mark.parametrize(
    ("field", "labelled", "change", "words"),
    [
        (MASKS, KEYPOINTS, {}, "have no polygons or RLE"),
        (MASKS, MASKS, {"segmentation": []}, "1 of the 56 labels have only a box"),
        (KEYPOINTS, MASKS, {}, "have no keypoints"),
        (KEYPOINTS, KEYPOINTS, {"keypoints": [9, 9, 2] * 4}, "it has 17, and a label of"),
        (ROTATED, KEYPOINTS, {}, "needs four corners"),
        (ROTATED, MASKS, {}, "needs four corners"),
    ],
)
def test_labels_that_lack_the_field_get_a_statement_and_no_figure(field, labelled, change, words, found, tmp_path):
    annotations = labels_near(found, labelled)
    annotations[20].update(change)
    accuracy = measured(write_coco(tmp_path, annotations), found, field)
    assert figures(accuracy) == [None] * 3 and accuracy.map > 0.3 and words in accuracy.notes[0]


@pytest.mark.parametrize(
    "segmentation",
    [
        "a",
        [[1, 2, 3]],
        [[1, 2, 3, 4, "x", 6]],
        [[0, 0, 1e12, 0, 9, 9]],
        {"size": [9, 9], "counts": [81]},
        {"size": SIZE, "counts": "abc"},
        {"size": SIZE, "counts": None},
    ],
    ids=str,
)
def test_a_malformed_mask_is_named_and_does_not_stop_a_box_model(segmentation, found, tmp_path):
    annotations = labels_near(found, MASKS)
    annotations[15]["segmentation"] = segmentation
    with pytest.raises(InputError, match=r"label 2 of 1\.png"):
        measured(write_coco(tmp_path, annotations), found, MASKS)
    assert measured(tmp_path / "a.json", found).fields == {}


@pytest.mark.parametrize("row", ["1 2 3 4 5 6 7 car 0", "1 2 3 4 5 6 7 8", "1 2 3 4 5 6 7 8 9 car 0"])
def test_a_malformed_dota_row_is_named(row, tmp_path):
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text(f"1 1 5 1 5 5 1 5 car 0\n{row}\n")
    with pytest.raises(InputError, match=r"a\.txt line 2"):
        read_dataset(tmp_path)
