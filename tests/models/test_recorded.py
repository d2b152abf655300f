"""The families whose own inference was recorded: preprocessing, network, decode and suppression."""

from dataclasses import replace

import pytest

from detbake import Detector, InputError, export_onnx, validate
from detbake.models.loading import load_checkpoint
from tests.support import recorded
from tests.support.compare import assert_same, columns, count_matches
from tests.support.matrix import slow_except

QUICK = ["yolov1-tiny", "yolov2-tiny", "yolov4-tiny", "ppyoloe", "ppyolo-r18", "fcos-original", "centernet-res18"]


@pytest.mark.parametrize("name", slow_except(QUICK, recorded.CASES))
def test_finds_what_upstream_found(name, recorded_model, exported):
    case, record = recorded.CASES[name], recorded.read_record(name)
    detector = Detector(exported(recorded_model(name), size=case.size, conf=record["conf"], **case.options))
    assert detector.metadata.family == case.family
    expected = recorded.expected(name)
    own_size, resized = (columns(detector(image, "rgb")) for image in case.images())
    assert_same(expected[0], own_size, least=20)
    # Another OpenCV rounds some pixels the other way, and PP-YOLO's extra pixel is one of the original's.
    matched = count_matches(expected[1], resized, pixels=0.5, score=0.01)
    assert matched >= 0.9 * max(len(expected[1][1]), len(resized[1])) >= 10


@pytest.mark.parametrize(
    "name",
    slow_except(["ppyolo-r18"], ["yolov1-tiny", "yolov4-csp-like", "ppyolo-r18", "fcos-original", "centernet-res18"]),
)
def test_validate_passes_each_kind_of_resize_and_suppression(name, recorded_model, exported, shapes, tmp_path):
    case, conf = recorded.CASES[name], recorded.read_record(name)["conf"]
    for image in sorted(shapes.iterdir())[:3]:
        (tmp_path / image.name).symlink_to(image)
    file = exported(recorded_model(name), size=case.size, conf=conf, **case.options)
    result = validate(recorded_model(name), file, images=tmp_path)
    assert result.passed, result.verdict


@pytest.mark.parametrize(
    "name",
    slow_except(
        ["yolov2"],
        ["yolov1-tiny", "yolov2", "yolov4", "ppyoloe-plus", "ppyolov2", "fcos-improved-dcn", "centernet-resdcn18"],
    ),
)
def test_the_cpu_target_finds_the_same(name, recorded_model, exported):
    case, conf = recorded.CASES[name], recorded.read_record(name)["conf"]
    detector = Detector(exported(recorded_model(name), size=case.size, conf=conf, target="cpu", **case.options))
    assert_same(recorded.expected(name)[0], columns(detector(case.images()[0], "rgb")), least=20)


def _decoder(**changes):
    return lambda model: replace(model, decoder=replace(model.decoder, **changes))


def _wrong_offset(model):
    coding = model.decoder.coding
    change = {"spread": 1.5} if hasattr(coding, "spread") else {"offset": 0.5 - coding.offset}
    return _decoder(coding=replace(coding, **change))(model)


FAULTS = {
    "stride": lambda model: _decoder(strides=tuple(n + 1 for n in model.decoder.strides), spacing="stride")(model),
    "offset": _wrong_offset,
    "colour order": lambda model: replace(
        model, preprocess=replace(model.preprocess, color="bgr" if model.preprocess.color == "rgb" else "rgb")
    ),
}


@pytest.mark.parametrize(
    "name", slow_except(["yolov4-tiny"], ["yolov1-tiny", "yolov4-tiny", "ppyoloe", "centernet-res18"])
)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_comparison_notices_a_wrong_convention(name, fault, recorded_model, monkeypatch, tmp_path):
    case, loaded = recorded.CASES[name], load_checkpoint(recorded_model(name))
    wrong = replace(loaded, model=FAULTS[fault](loaded.model))
    monkeypatch.setattr("detbake.export.pipeline.load_checkpoint", lambda *_: wrong)
    export_onnx(recorded_model(name), tmp_path / "a.onnx", size=case.size, conf=recorded.read_record(name)["conf"])
    expected, found = recorded.expected(name)[0], Detector(tmp_path / "a.onnx")(case.images()[0], "rgb")
    assert count_matches(expected, columns(found), 0.05, 1e-3) < len(expected[1]) / 2


@pytest.mark.parametrize("name", ["yolov4", "yolov4-csp-like", "ppyolo-r18"])
@pytest.mark.slow
def test_plain_iou_would_not_pass_for_the_familys_own_rule(name, recorded_model, exported):
    case, conf = recorded.CASES[name], recorded.read_record(name)["conf"]
    found = Detector(exported(recorded_model(name), size=case.size, conf=conf, nms="onnx"))(case.images()[0], "rgb")
    with pytest.raises(AssertionError):
        assert_same(recorded.expected(name)[0], columns(found))


def test_the_two_codings_of_the_original_fcos_are_never_guessed(recorded_model):
    with pytest.raises(InputError, match=r"--family fcos-improved .* or else fcos-original"):
        load_checkpoint(recorded_model("fcos-original"))
