import os
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detbake import DetbakeError, InputError
from detbake.core import output_kinds
from detbake.core.outputs import check_outputs, replacing, write_together

KIND = output_kinds.starting_with("a test's output", b"ours")
KINDS = {name: kind for name, kind in vars(output_kinds).items() if isinstance(kind, output_kinds.OutputKind)}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@seeded
@given(
    earlier=st.none() | st.just(b"") | st.binary() | st.binary().map(b"ours".__add__),
    mode=st.sampled_from([0o600, 0o640, 0o664, 0o755]),
    route=st.sampled_from(["plain", "symlink", "linked folder", "dots"]),
    input_name=st.sampled_from([None, "same", "symlink", "hard link"]),
    overwrite=st.booleans(),
)
def test_only_an_earlier_output_is_replaced_unasked_and_an_input_never(earlier, mode, route, input_name, overwrite):
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "folder")).mkdir()
        file, inputs = folder / "猫 a", [None, folder / "absent"]
        Path(scratch, "symlink").symlink_to(file)
        Path(scratch, "linked").symlink_to(folder)
        routes = {"plain": file, "symlink": Path(scratch, "symlink"), "dots": folder / "../folder" / file.name}
        output = routes.get(route, Path(scratch, "linked", file.name))
        is_input = earlier is not None and input_name is not None
        if earlier is not None:
            file.write_bytes(earlier)
            file.chmod(mode)
            os.link(file, Path(scratch, "hard link"))
        if is_input:
            inputs.append(file if input_name == "same" else Path(scratch, input_name))

        is_allowed = not is_input and (overwrite or not earlier or earlier.startswith(b"ours"))
        if is_allowed:
            check_outputs([(None, KIND), (output, KIND)], inputs, overwrite)
            write_together({output: b"ours, new"})
        else:
            with pytest.raises(InputError, match="an input" if is_input else "--overwrite"):
                check_outputs([(output, KIND)], inputs, overwrite)

        assert [path.read_bytes() for path in folder.iterdir()] == [b"ours, new" if is_allowed else earlier]
        assert earlier is None or stat.S_IMODE(file.stat().st_mode) == mode
        assert Path(scratch, "symlink").is_symlink()


JSON = st.recursive(
    st.none() | st.integers() | st.text(), lambda inner: st.dictionaries(st.text(), inner), max_leaves=4
)


@seeded
@given(st.binary(min_size=3) | JSON.map(lambda value: repr(value).replace("'", '"').encode()))
def test_no_kind_claims_an_arbitrary_file(contents):
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "a")).write_bytes(contents)
        assert [name for name, kind in KINDS.items() if kind.recognises(path)] == []


@pytest.mark.parametrize(
    "contents",
    [
        b"[" * 100_000,
        b'{"map": ' + b"1" * 5000 + b"}",
        b'[{"image_id": 1, "category_id": 1, "bbox": [1.0, 2.0, 3.0, 4.0], "score": 0.236}]',
    ],
    ids=["deep", "long number", "another tool's results"],
)
def test_no_kind_claims_or_trips_over_odd_json(contents, tmp_path):
    (tmp_path / "a").write_bytes(contents)
    assert not any(kind.recognises(tmp_path / "a") for kind in KINDS.values())


def test_stored_artifacts_are_recognised():
    folder = Path(__file__).parents[1] / "artifacts"
    for name, expected in (("version1.onnx", ["ONNX"]), ("version1.engine.json", ["ENGINE_METADATA"])):
        assert [key for key, kind in KINDS.items() if kind.recognises(folder / name)] == expected


def test_outputs_that_cannot_be(tmp_path):
    (tmp_path / "link").symlink_to("a")
    (tmp_path / "file").touch()
    for names, message in (
        (["a", "link"], "both named"),
        (["."], "is a folder"),
        (["file/a"], "not a writable folder"),
        (["a" * 300], "too long"),
    ):
        with pytest.raises(InputError, match=message):
            check_outputs([(tmp_path / name, KIND) for name in names], [], overwrite=True)


def test_a_private_file_is_private_while_it_is_replaced(tmp_path):
    (tmp_path / "a").touch(0o600)
    with replacing(tmp_path / "a") as scratch:
        assert stat.S_IMODE(scratch.stat().st_mode) == 0o600


def test_a_descriptor_and_a_pipe_are_written_in_place(tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    os.mkfifo(pipe := tmp_path / "pipe")
    with log.open("a") as file, os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        (link := tmp_path / "stdout").symlink_to(f"/dev/fd/{file.fileno()}")
        check_outputs([(link, KIND), (pipe, KIND)], [], overwrite=False)
        write_together({link: b"one\n"})
        for path in (link, pipe):
            with replacing(path) as scratch:
                scratch.write_text("two\n")
        assert (log.read_text(), reader.read(), pipe.is_fifo()) == ("earlier\none\ntwo\n", b"two\n", True)


def test_a_full_disk_is_named():
    with pytest.raises(DetbakeError, match="cannot write /dev/full: No space left"):
        write_together({Path("/dev/full"): b"a"})


def test_sigterm_leaves_no_partial_file(tmp_path):
    script = """
import pathlib, signal
from detbake.core.outputs import writing
with writing(pathlib.Path("a")):
    signal.raise_signal(signal.SIGTERM)
"""
    (tmp_path / "a").write_text("old")
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode == 128 + signal.SIGTERM
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
