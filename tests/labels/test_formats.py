import json
import re
import shutil

import numpy as np
import pytest

from detbake import InputError
from detbake.labels.reading import read_dataset

NAMES = ("circle", "square", "triangle")


def contents(source, images=None):
    dataset = read_dataset(source, images)
    categories = dataset.categories_for(NAMES).tolist()
    return {
        image.path.name: sorted(
            (categories.index(label.category), label.is_ignored, *np.round(box, 6))
            for label, box in zip(image.labels, image.boxes(image.size or sizes(image)), strict=True)
        )
        for image in dataset.images
    }


def sizes(image):
    return [(256, 256), (300, 400), (500, 320)][int(image.path.stem) % 3]


def rewrite(folder, pattern, change):
    for file in folder.rglob(pattern):
        file.write_bytes(change(file.read_text()).encode())


@pytest.fixture
def formats(labelled_shapes):
    return labelled_shapes()


@pytest.fixture
def root(formats):
    return formats["yolo"].parent


def test_the_formats_agree_and_find_their_images(formats):
    coco, yolo, voc = map(contents, formats.values())
    assert coco == yolo == voc
    assert sum(map(len, coco.values())) > 8


@pytest.mark.parametrize("kind", ["coco", "yolo", "voc"])
@pytest.mark.parametrize(
    "change", [lambda t: "\ufeff" + t, lambda t: t.replace("\n", "\r\n"), lambda t: "\n" + t.replace("\n", " \n\n")]
)
def test_files_as_people_save_them(kind, change, formats, root):
    clean = contents(formats[kind])
    for pattern in ("*.json", "*.yaml", "*.txt", "*.xml"):
        rewrite(root, pattern, change)
    (root / "Annotations/._00.xml").write_bytes(b"\0\5")
    assert contents(formats[kind]) == clean


@pytest.mark.parametrize(
    "text",
    [
        "val: images/val\nnames: {0: triangle, 2: circle, 1: square}",
        "path: .\nval: [./images/val]\nnc: 3\nnames: [Triangle, ' square', CIRCLE]",
        "path: ../set\nval: images\\val\nnames: [triangle, square, circle]",
        "path: C:/moved/away\nval: images/val\nnames: [triangle, square, circle]",
        "val: ../images/val\nnames: [triangle, square, circle]",
        "val: list.txt\nnames: [triangle, square, circle]",
    ],
)
def test_ways_to_write_data_yaml(text, formats, root):
    clean = contents(formats["yolo"])
    (root / "list.txt").write_text("".join(f"./images/val/{n:02}.png\r\n\r\n" for n in range(6)))
    formats["yolo"].write_text(text)
    assert contents(formats["yolo"]) == contents(root) == clean


def test_empty_and_missing_label_files_and_outlines(formats, root):
    (root / "labels/val/00.txt").write_text("")
    (root / "labels/val/01.txt").unlink()
    (root / "labels/val/03.txt").write_text("2\t0.25 0.5  0.75 0.25 0.5 1")
    found = contents(formats["yolo"])
    assert (found["00.png"], found["01.png"], found["03.png"]) == ([], [], [(0, False, 64, 64, 192, 256)])
    shutil.rmtree(root / "labels")
    with pytest.raises(InputError, match="none of the 6 images"):
        read_dataset(formats["yolo"])


def test_coco_with_text_for_ids_and_an_unused_twin_category(formats):
    clean, labels = contents(formats["coco"]), json.loads(formats["coco"].read_text())
    for record in labels["annotations"]:
        record.update(image_id=str(record["image_id"]), category_id=float(record["category_id"]), iscrowd="0")
        del record["area"], record["id"]
    labels["categories"] += [{"id": "all", "name": "circle"}, {"id": 0, "name": "shapes"}]
    formats["coco"].write_text(json.dumps(labels))
    assert contents(formats["coco"]) == clean


def test_the_challenges_own_voc_files_count_from_one_and_mark_difficult_objects(formats, root):
    (root / "ImageSets/Main").mkdir(parents=True)
    (root / "ImageSets/Main/val.txt").write_text("00\n01 1\n")
    clean = contents(formats["voc"])
    rewrite(root, "00.xml", lambda t: t.replace("<size>", "<source><database>The VOC2007</database></source><size>"))
    rewrite(root, "01.xml", lambda t: t.replace("<bndbox>", "<difficult>1</difficult><bndbox>"))
    found = contents(root / "ImageSets/Main/val.txt")
    assert list(found) == ["00.png", "01.png"]
    np.testing.assert_allclose(np.subtract(clean["00.png"], found["00.png"])[0], [0, 0, 1, 1, 0, 0], atol=1e-5)
    assert all(row[1] for row in found["01.png"])


@pytest.mark.parametrize(
    ("kind", "file", "change", "message"),
    [
        ("yolo", "01.txt", lambda t: "\n0 0.5 0.5 0.1", r"01\.txt line 2, .*expected 5 numbers"),
        ("yolo", "01.txt", lambda t: "0 0,5 0,5 0,1 0,1", r"01\.txt line 1, .*expected 5 numbers"),
        ("yolo", "01.txt", lambda t: "0 0.5 0.5 nan 0.1", r"01\.txt line 1"),
        ("yolo", "01.txt", lambda t: "3 0.5 0.5 0.1 0.1", r"01\.txt line 1: class 3 is not one of 0 to 2"),
        ("yolo", "01.txt", lambda t: "0 50 50 10 10", r"01\.txt line 1: coordinates must be fractions"),
        ("yolo", "data.yaml", lambda t: t + "nc: 4", "nc: 4, but 3 names"),
        ("yolo", "data.yaml", lambda t: t.replace("images/val", "gone"), "gone, which does not exist"),
        ("yolo", "data.yaml", lambda t: t + "a: [", r"cannot parse .*line \d"),
        ("yolo", "data.yaml", lambda t: t.replace("circle", "ring"), "labels of 'ring', which the model has no class"),
        ("yolo", "data.yaml", lambda t: t.replace("circle", "square"), "two categories named 'square'"),
        ("coco", "val.json", lambda t: t[:-9], r"cannot parse .*line \d+"),
        ("coco", "val.json", lambda t: "[]", "no list of categories"),
        (
            "coco",
            "val.json",
            lambda t: t.replace('"image_id": 1', '"image_id": 77'),
            r"annotations\[\d\]: its image_id 77",
        ),
        ("coco", "val.json", lambda t: t.replace('"bbox"', '"box"'), r"annotations\[0\]: it has no bbox"),
        ("coco", "val.json", lambda t: t.replace("05.png", "gone.png"), r"1 of the 6 images .* missing, as .*gone"),
        ("voc", "01.xml", lambda t: t[:-9], r"cannot parse .*01\.xml.*line \d+"),
        ("voc", "01.xml", lambda t: re.sub("<xmin>.*?<", "<xmin>a<", t), r"01\.xml, object 1, bndbox: expected 4"),
        ("voc", "01.xml", lambda t: re.sub("<xmin>.*?<", "<xmin>999<", t), "ends before it starts"),
    ],
)
def test_a_fault_is_named_with_its_place(kind, file, change, message, formats, root):
    rewrite(root, file, change)
    with pytest.raises(InputError, match=message):
        contents(formats[kind])


def test_names_match_however_their_accents_and_spaces_were_typed(labelled_shapes):
    dataset = read_dataset(labelled_shapes(("e\u0301pi", "traffic\xa0light", "Cat"))["coco"])
    matched = [dataset.names[index] for index in dataset.categories_for(["cat", "épi", "traffic_light"])]
    assert matched == ["Cat", "e\u0301pi", "traffic\xa0light"]
