"""Engines are built by the real TensorRT-RTX, which needs no GPU for that. None is executed here."""

import json
import os
import shlex
import subprocess
import sys
import textwrap
from itertools import product
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from detbake import CheckError, DetbakeError, InputError, build_engine
from detbake.core import progress
from detbake.core.metadata import ShapeProfile
from detbake.demo import CHECKPOINTS
from detbake.deploy.artifact_files import read_engine
from detbake.deploy.backends.tensorrt.api import load_tensorrt
from detbake.deploy.backends.tensorrt.build import installed_release
from detbake.deploy.backends.tensorrt.release import Release
from detbake.graph.artifact import read_artifact, to_onnx
from detbake.graph.builder import Builder
from tests.support import recorded, seeded, tensorrt_logs
from tests.support.commands import run
from tests.support.matrix import slow_except

FAMILIES = ["v5", "v7", "v8", "11", "26", "v3u-tiny", "v5u", "x", "retinanet", "fcos", "ssd", "ssdlite"]
FAMILIES += ["yolov1", "yolov2", "yolov3-tiny", "yolov4-csp-like", "ppyoloe-plus", "ppyolo-r18", "ppyolov2"]
FAMILIES += ["fcos-original", "centernet-resdcn18"]


@pytest.fixture
def export_family(seeded_model, recorded_model, exported):
    def export(name, **options):
        if name in recorded.CASES:
            size = recorded.CASES[name].size
            return exported(recorded_model(name), **{"size": size, **recorded.CASES[name].options, **options})
        if name in CHECKPOINTS:
            return exported(name, **options)
        return exported(seeded_model(name).path, **{"size": seeded.OWN_SIZES.get(name, (128, 160)), **options})

    return export


BUILDS = product(FAMILIES, ["fp32", "fp16", "int8"])


@pytest.mark.parametrize(("name", "precision"), slow_except([("v7", "fp32"), ("v7", "fp16"), ("v7", "int8")], BUILDS))
def test_every_family_builds(name, precision, rtx, export_family, few_shapes, tmp_path, caplog):
    share = 50 if name == "ssdlite" else None  # its seeded weights amplify rounding through some 70 layers
    options = {"calib": few_shapes, "min_agreement": 0, "min_int8": share} if precision == "int8" else {}
    file = export_family(name, precision=precision, batch="dynamic", **options)
    metadata = build_engine(file, tmp_path / "a.engine")
    assert (metadata.precision, metadata.nms_form) == (precision, "static")
    assert ("INT8 is unlikely to be faster than FP16" in caplog.text) == (precision == "int8")
    plan, stored = read_engine(tmp_path / "a.engine")
    assert stored == metadata
    assert len(plan) > file.stat().st_size / 2


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *product(["v5", "11", "x", "retinanet", "fcos"], ["plugin", "none"]),
        *product(["26", "yolov2", "yolov3-tiny", "ppyoloe", "ppyolo", "centernet-dla34"], ["auto"]),
    ],
)
@pytest.mark.slow
def test_dynamic_shapes_build(name, form, rtx, export_family, tmp_path):
    file = export_family(name, size=128, dynamic_size=True, batch="dynamic", precision="fp16", nms=form)
    profile = build_engine(file, tmp_path / "a.engine", opt_batch=2, max_size="256x320").engine.profile
    assert (profile.min, profile.opt, profile.max) == ((1, 64, 64), (2, 128, 128), (8, 256, 320))


@pytest.mark.parametrize(
    "options", [{"nms": "onnx"}, {"conf": 0.001}, {"batch": 4, "input": "float", "agnostic": True}]
)
def test_other_forms_build_and_report_progress(options, rtx, exported, tmp_path):
    file, events = exported(**options), []
    token = progress.listener.set(lambda *event: events.append(event))
    assert build_engine(file, tmp_path / "a.plan").nms_form == "static"
    progress.listener.reset(token)
    assert events


@pytest.mark.parametrize(("precision", "kind"), [("fp32", "FLOAT"), ("fp16", "HALF")])
def test_tensorrt_sees_the_precision_that_was_asked_for(precision, kind, rtx, exported):
    _, network, _parser = load_tensorrt().parse(exported(precision=precision, nms="static").read_bytes())
    convolutions = [layer for layer in network if layer.type.name == "CONVOLUTION"]
    assert {layer.get_output(0).dtype.name for layer in convolutions} == {kind}
    assert network.get_output(1).dtype.name == "FLOAT"


