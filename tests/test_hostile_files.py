"""Nothing is lost, nothing outside is read, and what is past a limit is refused at once."""

import os
import pickle
import random
import resource
import struct
import subprocess
import sys
import zlib
from contextlib import suppress

import onnx
import pytest
import torch

from detbake import Detector, InputError, build_engine
from detbake.core.metadata import Metadata
from detbake.demo import CHECKPOINTS
from detbake.deploy.artifact_files import read_engine
from detbake.graph.artifact import read_artifact
from detbake.labels.names import read_names
from detbake.labels.reading import read_dataset
from detbake.models.formats.pdparams import read_pdparams
from detbake.models.loading import load_checkpoint
from tests.support.commands import run_fresh


def test_an_artifact_cannot_read_another_file(rtx, exported, tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    model = onnx.load(exported())
    weights = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    (tmp_path / "private").write_bytes(weights.raw_data)
    onnx.external_data_helper.set_external_data(weights, "private")
    weights.ClearField("raw_data")
    (tmp_path / "models/a.onnx").write_bytes(model.SerializeToString())
    for use in (Detector, lambda path: build_engine(path, "a.engine")):
        with pytest.raises(InputError, match="keeps data in other files"):
            use("models/a.onnx")


def test_a_full_disk_leaves_the_old_export(tmp_path):
    (tmp_path / "a.onnx").write_text("the last good export")
    done = run_fresh(
        *("export", CHECKPOINTS["fcos"], "-o", tmp_path / "a.onnx", "--overwrite"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
    )
    assert (done.returncode, "cannot write" in done.stderr) == (1, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the last good export"]


@pytest.mark.parametrize("renames", [0, 1])
@pytest.mark.slow
def test_a_kill_during_a_build_never_pairs_an_engine_with_anothers_metadata(renames, rtx, exported, tmp_path):
    old = build_engine(exported(), engine := tmp_path / "a.engine")
    code = (
        "import os, pathlib, sys, detbake\n"
        f"steps = iter([pathlib.Path.replace] * {renames} + [lambda *_: os._exit(9)])\n"
        "pathlib.Path.replace = lambda *paths: next(steps)(*paths)\n"
        "detbake.build_engine(*sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", code, exported("fcos"), engine], check=False).returncode == 9
    if renames:
        with pytest.raises(InputError, match="is not the engine that"):
            read_engine(engine)
    else:
        assert read_engine(engine)[1] == old


def huge_png():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(bytes(9999))) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict MODEL huge.png", "1,073 megapixels"),
        pytest.param("export CHECKPOINT -o a.onnx --batch 100000", "from 1 to 1024", marks=pytest.mark.slow),
        pytest.param("export CHECKPOINT -o a.onnx --size 64000", "from 1 to 8192", marks=pytest.mark.slow),
        ("export CHECKPOINT -o a.onnx --names /dev/zero", "larger than"),
        pytest.param("export a.weights -o a.onnx --cfg /dev/zero", "larger than", marks=pytest.mark.slow),
        ("export a.weights -o a.onnx --cfg long.cfg", "more than 2000 sections"),
    ],
)
def test_a_refusal_takes_little_time_and_memory(arguments, message, exported, tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    (tmp_path / "huge.png").write_bytes(huge_png())
    (tmp_path / "long.cfg").write_text("[net]\n" + "[dropout]\n" * 100_000)
    known = {"MODEL": exported(), "CHECKPOINT": CHECKPOINTS["fcos"]}
    done = run_fresh(*(known.get(word, word) for word in arguments.split()), cwd=tmp_path, preexec_fn=cap)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_too_many_classes(tmp_path):
    state = torch.load(CHECKPOINTS["fcos"])["model"]
    for name in ("head.classification_head.cls_logits.weight", "head.classification_head.cls_logits.bias"):
        state[name] = state[name][:1].expand(40_000, *state[name].shape[1:])
    torch.save(state, tmp_path / "a.pt")
    with pytest.raises(InputError, match="classes must be a whole number from 1 to 32768"):
        load_checkpoint(tmp_path / "a.pt")


_PIECES = (
    b"",
    b"-",
    b"0",
    b"-1",
    b"9" * 12,
    b"1e999",
    b"null",
    b"[]",
    b"{}",
    b'""',
    b",",
    b"\n",
    b"=",
    b"\xff",
    b"<a>",
    b"&a",
    b"*a",
)


def mutated(contents, seed):
    generator, data = random.Random(seed), bytearray(contents)
    for _ in range(generator.randint(1, 3)):
        start = generator.randrange(len(data))
        data[start : start + generator.choice([0, 1, 1, 2, 5, 30])] = generator.choice(_PIECES)
    return bytes(data)


@pytest.mark.parametrize("kind", ["cfg", "pdparams", "names", "metadata", "coco", "data.yaml", "text labels", "voc"])
def test_a_mangled_file_is_read_or_refused_in_words(kind, recorded_model, labelled_shapes, exported, tmp_path):
    """Set DETBAKE_FUZZ for more than 60 mutations of each."""

    labels, own = labelled_shapes(), tmp_path / "file.yaml"
    if kind == "cfg":
        weights = recorded_model("yolov4-csp-like")
        own.write_bytes(weights.with_suffix(".cfg").read_bytes())
        file, read = own, lambda: load_checkpoint(weights, cfg=own)
    elif kind in ("coco", "data.yaml", "text labels", "voc"):
        source = labels[{"coco": "coco", "voc": "voc"}.get(kind, "yolo")]
        file = {"text labels": source.parent / "labels/val/01.txt", "voc": source / "01.xml"}.get(kind, source)
        read = lambda: read_dataset(source).categories_for(["circle", "square", "triangle"])  # noqa: E731
    else:
        contents, read = {
            "pdparams": (pickle.dumps({"a": torch.ones(2, 2).numpy()}, 2), lambda: read_pdparams(own)),
            "names": (b"names:\n  0: a\n  1: 'b c'\nnc: 2\n", lambda: read_names(own)),
            "metadata": (
                read_artifact(exported())[1].to_json().encode(),
                lambda: Metadata.from_json(own.read_bytes(), own),
            ),
        }[kind]
        (file := own).write_bytes(contents)
    read()
    clean, accepted, count = file.read_bytes(), 0, int(os.environ.get("DETBAKE_FUZZ", 60))
    for seed in range(count):
        file.write_bytes(mutated(clean, seed))
        with suppress(InputError):
            read()
            accepted += 1
    assert accepted < count
