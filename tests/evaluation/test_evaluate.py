import json

import numpy as np
import pytest

from detbake import Detections, Detector, InputError, evaluate
from detbake.evaluation.metrics.accuracy import measure_accuracy
from detbake.labels.dataset import Dataset, Label, LabelledImage
from tests.support.commands import run
from tests.support.labels import rewrite_coco_boxes


def test_the_baked_threshold_is_lowered_and_the_file_left_alone(exported, labelled_shapes):
    file = exported(conf=0.9)
    before, result = file.read_bytes(), evaluate(file, labelled_shapes()["coco"])
    assert result.metadata.nms.conf == 0.001
    assert min(found.scores.min() for found in result.found) < 0.05
    assert result.accuracy.map50 > 0.9
    assert file.read_bytes() == before


def test_multi_label_is_what_such_an_export_gives(exported, labelled_shapes):
    labels = labelled_shapes()["yolo"]
    changed = evaluate(exported(multi_label=False), labels, multi_label=True)
    baked = Detector(exported(conf=0.001, multi_label=True))
    assert [found.to_dict() for found in changed.found] == [baked(found.source).to_dict() for found in changed.found]
    assert sum(map(len, changed.found)) > sum(map(len, evaluate(exported(multi_label=False), labels).found))


def test_names_that_do_not_match_are_an_error_with_a_remedy(exported, labelled_shapes):
    labels = labelled_shapes(["a", "b", "c"])["voc"]
    done = run("eval", exported(), "--data", labels)
    assert (done.exit_code, "--names" in done.stderr) == (2, True)
    assert evaluate(exported(), labels, names=["a", "b", "c"]).accuracy.map50 > 0.9
    assert evaluate(exported(), labels, names=["b", "c", "a"]).accuracy.map50 < 0.5


def test_labels_for_an_image_of_another_size(exported, labelled_shapes):
    labels = labelled_shapes()["coco"]
    labels.write_text(labels.read_text().replace('"width": 400', '"width": 800'))
    with pytest.raises(InputError, match=r"01\.png is 400 wide and 300 high, but its labels were made for 800"):
        evaluate(exported(), labels)


def test_no_output_replaces_the_labels_or_another_output(exported, labelled_shapes, tmp_path):
    labels, voc = map(labelled_shapes().get, ("coco", "voc"))
    for command in (["eval"], ["validate", "a.pt"]):
        for data, output in ((labels, labels), (voc, voc / "01.xml")):
            assert "would overwrite an input" in run(*command, exported(), "--data", data, "--json", output).stderr
    assert (
        run("eval", exported(), "--data", labels, "--json", tmp_path / "a", "--results", tmp_path / "a").exit_code == 2
    )
    assert json.loads(labels.read_text())["images"]


def accuracy_of(rows, tmp_path):
    labels = [Label((0, 0, 10, 10), 0), Label((20, 0, 30, 10), 0), Label((40, 0, 50, 10), 0)]
    image = LabelledImage(tmp_path, 1, [*labels, Label((0, 50, 99, 99), 0, is_ignored=True)])
    rows = np.array(rows, np.float32).reshape(-1, 5)
    found = Detections(rows[:, :4], rows[:, 4], np.zeros(len(rows), int), ["a"] * len(rows), 100, 100)
    return measure_accuracy(Dataset(tmp_path, "", ["a"], [1], [image]), [found], np.array([0]))


def test_the_threshold_of_best_f1_by_hand(tmp_path):
    right, twice, in_crowd, wrong = [0, 0, 10, 10], [0, 0, 10, 9], [5, 60, 15, 70], [70, 0, 80, 10]
    rows = [
        [*right, 0.9],
        [*twice, 0.8],
        [*in_crowd, 0.7],
        [20, 0, 30, 10, 0.5],
        *[[*wrong, 0.3]] * 4,
        [40, 0, 50, 10, 0.1],
    ]
    best = accuracy_of(rows, tmp_path).best_f1
    assert [best.conf, best.f1, best.precision, best.recall] == pytest.approx([0.5, 2 / 3, 2 / 3, 2 / 3])


def test_no_detections_score_zero(tmp_path):
    accuracy = accuracy_of([], tmp_path)
    assert (accuracy.map, accuracy.map_large, accuracy.best_f1) == (0, None, None)


@pytest.mark.parametrize("box_format", ["corners", "centres", "centres in fractions"])
def test_the_detections_show_a_box_format_that_the_numbers_do_not(box_format, exported, labelled_shapes):
    labels = labelled_shapes()["coco"]
    rewrite_coco_boxes(labels, box_format, "none")
    contents = json.loads(labels.read_text())
    labels.write_text(json.dumps(contents | {"images": [image | {"width": 0} for image in contents["images"]]}))
    with pytest.raises(InputError, match=rf"(seem to be|fit as) {box_format[:6]}"):
        evaluate(exported(), labels)


def test_outputs_replace_only_their_own_kind(exported, labelled_shapes, tmp_path):
    labels = labelled_shapes()["coco"]
    command = ["eval", exported(), "--data", labels, "--json", tmp_path / "a", "--results", tmp_path / "b"]
    assert [run(*command, "--report", tmp_path / "c").exit_code for _ in range(2)] == [0, 0]
    assert json.loads((tmp_path / "b").read_text()) == evaluate(exported(), labels).coco_results()
    (tmp_path / "a").write_text("notes")
    assert (run(*command).exit_code, (tmp_path / "a").read_text()) == (2, "notes")
    assert run(*command, "--overwrite").exit_code == 0


def test_a_limiting_max_det_is_named(exported, labelled_shapes):
    assert "--max-det 1 limits mAP" in run("eval", exported(max_det=1), "--data", labelled_shapes()["yolo"]).stdout
