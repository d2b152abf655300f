"""A folder that transformers' `save_pretrained` wrote. Only safetensors and the library's own classes are loaded."""

import hashlib
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from detbake.core.errors import InputError
from detbake.core.files import file_sha256, read_text
from detbake.core.settings import MAX_CONFIG_BYTES

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def read_model_type(folder: Path, known: Collection[str]) -> str:
    """The `model_type` in its config, without importing transformers.

    Raises:
        InputError: The folder holds no model of a `known` type, or one that would need its own code or a pickle.
    """
    if not (folder / "config.json").is_file():
        raise InputError(
            "it is a folder without config.json; name a checkpoint, or a folder that save_pretrained wrote"
        )
    try:
        config = json.loads(read_text(folder / "config.json", MAX_CONFIG_BYTES))
    except json.JSONDecodeError as error:
        raise InputError(f"its config.json is not valid JSON: {error}") from error
    advice = "load it yourself, and describe it with detbake.CustomModel"
    if config.get("auto_map"):
        raise InputError(f"its config.json asks for code of its own (auto_map), which detbake never runs; {advice}")
    if config.get("model_type") not in known:
        raise InputError(f"its model_type is {config.get('model_type')!r}, and not {', '.join(known)}; {advice}")
    if config.get("quantization_config"):
        raise InputError("its weights are quantized; give the float model, and export that with --precision int8")
    if not any(folder.glob("*.safetensors")):
        raise InputError("it has no safetensors weights; load it in transformers, and write it with save_pretrained")
    return config["model_type"]


def read_detector(folder: Path) -> Any:
    """The library's own module, in FP32 and with plain attention.

    Raises:
        InputError: transformers is not installed, or the weights are not those of the detector in the config.
    """
    with _library() as transformers:
        # An explicit attention also keeps a config from naming a kernel to download.
        detector, report = transformers.AutoModelForObjectDetection.from_pretrained(
            folder,
            use_safetensors=True,
            trust_remote_code=False,
            attn_implementation="eager",
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    # The library fills these with random values, and only warns.
    if absent := sorted(name for name in report["missing_keys"] if not name.endswith("num_batches_tracked")):
        raise InputError(f"tensor {absent[0]} is missing ({len(absent)} in all); these are not a detector's weights")
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise InputError(f"tensor {name} has shape {list(found)}, and config.json asks for {list(expected)}")
    return detector.eval().requires_grad_(False)


def has_processor(folder: Path) -> bool:
    """Whether an image processor was saved beside the model."""
    return any((folder / name).is_file() for name in _PROCESSOR_FILES)


def read_processor(folder: Path, usual: str) -> Any:
    """The saved image processor, or else the library's class `usual` with its defaults."""
    with _library() as transformers:
        if has_processor(folder):
            return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        return getattr(transformers, usual)()


def weights_sha256(folder: Path) -> str:
    """That of the weights' file, or of the digests of its shards."""
    digests = [file_sha256(file) for file in sorted(folder.glob("*.safetensors"))]
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


@contextmanager
def _library() -> Iterator[Any]:
    """transformers, without its progress bars and reports, and with its errors as ours."""
    try:
        import transformers
    except ImportError as error:
        raise InputError('this model needs transformers: pip install "detbake[transformers]"') from error
    logs = transformers.utils.logging
    verbosity, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # the library, safetensors and timm raise unrelated types
        raise InputError(f"transformers cannot load it: {' '.join(str(error).split())[:400]}") from error
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()
