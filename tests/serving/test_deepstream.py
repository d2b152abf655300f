"""`package --deepstream`, run by a simulation of nvinfer and its parsers, against `Detector`."""

import os
import shlex
import shutil
import subprocess
from dataclasses import replace

import cv2
import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from nvinfer_simulation import Nvinfer

from detbake import Detector, InputError, Preprocess
from detbake.core.fields.rotated_boxes import rotated_corners
from detbake.core.metadata import Metadata, Origin
from detbake.core.settings import NmsSettings
from detbake.deploy.backends.tensorrt.api import load_tensorrt
from detbake.export.checks.probe import with_outputs
from detbake.graph.artifact import OPSET, read_artifact, to_onnx
from detbake.graph.builder import Builder
from detbake.graph.session import cpu_session
from detbake.images.letterbox import as_input, fit
from detbake.images.scenes import make_scene
from detbake.serving.deepstream import package_deepstream
from tests.support.commands import run
from tests.support.compare import assert_same, columns
from tests.support.kinds import KEYPOINTS, MASKS, ROTATED

SIZE = (96, 160)
RARER = [{"input": "float"}, {"nms": "none"}, {"batch": "dynamic", "dynamic_size": True}]
FRAME = np.full((120, 320, 3), 200, np.uint8)
"""It lies in rows 18 to 78 of the input, at half its size."""


def fixed_model(path, boxes, fields=(), values=None, **changes):
    """An artifact that always gives these `boxes`, with room for three more."""
    rows = len(boxes) + 3
    metadata = Metadata(
        *("custom", ("a", "b", "c"), SIZE, 32, False, 1, "uint8", "fp32", Preprocess(), "onnx"),
        *(NmsSettings(conf=0, max_det=rows), Origin("a.pt", "", "", "", "")),
        fields=fields,
    )
    metadata = replace(metadata, **changes)
    given = {"num_dets": [len(boxes)], "det_boxes": boxes, "det_classes": np.arange(len(boxes)) % 3}
    given |= {"det_scores": np.linspace(0.9, 0.3, len(boxes)), **(values or {})}
    graph = gs.Graph(
        opset=OPSET, inputs=[gs.Variable("images", np.dtype(metadata.input_dtype), metadata.input_layout()[0])]
    )
    b = Builder(graph, "network")
    zero = b.op("ReduceMin", b.op("Min", b.cast(graph.inputs[0], np.float32), 0.0), keepdims=0)
    for name, (shape, dtype) in metadata.output_layouts().items():
        tensor = np.zeros(shape, np.float32)
        tensor[0, : len(given.get(name, ()))] = given.get(name, 0)
        graph.outputs.append(output := b.cast(b.op("Add", tensor, b.op("Reshape", zero, [1] * len(shape))), dtype))
        output.name, output.shape = name, list(shape)
    onnx.save(to_onnx(graph, metadata), path)
    return path


def packaged(artifact, folder, **options):
    package_deepstream(artifact, folder, **options)
    return Nvinfer(folder)


def assert_builds(folder):
    builder, network, _parser = load_tensorrt().parse((folder / "model.onnx").read_bytes())
    assert builder.build_serialized_network(network, builder.create_builder_config())


@pytest.mark.parametrize(
    "options",
    [{}, {"input": "frame"}, *(pytest.param(options, marks=pytest.mark.slow) for options in RARER)],
    ids=str,
)
def test_it_finds_what_detector_finds(options, exported, tmp_path):
    artifact = exported(**options)
    nvinfer, detector = packaged(artifact, tmp_path, batch=2 if "batch" in options else None), Detector(artifact)
    for seed, size in enumerate([(256, 512), (512, 320)]):
        frame = make_scene(size, seed).pixels
        expected, found = detector(frame, "rgb"), nvinfer(frame)
        # The parser ends a box at the input's last pixel, which is two of the frame's from its edge.
        assert_same(columns(expected), columns(found), pixels=2.01)
        assert found.class_names == expected.class_names


