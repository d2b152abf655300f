"""Each run starts a local Ray of its own."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

from detbake import Detector, InputError
from detbake.serving.ledger import JsonLines, Parquet
from tests.support.commands import run
from tests.support.compare import assert_same, columns
from tests.support.kinds import model_of_every_kind

COUNT = 640


@pytest.fixture
def images(shapes, tmp_path, request):
    (folder := tmp_path / "many images").mkdir()
    for number in range(getattr(request, "param", COUNT)):
        (folder / f"{number:03} 猫.png").symlink_to(shapes / f"{number % 24:02}.png")
    return folder


@pytest.fixture
def start():
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:
        yield lambda *arguments: subprocess.Popen(
            [sys.executable, "-m", "detbake", "predict", *map(str, arguments)],
            env=os.environ | {"RAY_TMPDIR": scratch},
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
        )


def wait_for_results(process, path):
    while not (path.exists() and path.stat().st_size):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


def assert_each_once(records, sources, artifact, shapes):
    assert [record["source"] for record in records] == sources
    expected = list(Detector(artifact).stream(sorted(shapes.iterdir())))
    for number, record in enumerate(records):
        assert_same(columns(expected[number % 24]), [record[key] for key in ("boxes", "scores", "class_ids")])


def assert_stays_on_this_machine(processes):
    listening = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            assert not any(word.endswith("dashboard.py") for word in process.cmdline())
            listening += [link.laddr.ip for link in process.net_connections() if link.status == "LISTEN"]
    assert listening
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening), listening


@pytest.mark.slow
def test_a_killed_worker_an_interruption_and_a_rerun_leave_every_image_once(start, exported, images, shapes, tmp_path):
    sources, lines, artifact = sorted(map(str, images.iterdir())), tmp_path / "found.jsonl", exported(size=384)
    (images / "100 bad.jpg").write_bytes(b"no image")
    with start(artifact, "--ray", images, "--jsonl", lines) as process:
        wait_for_results(process, lines)
        process.send_signal(signal.SIGINT)
        process.stderr.read()
    first = lines.read_bytes()
    assert 0 < first.count(b"\n") < COUNT
    lines.write_bytes(first + b'{"source": "cut sho')

    with start(artifact, images, "--jsonl", lines, "--ray") as process:
        while process.poll() is None and lines.stat().st_size < len(first) + 1000:
            time.sleep(0.02)
        family = psutil.Process(process.pid).children(recursive=True)
        assert_stays_on_this_machine(family)
        next(member for member in family if "ray::MapWorker" in " ".join(member.cmdline())).kill()
        assert lines.read_bytes().count(b"\n") < COUNT
        log = process.stderr.read()
    assert (process.returncode, f"1 of {COUNT + 1} images could not be read" in log) == (2, True), log
    assert f"{first.count(10)} of {COUNT + 1} images are done already" in log
    assert "100 bad.jpg" in (tmp_path / "found.jsonl.unreadable.txt").read_text()
    assert_each_once(list(map(json.loads, lines.read_text().splitlines())), sources, artifact, shapes)

    done = run("predict", exported("fcos"), images, "--jsonl", lines, "--ray")
    assert (done.exit_code, "another model" in done.stderr) == (2, True)


@pytest.mark.parametrize("images", [100], indirect=True)
def test_addresses_in_and_parquet_out(start, exported, images, shapes, tmp_path):
    arguments = (
        exported(target="cpu", max_det=2),
        images.as_uri(),
        "--ray",
        "local",
        "--parquet",
        (tmp_path / "out").as_uri(),
    )
    with start(*arguments) as process:
        assert (log := process.stderr.read()) and process.wait() == 0, log
    assert log.count("larger --max-det") == 1
    assert any(pq.read_table(tmp_path / "out")["truncated"].to_pylist())
    assert run("predict", *arguments).exit_code == 0  # nothing is left, so no Ray starts
    sources = [path.as_uri() for path in sorted(images.iterdir())]
    assert_each_once(pq.read_table(tmp_path / "out").to_pylist(), sources, arguments[0], shapes)


@pytest.mark.slow
@pytest.mark.parametrize("images", [3], indirect=True)
def test_parquet_holds_every_field(start, exported, images, tmp_path):
    artifact = exported(model_of_every_kind(), conf=0.55)
    with start(artifact, images, "--ray", "--parquet", tmp_path / "out") as process:
        assert (log := process.stderr.read()) and process.wait() == 0, log
    expected = Detector(artifact).stream(sorted(images.iterdir()))
    for row, found in zip(pq.read_table(tmp_path / "out").to_pylist(), expected, strict=True):
        assert row["masks"] == found.to_dict()["masks"] != []
        for name in ("keypoints", "rotated_boxes", "ripeness"):
            np.testing.assert_allclose(row[name], found.fields[name], atol=0.01)


def test_an_output_that_is_not_from_a_run_is_left_alone(tmp_path):
    (tmp_path / "mine.jsonl").write_text("mine")
    for ledger in (JsonLines(tmp_path / "mine.jsonl"), Parquet(str(tmp_path))):
        with pytest.raises(InputError, match="not from an earlier --ray run"):
            ledger.resume({})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_password_in_an_address_is_refused_and_not_shown(exported, tmp_path):
    done = run("predict", exported(), "file://me:hunter2@/photos", "--ray", "--jsonl", tmp_path / "a.jsonl")
    assert (done.exit_code, "may not hold a password" in done.stderr, "hunter2" in done.stderr) == (2, True, False)


RECORD = {"source": "a", "width": 1, "height": 1, "boxes": [], "scores": [], "class_ids": [], "class_names": []}
SETTINGS = {"sha256": "0", "conf": None, "size": None}


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.run.json", "a.jsonl.unreadable.txt"])
def test_every_file_of_a_run_follows_the_rule_for_outputs(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        JsonLines(tmp_path / "a.jsonl").check([])
    with pytest.raises(InputError, match="would overwrite an input"):
        JsonLines(tmp_path / "a.jsonl", overwrite=True).check([tmp_path / name])


def test_overwrite_starts_afresh_and_keeps_the_users_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for kind, place in ((JsonLines, tmp_path / "a.jsonl"), (Parquet, str(tmp_path))):
        ledger = kind(place, overwrite=True)
        assert ledger.resume(SETTINGS) == set()
        ledger.add([RECORD])
        ledger.flush()
        assert kind(place).resume(SETTINGS) == {"a"}
        assert ledger.resume(SETTINGS | {"conf": 0.5}) == kind(place).resume(SETTINGS | {"conf": 0.5}) == set()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_parquet_says_which_images_were_full(tmp_path):
    ledger = Parquet(str(tmp_path))
    ledger.add([RECORD, RECORD | {"truncated": True}])
    ledger.flush()
    assert pq.read_table(tmp_path)["truncated"].to_pylist() == [False, True]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.run.json"])
@pytest.mark.parametrize("value", ["1" * 5000, "[" * 100_000], ids=["long number", "deep"])
def test_json_that_python_refuses_is_named(name, value, tmp_path):
    ledger = JsonLines(tmp_path / "a.jsonl")
    ledger.resume(SETTINGS)
    ledger.add([RECORD])
    (tmp_path / name).write_text(f'{{"source": {value}}}\n')
    with pytest.raises(InputError, match=name):
        ledger.resume(SETTINGS)