def test_names_reach_the_engine(rtx, exported, tmp_path):
    build_engine(exported(names=("épi", "猫", "c")), tmp_path / "a.engine")
    assert "épi, 猫, c" in run("inspect", tmp_path / "a.engine").stdout


@pytest.mark.parametrize(
    ("operator", "operand", "fits", "fails", "where"),
    [
        # More cells than the smallest size has, of which TensorRT only warns.
        ("TopK", [3000], {"min_size": 256}, {"min_size": 64}, "1 at 64x64"),
        # One size only, of which it says nothing.
        ("Reshape", None, {"min_size": 256, "max_batch": 1}, {"min_size": 256, "max_size": 320}, "1 at 320x320"),
        ("Reshape", None, {"min_size": 256, "max_batch": 1}, {"min_size": 256}, "2 at 256x256"),
    ],
)
def test_a_graph_that_fails_on_part_of_the_profile_is_refused(
    operator, operand, fits, fails, where, rtx, exported, tmp_path
):
    model, metadata = read_artifact(exported(dynamic_size=True, batch="dynamic", nms="none"))
    graph = gs.import_onnx(model)
    if operator == "TopK":
        planted, _ = Builder(graph, "planted").node("TopK", (graph.outputs[1], operand), 2, {"axis": 1}).outputs
    else:
        (images,) = graph.layer(op="Cast", inputs=graph.inputs, outputs=["planted_cast"], attrs={"to": 1})
        (planted,) = graph.layer(op="Reshape", inputs=[images, np.array([256 * 256 * 3])], outputs=["planted"])
    graph.outputs.append(planted.to_variable(np.float32))
    onnx.save(to_onnx(graph, metadata), tmp_path / "a.onnx")
    build_engine(tmp_path / "a.onnx", tmp_path / "a.engine", **fits)
    with pytest.raises(CheckError, match=f"does not fit the range of shapes: it fails on a batch of {where}"):
        build_engine(tmp_path / "a.onnx", tmp_path / "b.engine", **fails)
    assert not (tmp_path / "b.engine").exists()


def test_what_tensorrt_10_and_11_log_does_not_fail_a_build(rtx, exported, tmp_path):
    with tensorrt_logs.replayed_in_builds():
        done = run("--debug", "build", exported(batch="dynamic"), "-o", tmp_path / "a.engine")
    assert done.exit_code == 0
    assert all(line in done.stderr for line in tensorrt_logs.BUILD_WARNINGS + tensorrt_logs.BUILD_ERRORS)
    assert read_engine(tmp_path / "a.engine")[1].engine.profile.opt[0] == 8  # the batch that streams run at


def test_skipped_tactics_do_not_hide_why_a_build_failed(rtx, exported):
    model, metadata = read_artifact(exported(nms="onnx"))
    shapes = ShapeProfile(*[(1, *metadata.size)] * 3)
    with (
        tensorrt_logs.replayed_in_builds(),
        pytest.raises(DetbakeError, match=r"^TensorRT could not build.*(NMS|NonMax)"),
    ):
        load_tensorrt().build(model.SerializeToString(), metadata, shapes, False, None)


@pytest.fixture
def full_tensorrt(rtx, monkeypatch):
    """RTX's builder, driven as full TensorRT's is: with a timing cache."""
    monkeypatch.setattr(
        "detbake.deploy.backends.tensorrt.build.installed_release", lambda: Release(False, (10, 3, 0), has_plugin=False)
    )


