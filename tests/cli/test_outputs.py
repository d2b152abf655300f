"""The rule for outputs, and what else users must hear, in the commands that run a detector."""

import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from detbake import InputError
from detbake.demo import CHECKPOINTS
from detbake.serving.triton_repository import package_triton
from tests.support.commands import run
from tests.support.videos import write_video


@pytest.fixture
def image(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copy(shapes / "01.png", "a.png")


@pytest.mark.parametrize(
    ("words", "output"),
    [
        ("predict a.png --jsonl out/b.jpg", "b.jpg"),
        *((f"predict a.{kind} --save out", f"a.{kind}") for kind in ("jpg", "png", "webp", "bmp", "tif")),
        ("predict a.mkv --save out", "a.mp4"),
        ("bench --images a.png --runs 1 --json out/b.jpg", "b.jpg"),
    ],
)
def test_its_own_output_is_replaced_and_another_file_only_if_asked(words, output, exported, image, tmp_path):
    (output := tmp_path / "out" / output).parent.mkdir()
    command, *arguments = words.split()
    if output.suffix == ".mp4":
        write_video("a.mkv", [0, 40])
        write_video(output, [0, 40])
    else:
        for path in (output, f"a{output.suffix}"):
            Image.open(image).copy().save(path)
    theirs = output.read_bytes()
    output.chmod(0o600)

    refused = run(command, exported(), *arguments)
    assert (refused.exit_code, refused.stdout, output.read_bytes()) == (2, "", theirs)
    assert output.name in refused.stderr and "--overwrite" in refused.stderr
    assert run(command, exported(), *arguments, "--overwrite").exit_code == 0
    assert run(command, exported(), *arguments).exit_code == 0
    assert output.read_bytes() != theirs
    assert (output.stat().st_mode & 0o777, list(output.parent.iterdir())) == (0o600, [output])


def test_overwrite_spares_an_input(exported, image):
    done = run("predict", exported(), image, "--save", ".", "--overwrite")
    assert (done.exit_code, "would overwrite an input" in done.stderr) == (2, True)


def test_saving_inside_the_source_folder_twice(exported, image, tmp_path):
    for _ in range(2):
        done = run("predict", exported(), ".", "--save", "out")
        assert (done.exit_code, done.stdout.count("\n")) == (0, 1)


def test_the_demo_spares_a_file_before_it_writes_any(tmp_path):
    (tmp_path / "fcos.jsonl").write_text("mine")
    assert run("demo", "-o", tmp_path).exit_code == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_package_keeps_what_the_user_added(exported, tmp_path):
    package_triton(exported(), tmp_path, name="a", backend="python")
    added = [tmp_path / name for name in ("a/notes.txt", "a_network/2/model.onnx", "a_network/1/warmup.bin")]
    for path in added:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (model := tmp_path / "a_network/1/model.onnx").chmod(0o600)
    done = run("package", exported("fcos"), "--triton", tmp_path, "--name", "a")
    assert (done.exit_code, "Triton serves the highest version" in done.stderr) == (0, True)
    assert [path.read_text() for path in added] == ["mine"] * 3
    assert (model.read_bytes(), model.stat().st_mode & 0o777) == (exported("fcos").read_bytes(), 0o600)
    assert sorted(path.name for path in model.parent.iterdir()) == ["model.onnx", "warmup.bin"]

    model.write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        package_triton(exported(), tmp_path, name="a")
    package_triton(exported(), tmp_path, name="a", overwrite=True)
    with pytest.raises(InputError, match="would overwrite an input"):
        package_triton(model, tmp_path, name="a", overwrite=True)
    assert model.read_bytes() == exported().read_bytes()


def test_standard_output_is_appended_to_or_said_to_be_full(exported, image, tmp_path):
    def predict(output, *options):
        command = [sys.executable, "-m", "detbake", "predict", exported(), image, *options]
        with output.open("a") as file:
            return subprocess.run(command, stdout=file, stderr=subprocess.PIPE, text=True, check=False)

    (log := tmp_path / "log").write_text("earlier\n")
    assert predict(log, "--jsonl", "/dev/stdout").returncode == 0
    assert log.read_text().startswith('earlier\n{"source": "a.png"')
    done = predict(tmp_path / "/dev/full")
    assert done.returncode == 1
    assert done.stderr.splitlines()[1:] == [
        "error: cannot write standard output or a temporary file: No space left on device"
    ]


def test_every_page_of_a_tiff_has_its_result(exported, image, shapes, tmp_path):
    files = [shapes / f"{number:02}.png" for number in range(3)]
    first, *rest = map(Image.open, files)
    first.save("pages.tif", save_all=True, append_images=rest)
    done = run("predict", exported(), "pages.tif", *files, "--jsonl", "-")
    records = list(map(json.loads, done.stdout.splitlines()))
    assert len(records) == 6
    for number, (page, twin) in enumerate(zip(records[:3], records[3:], strict=True)):
        assert twin["boxes"]
        assert page == twin | {"source": "pages.tif", "frame": number}
    assert run("predict", exported(), "pages.tif", "--save", "out").exit_code == 0
    assert [Image.open(f"out/pages.page{n}.tif").size for n in range(3)] == [Image.open(file).size for file in files]


def test_a_full_image_is_marked_and_the_remedy_given_once(exported, shapes):
    done = run("predict", exported(max_det=1), shapes, "--jsonl", "-")
    assert (done.exit_code, done.stderr.count("larger --max-det")) == (0, 1)
    assert done.stdout.count('"truncated": true') > 1
    done = run("predict", exported(), shapes / "00.png", "--jsonl", "-")
    assert "truncated" not in done.stdout + done.stderr


@pytest.mark.parametrize("command", ["predict", "bench"])
@pytest.mark.parametrize("name", ["best.pt", "best.onnx"])
def test_a_checkpoint_hears_the_export_command(command, name, image):
    shutil.copy(CHECKPOINTS["fcos"], name)
    done = run(command, name, *(["--images"] if command == "bench" else []), image)
    assert (done.exit_code, f"detbake export {name} -o " in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "words",
    [
        "MODEL admin:hunter2@127.0.0.1/live",
        "MODEL admin:hunter2@127.0.0.1:554/clip.mp4",
        "MODEL rtsp:/admin:hunter2@127.0.0.1/live",
        "MODEL camera:hunter2@127.0.0.1",
        "MODEL 127.0.0.1/live?token=hunter2",
        "MODEL a.png --jsonl rtsp://admin:hunter2@127.0.0.1/live",
        "admin:hunter2@127.0.0.1:8000/model a.png",
        "MODEL key:hunter2@bucket/images --ray --jsonl a.jsonl",
        "MODEL a.png --ray --parquet key:hunter2@bucket/found",
    ],
)
def test_a_mistyped_address_keeps_its_password(words, exported, image, tmp_path):
    done = run("predict", *(exported() if word == "MODEL" else word for word in words.split()))
    assert (done.exit_code, "password" in done.stderr, "hunter2" in done.stderr + done.stdout) == (2, True, False)
    assert [path.name for path in tmp_path.iterdir()] == [image]


def test_a_file_whose_name_looks_like_an_address_is_read(exported, image):
    assert run("predict", exported(), shutil.copy(image, "12:30@gate.png")).exit_code == 0
