"""Faults planted in good artifacts, each of which must fail at its own stage."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
import torch
from PIL import Image

from detbake import CustomModel, Detector, Distances, Preprocess, build_engine, export_onnx, validate
from detbake.demo import CHECKPOINTS
from detbake.deploy.backends.tensorrt.cuda.driver import find_gpu
from detbake.export.pipeline import float_graph
from detbake.graph.artifact import read_artifact, to_onnx
from detbake.models.layers.blocks import Wired
from detbake.models.loading import load_checkpoint
from detbake.plugins.attach import attach_nms
from detbake.plugins.static_form import DEPTH
from tests.support.commands import run
from tests.support.matrix import slow_except

CHECKPOINT = CHECKPOINTS["retinanet"]


def edited(edit):
    """A fault made in the finished graph, or in the metadata that `edit` returns."""

    def plant(file):
        model, metadata = read_artifact(file)
        graph = gs.import_onnx(model)
        return to_onnx(graph, edit(graph, metadata) or metadata)

    return plant


def miswired(edit):
    """A fault of the kind that an exporter's own misreading of the model makes."""
    return lambda file: float_graph(edit(load_checkpoint(CHECKPOINT).model), read_artifact(file)[1])


def nodes(graph, op):
    return [node for node in graph.nodes if node.op == op]


def swap_channels_of_the_input(graph, metadata):
    transpose, swapped = nodes(graph, "Transpose")[0], gs.Variable("swapped")
    order = gs.Constant("order", np.array([2, 1, 0]))
    graph.nodes.append(gs.Node("Gather", "swap", {"axis": 3}, [transpose.inputs[0], order], [swapped]))
    transpose.inputs[0] = swapped


def scale_weights(op, index, factor, operand=1):
    def edit(graph, metadata):
        node = nodes(graph, op)[index]
        node.inputs[operand] = gs.Constant("planted", node.inputs[operand].values * factor)

    return edit


def ruin_a_scale(graph, metadata):
    quantize = nodes(graph, "QuantizeLinear")[3]
    for node in (quantize, quantize.o()):
        node.inputs[1] = gs.Constant(f"{node.name}.planted", np.asarray(node.inputs[1].values * np.float16(50)))


def with_decoder(model, **changes):
    return replace(model, decoder=replace(model.decoder, **changes))


