"""What the numbers of a label mean: keypoints, polygons, and COCO boxes in other formats."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detbake import InputError
from detbake.labels.reading import read_dataset
from tests.support.labels import BOX_FORMATS, rewrite_coco_boxes, write_formats

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def yolo_boxes(folder, rows, extra=""):
    (folder / "a.jpg").touch()
    (folder / "a.txt").write_text("\n".join(rows))
    (folder / "data.yaml").write_text(f"val: .\nnames: [x]\n{extra}")
    return read_dataset(folder).images[0].boxes((100, 100)).round(6).tolist()


@pytest.mark.parametrize(
    ("keypoints", "extra"),
    [
        ("0.6 0.7 0.65 0.75", "kpt_shape: [2, 2]"),
        ("0.6 0.7 2 0 0 0", "kpt_shape: [2, 3]"),
        ("0.6 0.7 0.9 -1 1.2 0.1", "kpt_shape: [2, 3]"),
        ("", "kpt_shape: [17, 3]"),
        ("0.6 0.7 2 0 0 0", ""),
        ("0.6 0.7 1 0.62 0.71 1", ""),
        ("0.6 0.7 2 " * 17, ""),
    ],
)
def test_pose_labels_give_their_boxes(keypoints, extra, tmp_path):
    assert yolo_boxes(tmp_path, [f"0 0.6 0.7 0.2 0.4 {keypoints}"], extra) == [[50, 50, 70, 90]]


def test_keypoints_that_may_be_a_polygon_need_kpt_shape(tmp_path):
    rows = ["0 0.6 0.7 0.2 0.4 0.6 0.7 0.65 0.75"] * 2
    with pytest.raises(InputError, match=r"Add `kpt_shape: \[2, 2\]`"):
        yolo_boxes(tmp_path, rows)
    assert yolo_boxes(tmp_path, rows, "kpt_shape: none") == [[20, 40, 65, 75]] * 2
    with pytest.raises(InputError, match=r"line 1, .*kpt_shape \[3, 2\]: expected 11 numbers"):
        yolo_boxes(tmp_path, rows, "kpt_shape: [3, 2]")


def test_small_rotated_boxes_are_not_taken_for_keypoints(tmp_path):
    assert yolo_boxes(tmp_path, ["0 0.4 0.4 0.42 0.41 0.41 0.43 0.39 0.42"] * 3) == [[39, 40, 42, 43]] * 3


def all_boxes(source):
    return np.concatenate([image.boxes(image.size) for image in read_dataset(source).images])


@pytest.mark.parametrize("areas", ["true", "none"])
@pytest.mark.parametrize("name", ["fractions", "corners", "corners in fractions"])
def test_coco_boxes_in_another_format_are_read_and_named(name, areas, labelled_shapes):
    clean = all_boxes(labels := labelled_shapes()["coco"])
    rewrite_coco_boxes(labels, name, areas)
    np.testing.assert_allclose(all_boxes(labels), clean, atol=1e-3)
    assert name.split()[0] in read_dataset(labels).description


def test_contradictory_coco_boxes_are_refused(labelled_shapes):
    clean = (labels := labelled_shapes()["coco"]).read_text()
    rewrite_coco_boxes(labels, "corners", "product")
    with pytest.raises(InputError, match=r"leave their image, such as \[\d+.* fit as corners"):
        read_dataset(labels)
    contents = json.loads(clean)
    contents["annotations"][2]["bbox"] = [0.1, 0.2, 0.3, 0.4]
    labels.write_text(json.dumps(contents))
    with pytest.raises(InputError, match=r"mixes boxes .*\[0.1, 0.2"):
        read_dataset(labels)


@st.composite
def labelled_images(draw):
    width, height = draw(st.integers(8, 4000)), draw(st.integers(8, 4000))
    spans = [
        st.lists(st.integers(0, side), min_size=2, max_size=2, unique=True).map(sorted) for side in (width, height)
    ]
    rows = draw(st.lists(st.tuples(*spans, st.integers(0, 1)), min_size=1, max_size=5))
    return width, height, [((x1, y1, x2, y2), class_id) for (x1, x2), (y1, y2), class_id in rows]


def write_set(folder, images, names):
    for number in range(len(images)):
        (folder / f"{number}.png").touch()
    return write_formats(folder / "set", [(folder / f"{n}.png", *image) for n, image in enumerate(images)], names)


IMAGES = st.lists(labelled_images(), min_size=1, max_size=3).filter(lambda images: max(images[0][2][0][0]) > 1)
NAMES = st.lists(st.text("abé猫<&:#'0", min_size=1, max_size=5), min_size=2, max_size=2, unique=True)


@seeded
@given(IMAGES, NAMES)
def test_every_format_returns_what_was_written(images, names):
    with tempfile.TemporaryDirectory() as folder:
        for source in write_set(Path(folder), images, names).values():
            dataset = read_dataset(source)
            for image, (width, height, labels) in zip(dataset.images, images, strict=True):
                np.testing.assert_allclose(image.boxes((height, width)), [box for box, _ in labels], atol=1e-6)
                assert [dataset.names[label.category] for label in image.labels] == [names[c] for _, c in labels]


@seeded
@given(IMAGES, st.sampled_from(list(BOX_FORMATS)), st.sampled_from(["true", "none", "product"]))
def test_another_box_format_is_read_or_refused_or_left_for_the_detections_to_tell(images, name, areas):
    with tempfile.TemporaryDirectory() as folder:
        clean = all_boxes(labels := write_set(Path(folder), images, ["a", "b"])["coco"])
        rewrite_coco_boxes(labels, name, areas)
        with suppress(InputError):
            undecided = " ".join(read_dataset(labels).other_box_formats)
            assert np.allclose(all_boxes(labels), clean, atol=1e-3) or name[:6] in undecided


@seeded
@given(st.sampled_from(["val.json", "data.yaml", "labels/val/0.txt", "Annotations/0.xml"]), st.data())
def test_a_damaged_file_is_read_or_refused_with_a_message(name, data):
    with tempfile.TemporaryDirectory() as folder:
        sources = write_set(Path(folder), [(64, 48, [((4, 4, 30, 40), 0), ((9, 2, 60, 20), 1)])], ["a", "b"])
        text = (file := Path(folder, "set", name)).read_text()
        start = data.draw(st.integers(0, len(text)))
        insert = data.draw(
            st.sampled_from(["9" * 5000, "-", "e999", "null", "[", "{}", "*a", "\n", " 1 1"]) | st.text()
        )
        file.write_text(text[:start] + insert + text[start + data.draw(st.integers(0, 4)) :], encoding="utf-8")
        for source in sources.values():
            with suppress(InputError):
                for image in read_dataset(source).images:
                    boxes = image.boxes((48, 64))
                    assert np.isfinite(boxes).all()
                    assert (boxes[:, 2:] >= boxes[:, :2]).all()