@pytest.mark.parametrize("placement", ["center", "top_left", "stretch"])
@pytest.mark.parametrize("input", ["uint8", "float"])
def test_the_network_gets_the_familys_own_input(input, placement, tmp_path):

    rule = Preprocess(placement=placement, pad=(1, 2, 3), color="bgr", mean=(0.1, 0.2, 0.3), std=(0.5, 0.6, 0.7))
    artifact = fixed_model(tmp_path / "a.onnx", [[0, 0, 9, 9]], preprocess=rule, input=input)
    nvinfer, metadata = packaged(artifact, tmp_path / "out"), read_artifact(artifact)[1]
    session = cpu_session(with_outputs(onnx.load(tmp_path / "out/model.onnx"), ["deepstream/images"]))
    for size in ((122, 320), (192, 102), (192, 320)):
        frame = np.random.default_rng(0).integers(9, 256, (*size, 3), np.uint8)
        planes = nvinfer.letterbox(frame)[0].transpose(2, 0, 1)[None].astype(np.float32)
        seen = session.run(["deepstream/images"], {"images": planes})[0]
        np.testing.assert_allclose(seen, as_input(fit(frame, metadata)[0][None], metadata), atol=1e-5)
    if input == "uint8":  # an object on a black ground is no letterbox
        planes = np.pad(np.ones((1, 3, 16, 20), np.float32), ((0, 0), (0, 0), (40, 40), (70, 70)))
        assert session.run(["deepstream/images"], {"images": planes})[0].sum() == planes.sum()


def test_no_object_of_a_crowd_is_lost_or_shifted(tmp_path):
    corners = np.random.default_rng(0).uniform((-10, 5), (150, 75), (500, 2))
    artifact = fixed_model(tmp_path / "a.onnx", np.hstack([corners, corners + 20]))
    expected, found = Detector(artifact)(FRAME, "rgb"), packaged(artifact, tmp_path / "out")(FRAME)
    assert_same(columns(expected), columns(found), pixels=2.01, least=500)


@pytest.mark.parametrize("fields", [(), (MASKS,)], ids=["boxes", "masks"])
@pytest.mark.parametrize("box", [[0, 0, 1, 1], [50, 50, 40, 40], [159.5, 30, 170, 40], [30, 30, 30, 30]], ids=str)
def test_an_odd_box_is_neither_dropped_nor_fatal(box, fields, tmp_path):
    nvinfer = packaged(fixed_model(tmp_path / "a.onnx", [box], fields), tmp_path / "out")
    assert len(nvinfer(np.ones((*SIZE, 3), np.uint8))) == 1


def test_masks_span_their_boxes(rtx, tmp_path):
    rng, boxes = np.random.default_rng(0), [[10, 10, 70, 60], [80, 30, 150, 70], [-9, 40, 60, 90]]
    prototypes = [cv2.resize(each, (40, 24)) for each in rng.normal(size=(4, 6, 8))]
    values = {"det_masks": rng.normal(size=(3, 4)), "prototypes": prototypes}
    artifact = fixed_model(tmp_path / "a.onnx", boxes, (MASKS,), values)
    expected, found = Detector(artifact)(FRAME, "rgb"), packaged(artifact, tmp_path / "out").objects(FRAME)
    assert len(found.masks) == 3
    for index, (left, top, width, height) in enumerate(found.rows[:, :4].round().astype(int).tolist()):
        mask = np.zeros(FRAME.shape[:2], bool)
        mask[top : top + height, left : left + width] = cv2.resize(found.masks[index], (width, height)) > 0.5
        assert (mask & expected.masks[index]).sum() > 0.98 * (mask | expected.masks[index]).sum() > 500
    assert_builds(tmp_path / "out")


def test_rotated_neighbours_all_stay(rtx, tmp_path):
    rotated = [[60 + 3 * n, 48, 40, 2, angle] for n, angle in enumerate([0.8, 0.8, 0.8, 0.8, -0.7, 1.5, 2.3, 0])]
    rotated.append([3, 48, 40, 4, 1.55])  # upright, beside the frame's edge
    artifact = fixed_model(tmp_path / "a.onnx", np.zeros((9, 4)), (ROTATED,), {"det_rotated_boxes": rotated})
    expected, rows = Detector(artifact)(FRAME, "rgb"), packaged(artifact, tmp_path / "out").objects(FRAME).rows
    corners = rotated_corners(np.column_stack([rows[:, :2] + rows[:, 2:4] / 2, rows[:, 2:4], rows[:, 6]]))
    assert np.abs(corners[:, :, None] - expected.corners[:, None]).max(3).min(2).max() < 0.01
    assert rows[:, 5].tolist() == expected.class_ids.tolist()
    assert_builds(tmp_path / "out")


