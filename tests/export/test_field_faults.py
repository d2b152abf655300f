"""A fault that leaves the boxes whole must still fail the export's check, or INT8's gate."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from detbake import CheckError, export_onnx
from detbake.export.passes.upsampling import fold_doubling
from detbake.export.precision.int8 import quantize
from detbake.export.precision.int8.influence import _signed_sum
from detbake.export.tracing import trace
from detbake.graph.builder import Builder
from detbake.images.scenes import make_scene
from detbake.models.loading import load_checkpoint
from tests.support import tasks
from tests.support.faults import plant_in_exports
from tests.support.nms import run_graph
from tests.support.seeded import SIZE, as_batch


@pytest.fixture(scope="module")
def task(upstream, tmp_path_factory):
    return tasks.maker(tmp_path_factory.getbasetemp())


def nodes(graph, scope, op):
    return [node for node in graph.nodes if node.op == op and node.name.startswith(scope)]


def mirror_prototypes(graph):
    [layer] = nodes(graph, "network/", "ConvTranspose")
    layer.inputs[1].values = layer.inputs[1].values[..., ::-1].copy()


def swap(scope, old, new, index=0):
    return lambda graph: setattr(nodes(graph, scope, old)[index], "op", new)


def gather_other_rows(graph):
    gather = graph.tensors()["det_masks"].inputs[0].inputs[1].inputs[0]
    gather.inputs[1] = Builder(graph, "fault").op("Div", gather.inputs[1], np.int32(2))


def turn_the_other_way(graph):
    b = Builder(graph, "fault")
    for node in nodes(graph, "nms/", "Sin"):
        node.op, node.inputs = "Mul", [b.op("Sin", node.inputs[0]), b.op("Neg", np.ones(1, np.float32))]


@pytest.mark.parametrize(
    ("name", "plant", "message"),
    [
        ("Segment", mirror_prototypes, "network.*prototypes"),
        ("Segment", gather_other_rows, "NMS.*det_masks"),
        ("Pose", swap("decode/", "Sigmoid", "Tanh", -1), "decode"),
        ("OBB", swap("decode/", "Sin", "Tanh"), "decode"),
        ("OBB", turn_the_other_way, "NMS"),
    ],
)
def test_the_export_check_notices(name, plant, message, task, monkeypatch, tmp_path):
    plant_in_exports(monkeypatch, plant)
    with pytest.raises(CheckError, match=message):
        export_onnx(task(name).path, tmp_path / "a.onnx", size=96, nms="static")


@pytest.mark.parametrize(
    ("name", "head", "field"),
    [
        pytest.param("Segment", "prototypes", "masks", marks=pytest.mark.slow),
        pytest.param("Pose", "_keypoints", "keypoints", marks=pytest.mark.slow),
        pytest.param("OBB26", "_rotated_boxes", "rotated_boxes", marks=pytest.mark.slow),
    ],
)
def test_int8_is_refused_where_only_the_field_is_harmed(name, head, field, task, shapes, monkeypatch, tmp_path):
    options = {"size": 128, "conf": 0.1, "precision": "int8", "calib": shapes, "min_agreement": 75, "min_int8": 50}
    assert (
        export_onnx(task(name).path, tmp_path / "a.onnx", **options).quantization.fidelity.field_agreement[field] > 75
    )

    def negate(graph, *_):
        b = Builder(graph, "fault")
        for index, output in enumerate(graph.outputs):
            if output.name.endswith(head):
                graph.outputs[index] = wrong = b.op("Neg", output)
                wrong.name, wrong.dtype, output.name = output.name, output.dtype, f"{output.name}.right"

    monkeypatch.setattr(quantize, "shift_heads", negate)
    with pytest.raises(CheckError, match=f"the agreement of {field} is under 75"):
        export_onnx(task(name).path, tmp_path / "b.onnx", **options)


@pytest.mark.parametrize("name", ["Segment", "Pose", "OBB"])
def test_calibration_weighs_every_head(name, task):
    model = load_checkpoint(task(name).path).model
    heads = [head.requires_grad_() for head in model.network(as_batch(make_scene(SIZE, 7).pixels))]
    with torch.enable_grad():
        _signed_sum(model.decoder, heads, SIZE, torch.Generator().manual_seed(0)).backward()
    weights = dict.fromkeys(model.decoder.head_kinds, 0.0)
    for kind, head in zip(model.decoder.head_kinds, heads, strict=True):
        weights[kind] += float((head.grad * head.detach().std()).square().sum())
    assert 0 < max(weights.values()) < 1000 * min(weights.values())


@pytest.mark.parametrize("name", ["Segment", "Pose", "OBB"])
def test_the_cpu_target_computes_a_fields_branch_only_where_needed(name, task, exported):
    graph = onnx.load(exported(task(name).path, size=64, target="cpu")).graph
    dense = {node.name.split("/")[1] for node in graph.node if node.op_type == "Conv" and "/head." in node.name}
    assert dense == {"head.0.1", "head.1.1", "head.2.1"}  # the classes
    assert "ConvTranspose" not in {node.op_type for node in graph.node}


@pytest.mark.parametrize("pointwise", [False, True])
@pytest.mark.parametrize(
    "doubling", [nn.Upsample(scale_factor=2.0), nn.ConvTranspose2d(4, 4, 2, 2)], ids=["nearest", "transposed"]
)
def test_folding_the_doubling_is_exact_up_to_the_border(doubling, pointwise):
    torch.manual_seed(0)
    network = nn.Sequential(doubling, nn.Conv2d(4, 6, 3, padding=1), nn.SiLU(), *[nn.Conv2d(6, 5, 1)] * pointwise)
    graph = trace(network, {"x": torch.zeros(1, 4, 4, 4)}, ["y"], {"x": {0: "b", 2: "h", 3: "w"}}, 18)
    fold_doubling(graph)
    x = torch.randn(2, 4, 3, 5)
    assert nodes(graph, "doubling/", "DepthToSpace")
    np.testing.assert_allclose(run_graph(graph, x=x.numpy())[0], network(x).detach(), atol=1e-5)
