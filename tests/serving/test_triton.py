"""Against the real Triton server of the nvidia-pytriton package, on loopback."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton
from google.protobuf import text_format
from PIL import Image
from pycocotools import mask as coco_mask
from tritonclient.grpc import model_config_pb2

from detbake import DetbakeError, Detector, InputError, build_engine, package_triton
from detbake.core.metadata import Metadata
from detbake.graph.artifact import read_artifact
from detbake.graph.session import cpu_session
from detbake.images.sources import list_images
from tests.support import seeded
from tests.support.commands import run
from tests.support.compare import assert_same, columns
from tests.support.fields import own_model
from tests.support.images import write_twins
from tests.support.kinds import assert_same_fields, model_of_every_kind

NAMES = ('say "hi"\\', "猫 🐈", "two\nlines")
MODELS = {
    "batched": {"batch": "dynamic", "size": 128, "names": NAMES},
    "cpu": {"target": "cpu", "batch": 2},
    "plain": {"batch": 2, "nms": "none", "input": "float"},
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def server(exported, tmp_path_factory):
    """The ports, by protocol, of a server that the printed command started."""
    package = Path(__file__).parents[2] / ".upstream/triton"
    if not package.is_dir():
        pytest.skip("needs the Triton server that `make test` installs on Linux")
    folder = tmp_path_factory.mktemp("a repository")
    for name, options in MODELS.items():
        done = run(
            "package", exported(**options), "--triton", folder, "--backend", "python", "--name", name, "--instances", 1
        )
    package_triton(exported(own_model()), folder, name="own", backend="python", instances=1)
    package_triton(exported(model_of_every_kind(), conf=0.55), folder, name="kinds", backend="python", instances=1)
    ports = {"http": free_port(), "grpc": free_port(), "metrics": free_port()}
    command = [
        sys.executable,
        *shlex.split(done.stdout)[1:],
        *(f"--{name}-port={port}" for name, port in ports.items()),
    ]
    log = tmp_path_factory.mktemp("log") / "triton.log"
    environment = os.environ | {"PYTHONPATH": str(package)}
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=environment, stdout=file, stderr=file, cwd=folder) as process,
    ):
        try:
            deadline = time.monotonic() + 120
            while "Started Metrics" not in log.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
                time.sleep(0.2)
            assert log.read_text().count(" at 127.0.0.1:") == 3
            yield ports
        finally:
            process.terminate()


def address(server, model, protocol="grpc"):
    return f"{protocol}://127.0.0.1:{server[protocol]}/{model}"


def request(*files):
    tensor = triton.InferInput("image", [len(files), 1], "BYTES")
    tensor.set_data_from_numpy(np.array(files, object).reshape(-1, 1))
    return [tensor]


def test_served_detections_are_the_local_ones(server, exported, shapes):
    images = sorted(shapes.iterdir())
    for model, protocol in (("batched", "http"), ("batched", "grpc"), ("cpu", "http"), ("plain", "grpc")):
        local, served = Detector(exported(**MODELS[model])), Detector(address(server, model, protocol))
        for expected, found in zip(local.stream(images), served.stream(images), strict=True):
            assert_same(columns(expected), columns(found), least=0)
            fields = ("source", "width", "height", "class_names")
            assert [getattr(found, name) for name in fields] == [getattr(expected, name) for name in fields]
        frame = np.asarray(Image.open(images[1]))[..., ::-1]
        assert_same(columns(local(frame, "bgr")), columns(served(frame, "bgr")))
        assert len(served(Image.new("RGB", (64, 48), "grey"))) == 0


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_made_up_field_is_served(protocol, server, exported, shapes):
    image = next(shapes.iterdir())
    local, served = Detector(exported(own_model()))(image), Detector(address(server, "own", protocol))(image)
    assert len(local) > 5
    np.testing.assert_allclose(served.fields["ripeness"], local.fields["ripeness"], atol=1e-5)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_masks_keypoints_and_rotated_boxes_are_served(protocol, server, exported, shapes):
    local, served = Detector(exported(model_of_every_kind(), conf=0.55)), Detector(address(server, "kinds", protocol))
    images = sorted(shapes.iterdir())[:3]
    for image, found in zip(images, served.stream(images), strict=True):
        assert_same_fields(local(image), found)
    with triton.InferenceServerClient(f"127.0.0.1:{server['grpc']}") as client:
        counts = client.infer("kinds", request(*(image.read_bytes() for image in images))).as_numpy("masks")
    np.testing.assert_array_equal(
        coco_mask.decode({"size": [300, 400], "counts": counts[1, 0]}), local(images[1]).masks[0]
    )


def test_odd_images_give_their_twins_results(server, exported, tmp_path):
    odd, clean = map(list_images, write_twins(tmp_path))
    served, local = Detector(address(server, "cpu")), Detector(exported(**MODELS["cpu"]))
    twins = list(local.stream(clean))
    assert sum(map(len, twins)) > len(twins)
    for found, expected in zip(served.stream(odd), twins, strict=True):
        assert_same(columns(expected), columns(found), least=0)


@pytest.mark.slow
def test_2000_requests_from_16_clients_and_the_corrupt_ones_among_them(server, exported, shapes):
    local = Detector(exported(**MODELS["batched"]))
    files, expected = zip(*((path.read_bytes(), local(path)) for path in sorted(shapes.iterdir())), strict=True)

    def work(first):
        client, answered = triton.InferenceServerClient(f"127.0.0.1:{server['grpc']}"), 0
        for number in range(first, 2000, 16):
            if number % 50 == 0:
                with pytest.raises(triton.InferenceServerException, match="image 0 is damaged"):
                    client.infer("batched", request(files[0][:100]))
            result = client.infer("batched", request(files[number % 24]), request_id=str(number))
            count = result.as_numpy("num_dets")[0, 0]
            found = [result.as_numpy(name)[0, :count] for name in ("boxes", "scores", "class_ids")]
            assert_same(columns(expected[number % 24]), found, least=0)
            answered += result.get_response().id == str(number)
        return answered

    with ThreadPoolExecutor(16) as pool:
        assert sum(pool.map(work, range(16))) == 2000
    assert sum(map(len, expected)) > 24
    client = triton.InferenceServerClient(f"127.0.0.1:{server['grpc']}")
    statistics = client.get_inference_statistics("batched").model_stats[0]
    assert statistics.execution_count < statistics.inference_count / 2  # so the corrupt ones were inside batches
    both = client.infer("batched", request(files[1], files[2]))
    assert both.as_numpy("num_dets").ravel().tolist() == [len(expected[1]), len(expected[2])]


def test_predict_names_a_bad_file_and_does_the_rest(server, shapes, tmp_path):
    shutil.copy(shapes / "00.png", tmp_path / "good.png")
    (tmp_path / "bad.png").write_bytes(b"no image")
    for protocol in ("http", "grpc"):
        done = run("predict", address(server, "cpu", protocol), tmp_path, "--jsonl", "-", "--conf", 0.5)
        assert (done.exit_code, "bad.png" in done.stderr) == (2, True)
        assert json.loads(done.stdout)["source"].endswith("good.png")
        with pytest.raises(InputError, match="only conf may rise"):
            Detector(address(server, "cpu", protocol), conf=0.01)
        with pytest.raises(DetbakeError, match="absent"):
            Detector(address(server, "absent", protocol))


def parsed(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


@pytest.mark.parametrize("model", MODELS)
def test_onnxruntimes_config_fits_the_schema_and_the_graph(model, exported, tmp_path):
    package_triton(exported(**MODELS[model]), tmp_path, name="a")
    config, (graph, metadata) = parsed(tmp_path / "a_network"), read_artifact(tmp_path / "a_network/1/model.onnx")
    # A fixed batch becomes the largest, so that a lone request need not be padded to it.
    largest = {"batched": 8, "plain": 2, "cpu": 0}[model]
    assert (config.backend, config.max_batch_size) == ("onnxruntime", largest)
    assert config.HasField("dynamic_batching") == (metadata.batch is None) == bool(largest)
    for described, value in zip(
        [*config.input, *config.output], [*graph.graph.input, *graph.graph.output], strict=True
    ):
        dims = [dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim][bool(config.max_batch_size) :]
        assert described.name == value.name
        assert all(ours in (real, -1) for ours, real in zip(described.dims, dims, strict=True))
        kind = {1: "TYPE_FP32", 2: "TYPE_UINT8", 6: "TYPE_INT32"}[value.type.tensor_type.elem_type]
        assert model_config_pb2.DataType.Name(described.data_type) == kind
    assert len((tmp_path / "a_network/labels.txt").read_text().splitlines()) == 3
    assert Metadata.from_json(parsed(tmp_path / "a").parameters["detbake"].string_value, "") == metadata


def test_an_engines_config(rtx, exported, tmp_path):
    metadata = build_engine(exported(batch="dynamic"), tmp_path / "a.engine", max_batch=12)
    with pytest.raises(InputError, match="Triton cannot load"):
        package_triton(tmp_path / "a.engine", tmp_path / "models")
    relabelled = replace(metadata, engine=replace(metadata.engine, tensorrt="TensorRT 10.3.0"))
    (tmp_path / "a.engine.json").write_text(relabelled.to_json())
    package_triton(tmp_path / "a.engine", tmp_path / "models")
    config = parsed(tmp_path / "models/a_network")
    assert (config.backend, config.max_batch_size, list(config.input[0].dims)) == ("tensorrt", 12, [256, 256, 3])
    assert config.instance_group[0].kind == model_config_pb2.ModelInstanceGroup.KIND_GPU
    assert (tmp_path / "models/a_network/1/model.plan").read_bytes() == (tmp_path / "a.engine").read_bytes()


def test_an_engine_whose_profile_is_unknown_gets_one_image_at_a_time(exported, tmp_path, caplog):
    (tmp_path / "a.engine").write_bytes(b"a plan from trtexec")
    package_triton(tmp_path / "a.engine", tmp_path / "models", metadata=exported(batch="dynamic"))
    config = parsed(tmp_path / "models/a_network")
    assert (config.max_batch_size, list(config.input[0].dims)) == (1, [256, 256, 3])
    assert config.instance_group[0].kind == model_config_pb2.ModelInstanceGroup.KIND_GPU
    assert parsed(tmp_path / "models/a").parameters["network_batch"].string_value == "1"
    assert "--print-command" in caplog.text


def test_int8_is_refused_on_onnxruntimes_backend(exported, tmp_path):
    model, metadata = read_artifact(exported(target="cpu"))
    onnx.helper.set_model_props(model, {"detbake": replace(metadata, precision="int8").to_json()})
    onnx.save(model, int8 := tmp_path / "a.onnx")
    with pytest.raises(InputError, match="--backend python"):
        package_triton(int8, tmp_path / "models")
    assert not (tmp_path / "models").exists()
    package_triton(int8, tmp_path / "models", backend="python")


def test_the_static_form_is_packaged_with_the_same_detections(exported, shapes, tmp_path):
    package_triton(file := exported(nms="static"), tmp_path, name="a")
    feed = {"images": np.asarray(Image.open(shapes / "00.png"))[None]}
    packaged = (tmp_path / "a_network/1/model.onnx").read_bytes()
    expected, found = (cpu_session(model).run(None, feed) for model in (file.read_bytes(), packaged))
    assert expected[0].item() > 0
    assert packaged != file.read_bytes()
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_onnxruntimes_backend_is_kept_from_tf32(exported, tmp_path):
    package_triton(exported(), tmp_path, name="a")
    (cuda,) = parsed(tmp_path / "a_network").optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0"})


PADDING_ERRORS = """
import sys, numpy as np, onnxruntime as ort
feed = {"images": np.random.default_rng(0).integers(0, 256, (1, *map(int, sys.argv[3:]), 3), np.uint8)}
scores = lambda file, **options: ort.InferenceSession(file, **options).run(None, feed)[1]
print(*(abs(scores(file) - scores(sys.argv[1], disabled_optimizers=["Pad_Fusion"])).max() for file in sys.argv[1:3]))
"""


def test_zero_padding_survives_an_onnxruntime_with_default_options(upstream, exported, seeded_model, tmp_path):
    if not (old := upstream / "onnxruntime-1.23").is_dir():
        pytest.skip("needs the onnxruntime that `make test` installs")
    file = exported(seeded_model("v3u-tiny").path, size=seeded.SIZE, nms="none")
    package_triton(file, tmp_path, name="a")
    arguments = [file, tmp_path / "a_network/1/model.onnx", *map(str, read_artifact(file)[1].size)]
    environment = os.environ | {"PYTHONPATH": str(old)}
    printed = subprocess.check_output([sys.executable, "-c", PADDING_ERRORS, *arguments], env=environment)
    as_exported, as_packaged = map(float, printed.split())
    assert as_exported > 1e-3 > 1e-6 > as_packaged


@pytest.mark.slow
def test_only_its_own_models_are_replaced(exported, tmp_path):
    (tmp_path / "theirs").mkdir()
    for _ in range(2):
        package_triton(exported(), tmp_path, name="ours")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ours", "ours_network", "serve.py", "theirs"]
    for name, message in (("theirs", "is not detbake's"), ("../up", "may hold only")):
        with pytest.raises(InputError, match=message):
            package_triton(exported(), tmp_path, name=name)
