"""Pseudo-labels, read back by `eval` and by pycocotools."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from detbake import Detector, InputError, evaluate
from detbake.deploy.labelling import label_images
from detbake.evaluation.metrics.accuracy import measure_accuracy
from detbake.labels.reading import read_dataset
from detbake.labels.shapes import mask_of
from detbake.labels.writing import PseudoLabels
from tests.support import kinds
from tests.support.commands import run
from tests.support.videos import write_video


@pytest.fixture
def folder(shapes, tmp_path):
    """Two images of one name, and one that shows nothing."""
    (folder := tmp_path / "set/images").joinpath("deep").mkdir(parents=True)
    shutil.copy(shapes / "01.png", folder / "a.png")
    shutil.copy(shapes / "02.png", folder / "deep/a.png")
    Image.new("RGB", (64, 64), "grey").save(folder / "empty.png")
    return folder


def test_eval_reads_them_back_and_not_the_labels_beside_the_images(exported, folder, tmp_path):
    (folder / "a.txt").write_text("0 0.5 0.5 0.01 0.01\n")
    yolo, coco = tmp_path / "out/yolo", tmp_path / "out/far/coco.json"
    for conf in (0.01, 0.5):  # the second run replaces the first
        done = run(
            "predict", exported(), folder, folder / "a.png", "--yolo-labels", yolo, "--coco", coco, "--conf", conf
        )
        assert done.exit_code == 0, done.output
    assert (yolo / "empty.txt").read_text() == ""
    count = sum(map(len, Detector(exported(), conf=0.5).stream(list(folder.rglob("*.png")))))
    for labels in (yolo, coco):
        result = evaluate(exported(), labels)
        assert (len(result.found), result.accuracy.map) == (3, pytest.approx(1))
        assert sum(row.labels for row in result.accuracy.classes.values()) == count > 2
    moved = folder.rename(tmp_path / "moved")
    assert [evaluate(exported(), labels, images=moved).accuracy.map for labels in (yolo, coco)] == pytest.approx([1, 1])


def test_labels_that_someone_wrote_or_corrected_are_kept(exported, folder, tmp_path):
    detector, yolo = Detector(exported()), tmp_path / "labels"
    label_images(detector, folder, yolo_labels=yolo, coco=(coco := tmp_path / "coco.json"))
    written = (yolo / "a.txt").read_text()
    (yolo / "a.txt").write_text(corrected := written + "0 0.5 0.5 0.1 0.1\n")
    coco.write_text(coco.read_text().replace('"iscrowd": 0', '"iscrowd": 1', 1))
    for output in ({"yolo_labels": yolo}, {"coco": coco}):
        with pytest.raises(InputError, match="--overwrite"):
            label_images(detector, folder, **output)
    assert (yolo / "a.txt").read_text() == corrected
    label_images(detector, folder, yolo_labels=yolo, overwrite=True)
    assert (yolo / "a.txt").read_text() == written


def test_what_the_formats_cannot_name_is_refused(exported, folder, tmp_path):
    page = Image.new("RGB", (32, 32))
    page.save(tmp_path / "pages.tif", save_all=True, append_images=[page])
    page.save(folder / "a.jpg")
    video = write_video(tmp_path / "a.mp4", [0])
    for source, message in ((folder, "both named"), (tmp_path / "pages.tif", "several pages"), (video, "is a video")):
        done = run("predict", exported(), source, "--yolo-labels", tmp_path / "out")
        assert message in " ".join(done.output.split())
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("field", "title"), [(kinds.MASKS, "mask"), (kinds.KEYPOINTS, "keypoint"), (kinds.ROTATED, "rotated")]
)
def test_every_kind_of_field_comes_back(field, title, tmp_path):
    Image.new("RGB", (300, 200)).save(image := tmp_path / "a.png")
    found = replace(kinds.detections(6, [field]), source=str(image))
    labels = PseudoLabels([image], [image], tmp_path / "yolo", tmp_path / "coco.json")
    labels.add(found)
    labels.finish(SimpleNamespace(class_names=["a"], fields=[field]))
    for name in ("coco.json", "yolo"):
        dataset = read_dataset(tmp_path / name)
        figures = measure_accuracy(dataset, [found], np.array([0])).fields[title]
        assert (figures.map75 if (name, title) == ("yolo", "mask") else figures.map) == pytest.approx(1)
    coco = COCO(tmp_path / "coco.json")
    rows = coco.loadAnns(coco.getAnnIds())
    if title == "mask":
        assert np.array_equal([coco.annToMask(row) for row in rows], found.masks)
        areas = [np.diff(mask_of(label, (200, 300), "")).sum() for label in dataset.images[0].labels]
        np.testing.assert_allclose(areas, found.masks.areas, rtol=0.05)  # polygons straighten the pixels' steps
    if title == "keypoint":
        assert [row["num_keypoints"] for row in rows] == (found.keypoints[..., 2] >= 0.5).sum(axis=1).tolist()