FAULTS = {
    "swapped colours": ("preprocess", edited(swap_channels_of_the_input), "red and blue"),
    "a wrong divisor": ("preprocess", edited(scale_weights("Mul", 0, 2)), "input has"),
    "wrong padding": (
        "preprocess",
        edited(lambda graph, m: replace(m, preprocess=replace(m.preprocess, pad=(0, 0, 0)))),
        "pad (0, 0, 0)",
    ),
    "wrong placement": (
        "preprocess",
        edited(lambda graph, m: replace(m, preprocess=replace(m.preprocess, placement="center"))),
        "placement center",
    ),
    "one corrupted convolution": ("network", edited(scale_weights("Conv", 7, 1.3)), "differs from PyTorch"),
    "a wrong stride": (
        "decode",
        miswired(lambda m: with_decoder(m, strides=(9, 16, 32, 64, 128), spacing="stride")),
        "box",
    ),
    "doubled anchors": (
        "decode",
        miswired(lambda m: with_decoder(m, anchors=(np.array(m.decoder.anchors) * 2).tolist())),
        "box",
    ),
    "a wrong IoU": ("NMS", edited(lambda graph, m: attach_nms(graph, "onnx", replace(m.nms, iou=0.6))), "differs"),
    "a wrong IoU for the plugin alone": (
        "NMS",
        edited(lambda graph, m: nodes(graph, "EfficientNMS_TRT")[0].attrs.update(iou_threshold=0.9)),
        "iou_threshold 0.9",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_fails_at_its_stage(name, exported, few_shapes, tmp_path):
    stage, plant, words = FAULTS[name]
    onnx.save(plant(exported()), tmp_path / "a.onnx")
    done = run("validate", CHECKPOINT, tmp_path / "a.onnx", "--images", few_shapes, "--json", tmp_path / "a.json")
    result = json.loads((tmp_path / "a.json").read_text())
    assert (done.exit_code, result["passed"], result["stage"]) == (1, False, stage), done.output
    assert words in result["verdict"] == done.stdout.splitlines()[-1]
    assert result["verdict"].endswith(f"Next step: {result['links'][0]['next_step']}")


@pytest.mark.slow
def test_colours_swapped_inside_the_first_convolution(seeded_model, exported, shapes, tmp_path):
    def swap(graph, metadata):
        weight = nodes(graph, "Conv")[0].inputs[1]
        weight.values = weight.values[:, ::-1].copy()

    checkpoint = seeded_model("v5").path
    onnx.save(edited(swap)(exported(checkpoint, size=(192, 256))), tmp_path / "a.onnx")
    assert validate(checkpoint, tmp_path / "a.onnx", images=shapes / "00.png").failure.fault.stage == "preprocess"


def test_layers_names_the_corrupted_convolution(exported, shapes, tmp_path):
    model = FAULTS["one corrupted convolution"][1](exported())
    onnx.save(model, tmp_path / "a.onnx")
    bad, good = validate(CHECKPOINT, tmp_path / "a.onnx", exported(), images=shapes / "00.png", layers=True).links
    assert f"Conv node {nodes(gs.import_onnx(model), 'Conv')[7].name}," in bad.first_layer
    assert good.first_layer.startswith("none of")


@pytest.mark.slow
def test_a_ruined_int8_scale_fails_that_link_alone(exported, shapes, tmp_path):
    int8 = exported(precision="int8", calib=shapes)
    onnx.save(model := edited(ruin_a_scale)(int8), tmp_path / "a.onnx")
    result = validate(
        CHECKPOINT, int8, tmp_path / "a.onnx", exported(precision="fp16"), exported(), images=shapes, layers=True
    )
    assert [(link.title, link.state) for link in result.links] == [
        *(("FP32 ONNX", "passed"), ("FP16 ONNX", "passed"), ("INT8 ONNX", "passed"), ("INT8 ONNX", "failed"))
    ]
    assert result.failure.fault.stage == "network"
    assert nodes(gs.import_onnx(model), "QuantizeLinear")[3].o().o().name in result.failure.first_layer


def test_another_models_weights(exported, few_shapes, tmp_path):
    contents = torch.load(CHECKPOINT)
    contents["model"]["backbone.body.conv1.weight"] = contents["model"]["backbone.body.conv1.weight"].roll(1, 0)
    torch.save(contents, tmp_path / "other.pt")
    for checkpoint in (tmp_path / "other.pt", CHECKPOINTS["fcos"]):
        (link,) = validate(checkpoint, exported(), images=few_shapes).links
        assert (link.state, link.fault.stage) == ("failed", "network")
        assert "SHA-256" in link.notes[0]


@pytest.mark.parametrize(
    "options",
    [
        {"nms": "static", "batch": 3, "max_candidates": 500},
        {"nms": "onnx", "input": "float", "agnostic": True, "iou": 0.3},
        {"nms": "none", "batch": "dynamic", "dynamic_size": True, "size": (128, 192)},
        {"conf": 0.001, "max_det": 20, "precision": "fp16"},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", slow_except(["retinanet"], CHECKPOINTS))
def test_an_honest_export_passes(family, options, exported, shapes, few_shapes):
    images = few_shapes if "conf" in options else shapes  # a low threshold gives many detections, and takes long
    result = validate(CHECKPOINTS[family], exported(family, **options), images=images)
    assert result.passed, result.verdict
    assert len(result.links[0].comparison.pairs) > 30


def test_finding_nothing_is_no_pass(exported, tmp_path):
    Image.new("RGB", (256, 256), "grey").save(tmp_path / "blank.png")
    done = run("validate", CHECKPOINT, exported(conf=0.9), "--images", tmp_path)
    assert (done.exit_code, "Neither side detects anything" in done.stdout) == (1, True)


def test_the_function_is_never_called_the_plugin_and_an_engine_is_only_built(rtx, exported, few_shapes, tmp_path):
    build_engine(exported(), tmp_path / "a.engine")
    result = validate(CHECKPOINT, tmp_path / "a.engine", exported(), images=few_shapes, device="cpu")
    assert "as its ONNX function, not as the plugin" in result.links[0].runtime
    if find_gpu() is None:
        assert (result.links[1].state, result.verdict.endswith("Not run: a.engine")) == ("not run", True)
        assert not validate(CHECKPOINT, tmp_path / "a.engine", images=few_shapes).passed


@pytest.mark.parametrize(
    ("fault", "stage"),
    [
        (lambda file: read_artifact(file)[0], None),
        (edited(scale_weights("Conv", 7, 2)), "network"),
        (edited(lambda graph, m: attach_nms(graph, "onnx", replace(m.nms, iou=0.9))), "NMS"),
    ],
)
def test_an_engine_is_held_to_its_onnx_file(fault, stage, rtx, exported, few_shapes, tmp_path, monkeypatch):
    """An ONNX file stands in for the engine's execution."""
    build_engine(exported(), tmp_path / "a.engine")
    onnx.save(fault(exported()), tmp_path / "stand-in.onnx")
    monkeypatch.setattr(
        "detbake.validation.chain.Detector",
        lambda path, **options: Detector(tmp_path / "stand-in.onnx" if path.suffix == ".engine" else path, **options),
    )
    link = validate(CHECKPOINT, exported(), tmp_path / "a.engine", images=few_shapes).links[1]
    assert (link.reference, link.fault and link.fault.stage) == ("model.onnx", stage)
    assert link.state == ("failed" if stage else "passed")


def row_of_boxes():
    """64 cells, each of whose boxes overlaps only its neighbours and outscores the next."""
    head = torch.cat([torch.full((4, 1, 64), 1.5), torch.linspace(3, 0, 64).view(1, 1, 64)])
    network = Wired(lambda m, x: m.conv(x) * 1e-6 + head, conv=torch.nn.Conv2d(3, 5, 8, 8))
    return CustomModel(network, (8, 512), Preprocess(), Distances(), stride=8)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"nms": "static"}, f"static form's depth of {DEPTH}"),
        ({"max_candidates": 10}, "plugin form's cap of 10"),
        ({}, None),
    ],
)
def test_an_image_past_a_limit_of_nms_is_named(options, limit, tmp_path):
    Image.new("RGB", (512, 8)).save(tmp_path / "row.png")
    export_onnx(model := row_of_boxes(), tmp_path / "a.onnx", **options)
    (link,) = validate(model, tmp_path / "a.onnx", images=tmp_path).links
    assert (link.fault and link.fault.stage) == (limit and "NMS")
    assert [limit in note and "row.png" in note for note in link.notes] == [True] * bool(limit)
