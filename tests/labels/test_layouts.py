"""Where a data set's files lie, and how their names are spelled."""

import json
import shutil
from pathlib import Path

import pytest

from detbake import InputError
from detbake.labels.names import read_names
from detbake.labels.reading import read_dataset

BOX = "0 0.5 0.5 0.2 0.2\n"
XML = "<annotation><object><name>{}</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></object></annotation>"  # noqa: E501


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def counts(source):
    return {image.path.name.lower(): len(image.labels) for image in read_dataset(source).images}


@pytest.mark.parametrize("kind", ["coco", "yolo", "voc"])
@pytest.mark.parametrize("respell", [str.upper, str.lower, lambda name: name.replace("1.txt", "1.TXT")])
def test_names_in_another_case(kind, respell, labelled_shapes):
    source = labelled_shapes()[kind]
    clean = counts(source)
    for path in sorted(source.parent.rglob("*"), reverse=True):
        path.rename(path.with_name(respell(path.name)))
    assert counts(source.with_name(respell(source.name))) == clean
    assert min(clean.values()) > 0


def test_a_label_file_goes_to_the_image_that_it_names_exactly(tmp_path):
    files = {"images/a.jpg": "", "images/A.jpg": "", "images/b.jpg": "", "labels/a.txt": BOX, "labels/b.jpg.txt": BOX}
    dataset = read_dataset(write(tmp_path, files | {"data.yaml": "val: images\nnames: [x]"}))
    assert {image.path.name: len(image.labels) for image in dataset.images} == {"a.jpg": 1, "A.jpg": 0, "b.jpg": 1}


def test_two_spellings_are_ambiguous_and_stray_labels_are_named(tmp_path, caplog):
    files = {"images/a.jpg": "", "images/b.jpg": "", "labels/a.TXT": BOX, "labels/c.txt": BOX}
    read_dataset(write(tmp_path, files | {"data.yaml": "val: images\nnames: [x]"}))
    assert "belong to none of the images: 1" in caplog.text
    with pytest.raises(InputError, match=r"may be .*a\.TXT or .*a\.Txt"):
        read_dataset(write(tmp_path, {"labels/a.Txt": ""}))


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (["0001.jpg", "b.jpg"], [1, "b"]),
        (["cam0/0001.jpg", "cam1/0001.jpg"], None),
        (["001.jpg", "1.jpg"], None),
        (["a.jpg", "a.png"], None),
    ],
)
def test_every_image_has_its_own_id(names, ids, tmp_path):
    write(tmp_path, {f"images/{name}": "" for name in names} | {"data.yaml": "val: images\nnames: [x]"})
    write(tmp_path, {Path("labels", name).with_suffix(".txt"): BOX for name in names})
    assert [image.id for image in read_dataset(tmp_path).images] == (ids or names)


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("Annotations/{}/cam/1.xml", "JPEGImages/{}/cam/1.jpg"),
        ("{}/Annotations/1.xml", "{}/JPEGImages/1.jpg"),
        ("{}/1.xml", "{}/1.jpg"),
    ],
)
def test_voc_files_of_one_name_keep_their_own_images(labels, images, tmp_path):
    for day in ("monday", "tuesday"):
        write(tmp_path, {labels.format(day): XML.format(day), images.format(day): ""})
    dataset = read_dataset(tmp_path)
    assert [dataset.names[image.labels[0].category] for image in dataset.images] == ["monday", "tuesday"]
    assert [image.id.partition("/")[0] for image in dataset.images] == ["monday", "tuesday"]
    (tmp_path / images.format("tuesday")).unlink()
    with pytest.raises(InputError, match=r"both fit|no image|holds no"):
        read_dataset(tmp_path)


def roboflow(folder, name, val):
    files = {f"{split}/images/{name}.jpg": "" for split in ("train", "valid")} | {f"valid/labels/{name}.txt": BOX}
    return write(folder, files | {"data.yaml": f"train: ../train/images\nval: {val}\nnames: [x]\n"})


@pytest.mark.parametrize(
    "val",
    [
        "../valid/images",
        "valid/images",
        "Signs-1/valid/images",
        "/gone/datasets/Signs-1/valid/images",
        r"..\valid\images",
    ],
)
@pytest.mark.parametrize("folder", ["Signs-1", "renamed"])
def test_a_roboflow_set_inside_another_from_any_working_folder(val, folder, tmp_path, monkeypatch):
    outer = roboflow(tmp_path / "Signs-1", "outer", val)
    inner = roboflow(outer / folder, "inner", val)
    for working, source in (
        (tmp_path, inner),
        (outer, folder),
        (inner, "data.yaml"),
        (inner / "valid/images", "../.."),
    ):
        monkeypatch.chdir(working)
        assert counts(Path(source)) == {"inner.jpg": 1}
    assert counts(outer) == {"outer.jpg": 1}


def test_a_missing_split_is_not_taken_from_the_outer_set(tmp_path):
    inner = roboflow(roboflow(tmp_path, "outer", "../valid/images") / "inner", "inner", "../valid/images")
    shutil.rmtree(inner / "valid")
    with pytest.raises(InputError, match="inner/valid/images, which does not exist"):
        read_dataset(inner)


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize("key", ["val", "path", "nc", "names", "kpt_shape"])
def test_nested_aliases_are_refused(key, tmp_path):
    write(tmp_path, {"data.yaml": f"{ALIASES}val: images\nnames: [x]\n{key}: *a60"})
    for read in (read_dataset, read_names):
        with pytest.raises(InputError, match="aliases that expand"):
            read(tmp_path / "data.yaml")


def test_an_ordinary_alias_is_read(tmp_path):
    files = {"images/a.jpg": "", "labels/a.txt": BOX, "data.yaml": "train: &all images\nval: *all\nnames: [x]"}
    assert counts(write(tmp_path, files)) == {"a.jpg": 1}


@pytest.mark.parametrize("value", ["9" * 5000, "9" * 400, "1e999", "NaN", "[" * 5000, '"\\u0000"', '"1234"'], ids=len)
@pytest.mark.parametrize("field", ["bbox", "file_name", "image_id"])
def test_extreme_json_values_get_a_short_message(value, field, tmp_path):
    image, label = {"id": 1, "file_name": "a.jpg"}, {"image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5]}
    (image if field in image else label)[field] = "?"
    text = json.dumps({"images": [image], "annotations": [label], "categories": [{"id": 1, "name": "x"}]})
    with pytest.raises(InputError) as caught:
        read_dataset(write(tmp_path, {"a.jpg": "", "a.json": text.replace('"?"', value)}) / "a.json")
    assert len(str(caught.value)) < 800


def test_a_huge_number_in_the_other_readers(tmp_path):
    huge = "9" * 5000
    write(tmp_path, {"names.json": f"[{huge}]", "voc/a.xml": XML.format("x").replace("9", huge), "voc/a.jpg": ""})
    write(tmp_path, {"data.yaml": "val: images\nnames: [x]", "images/a.jpg": "", "labels/a.txt": f"{huge} 0 0 1 1"})
    write(tmp_path, {"long.yaml": f"val: {huge}\nnames: [x]"})
    for name in ("names.json", "voc", "data.yaml", "long.yaml"):
        with pytest.raises(InputError):
            (read_names if name == "names.json" else read_dataset)(tmp_path / name)
