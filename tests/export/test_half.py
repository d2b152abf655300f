from dataclasses import replace
from itertools import product

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
import torch

from detbake import Detector, build_engine, export_onnx
from detbake.demo import CHECKPOINTS
from detbake.export.precision.half import plan_half, run_rounded
from detbake.export.precision.simulator import Simulator, execute
from detbake.export.tracing import trace_network
from detbake.graph.artifact import read_artifact, to_onnx
from detbake.graph.session import cpu_session
from detbake.images.scenes import make_scene
from detbake.models.loading import load_checkpoint
from tests.support import seeded
from tests.support.compare import assert_same, columns
from tests.support.matrix import slow_except

IMAGE = make_scene((256, 256), 5).pixels


def typed_graph(path):
    return gs.import_onnx(onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True))


def conv_types(path):
    return {node.name: node.inputs[1].dtype for node in typed_graph(path).nodes if node.op == "Conv"}


@pytest.mark.parametrize("family", CHECKPOINTS)
def test_the_network_is_fp16_and_nothing_after_it_is(family, exported):
    path = exported(family, precision="fp16", nms="static")
    assert set(conv_types(path).values()) == {np.dtype(np.float16)}
    later = [node for node in typed_graph(path).nodes if node.name.startswith(("decode/", "nms/"))]
    types = {np.dtype(tensor.dtype) for node in later for tensor in node.inputs if tensor.dtype}
    assert np.dtype(np.float32) in types
    assert np.dtype(np.float16) not in types


@pytest.fixture(params=[1e6, 1e-7], ids=["overflow", "underflow"])
def fragile(request, tmp_path):
    """The demo, computing the same function through one tensor that FP16 cannot hold."""
    contents = torch.load(CHECKPOINTS["fcos"])
    state = contents["model"] = {name: value.float() for name, value in contents["model"].items()}
    for name in ("bn1.weight", "bn1.bias"):
        state[f"backbone.body.layer2.0.{name}"] *= request.param
    state["backbone.body.layer2.0.conv2.weight"] /= request.param
    torch.save(contents, tmp_path / "fragile.pt")
    return tmp_path / "fragile.pt"


def test_a_tensor_outside_the_range_stays_in_fp32(fragile, exported, tmp_path, caplog):
    export_onnx(fragile, tmp_path / "a.onnx", precision="fp16", conf=0.5)
    wide = [name for name, dtype in conv_types(tmp_path / "a.onnx").items() if dtype == np.float32]
    assert wide == [f"network/backbone.body.layer2.0.{conv}/Conv" for conv in ("conv1", "conv2")]
    assert "stay in FP32" in caplog.text
    expected, found = (Detector(path)(IMAGE, "rgb") for path in (exported("fcos", conf=0.5), tmp_path / "a.onnx"))
    assert_same(columns(expected), columns(found), pixels=0.5, score=0.01)


@pytest.mark.slow
def test_int8_works_around_such_a_tensor(fragile, exported, shapes, rtx, tmp_path):
    file = exported(fragile, precision="int8", calib=shapes, conf=0.5, min_int8=70)
    assert np.dtype(np.float32) in conv_types(file).values()
    expected, found = (Detector(path)(IMAGE, "rgb") for path in (exported("fcos", conf=0.5), file))
    assert_same(columns(expected), columns(found), pixels=3, score=0.05)
    assert build_engine(file, tmp_path / "a.engine").precision == "int8"


def test_the_simulated_rounding_shows_what_onnxruntime_hides(fragile, exported):
    model, metadata = load_checkpoint(fragile).model, read_artifact(exported("fcos"))[1]
    network, pixels = trace_network(model, metadata), seeded.as_batch(IMAGE).numpy()
    expected = model.network(torch.from_numpy(pixels))[1].numpy()
    planned = plan_half(network, [pixels]).keep_float32
    assert np.allclose(run_rounded(network, planned, pixels)[1], expected, atol=0.1)
    assert not np.allclose(run_rounded(network, (), pixels)[1], expected, atol=0.1)


SIMULATED = product(["v5-old-blocks", "v5-v3-tiny", "v5-ghost", "v7", "11", "x", "fcos"], [False, True])


@pytest.mark.parametrize(("name", "dynamic"), slow_except([("v7", False), ("v7", True), ("fcos", True)], SIMULATED))
def test_the_simulator_agrees_with_onnxruntime(name, dynamic, seeded_model, exported):
    checkpoint = CHECKPOINTS.get(name) or seeded_model(name).path
    metadata = read_artifact(exported("fcos"))[1]
    metadata = replace(metadata, size=(64, 64), dynamic_size=dynamic, batch=None if dynamic else 1)
    network = trace_network(load_checkpoint(checkpoint).model, metadata)
    pixels = np.random.default_rng(0).random((2, 3, 96, 128) if dynamic else (1, 3, 64, 64), np.float32)
    expected = cpu_session(to_onnx(network).SerializeToString()).run(None, {"pixels": pixels})
    for ours, theirs in zip(Simulator(network).run(pixels, execute), expected, strict=True):
        np.testing.assert_allclose(ours.cpu(), theirs, atol=2e-3, rtol=1e-3)
