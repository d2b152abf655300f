"""`validate --expected`. Exports with other options stand for pipelines that work in other ways."""

import json
from pathlib import Path

import numpy as np
import pytest

from detbake import Detector, InputError, evaluate, validate
from detbake.demo import CHECKPOINTS
from detbake.labels.pairing import pair_by_name
from detbake.labels.results import read_results
from tests.support.commands import run
from tests.support.matrix import slow_except

CHECKPOINT = CHECKPOINTS["retinanet"]


@pytest.fixture(scope="module")
def images(shapes):
    return sorted(shapes.iterdir())[:6]


@pytest.fixture(scope="module")
def pipeline(exported, images):
    """The records of a pipeline that works as an export with these options does."""

    def detect(**options):
        with Detector(exported(**options)) as detector:
            return [detector(image).to_dict() for image in images]

    return detect


@pytest.fixture
def check(exported, images, tmp_path):
    def validated(records, artifact=None, **options):
        is_coco = "bbox" in records[0]
        (tmp_path / "mine").write_text(json.dumps(records) if is_coco else "\n".join(map(json.dumps, records)))
        options = {"images": images, "expected": tmp_path / "mine", **options}
        return validate(CHECKPOINT, artifact or exported(), **options)

    return validated


def changed(records, **changes):
    return [record | {name: change(record[name]) for name, change in changes.items()} for record in records]


def as_coco(records, image_id=lambda path: int(path.stem), category_id=int):
    return [
        {
            "image_id": image_id(Path(r["source"])),
            "category_id": category_id(c),
            "bbox": [x, y, x2 - x, y2 - y],
            "score": s,
        }
        for r in records
        for (x, y, x2, y2), s, c in zip(r["boxes"], r["scores"], r["class_ids"], strict=True)
    ]


@pytest.mark.slow
def test_every_precision_passes_and_int8_still_shows_a_shift(check, pipeline, exported, shapes):
    shifted = changed(pipeline(), boxes=lambda boxes: (np.array(boxes) + 2).tolist())
    for artifact in (exported(), exported(precision="fp16"), exported(precision="int8", calib=shapes)):
        result = check(pipeline(), artifact, min_agreement=70)
        assert [(link.reference, link.state) for link in result.links] == [
            ("detbake's rebuild", "passed"),
            ("mine", "passed"),
        ]
        assert len(result.links[1].comparison.pairs) > 10
        assert "off by a median of +2.0, +2.0" in check(shifted, artifact, min_agreement=70).verdict


