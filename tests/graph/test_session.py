"""The oldest onnxruntime that we claim gives what the installed one gives."""

import json
import os

import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import EPFail

from detbake import DetbakeError, Detector
from tests.support import seeded
from tests.support.commands import run_fresh
from tests.support.compare import assert_same, columns


@pytest.mark.parametrize("fault", ["FP16 values are not rounded", "zero padding is lost"])
def test_an_old_onnxruntime(fault, upstream, exported, seeded_model, shapes):
    if not (old := upstream / "onnxruntime-1.23").is_dir():
        pytest.skip("needs the onnxruntime that `make test` installs")
    if "FP16" in fault:
        file, limits = exported(precision="int8", calib=shapes), {"pixels": 1, "score": 0.02}
    else:
        file, limits = exported(seeded_model("v3u-tiny").path, size=seeded.SIZE), {}
    images, conf = sorted(shapes.iterdir())[:4], 0.5 if "FP16" in fault else 0.25
    environment = os.environ | {"PYTHONPATH": str(old)}
    done = run_fresh("predict", file, *images, "--jsonl", "-", "--conf", conf, env=environment)
    assert "onnxruntime 1.23" in done.stderr
    for expected, line in zip(Detector(file, conf=conf).stream(images), done.stdout.splitlines(), strict=True):
        assert_same(columns(expected), [json.loads(line)[key] for key in ("boxes", "scores", "class_ids")], **limits)


def test_a_failed_run_does_not_move_to_another_provider(exported, shapes, capsys):
    class Failing:
        def __getattr__(self, name):
            return getattr(real, name)

        def run(self, *arguments):
            raise EPFail("CUDA failure 700: an illegal memory access was encountered")

    detector = Detector(exported())
    real, detector.runner._session._sess = detector.runner._session._sess, Failing()
    with pytest.raises(DetbakeError, match="CUDA failure 700"):
        detector(shapes / "00.png")
    assert capsys.readouterr().out == ""
