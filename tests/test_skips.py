"""Which tests may skip under --no-skips, which is how CI runs them."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest

def test_with_data(data): pass

@pytest.mark.gpu
def test_with_a_gpu(): pytest.skip("needs a GPU")

def test_with_a_tool(): pytest.skip("needs a tool")

def test_with_an_empty_data_folder(monkeypatch, tmp_path):
    from tests.conftest import data
    monkeypatch.setenv("DETBAKE_TEST_DATA", str(tmp_path))
    data.__wrapped__()
"""


def test_only_a_missing_gpu_or_unset_data_may_skip(tmp_path):
    (tmp_path / "test_them.py").write_text(TESTS)
    environment = os.environ | {"DETBAKE_TEST_DATA": "", "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--no-skips", "-v", "--basetemp=tmp"]
    printed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    for outcome in ("data SKIPPED", "a_gpu SKIPPED", "a_tool FAILED", "an_empty_data_folder FAILED"):
        assert f"test_with_{outcome}" in printed, printed
