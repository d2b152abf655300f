"""docs/install.md's commands, in a new environment."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_prediction_without_torch(exported, shapes, tmp_path):
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "detbake", tmp_path / "detbake")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    commands = re.findall(r"^pip (install .*)", (ROOT / "docs/install.md").read_text(), re.MULTILINE)
    for command in commands:
        subprocess.run([tmp_path / "env/bin/pip", "--quiet", *shlex.split(command)], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("env/lib/*/site-packages/detbake/py.typed"))) == 1
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))

    def detbake(*arguments):
        return subprocess.run([tmp_path / "env/bin/detbake", *arguments], cwd=shapes, capture_output=True, text=True)

    for file in (exported(), exported(target="cpu", precision="int8", calib=shapes)):
        done = detbake("predict", file, "01.png", "--jsonl", "-")
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["scores"]
    done = detbake("export", "a.pt", "-o", tmp_path / "a.onnx")
    assert (done.returncode, "light install leaves out" in done.stderr) == (1, True)
