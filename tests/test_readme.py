"""The README's commands and code, run as written."""

import re
import shlex
import shutil
from pathlib import Path

from detbake.demo import CHECKPOINTS
from tests.support.commands import run

README = (Path(__file__).parents[1] / "README.md").read_text()


def test_the_quick_start(rtx, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(CHECKPOINTS["fcos"], "best.pt")
    shutil.copy(shapes / "01.png", "street.jpg")
    shutil.copytree(shapes, "photos")
    for line in re.findall(r"^detbake ((?:export|validate|predict|build) .*)", README, re.MULTILINE):
        assert run(*shlex.split(line)).exit_code == 0, line
    assert all(Path(name).exists() for name in ("best.engine", "report.html", "found.jsonl", "out/01.png"))
    exec(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1], {})
    assert re.search("circle|square|triangle", capsys.readouterr().out)
