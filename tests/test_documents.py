"""The manual's commands and code, run as written, and its options and links."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

from detbake import build_engine
from detbake.cli import app
from detbake.demo import CHECKPOINTS
from tests.support.commands import run
from tests.support.matrix import slow_except
from tests.support.videos import write_video

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
COMMANDS = typer.main.get_command(app).commands
# These need a server, a camera, a Ray or a DETR, which their own tests set up for themselves.
ELSEWHERE = re.compile("://|camera:|--ray|rtdetr-l")


def commands_in(text):
    return re.findall(r"^ *detbake ((?:{})\b.*)".format("|".join(COMMANDS)), text, re.MULTILINE)


@pytest.fixture
def users_folder(rtx, exported, shapes, labelled_shapes, monkeypatch):
    """The files that the examples name."""
    monkeypatch.chdir(labelled_shapes()["yolo"].parent)
    shutil.copy(CHECKPOINTS["retinanet"], "best.pt")
    shutil.copy(exported(), "best.onnx")
    shutil.copy(shapes / "01.png", "street.jpg")
    shutil.copytree(shapes, "photos")
    Path("coco.txt").write_text("".join(f"class {number}\n" for number in range(80)))
    write_video("drive.mp4", range(0, 240, 40))


WITH_COMMANDS = [path for path, text in PAGES.items() if commands_in(text)]


@pytest.mark.parametrize("page", slow_except([ROOT / "README.md"], WITH_COMMANDS), ids=lambda path: path.stem)
def test_a_page_s_commands_run(page, users_folder, request):
    for name in set(re.findall(r"\byolo[\w-]*\.(?:onnx|pth?)\b", "\n".join(commands_in(PAGES[page])))):
        if (published := request.getfixturevalue("data") / "weights" / name).exists():
            shutil.copy(published, ".")
    if page.stem == "validation":
        build_engine("best.onnx", "best.engine")
    for line in commands_in(PAGES[page]):
        name, *arguments = shlex.split(line)
        if ELSEWHERE.search(line):
            given = COMMANDS[name].make_context(name, arguments).params
            assert given["checkpoint" if name == "export" else "sources"]
        else:
            done = run(name, *arguments)
            assert done.exit_code == 0, f"{line}\n{done.output}"
    if page.stem == "README":
        assert all(Path(name).exists() for name in ("best.engine", "report.html", "found.jsonl", "out/01.png"))


@pytest.mark.parametrize("page", ["README.md", "docs/video.md"])
def test_a_page_s_python_finds_shapes(page, users_folder, capsys):
    exec(re.search(r"```python\n(.*?)```", PAGES[ROOT / page], re.DOTALL)[1], {})
    assert re.search("circle|square|triangle", capsys.readouterr().out)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_and_the_manual_agree_with_the_options(name):
    command = COMMANDS[name]
    examples = commands_in(command.help)
    assert examples
    for line in examples:
        other, *arguments = shlex.split(line)
        COMMANDS[other].make_context(other, arguments)
    section = PAGES[ROOT / "docs/commands.md"].split(f"\n## {name}\n")[1].split("\n## ")[0]
    options = [option.opts for option in command.params if option.param_type_name == "option"]
    assert [names for names in options if not set(names) & set(re.findall(r"--?[\w-]+", section))] == []


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings], page
