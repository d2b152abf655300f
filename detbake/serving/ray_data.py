"""The same `Detector` in Ray Data's actors. Ray schedules and retries; this process alone writes the results."""

import hashlib
import importlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from unittest.mock import patch
from urllib.parse import quote

from pyarrow import fs

from detbake.core.errors import DetbakeError, InputError
from detbake.core.files import read_input
from detbake.core.progress import track
from detbake.core.resources import usable_cores
from detbake.deploy.artifact_files import is_engine, read_engine, sidecar_of
from detbake.deploy.batches import warn_of_truncation
from detbake.deploy.detector import Detector
from detbake.images.reading import Encoded
from detbake.images.sources import list_images, only_images
from detbake.serving.ledger import Ledger, locate

log = logging.getLogger(__name__)

LOCAL = "local"
_IMAGES_A_TASK = 32
_FETCHES = 8
_RETRIES = 4
"""An image that kills every worker must end the run, and not hold it for ever."""
_CHANGE_RESULTS = ("classes", "class_conf", "tile", "tile_size", "fast_decode")


@dataclass(frozen=True)
class _Model:
    """All that a worker needs, so that no file has to be shared but the images."""

    files: dict[str, bytes]
    """The artifact first."""
    options: dict[str, Any]


def predict_with_ray(
    artifact: Path,
    sources: Sequence[str],
    ledger: Ledger,
    address: str,
    per_gpu: int,
    metadata: Path | None,
    **options: Any,
) -> tuple[int, list[str]]:
    """Detect in every image of `sources` on Ray, skipping those that the `ledger` already has.

    Args:
        artifact: An ONNX file or an engine.
        sources: Files, folders, or addresses such as s3://bucket/folder.
        ledger: Where the results go.
        address: A cluster's address, or "local".
        per_gpu: How many actors share one GPU.
        metadata: The JSON or ONNX file of an engine that trtexec built.
        options: The options of each actor's `Detector`.

    Returns:
        The number of images, and what is wrong with each unreadable one.

    Raises:
        InputError: The artifact, a source or the ledger cannot be used.
        DetbakeError: Ray cannot be started or reached, or the job fails.
    """
    images = list(dict.fromkeys(image for source in sources for image in _list(source)))
    ledger.check([artifact, metadata or sidecar_of(artifact), *map(Path, images)])
    if is_engine(artifact):
        plan, described = read_engine(artifact, metadata)
        files = {artifact.name: plan, sidecar_of(artifact).name: described.to_json().encode()}
    else:  # a bad file or option is named here, and not by every actor
        on_cpu: dict[str, Any] = options | {"device": "cpu"}
        with Detector(artifact, **on_cpu) as detector:
            described, files = detector.metadata, {artifact.name: read_input(artifact)}
    settings = {
        "sha256": hashlib.sha256(files[artifact.name]).hexdigest(),
        "conf": options["conf"],
        "size": options["size"],
        **{name: options[name] for name in _CHANGE_RESULTS if options.get(name)},
    }
    done = ledger.resume(settings, described.fields)
    waiting = [image for image in images if image not in done]
    log.info("%d of %d images are done already", len(images) - len(waiting), len(images))
    unreadable: list[str] = []
    has_warned = False
    try:
        if waiting:
            needs_gpu = is_engine(artifact) or options["device"] == "cuda"
            takes_gpu = needs_gpu or (options["device"] == "auto" and not described.traits.prefers_cpu)
            with _connected(address) as ray:
                tasks = [waiting[start : start + _IMAGES_A_TASK] for start in range(0, len(waiting), _IMAGES_A_TASK)]
                results = _run(ray, tasks, _Model(files, options), per_gpu if takes_gpu else 0, needs_gpu)
                for records, problems in track(results, f"Detecting, {_IMAGES_A_TASK} images a step", len(tasks)):
                    ledger.add(records)
                    unreadable += problems
                    if not has_warned and (full := [record for record in records if record.get("truncated")]):
                        has_warned = True
                        warn_of_truncation(full[0]["source"], described.nms.max_det)
    finally:
        ledger.flush()
        ledger.list_unreadable(unreadable)
    return len(images), unreadable