def test_a_damaged_timing_cache_is_replaced(full_tensorrt, exported, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    build_engine(exported(), tmp_path / "a.engine")
    (cache,) = tmp_path.glob("detbake/TensorRT-10.3.0*.timing")
    cache.write_bytes(b"damaged")
    build_engine(exported(), tmp_path / "a.engine")
    assert cache.read_bytes() != b"damaged"


def test_a_build_needs_no_cache_folder(full_tensorrt, exported, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert build_engine(exported(), tmp_path / "a.engine").engine.sha256


def test_plugins_are_looked_up_in_the_real_registry(rtx):
    assert [load_tensorrt().has_plugin(name) for name in ("MyelinWeightsTransformPlugin", "EfficientNMS_TRT")] == [
        True,
        False,
    ]


def test_a_turing_gpu_gets_a_plan_of_its_own(rtx, exported, tmp_path, monkeypatch):
    import tensorrt_rtx as trt

    real, targets = trt.Builder.build_serialized_network, []

    def build(builder, network, config):
        targets.extend(map(config.get_compute_capability, range(config.num_compute_capabilities)))
        return real(builder, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", build)
    monkeypatch.setattr("detbake.deploy.backends.tensorrt.api.find_gpu", lambda: SimpleNamespace(capability=(7, 5)))
    build_engine(exported(), tmp_path / "a.engine")
    assert targets == [trt.ComputeCapability.SM75]


def test_jetpack_6_0_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(
        "detbake.deploy.backends.tensorrt.build.load_tensorrt", lambda: SimpleNamespace(is_rtx=False, version=(8, 6, 2))
    )
    with pytest.raises(InputError, match=r"10\.3 or later.*8\.6\.2"):
        installed_release()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.engine", []),
        ("a.engine.json", []),
        ("notes.txt", ["--timing-cache", "notes.txt"]),
        ("a.trt11.onnx", ["--print-command", "--for", "11"]),
    ],
)
def test_a_users_file_is_replaced_only_on_request(name, options, full_tensorrt, exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("mine")
    done = run("build", exported(), "-o", "a.engine", *options)
    assert (done.exit_code, "--overwrite" in done.stderr, (tmp_path / name).read_text()) == (2, True, "mine")
    assert run("build", exported(), "-o", "a.engine", *options, "--overwrite").exit_code == 0
    assert (tmp_path / name).read_bytes() != b"mine"


def test_eval_names_the_command_for_an_engine_that_is_fit(rtx, exported, labelled_shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my model.onnx").write_bytes(exported().read_bytes())
    build_engine("my model.onnx", "a.engine")
    done = run("eval", "a.engine", "--data", labelled_shapes()["yolo"], "--best-class")
    assert (done.exit_code, "threshold 0.25 built in" in done.stderr) == (2, True)
    assert run(*shlex.split(done.stderr.partition("with: detbake ")[2])).exit_code == 0
    settings = read_engine(tmp_path / "a-0.001.engine")[1].nms
    assert (settings.conf, settings.multi_label) == (0.001, False)


def test_a_form_that_was_asked_for_is_never_swapped(rtx, exported, tmp_path):
    with pytest.raises(InputError, match="cannot build the plugin form"):
        build_engine(exported(), tmp_path / "a.engine", nms="plugin")


def test_a_failed_build_leaves_the_old_pair(rtx, exported, tmp_path):
    engine = tmp_path / "a.engine"
    metadata = build_engine(exported(), engine)
    model = onnx.load(exported(nms="static"))
    model.graph.node[5].op_type = "Unheard"
    onnx.save(model, tmp_path / "bad.onnx")
    with pytest.raises(DetbakeError, match="could not parse"):
        build_engine(tmp_path / "bad.onnx", engine)
    assert read_engine(engine)[1] == metadata
    engine.write_bytes(engine.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"truncated.*detbake build model\.onnx"):
        read_engine(engine)


@pytest.mark.parametrize(
    ("export", "build", "message"),
    [
        ({}, {"max_batch": 4}, "--batch dynamic"),
        ({}, {"max_size": 512}, "--dynamic-size"),
        ({"batch": "dynamic"}, {"opt_batch": 9, "max_batch": 4}, "above --max-batch"),
        ({"dynamic_size": True}, {"min_size": 512, "max_size": 256}, "rising order"),
        ({"dynamic_size": True}, {"max_size": 500}, "use 512x512"),
    ],
)
def test_impossible_profiles(export, build, message, exported, tmp_path):
    with pytest.raises(InputError, match=message):
        build_engine(exported(**export), tmp_path / "a.engine", **build)


RECORDER = """
    import json, sys, numpy, tensorrt_rtx as trt

    class Recorder(trt.IPluginCreatorV3One):
        # Declines to make a plugin, as returning one from Python aborts RTX's parser.
        def create_plugin(self, name, fields, phase):
            print(json.dumps({field.name: [field.type.name, *field.data.tolist()] for field in fields if field.size}))

    recorder = Recorder()
    recorder.name, recorder.plugin_version, recorder.plugin_namespace = "EfficientNMS_TRT", "1", ""
    names = "score_threshold iou_threshold max_output_boxes background_class score_activation class_agnostic box_coding"
    recorder.field_names = trt.PluginFieldCollection([trt.PluginField(name) for name in names.split()])
    trt.get_plugin_registry().register_creator(recorder, "")
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    network = trt.Builder(logger).create_network(0)
    trt.OnnxParser(network, logger).parse(open(sys.argv[1], "rb").read())
"""


@pytest.mark.parametrize("lowered", [False, True])
def test_the_real_parser_hands_the_plugin_its_fields(lowered, rtx, exported, tmp_path):
    file = exported(conf=0, iou=1, max_det=77, agnostic=True, precision="fp16")
    if lowered:
        run("build", file, "-o", tmp_path / "a.engine", "--print-command", "--for", "10.3")
        file = tmp_path / "a.trt10.3.onnx"
    printed = subprocess.check_output([sys.executable, "-c", textwrap.dedent(RECORDER), file], text=True)
    assert json.loads(printed) == {
        "score_threshold": ["FLOAT32", 0.0],
        "iou_threshold": ["FLOAT32", 1.0],
        "max_output_boxes": ["INT32", 77],
        "background_class": ["INT32", -1],
        "score_activation": ["INT32", 0],
        "class_agnostic": ["INT32", 1],
        "box_coding": ["INT32", 0],
    }


@pytest.mark.parametrize(("version", "form"), [("10.3", "plugin"), ("11", "plugin"), ("rtx", "static")])
def test_a_command_for_another_machine(version, form, exported, tmp_path):
    engine = tmp_path / "my model; rm $HOME.engine"
    result = run(
        "build", exported(batch="dynamic"), "-o", engine, "--print-command", "--for", version, "--max-batch", 4
    )
    program, *words = shlex.split(result.stdout)
    options = dict(word.partition("=")[::2] for word in words)
    assert program == ("tensorrt_rtx" if version == "rtx" else "trtexec")
    assert options["--saveEngine"] == str(engine)
    assert options["--maxShapes"] == "images:4x256x256x3"
    assert ("--stronglyTyped" in options) == (version != "rtx")
    model, metadata = read_artifact(tmp_path / options["--onnx"])
    assert not model.functions
    assert any(node.op_type == "EfficientNMS_TRT" for node in model.graph.node) == (form == "plugin")
    assert metadata.nms_form == json.loads(engine.with_suffix(".engine.json").read_text())["nms_form"] == form


def test_a_command_leaves_an_existing_engine_its_metadata(rtx, exported, tmp_path):
    metadata = build_engine(exported(), tmp_path / "a.engine")
    assert run("build", exported("fcos"), "-o", tmp_path / "a.engine", "--print-command", "--for", "11").exit_code == 0
    assert read_engine(tmp_path / "a.engine")[1] == metadata
    assert json.loads((tmp_path / "a.trt11.json").read_text())["family"] == "fcos"


@pytest.fixture
def fake_trtexec(tmp_path, monkeypatch):
    """Tests how we drive the program, and nothing about TensorRT."""

    def install(version, work):
        script = tmp_path / "bin/trtexec"
        script.parent.mkdir()
        banner = f'echo "&&&& RUNNING TensorRT.trtexec [TensorRT v{version}] # trtexec"'
        script.write_text(f'#!/bin/sh\n{banner}\n[ "$1" = --help ] && exit 0\n{work}\n')
        script.chmod(0o755)
        monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")

    return install


def test_driving_trtexec(fake_trtexec, exported, tmp_path):
    fake_trtexec("100300", 'echo "$@" > "${2#--saveEngine=}"')
    assert build_engine(exported(), tmp_path / "a.engine", trtexec=True).engine.tensorrt == "TensorRT 10.3.0"
    assert b"--stronglyTyped --noTF32 --skipInference --timingCacheFile=" in read_engine(tmp_path / "a.engine")[0]


@pytest.mark.parametrize(
    ("version", "message"), [("110100", r"status 3: \[E\] no memory"), ("8601", "10.3 or later.*TensorRT 8.6.1")]
)
def test_trtexec_failures(version, message, fake_trtexec, exported, tmp_path):
    fake_trtexec(version, "echo '[E] no memory'; echo bye; exit 3")
    with pytest.raises(DetbakeError, match=message):
        build_engine(exported(), tmp_path / "a.engine", trtexec=True)
    assert not (tmp_path / "a.engine").exists()
