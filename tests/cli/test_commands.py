import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from detbake.demo import CHECKPOINTS
from tests.support.commands import run, run_fresh

CHECKPOINT = CHECKPOINTS["retinanet"]


@pytest.mark.slow
def test_the_demo(tmp_path, rtx):
    done = run_fresh("demo", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    for family, checkpoint in CHECKPOINTS.items():
        folder = tmp_path / "demo-output"
        assert checkpoint.stat().st_size < 2**20
        assert (folder / f"{family}.engine").exists()
        assert all(json.loads(line)["boxes"] for line in (folder / f"{family}.jsonl").read_text().splitlines())
        drawn, plain = (np.asarray(Image.open(folder / kind / "shapes0.jpg"), int) for kind in (family, "pictures"))
        assert (np.abs(drawn - plain) > 60).mean() > 0.003


def test_help_imports_nothing_heavy():
    code = "import sys, detbake.cli; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "typer" in loaded
    assert not loaded & {"numpy", "torch", "onnx", "onnxruntime", "cv2"}


def test_export_options_reach_the_file(tmp_path):
    (tmp_path / "names.txt").write_text("a\nb\nc\n")
    options = "--size 128x192 --batch dynamic --conf 0.4 --iou 0.3 --max-det 9 --best-class --agnostic --nms static"
    options += " --precision fp16 --input float"
    assert (
        run(
            "export", CHECKPOINT, "-o", tmp_path / "new/a.onnx", *options.split(), "--names", tmp_path / "names.txt"
        ).exit_code
        == 0
    )
    summary = run("inspect", tmp_path / "new/a.onnx").stdout
    for text in (
        "float [batch, 3, 128, 192]",
        "static; conf 0.4, IoU 0.3 across classes, best class, at most 9",
        "fp16",
        "a, b, c",
    ):
        assert text in summary


def test_export_to_an_engine(tmp_path, rtx):
    assert run("export", CHECKPOINT, "-o", tmp_path / "a.engine").exit_code == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.engine", "a.engine.json", "a.onnx"]
    assert "TensorRT-RTX" in run("inspect", tmp_path / "a.engine").stdout
    (tmp_path / "a.engine.json").unlink()
    assert "--metadata" in run("inspect", tmp_path / "a.engine").stderr
    assert "circle" in run("inspect", tmp_path / "a.engine", "--metadata", tmp_path / "a.onnx").stdout


def test_export_to_an_engine_spares_another_tools_onnx_file(tmp_path, rtx):
    (tmp_path / "a.onnx").write_bytes(b"theirs")
    assert run("export", CHECKPOINT, "-o", tmp_path / "a.engine").exit_code == 2
    assert (tmp_path / "a.onnx").read_bytes() == b"theirs"


def test_inspecting_a_checkpoint():
    assert "46x22 56x28" in run("inspect", CHECKPOINT).stdout
    assert "anchors     none" in run("inspect", CHECKPOINTS["fcos"]).stdout


def foreign_onnx(whole):
    model = onnx.load_from_string(whole)
    del model.metadata_props[:]
    return model.SerializeToString()


DAMAGE = {
    "missing": None,
    "empty": lambda whole: b"",
    "truncated": lambda whole: whole[: len(whole) // 2],
    "text": lambda whole: b"version https://git-lfs.github.com/spec/v1\n",
    "scrambled": lambda whole: whole[:70] + bytes(300) + whole[370:],
}


@pytest.mark.parametrize(
    ("command", "damage"),
    [
        *((command, damage) for command in ("export", "build", "predict") for damage in DAMAGE),
        ("build", "foreign"),
        ("predict", "foreign"),
    ],
)
def test_a_bad_file_gets_one_message_and_spares_the_output(command, damage, exported, shapes, tmp_path):
    good = CHECKPOINT if command == "export" else exported()
    bad = tmp_path / f"bad{good.suffix}"
    if spoil := (DAMAGE | {"foreign": foreign_onnx})[damage]:
        bad.write_bytes(spoil(good.read_bytes()))
    output = tmp_path / {"export": "out.onnx", "build": "out.engine", "predict": "out.jsonl"}[command]
    output.write_text("precious")
    result = run(command, bad, "--overwrite", *([shapes, "--jsonl"] if command == "predict" else ["-o"]), output)
    assert (result.exit_code, result.stdout, output.read_text()) == (2, "", "precious")
    assert len(result.stderr.splitlines()) == 1
    assert bad.name in result.stderr


def test_errors_in_a_real_process(tmp_path):
    done = run_fresh("export", CHECKPOINT, "-o", tmp_path / "a.onnx", "--size", "250")
    assert (done.returncode, done.stderr) == (
        2,
        "error: size 250 is not a multiple of the model's stride, 32; use 256x256\n",
    )
    assert "Traceback" in run_fresh("--debug", "inspect", tmp_path / "absent.onnx").stderr


def test_no_output_replaces_an_input(exported, shapes, tmp_path):
    model, image = shutil.copy(exported(), tmp_path), shutil.copy(shapes / "00.png", tmp_path)
    for arguments in (
        ["export", model, "-o", model],
        ["build", model, "-o", model],
        ["predict", model, image, "--jsonl", image],
        ["predict", model, image, "--jsonl", model],
        ["predict", model, image, "--save", tmp_path],
    ):
        result = run(*arguments)
        assert result.exit_code == 2
        assert "overwrite" in result.stderr


def test_predicting_a_folder_with_a_bad_file_and_equal_names(exported, shapes, tmp_path):
    for name, source in (("in/a/猫.png", "00.png"), ("in/b/猫.png", "01.png")):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(shapes / source, tmp_path / name)
    (tmp_path / "in/a/bad.jpg").write_text("not an image")
    result = run(
        "predict", exported(), tmp_path / "in", "--jsonl", tmp_path / "found.jsonl", "--save", tmp_path / "out"
    )
    assert result.exit_code == 2
    assert "bad.jpg" in result.stderr
    assert "Running on onnxruntime" in result.stderr
    records = [json.loads(line) for line in (tmp_path / "found.jsonl").read_text("utf-8").splitlines()]
    assert [(record["width"], record["height"]) for record in records] == [(256, 256), (400, 300)]
    assert list(records[0]) == ["source", "width", "height", "boxes", "scores", "class_ids", "class_names"]
    assert records[1]["scores"] == sorted(records[1]["scores"], reverse=True) != []
    assert [Image.open(tmp_path / f"out/{folder}/猫.png").size for folder in "ab"] == [(256, 256), (400, 300)]


def test_json_lines_on_standard_output(exported, shapes):
    assert (
        len([json.loads(line) for line in run("predict", exported(), shapes, "--jsonl", "-").stdout.splitlines()]) == 24
    )


def test_onnxruntime_reports_nothing(exported, shapes, tmp_path):
    """Before it sends anything, it stores an id for the device in the user's cache."""
    assert run_fresh("predict", exported(), shapes / "00.png", env={"HOME": str(tmp_path)}).returncode == 0
    assert not list(tmp_path.iterdir())
