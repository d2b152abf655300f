"""Masks, keypoints, rotated boxes and plain values come back from every command that gives boxes."""

import json
import logging
import tracemalloc
from dataclasses import replace

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from detbake import Detections, Detector, InputError, Preprocess, detect_video, evaluate, validate
from detbake.core.fields import RawField, kind_of
from detbake.core.geometry import place
from detbake.images.drawing import annotate
from detbake.images.sources import list_images
from detbake.report.pages import validation_page
from detbake.serving.ledger import Parquet
from detbake.validation.comparison import compare
from tests.support.commands import run
from tests.support.kinds import KEYPOINTS, MASKS, RIPENESS, ROTATED, detections, model_of_every_kind
from tests.support.videos import write_video


@pytest.fixture(scope="module")
def artifact(exported):
    return exported(model_of_every_kind(), conf=0.55)


@pytest.fixture(scope="module")
def images(shapes):
    return sorted(shapes.iterdir())[:3]


@pytest.fixture(scope="module")
def found(artifact, images):
    return list(Detector(artifact).stream(images))


def test_predict_writes_every_field(artifact, images, found, tmp_path):
    Image.new("RGB", (1, 1)).save(tmp_path / "dot.png")
    done = run("predict", artifact, images[1], tmp_path / "dot.png", "--jsonl", "-", "--save", tmp_path / "out")
    record, _ = map(json.loads, done.stdout.splitlines())
    assert len(found[1]) > 5 and found[1].masks.areas.sum() > 1000
    np.testing.assert_array_equal([coco_mask.decode(rle) for rle in record["masks"]], found[1].masks)
    for name in ("keypoints", "rotated_boxes", "ripeness"):
        np.testing.assert_allclose(record[name], found[1].fields[name], atol=1e-3)
    assert "masks [4], keypoints [5, 3], rotated_boxes [5]" in run("inspect", artifact).stdout


def test_an_image_with_nothing_has_empty_fields(artifact, images):
    nothing = Detector(artifact, conf=1)(images[1]).compacted()
    assert (nothing.masks.shape, nothing.keypoints.shape, nothing.to_dict()["masks"]) == ((0, 300, 400), (0, 5, 3), [])
    assert not np.asarray(annotate(np.zeros((300, 400, 3), np.uint8), nothing)).any()


def test_each_kind_is_drawn_where_it_lies():
    def drawn(*fields):
        return np.asarray(annotate(np.zeros((200, 300, 3), np.uint8), detections(1, fields))).any(axis=2)

    one, box = detections(1), drawn()
    np.testing.assert_array_equal(drawn(MASKS), box | one.masks[0])
    x, y = one.keypoints[0, one.keypoints[0, :, 2] >= 0.5, :2].astype(int).T
    assert drawn(KEYPOINTS)[y, x].mean() > 0.8 > box[y, x].mean()
    x, y = one.corners[0].astype(int).T
    (right, bottom), rotated = one.boxes[0, 2:].astype(int), drawn(ROTATED)
    assert rotated[y, x].all() and box[bottom, right] and not rotated[bottom, right]


def test_labels_hide_neither_each_other_nor_a_crowd():
    y, x = np.mgrid[40:200:16, 10:280:16].reshape(2, -1)
    boxes, count = np.stack([x, y, x + 12, y + 12], axis=1).astype("f"), len(x)
    crowd = Detections(boxes, np.linspace(0.9, 0.5, count), np.zeros(count, int), ["car"] * count, 300, 200)
    drawn = np.asarray(annotate(np.zeros((200, 300, 3), np.uint8), crowd)).any(axis=2)
    assert not drawn[y + 6, x + 6].any() and 0.5 < drawn[25, 10:290].mean() < 1


def test_a_video_has_them(artifact, tmp_path):
    write_video(tmp_path / "a.mp4", [0, 40])
    frames = list(detect_video(detector := Detector(artifact), tmp_path / "a.mp4", save=tmp_path / "b.mp4"))
    with av.open(tmp_path / "a.mp4") as video:
        expected = [detector(frame.to_ndarray(format="rgb24"), "rgb") for frame in video.decode(video=0)]
    for name in ("masks", "keypoints", "rotated_boxes"):
        assert [frame.to_dict()[name] for frame in frames] == [frame.to_dict()[name] for frame in expected] != [[], []]


def test_parquet_has_a_column_for_each_field(found, tmp_path):
    records, ledger = [image.to_dict() for image in (found[0][:0], *found)], Parquet(str(tmp_path))
    ledger.resume({}, list(found[0].columns))
    for part in (records[:1], records[1:]):
        ledger.add(part)
        ledger.flush()
    rows = sorted(pq.read_table(tmp_path).to_pylist(), key=lambda row: (row["source"], len(row["scores"])))
    assert rows == [{"truncated": False} | record for record in records]


