"""What DETRs add to a graph, on TensorRT-RTX: a pixel mask, selected queries, sampling, and INT8 linear layers."""

import pytest

from detbake import build_engine, export_onnx
from tests.support import detrs

pytestmark = pytest.mark.slow


def test_ultralytics_rtdetr_builds_in_fp16(rtx, upstream, tmp_path):
    detrs.save_ultralytics(tmp_path / "a.pt")
    export_onnx(tmp_path / "a.pt", tmp_path / "a.onnx", precision="fp16", batch="dynamic")
    assert build_engine(tmp_path / "a.onnx", tmp_path / "a.engine").precision == "fp16"


def test_a_masked_detr_builds_in_int8(rtx, shapes, tmp_path):
    detrs.save("detr", tmp_path, {"size": {"shortest_edge": 72, "longest_edge": 120}})
    (few := tmp_path / "few").mkdir()
    for image in sorted(shapes.iterdir())[:6]:
        (few / image.name).symlink_to(image)
    export_onnx(tmp_path, tmp_path / "a.onnx", precision="int8", calib=few, min_agreement=0)
    report = build_engine(tmp_path / "a.onnx", tmp_path / "a.engine").quantization
    assert any("q_proj" in name for name in report.sensitivity)
    assert 0.5 < report.int8_share < 1