HONEST = {
    "another machine's paths": lambda p: changed(p(), source=lambda path: "C:\\set\\" + Path(path).name.upper()),
    "whole pixels": lambda p: changed(
        p(), boxes=lambda b: np.int32(b).tolist(), scores=lambda s: np.round(s, 2).tolist()
    ),
    "any order": lambda p: changed(
        p()[::-1], **dict.fromkeys(("boxes", "scores", "class_ids", "class_names"), lambda v: v[::-1])
    ),
    "some of the images": lambda p: [*p()[:3], p()[3] | {"source": "elsewhere.png"}],
    "a higher threshold": lambda p: p(conf=0.9),
    "a lower threshold and a cap": lambda p: p(conf=0.001, max_det=20),
    "minimal padding": lambda p: p(target="cpu"),
    "COCO results": lambda p: as_coco(p()),
    "COCO results from 1": lambda p: as_coco(p(), lambda path: path.name, lambda index: index + 1),
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_pipeline_passes(name, check, pipeline):
    result = check(HONEST[name](pipeline))
    assert result.passed, result.verdict
    assert len(result.links[1].comparison.pairs) > 3


WRONG = {
    "--set divisor=255 --set mean=0 --set std=1": lambda p: p(set={"mean": 0, "std": 1}),
    "--set placement=stretch": lambda p: p(set={"placement": "stretch"}),
    "--size 192": lambda p: p(size=192),
    "their classes do not": lambda p: changed(p(), class_names=lambda names: ["circle"] * len(names)),
    "without its class filter": lambda p: [row for row in as_coco(p()) if row["category_id"] != 1],
    "one that was not run": lambda p: as_coco(p()[:3]),
    "`detbake inspect` shows": lambda p: changed(p(), scores=lambda scores: [score**3 for score in scores]),
}
MANY_TRIALS = ["--set placement=stretch", "--size 192", "`detbake inspect` shows"]
QUICK = [advice for advice in WRONG if advice not in MANY_TRIALS]


@pytest.mark.parametrize("advice", slow_except(QUICK, WRONG))
def test_another_pipeline_fails_with_the_next_step(advice, check, pipeline):
    result = check(WRONG[advice](pipeline))
    assert [link.state for link in result.links] == ["passed", "failed"]
    assert advice in result.failure.fault.next_step


def test_the_ids_of_labels(check, exported, labelled_shapes):
    labels = labelled_shapes()["coco"]
    contents = json.loads(labels.read_text())
    for records, field in ((contents["images"], "id"), (contents["annotations"], "image_id")):
        for record in records:
            record[field] = 5 - record[field]
    labels.write_text(json.dumps(contents))
    results = evaluate(exported(), labels).coco_results()
    assert check(results, images=None, data=labels).passed
    with pytest.raises(InputError, match="give the labels that define them with --data"):
        check(results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: changed(r, source=lambda path: f"{path}x"), "no detection in any of the 6 images"),
        (lambda r: r + r, "two entries that may be"),
        (lambda r: changed(r, width=lambda width: width * 2), "resized copy"),
        (lambda r: changed(r, boxes=lambda b: (np.array(b) / 500).tolist()), "fractions of the image"),
        (lambda r: changed(r, boxes=lambda b: [[9, 9, 5, 5]] * len(b)), "line 1: .* ends before it starts"),
        (lambda r: changed(r, scores=lambda s: [90] * len(s)), "not percentages"),
        (lambda r: changed(r, scores=lambda s: s[1:]), "lists of one length"),
        (lambda r: changed(r, class_ids=lambda c: [7] * len(c), class_names=lambda _: None), "model's are 0 to 2"),
        (lambda r: [r[0] | {"frame": 0}], "a video's frame"),
        (lambda r: [{"annotations": []}], "give labels with --data"),
        (lambda r: [{"source": "a.jpg"}], "it has no boxes"),
        (lambda r: [{"source": "00.png", "boxes": [], "scores": [], "class_ids": []}], "proves nothing"),
    ],
)
def test_an_unusable_file_is_refused_with_the_cause(change, message, check, pipeline):
    with pytest.raises(InputError, match=message):
        check(change(pipeline()))


def test_a_huge_number(tmp_path):
    (tmp_path / "a.jsonl").write_text(f'{{"source": {"9" * 5000}}}')
    with pytest.raises(InputError, match="line 1: it holds a number with thousands of digits"):
        read_results(tmp_path / "a.jsonl")


def test_images_of_one_name_are_told_apart_by_their_folders():
    images = [Path("/set/cam0/1.jpg"), Path("/set/cam1/1.jpg"), Path("/set/1.jpg"), Path("/set/007.jpg")]
    assert pair_by_name(["/old/cam1/1.jpg", "1.jpg", "cam0/1", "7"], images, Path("a")) == {1: 0, 2: 1, 0: 2, 3: 3}
    with pytest.raises(InputError, match=r"1\.jpg in a may be /set/cam0/1\.jpg or /set/cam1/1\.jpg"):
        pair_by_name(["1.jpg"], images, Path("a"))


def test_what_was_compared_is_in_every_output(pipeline, exported, shapes, tmp_path):
    (tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, pipeline())))
    command = ["validate", CHECKPOINT, exported(), "--images", shapes / "00.png"]
    command += ["--json", tmp_path / "a.json", "--report", tmp_path / "a.html"]
    for extra, words in (([], "with --expected"), (["--expected", tmp_path / "mine.jsonl"], "your own pipeline")):
        done = run(*command, *extra)
        assert done.exit_code == 0, done.output
        figures = json.loads((tmp_path / "a.json").read_text())
        (flag, *_) = (guess["flag"] for guess in figures["links"][0]["assumptions"])
        assert figures["reference"] == "rebuild"
        for text in (done.stdout, json.dumps(figures), (tmp_path / "a.html").read_text()):
            assert all(part in text for part in ("rebuild from the weights", words, flag))
    assert "would overwrite an input" in run(*command[:5], *extra, "--json", tmp_path / "mine.jsonl").stderr


def test_stored_set_values_rebuild_the_reference_unless_replaced(exported, images):
    swapped = exported(set={"color": "bgr"})
    result = validate(CHECKPOINT, exported(), swapped, images=images)
    assert (result.passed, [link.overrides for link in result.links]) == (True, [{}, {"color": "bgr"}])
    fault = validate(CHECKPOINT, swapped, images=images, set={"color": "rgb"}).failure.fault
    assert (fault.stage, "export again with --set color=rgb" in fault.next_step) == ("preprocess", True)
