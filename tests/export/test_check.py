"""The export's own check must catch a fault in any stage, although the probe holds nothing above the threshold."""

from contextlib import nullcontext

import numpy as np
import onnx_graphsurgeon as gs
import pytest
import torch

from detbake import CheckError, Detector, export_onnx
from detbake.core.settings import NmsSettings
from detbake.demo import CHECKPOINTS
from detbake.export.checks.stages import check_heads, probe_images
from detbake.images.letterbox import normalise
from detbake.images.scenes import make_scene
from detbake.models.loading import load_checkpoint
from detbake.plugins.attach import attach_nms
from tests.support.faults import plant_in_exports
from tests.support.matrix import slow_except

CONF = 0.999


def first(graph, scope, op):
    return next(node for node in graph.nodes if node.name.startswith(scope) and node.op == op)


def scale_constant(node, index, factor):
    node.inputs[index] = gs.Constant("planted", node.inputs[index].values * np.float32(factor))


FAULTS = {
    "normalisation": ("network", lambda g: scale_constant(first(g, "input", "Mul"), 1, 1.02)),
    "weights": ("network", lambda g: scale_constant(first(g, "network/model.4", "Conv"), 1, 1.02)),
    "grid": ("decode", lambda g: scale_constant(first(g, "decode", "Gather"), 0, 1.01)),
    "selection": ("decode", lambda g: first(g, "decode", "TopK").attrs.update(largest=0)),
    "iou": ("NMS", lambda g: attach_nms(g, "plugin", NmsSettings(CONF, iou=0.45, max_candidates=500))),
    "conf": ("NMS", lambda g: attach_nms(g, "plugin", NmsSettings(0.9, iou=0.7, max_candidates=500))),
    "labels": ("NMS", lambda g: attach_nms(g, "plugin", NmsSettings(CONF, 0.7, multi_label=True, max_candidates=500))),
}


@pytest.fixture
def options(seeded_model):
    return {"checkpoint": seeded_model("v8").path, "conf": CONF, "max_candidates": 500}


def test_the_probe_holds_no_object(options, exported):
    detector = Detector(exported(**options))
    assert not any(len(detector(image, "rgb")) for image in probe_images(detector.metadata.size))


@pytest.mark.parametrize("fault", slow_except(["weights", "grid", "iou"], FAULTS))
def test_a_planted_fault_is_named_and_the_old_file_stays(fault, options, monkeypatch, tmp_path):
    stage, plant = FAULTS[fault]
    plant_in_exports(monkeypatch, plant)
    output = tmp_path / "model.onnx"
    output.write_bytes(b"the last good export")
    with pytest.raises(CheckError, match=f"{stage} check failed"):
        export_onnx(output=output, overwrite=True, **options)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the last good export"]


@pytest.mark.parametrize(
    ("precision", "kind", "is_everywhere", "passes"),
    [
        ("int8", "boxes", False, True),
        ("int8", "boxes", True, False),
        ("int8", "classes", False, False),
        ("fp16", "boxes", False, False),
    ],
)
def test_int8_may_stray_only_in_boxes_that_nothing_reads(precision, kind, is_everywhere, passes):
    model = load_checkpoint(CHECKPOINTS["retinanet"]).model
    pixels = normalise(make_scene((256, 256), 0).pixels[None], model.preprocess)
    with torch.no_grad():
        heads = dict(zip(model.decoder.head_names, model.network(torch.from_numpy(pixels)), strict=True))
    level = max(("head0", "head1", "head2"), key=lambda level: heads[f"{level}_classes"].max())  # one with an object
    best = heads[f"{level}_classes"].amax(1, keepdim=True)
    spread = torch.cat([head.flatten() for name, head in heads.items() if name.endswith(kind)]).std()
    heads[f"{level}_{kind}"] += 1.5 * spread * (is_everywhere | (best < best.median()))
    with nullcontext() if passes else pytest.raises(CheckError, match=f"{level}_{kind} differs"):
        check_heads([head.numpy() for head in heads.values()], model, pixels, precision)
