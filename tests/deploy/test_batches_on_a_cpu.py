import numpy as np
import onnx
import onnxruntime as ort
import pytest

from detbake import Detector
from detbake.graph.artifact import read_artifact
from detbake.images.scenes import make_scene
from detbake.plugins.attach import with_nms
from tests.support.compare import assert_same, columns

IMAGES = np.stack([make_scene((256, 256), seed).pixels for seed in range(3)])


def outputs(model, images):
    return ort.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, {"images": images})


@pytest.mark.parametrize(
    ("batch", "options"),
    [(3, {}), ("dynamic", {}), (3, {"target": "cpu"}), ("dynamic", {"target": "cpu", "input": "frame"})],
    ids=str,
)
def test_the_file_takes_a_batch_and_detector_runs_its_images_singly(batch, options, exported, shapes):
    single, batched = exported("fcos", **options), exported("fcos", batch=batch, **options)
    onnx.checker.check_model(batched)
    assert read_artifact(batched)[1].batch == (3 if batch == 3 else None)
    rows = zip(*(outputs(single, image[None]) for image in IMAGES), strict=True)
    for got, expected in zip(outputs(batched, IMAGES), map(np.concatenate, rows), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-3)

    detector, paths = Detector(batched, batch=3), sorted(shapes.iterdir())[:4]
    assert detector.runner.batch_size == 1
    detector.conf = 0.1  # below the exported one, so NMS is built again
    for expected, found in zip(Detector(single, conf=0.1).stream(paths), detector.stream(paths), strict=True):
        assert_same(columns(expected), columns(found))


def test_a_looped_file_keeps_its_batch_under_another_nms(exported):
    model, metadata = read_artifact(exported("fcos", batch=3, target="cpu"))
    changed, described = with_nms(model, metadata, "static", metadata.nms.changed(0.01, None))
    before, after = (outputs(each.SerializeToString(), IMAGES)[0] for each in (model, changed))
    assert (described.batch, described.nms_form) == (3, "static")
    assert (after > before).all()


def test_a_fixed_batch_opens_one_session(exported, monkeypatch):
    batched, opened, session = exported("fcos", batch=3), [], ort.InferenceSession

    def counted(*arguments, **options):
        opened.append(session(*arguments, **options))
        return opened[-1]

    monkeypatch.setattr(ort, "InferenceSession", counted)
    Detector(batched, device="cpu")
    assert [each.get_inputs()[0].shape[0] for each in opened] == [1]