def test_eval_writes_them_and_says_what_the_labels_lack(artifact, labelled_shapes, tmp_path):
    labels = labelled_shapes(["0", "1", "1"])["coco"]
    contents = json.loads(labels.read_text())
    contents["categories"] = [{"id": 0, "name": "0"}]
    for entry in contents["annotations"]:
        x, y, w, h = entry["bbox"]
        entry.update(category_id=0, segmentation=[[x, y, x + w, y, x + w, y + h, x, y + h]])
    labels.write_text(json.dumps(contents))
    (tmp_path / "names").write_text("0\n1\n")
    outputs = ["--json", tmp_path / "a", "--results", tmp_path / "b", "--report", tmp_path / "c"]
    for _ in range(2):
        done = run("eval", artifact, "--data", labels, "--names", tmp_path / "names", *outputs)
        assert done.exit_code == 0 and "there is no keypoint mAP" in done.stdout
    figures, results = (json.loads((tmp_path / name).read_text()) for name in "ab")
    accuracy = evaluate(artifact, labels, names=["0", "1"]).accuracy
    assert figures["keypoint_map"] is None and 0 <= figures["rotated_map"] == accuracy.rotated_map
    assert figures["mask_map"] == accuracy.mask_map == figures["classes"]["0"]["mask_map"]
    assert results[0].keys() >= {"segmentation", "keypoints", "rbox", "ripeness"} and len(results[0]["keypoints"]) == 15
    assert "rotated mAP" in (tmp_path / "c").read_text()


def validated(artifact, images, records, folder):
    (folder / "mine.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return validate(model_of_every_kind(), artifact, images=images, expected=folder / "mine.jsonl")


def test_validate_compares_them_with_both_references(artifact, images, found, tmp_path):
    result = validated(artifact, images, [image[::-1].to_dict() for image in found], tmp_path)
    assert result.passed
    for link in result.to_dict()["links"]:
        assert [each["distance"]["p99"] < 0.01 for each in link["fields"].values()] == [True] * 4
    assert b'<path d="M' in validation_page(result, "cpu", None)


def test_coco_results_and_files_without_a_field_are_expected_too(artifact, images, found, tmp_path):
    records = [
        {"image_id": path.stem, "category_id": int(one.class_ids[0]), "score": float(one.scores[0])}
        | {"bbox": [*one.boxes[0, :2].tolist(), *(one.boxes[0, 2:] - one.boxes[0, :2]).tolist()]}
        | {"segmentation": one.masks.rle(0), "keypoints": one.keypoints[0, :, :2].tolist()}
        for path, image in zip(images, found, strict=True)
        for one in (image[row] for row in range(len(image)))
    ]
    link = validated(artifact, images, records, tmp_path).links[1]
    compared = [name for name, each in link.to_dict()["fields"].items() if each["distance"]]
    assert link.state == "passed" and compared == ["masks", "keypoints"]
    assert "rotated_boxes were not compared in 3 images, for which the file has none" in link.notes


@pytest.mark.parametrize("name", ["masks", "keypoints", "rotated_boxes", "ripeness"])
def test_a_pipeline_with_a_wrong_field_fails(name, artifact, images, found, tmp_path):
    records = [image.to_dict() for image in found]
    result = validated(artifact, images, [record | {name: record[name][::-1]} for record in records], tmp_path)
    assert f"in their {name}" in result.verdict and "the boxes and scores agree" in result.verdict
    with pytest.raises(InputError, match=f"cannot read the {name} of"):
        validated(artifact, images, [record | {name: [[1, 2]] * len(record[name])} for record in records], tmp_path)


@pytest.mark.parametrize(
    ("field", "change", "is_same"),
    [
        (KEYPOINTS, (0.5, 0, 0), True),
        (KEYPOINTS, (1.2, 0, 0), False),
        (ROTATED, (0, 0, -32, 32, np.pi / 2), True),
        (ROTATED, (0, 0, 0, 0, 0.1), False),
        (RIPENESS, 0.2, False),
    ],
)
def test_fp32_holds_points_to_a_pixel(field, change, is_same, found, artifact):
    metadata, expected = replace(Detector(artifact).metadata, size=(320, 320), fields=(field,)), detections(9, [field])
    moved = replace(expected, columns={field: expected.columns[field] + change})
    assert (compare([expected], [moved], metadata).problem("fp32", 0) is None) == is_same


def test_masks_in_a_large_image_cost_far_less_than_an_image_each():
    rng, at = np.random.default_rng(0), place((4000, 6000), (640, 640), Preprocess())
    corners = rng.uniform((0, 110), (500, 400), (100, 2))
    boxes, prototypes = np.hstack([corners, corners + 130]), rng.normal(size=(4, 160, 160)).astype("f")
    tracemalloc.start()
    masks = kind_of(MASKS).restore(RawField(MASKS, rng.normal(size=(100, 4)).astype("f"), boxes, [prototypes]), at)
    found = Detections(at.restore(boxes), np.ones(100), np.zeros(100, int), ["a"] * 100, 6000, 4000)
    record = replace(found, columns={MASKS: masks}).to_dict()
    assert not kind_of(MASKS).distances(masks, masks, boxes).any() and masks[7].sum() == masks.areas[7] > 500_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(record["masks"]) == 100 and peak < 4 * 4000 * 6000


def test_videos_in_a_folder_are_named(images, tmp_path, caplog):
    (tmp_path / "a.png").symlink_to(images[0])
    (tmp_path / "drive.MP4").touch()
    with caplog.at_level(logging.WARNING, "detbake"):
        assert list_images(tmp_path) == [tmp_path / "a.png"]
    assert "leaving out the videos" in caplog.text and "drive.MP4" in caplog.text
