"""PaddleDetection's YAML configs, which hold what a `.pdparams` file does not."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from detbake.core.errors import InputError
from detbake.core.spec import Preprocess, Size
from detbake.labels.names import read_yaml
from detbake.models.model import IMAGENET_MEAN, IMAGENET_STD

PLAIN = Preprocess(placement="stretch", interpolation="cubic")
IMAGENET = replace(PLAIN, mean=IMAGENET_MEAN, std=IMAGENET_STD)
_MOST_FILES = 64


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_multi_constructor("!", lambda loader, tag, node: None)  # tags name data sets and schedules


class PaddleConfig:
    """With no file, every setting takes its default."""

    def __init__(self, path: Path | None) -> None:
        self.path, self._files = path, 0
        self._settings = self._read(path) if path else {}

    def get(self, place: str, default: Any) -> Any:
        """`place` is such as "YOLOv3Head.anchors"."""
        value: Any = self._settings
        for key in place.split("."):
            if not isinstance(value, dict) or key not in value:
                return default
            value = value[key]
        return value

    def size(self, default: int) -> Size:
        sides = self._transform("Resize").get("target_size", default)
        return (sides, sides) if isinstance(sides, int) else (sides[0], sides[1])

    def preprocess(self, default: Preprocess) -> Preprocess:
        resize, scaling = self._transform("Resize"), self._transform("NormalizeImage")
        if resize.get("keep_ratio") or resize.get("interp", 1) not in (1, 2):
            raise InputError(f"{self.path} resizes in a way that is not read: only keep_ratio False, interp 1 or 2")
        rule = replace(default, interpolation="linear") if resize and resize.get("interp", 1) == 1 else default
        if not scaling:
            return rule
        is_shifted = scaling.get("norm_type", "mean_std") == "mean_std"
        return replace(
            rule,
            divisor=255.0 if scaling.get("is_scale", True) else 1.0,
            mean=scaling.get("mean", IMAGENET_MEAN) if is_shifted else PLAIN.mean,
            std=scaling.get("std", IMAGENET_STD) if is_shifted else PLAIN.std,
        )

    def _transform(self, name: str) -> dict[str, Any]:
        return next((step[name] for step in self.get("TestReader.sample_transforms", []) if name in step), {})

    def _read(self, path: Path) -> dict[str, Any]:
        self._files += 1
        if self._files > _MOST_FILES:
            raise InputError(f"{self.path} has over {_MOST_FILES} files in its _BASE_; do they include each other?")
        own = read_yaml(path, _Loader)
        if not isinstance(own, dict):
            raise InputError(f"{path} is not a PaddleDetection config")
        merged: dict[str, Any] = {}
        for base in own.pop("_BASE_", []):
            merged = _merge(merged, self._read(path.parent / base))
        return _merge(merged, own)


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    nested = [key for key, value in changes.items() if isinstance(value, dict) and isinstance(base.get(key), dict)]
    return base | changes | {key: _merge(base[key], changes[key]) for key in nested}