@pytest.mark.slow
def test_a_whole_model_builds(rtx, exported, tmp_path):
    package_deepstream(exported(nms="static"), tmp_path)
    assert_builds(tmp_path)


def test_what_deepstream_cannot_carry_is_named(tmp_path, caplog):
    names = ("a;b", "", "猫" * 50)
    nvinfer = packaged(
        fixed_model(tmp_path / "a.onnx", [[0, 0, 9, 9]], (KEYPOINTS,), class_names=names), tmp_path / "out"
    )
    assert nvinfer.labels == ["a,b", "1", "猫" * 42]
    assert "no parser for keypoints" in caplog.text
    assert caplog.text.count("cannot show the class name") == 3


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"target": "cpu"}, {}, "--target cpu"),
        ({}, {"batch": 4}, "--batch dynamic"),
        ({"fields": (ROTATED,), "size": (160, 96)}, {}, "at least as wide"),
        ({"fields": (ROTATED,), "preprocess": Preprocess(placement="stretch")}, {}, "wrong angles"),
        ({"fields": (MASKS,), "class_names": ("a",) * 4000, "nms": NmsSettings()}, {}, "lower --max-det"),
    ],
)
def test_what_would_be_wrong_is_refused(changes, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        package_deepstream(fixed_model(tmp_path / "a.onnx", [[0, 0, 9, 9]], **changes), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_it_replaces_only_its_own_files(exported, tmp_path):
    package_deepstream(exported(), tmp_path / "out")
    first = Nvinfer(tmp_path / "out").keys["model-engine-file"]
    assert (
        packaged(fixed_model(tmp_path / "a.onnx", [[0, 0, 9, 9]]), tmp_path / "out").keys["model-engine-file"] != first
    )
    for name in ("model.onnx", "labels.txt", "config_infer.txt", "run.sh"):
        (folder := tmp_path / f"with {name}").mkdir()
        shutil.copy(exported(), folder / name)
        with pytest.raises(InputError, match="--overwrite"):
            package_deepstream(exported(), folder)
        assert [path.name for path in folder.iterdir()] == [name]
        package_deepstream(exported(), folder, overwrite=True)
    with pytest.raises(InputError, match="would overwrite an input"):
        package_deepstream(shutil.copy(exported(), tmp_path / "model.onnx"), tmp_path, overwrite=True)


def test_the_printed_command_builds_once_and_runs(exported, tmp_path):
    (tools := tmp_path / "bin").mkdir()
    stand_ins = {"trtexec": 'echo plan > "${2#--saveEngine=}"', "gst-launch-1.0": ""}
    for name, action in stand_ins.items():
        (tools / name).write_text(f'#!/bin/sh\nprintf "%s\\n" {name} "$@"\n{action}\n')
        (tools / name).chmod(0o755)
    folder = tmp_path / "my $package"
    *command, _ = shlex.split(run("package", exported(), "--deepstream", folder).stdout)
    environment = {"PATH": f"{tools}:{os.environ['PATH']}"}
    first, second = (
        subprocess.check_output([*command, source], cwd=tmp_path, env=environment, text=True).splitlines()
        for source in ("a b.mp4", "file:///a.mp4")
    )
    assert {"trtexec", "--stronglyTyped", f"location={tmp_path.resolve()}/a b.mp4", "decodebin"} <= set(first)
    assert second[:3] == ["gst-launch-1.0", "uridecodebin", "uri=file:///a.mp4"]
    assert (folder / Nvinfer(folder).keys["model-engine-file"]).exists()


@pytest.mark.parametrize(
    "options",
    [[], ["--triton", "a", "--deepstream", "b"], ["--deepstream", "b", "--name", "c"], ["--triton", "a", "--batch", 2]],
)
def test_options_of_the_other_package_are_refused(options, exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = run("package", exported(), *options)
    assert (done.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "--triton" in done.output or "--deepstream" in done.output
