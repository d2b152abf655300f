"""The wrapper of `--input frame`, around a graph that passes its inputs through, against OpenCV, Pillow and NumPy."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs
import pytest

from detbake import CheckError, InputError, Preprocess
from detbake.core.geometry import place, tight_canvas
from detbake.core.metadata import Metadata, Origin
from detbake.core.settings import NmsSettings
from detbake.core.tensors import detection_layouts
from detbake.export.checks.frame import check_frame
from detbake.graph.artifact import OPSET, to_onnx
from detbake.graph.builder import Builder
from detbake.graph.frame import with_frame, without_frame
from detbake.graph.frame.placement import place_frame
from detbake.graph.session import cpu_session
from detbake.images.letterbox import fit
from tests.support.kinds import KEYPOINTS, MASKS, RIPENESS, ROTATED

PLAIN = Metadata(
    *("custom", ("a",), (96, 160), 32, False, 1, "uint8", "fp32", Preprocess(), "onnx", NmsSettings(max_det=20)),
    Origin("a.pt", "", "", "", ""),
)
TIGHT = {"dynamic_size": True, "minimal_padding": True, "target": "cpu"}
RULES = [
    Preprocess(),
    Preprocess(rounding="down", placement="top_left", restore="nominal", pad=(1, 2, 3)),
    Preprocess(rounding="integer", restore="centered", interpolation="corners"),
    Preprocess(restore="nominal", interpolation="warp", pad=(0, 9, 200)),
    Preprocess(placement="stretch", interpolation="cubic"),
    Preprocess(placement="stretch", interpolation="antialiased"),
    Preprocess(interpolation="antialiased"),
]


def wrapped(metadata):
    """Every output is filled with the canvas's mean, and the canvas is a further output."""
    graph = gs.Graph(opset=OPSET)
    size = ("height", "width") if metadata.dynamic_size else metadata.size
    graph.inputs = [images] = [gs.Variable("images", np.uint8, [1, *size, 3])]
    b = Builder(graph, "network")
    pixels = b.cast(images, np.float32)
    for name, (shape, dtype) in detection_layouts(1, metadata.nms.max_det, metadata.fields).items():
        output = b.cast(b.op("Expand", b.op("ReduceMean", pixels, keepdims=0), shape), dtype)
        output.name, output.shape = name, list(shape)
        graph.outputs.append(output)
    graph.outputs.append(pixels)
    return with_frame(to_onnx(graph, metadata), metadata)


@pytest.mark.parametrize("options", [{}, TIGHT], ids=["whole", "minimal padding"])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: f"{rule.placement} {rule.interpolation}")
def test_the_canvas_is_the_hosts(rule, options):
    metadata = replace(PLAIN, preprocess=rule, **({} if rule.placement == "stretch" else options))
    session, rng = cpu_session(wrapped(metadata)[0].SerializeToString(), 1), np.random.default_rng(0)
    for size in ((1, 1), (2, 500), (333, 3), (40, 31), (192, 320), (301, 403), (500, 333)):
        image = rng.integers(0, 256, (*size, 3), np.uint8)
        canvas = fit(image, metadata)[0]
        # OpenCV 4 warps in steps of 1/32 px, and the other kernels differ by their rounding.
        most = 8 if rule.interpolation in ("warp", "corners") else 1
        assert np.abs(session.run(None, {"images": image[None]})[-1][0] - canvas).max() <= most, size
        # Detector relies on this.
        np.testing.assert_array_equal(session.run(None, {"images": canvas[None]})[-1][0], canvas)


@pytest.mark.parametrize("options", [{}, TIGHT], ids=["whole", "minimal padding"])
@pytest.mark.parametrize("rounding", ["nearest", "down", "integer"])
def test_every_size_is_rounded_as_float64_rounds_it(rounding, options):
    metadata = replace(PLAIN, size=(416, 640), preprocess=(rule := Preprocess(rounding=rounding)), **options)
    graph = gs.Graph(opset=OPSET, inputs=[frames := gs.Variable("images", np.uint8, [0, "h", "w", 3])])
    graph.outputs = [place_frame(Builder(graph, "frame"), frames, metadata).resized]
    session = cpu_session(to_onnx(graph).SerializeToString(), 1)
    sizes = [(h, w) for h in range(1, 1500, 2) for w in (h, 2 * h)] + [(h, 1920) for h in range(1, 1300)]
    for size in sizes:
        canvas = tight_canvas(size, metadata.size, rule, 32) if options else metadata.size
        resized = session.run(None, {"images": np.empty((0, *size, 3), np.uint8)})[0]
        expected = place(size, canvas, rule).resized
        # Where minimal padding changes the scale again, the graph has no table of float64's errors for it.
        is_rescaled = canvas[0] < 416 and canvas[0] * size[1] < canvas[1] * size[0] and canvas[1] == 640
        assert np.abs(resized - expected).max() <= is_rescaled, size


@pytest.mark.parametrize("rule", RULES[:5], ids=lambda rule: f"{rule.placement} {rule.restore}")
@pytest.mark.parametrize("fields", [(KEYPOINTS, RIPENESS), (ROTATED,)], ids=["keypoints", "rotated"])
def test_positions_return_as_detections_do(fields, rule):
    check_frame(*wrapped(replace(PLAIN, preprocess=rule, fields=fields)))


@pytest.mark.parametrize(
    ("claimed", "message"),
    [
        ({"pad": (0, 0, 0)}, "grey levels"),
        ({"interpolation": "cubic"}, "grey levels"),
        ({"restore": "nominal"}, "det_"),
    ],
)
def test_the_check_finds_another_rule(claimed, message):
    model, metadata = wrapped(PLAIN)
    with pytest.raises(CheckError, match=message):
        check_frame(model, replace(metadata, preprocess=Preprocess(**claimed)))


def test_the_wrapper_comes_off_whole(capfd):
    model, metadata = without_frame(*wrapped(replace(PLAIN, fields=(KEYPOINTS, ROTATED))))
    assert metadata.input == "uint8"
    assert not capfd.readouterr().out  # graphsurgeon warns there, among a command's results
    assert not [node for node in model.graph.node if node.name.startswith("frame/")]
    assert cpu_session(model.SerializeToString()).run(["det_boxes"], {"images": np.ones((1, 96, 160, 3), "B")})[0].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": (MASKS,)}, "cannot give masks"),
        ({"nms_form": "none"}, "needs NMS"),
        ({"dynamic_size": True}, "--size"),
    ],
)
def test_what_cannot_be_wrapped_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        wrapped(replace(PLAIN, **options))
