"""`package_triton`: a model repository that holds all that the server needs of detbake."""

import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Literal

from detbake.core.errors import DetbakeError, InputError
from detbake.core.files import PathLike, read_input, require_writable
from detbake.core.spec import require_choice, require_count
from detbake.deploy.engine_files import is_engine, read_metadata
from detbake.deploy.runner import input_size
from detbake.serving.triton_config import LABELS, Backend, network_config, pipeline_config

BackendChoice = Literal["auto", "python"]
LAUNCHER = "serve.py"
_PACKAGE = Path(__file__).parents[1]
_CARRIED = ("core", "images", "plugins", "deploy", "serving")
_MARK = "written-by-detbake"
_MODEL_PY = """import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from detbake.serving.triton_models import {} as TritonPythonModel
"""


def package_triton(
    artifact: PathLike,
    folder: PathLike,
    *,
    name: str | None = None,
    backend: BackendChoice = "auto",
    instances: int = 2,
    metadata: PathLike | None = None,
) -> str:
    """Write the models NAME and NAME_network into `folder`, beside any others, and return NAME.

    The options are those of `detbake package`.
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
    _check_folder(folder, (name, network), artifact)

    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Triton would take a scratch folder in the repository for a model, unless its name starts with a dot.
        with tempfile.TemporaryDirectory(prefix=".detbake-", dir=folder) as scratch:
            new = Path(scratch)
            _write_model(new / name, pipeline_config(name, network, described, instances), "Pipeline")
            _write_model(new / network, network_config(network, described, runtime), "Network" * (runtime == "python"))
            (new / network / "1" / ("model.plan" if is_engine(artifact) else "model.onnx")).write_bytes(
                read_input(artifact)
            )
            labels = "".join(f"{' '.join(label.split())}\n" for label in described.class_names)
            (new / network / LABELS).write_text(labels, "utf-8")
            shutil.copyfile(Path(__file__).with_name("triton_launcher.py"), new / LAUNCHER)
            for entry in (network, name, LAUNCHER):
                if (folder / entry).exists():
                    (folder / entry).rename(new / f"{entry}.old")
                (new / entry).rename(folder / entry)
    except OSError as error:
        raise DetbakeError(f"cannot write {folder}: {error.strerror or error}") from error
    return name


def _check_folder(folder: Path, models: tuple[str, ...], artifact: Path) -> None:
    launcher = folder / LAUNCHER
    require_writable(launcher, artifact)
    if launcher.exists() and _MARK.encode() not in read_input(launcher):
        raise InputError(f"{launcher} is not detbake's, and would be replaced; choose another folder")
    for model in (folder / name for name in models):
        if model.exists() and (not (model / _MARK).exists() or model.resolve() in artifact.resolve().parents):
            raise InputError(
                f"{model} is not detbake's or holds the input, and would be replaced; choose another --name"
            )


def _write_model(folder: Path, config: str, python_class: str) -> None:
    (version := folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(config)
    (folder / _MARK).write_text("`detbake package` replaces this folder whole.\n")
    if python_class:
        (version / "model.py").write_text(_MODEL_PY.format(python_class))
        for package in _CARRIED:
            shutil.copytree(
                _PACKAGE / package, version / "detbake" / package, ignore=shutil.ignore_patterns("__pycache__")
            )
        shutil.copyfile(_PACKAGE / "__init__.py", version / "detbake/__init__.py")