def _list(source: str) -> list[str]:
    if "://" not in source:
        return list(map(str, list_images(Path(source))))
    files, path = locate(source)
    try:
        if files.get_file_info(path).is_file:
            return [source]
        entries = files.get_file_info(fs.FileSelector(path, recursive=True))
    except OSError as error:
        raise InputError(f"cannot list {source}: {error}") from error
    inner = sorted(PurePosixPath(entry.path).relative_to(path) for entry in entries if entry.is_file)
    images = only_images((file for file in inner if not any(name.startswith(".") for name in file.parts)), source)
    base, mark, query = source.partition("?")
    return [f"{base.rstrip('/')}/{quote(str(image))}{mark}{query}" for image in images]


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL:  # despite its name, this is what keeps a Ray on any system to loopback
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    local: dict[str, Any] = {"include_dashboard": False, "num_cpus": usable_cores()} if address == LOCAL else {}
    try:
        with _without_usage_process():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise DetbakeError(f"cannot start or reach Ray at {address}: {error}") from error
    try:
        yield ray
    except ray.exceptions.RayError as error:
        raise DetbakeError(
            f"the Ray job failed, and a rerun will go on from here: {str(error).strip().splitlines()[-1]}"
        ) from error
    finally:
        ray.shutdown()


def _without_usage_process() -> AbstractContextManager[Any]:
    """Keep Ray from starting its API server, or refuse to start a Ray where that cannot be ensured.

    With no dashboard, that process serves only usage statistics, and even with those off it asks the cloud providers'
    metadata addresses where it is running. Ray 2.60 and 2.61 have no switch for that.
    """
    import ray

    try:
        node = importlib.import_module("ray._private.node").Node
        is_known = callable(node.start_api_server) and "start_api_server" in node.start_head_processes.__code__.co_names
    except (ImportError, AttributeError):
        is_known = False
    if not is_known:
        raise DetbakeError(
            f"the usage reporting of Ray {ray.__version__} cannot be turned off, so it was not started; "
            'install a tested version with: pip install "ray[data]>=2.60,<2.62"'
        )
    return patch.object(node, "start_api_server")


def _run(ray: Any, tasks: list[list[str]], model: _Model, per_gpu: int, needs_gpu: bool) -> Iterator[Any]:
    """For each task in order: its records, and its problems."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order, context.enable_progress_bars = True, False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    resources = ray.cluster_resources()
    if needs_gpu and not resources.get("GPU"):
        raise DetbakeError("this Ray has no GPU; give it an ONNX file, best one exported with --target cpu")
    if per_gpu and resources.get("GPU"):
        count, share = int(resources["GPU"]) * per_gpu, {"num_gpus": 1 / per_gpu}
    else:
        count, share = int(resources.get("CPU", 1)), {"num_cpus": 1}
        model = _Model(model.files, model.options | {"device": "cpu", "threads": 1})
    count = min(count, len(tasks))
    log.info("Running in %d Ray actors", count)
    items = ray.data.from_items([{"images": json.dumps(task)} for task in tasks], override_num_blocks=len(tasks))
    results = items.map(
        _Worker,
        fn_constructor_args=(ray.put(model), Path.cwd()),
        compute=ray.data.ActorPoolStrategy(size=count),
        max_restarts=_RETRIES,
        max_task_retries=_RETRIES,
        **share,
    )
    return (json.loads(row["result"]) for row in results.iter_rows())


class _Worker:
    def __init__(self, model: Any, folder: Path) -> None:
        """Relative paths are from `folder`."""
        import ray

        given: _Model = model if isinstance(model, _Model) else ray.get(model)
        with tempfile.TemporaryDirectory(prefix="detbake-") as scratch:
            for name, contents in given.files.items():
                Path(scratch, name).write_bytes(contents)
            self._detector = Detector(Path(scratch, next(iter(given.files))), **given.options)
        self._folder, self._fetchers = folder, ThreadPoolExecutor(_FETCHES)

    def __call__(self, task: dict[str, str]) -> dict[str, str]:
        fetched = list(self._fetchers.map(self._fetch, json.loads(task["images"])))
        problems = [item for item in fetched if isinstance(item, str)]
        images = [item for item in fetched if isinstance(item, Encoded)]
        results = self._detector.stream(images, on_error=lambda error: problems.append(str(error)))
        return {"result": json.dumps([[found.to_dict() for found in results], problems])}

    def _fetch(self, image: str) -> Encoded | str:
        """The image, or what is wrong with it."""
        try:
            files, path = locate(image if "://" in image else str(self._folder / image))
            with files.open_input_stream(path, compression=None) as file:
                return Encoded(file.read(), image)
        except (OSError, InputError) as error:
            return f"cannot read {image}: {error}"
