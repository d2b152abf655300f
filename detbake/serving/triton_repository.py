"""`package_triton`: a model repository that holds all that the server needs of detbake."""

import logging
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Literal

from detbake.core import output_kinds
from detbake.core.errors import InputError
from detbake.core.files import PathLike, read_input
from detbake.core.output_kinds import OutputKind
from detbake.core.outputs import check_outputs, copy_permissions, write_errors
from detbake.core.settings import require_choice, require_count
from detbake.core.signals import exiting_on_sigterm
from detbake.deploy.artifact_files import is_engine, read_metadata
from detbake.deploy.runner import input_size
from detbake.serving.triton_config import LABELS, Backend, network_config, network_file, pipeline_config

log = logging.getLogger(__name__)

BackendChoice = Literal["auto", "python"]
LAUNCHER = "serve.py"
_PACKAGE = Path(__file__).parents[1]
_CARRIED = ("core", "images", "graph", "plugins", "deploy", "serving")
_MARK = "written-by-detbake"
_MODEL_PY = """import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from detbake.serving.triton_models import {} as TritonPythonModel
"""
_CODE = "1/detbake"


def _is_configured(plan: Path) -> bool:
    """A plan holds no mark, but an earlier package of an engine wrote a config for TensorRT above it."""
    config = plan.parents[1] / "config.pbtxt"
    return config.is_file() and b'"tensorrt' in read_input(config)


_LAUNCHER = OutputKind("a launcher", lambda path: _MARK.encode() in read_input(path))
_IN_MARKED_FOLDER = OutputKind("part of a model", lambda path: path.with_name(_MARK).exists())
_MODEL_FILES = {
    _MARK: _IN_MARKED_FOLDER,
    "1/model.onnx": output_kinds.ONNX,
    "1/model.plan": OutputKind("an engine", _is_configured),
    "1/model.py": OutputKind("a Python model", lambda path: b"detbake.serving.triton_models" in read_input(path)),
    "config.pbtxt": _IN_MARKED_FOLDER,
}
"""The files that `package` may write in a model's folder, apart from the labels and `_CODE`."""


def package_triton(
    artifact: PathLike,
    folder: PathLike,
    *,
    name: str | None = None,
    backend: BackendChoice = "auto",
    instances: int = 2,
    metadata: PathLike | None = None,
    overwrite: bool = False,
) -> str:
    """Write the models NAME and NAME_network into `folder`, beside any others, and return NAME.

    The options are those of `detbake package`. What the user has added to an earlier package stays.
    """
    artifact, folder = Path(artifact), Path(folder)
    require_choice("backend", backend, BackendChoice)
    require_count("instances", instances, 64)
    name = re.sub(r"[^\w.-]+", "_", artifact.stem, flags=re.ASCII).strip("._") or "detector" if name is None else name
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise InputError(f"a model's name may hold only ASCII letters, digits, '_', '.' and '-'; got {name!r}")
    runtime: Backend = "tensorrt" if is_engine(artifact) else "python" if backend == "python" else "onnxruntime"
    described = read_metadata(artifact, metadata)
    if is_engine(artifact) and backend == "python":
        raise InputError("--backend python runs an ONNX file; leave it out for an engine")
    if described.engine and "RTX" in described.engine.tensorrt:
        raise InputError(
            f"{artifact} is TensorRT-RTX's, which Triton cannot load; package its ONNX file, or a TensorRT engine"
        )
    described, network = replace(described, size=input_size(described, None)), f"{name}_network"
    if described.minimal_padding:  # each image has a size of its own, so none can share a batch
        described = replace(described, batch=1)
    model_file = "model.plan" if is_engine(artifact) else "model.onnx"
    for model in (folder / name, folder / network):
        if model.exists() and not (model / _MARK).exists() and not overwrite:
            raise InputError(f"{model} is not detbake's; choose another --name, or write into it with --overwrite")
    check_outputs([(folder / LAUNCHER, _LAUNCHER)], [artifact], overwrite)
    network_bytes = network_file(artifact, described, runtime)

    with write_errors(folder), exiting_on_sigterm():
        folder.mkdir(parents=True, exist_ok=True)
        # Triton would take a scratch folder in the repository for a model, unless its name starts with a dot.
        with tempfile.TemporaryDirectory(prefix=".detbake-", dir=folder) as scratch:
            new = Path(scratch)
            _write_model(new / name, pipeline_config(name, network, described, instances, runtime), "Pipeline")
            _write_model(new / network, network_config(network, described, runtime), "Network" * (runtime == "python"))
            (new / network / "1" / model_file).write_bytes(network_bytes)
            labels = "".join(f"{' '.join(label.split())}\n" for label in described.class_names)
            (new / network / LABELS).write_text(labels, "utf-8")
            shutil.copyfile(Path(__file__).with_name("triton_launcher.py"), new / LAUNCHER)
            inputs = [artifact, Path(metadata) if metadata else None]
            for entry in _entries_to_replace(new, folder, (network, name), inputs, overwrite):
                _replace(new / entry, folder / entry)
    for model in (folder / name, folder / network):
        if later := [path for path in model.iterdir() if path.name.isdecimal() and int(path.name) > 1]:
            log.warning("%s was kept. Triton serves the highest version, and the new one is version 1", later[0])
    return name


def _entries_to_replace(
    new: Path, folder: Path, models: tuple[str, ...], inputs: list[Path | None], overwrite: bool
) -> list[Path]:
    """Relative to the repository: all that is in `new`, and what an earlier package wrote that this one has not."""
    outputs: list[tuple[Path, OutputKind]] = []
    entries = [Path(LAUNCHER)]
    for model in models:
        if not (folder / model).exists():
            entries.append(Path(model))
            continue
        files = _MODEL_FILES | ({LABELS: _IN_MARKED_FOLDER} if (new / model / LABELS).exists() else {})
        for entry, kind in ((Path(model, file), kind) for file, kind in files.items()):
            if (new / entry).exists() or ((folder / entry).is_file() and kind.recognises(folder / entry)):
                outputs.append((folder / entry, kind))
                entries.append(entry)
        if (new / model / _CODE).exists() or (folder / model / _CODE / "serving/triton_models.py").exists():
            entries.append(Path(model, _CODE))
    check_outputs(outputs, inputs, overwrite)
    return entries


def _replace(new: Path, old: Path) -> None:
    """Move `old` into the scratch folder, and `new`, if there is one, into its place."""
    if old.exists():
        if new.exists():
            copy_permissions(old, new)
        if old.is_dir() or not new.exists():
            old.rename(new.with_name(f"{new.name}.old"))
    if new.exists():
        old.parent.mkdir(parents=True, exist_ok=True)
        new.replace(old)


def _write_model(folder: Path, config: str, python_class: str) -> None:
    (version := folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(config)
    (folder / _MARK).write_text("`detbake package` replaces the files that it wrote here, and keeps any others.\n")
    if python_class:
        (version / "model.py").write_text(_MODEL_PY.format(python_class))
        for package in _CARRIED:
            shutil.copytree(
                _PACKAGE / package, version / "detbake" / package, ignore=shutil.ignore_patterns("__pycache__")
            )
        shutil.copyfile(_PACKAGE / "__init__.py", version / "detbake/__init__.py")
