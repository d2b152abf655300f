"""PaddleDetection's YAML configs, which hold what a `.pdparams` file does not."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.core.settings import MAX_TOP_K, NmsSettings, Preprocess, Size
from detbake.labels.parsing import read_yaml
from detbake.models.model import IMAGENET_MEAN, IMAGENET_STD, guessed_size
from detbake.models.overrides import ACTIVATION_ALIASES, ACTIVATIONS

PLAIN = Preprocess(placement="stretch", interpolation="cubic")
IMAGENET = replace(PLAIN, mean=IMAGENET_MEAN, std=IMAGENET_STD)
_MOST_FILES = 64
_TRANSFORMS = {"Decode", "Resize", "NormalizeImage", "Permute"}


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_multi_constructor("!", lambda loader, tag, node: None)  # tags name data sets and schedules


class PaddleConfig:
    """The settings in a config file. With no file, every setting takes its default."""

    def __init__(self, path: Path | None) -> None:
        self.path, self._files = path, 0
        self._settings = self._read(path) if path else {}

    def get(self, place: str, default: Any) -> Any:
        """The value at a dotted `place`, such as "YOLOv3Head.anchors", or `default`."""
        value: Any = self._settings
        for key in place.split("."):
            if not isinstance(value, dict) or key not in value:
                return default
            value = value[key]
        return value

    def size(self, default: int) -> Size:
        """The input size of the test reader, or a square of `default`."""
        sides = (self._transform("Resize") or {}).get("target_size", default)
        return (sides, sides) if isinstance(sides, int) else (sides[0], sides[1])

    def guesses(self, default_side: int, normalisation: Assumption) -> tuple[Assumption, ...]:
        """The assumptions about the size and the `normalisation`, where the config does not give them."""
        size = [] if self._transform("Resize") else [guessed_size((default_side, default_side))]
        return (*size, *([] if self._scaling() is not None else [normalisation]))

    def preprocess(self, default: Preprocess) -> Preprocess:
        """`default` as the test reader changes it. Raises InputError for a transform that is not read."""
        for step in self.get("TestReader.sample_transforms", []):
            if unknown := step.keys() - _TRANSFORMS:
                raise InputError(f"{self.path} has the transform {min(unknown)} in its TestReader, which is not read")
        resize, scaling = self._transform("Resize") or {}, self._scaling()
        if resize.get("keep_ratio") or resize.get("interp", 1) not in (1, 2):
            raise InputError(f"{self.path} resizes in a way that is not read: only keep_ratio False, interp 1 or 2")
        rule = replace(default, interpolation="linear") if resize and resize.get("interp", 1) == 1 else default
        if scaling is None:
            return rule
        is_shifted = scaling.get("norm_type", "mean_std") == "mean_std"
        return replace(
            rule,
            divisor=255.0 if scaling.get("is_scale", True) else 1.0,
            mean=scaling.get("mean", IMAGENET_MEAN) if is_shifted else PLAIN.mean,
            std=scaling.get("std", IMAGENET_STD) if is_shifted else PLAIN.std,
        )

    def suppression(self, place: str, stock: NmsSettings) -> NmsSettings:
        """The NMS at `place`, or `stock` if the config has none. Missing keys take PaddleDetection's defaults.

        Raises:
            InputError: It is a kind of NMS that is not read.
        """
        section = self.get(place, None)
        if not isinstance(section, dict):
            return stock
        is_matrix = section.get("name", "MatrixNMS" if stock.rule == "matrix" else "") == "MatrixNMS"
        self.require(f"{place}.name", "MatrixNMS" if is_matrix else "MultiClassNMS")
        self.require(f"{place}.use_gaussian", False)
        self.require(f"{place}.nms_eta", 1)
        if is_matrix and section.get("background_label", 0) != -1:
            raise InputError(f"{self.path} has Matrix NMS drop a class as the background; set background_label: -1")
        nms = NmsSettings(
            iou=stock.iou if is_matrix else section.get("nms_threshold", 0.5),
            multi_label=True,
            rule="matrix" if is_matrix else "iou",
            inclusive=not section.get("normalized", not is_matrix),
        )
        # The stock thresholds and caps serve to measure mAP. Others were chosen for deployment, and are kept.
        if (conf := max(section.get("score_threshold", 0), section.get("post_threshold", 0))) > 0.05:
            nms = replace(nms, conf=float(conf))
        if (cap := section.get("keep_top_k", -1)) not in (-1, 100):
            nms = replace(nms, max_det=min(cap, MAX_TOP_K))
        return nms

    def pairs_per_class(self, place: str) -> int | None:
        """The cap on each class's candidates for the NMS at `place`, if it is below the stock 1,000."""
        count = self.get(f"{place}.nms_top_k", -1)
        return count if 0 < count < 1000 else None

    def require(self, place: str, value: Any) -> None:
        """Refuse a setting that is reproduced at only one value."""
        if self.get(place, value) != value:
            raise InputError(f"{self.path} sets {place} to {self.get(place, None)}, and only {value} is reproduced")

    def activation(self, section: str, default: str) -> Callable[[], nn.Module]:
        """The activation that a section names. Raises InputError for one that is not known."""
        name = self.get(f"{section}.act", default)
        # Paddle's leaky_relu has another slope than the detectors' own "leaky".
        known = ACTIVATION_ALIASES.get(name, name) if name in ("swish", "leaky") else name
        if known not in ACTIVATIONS:
            raise InputError(f"{self.path} gives {section} the activation {name!r}, which is not read")
        return ACTIVATIONS[known]

    def _scaling(self) -> dict[str, Any] | None:
        """NormalizeImage's settings. A reader that decodes images, and has no such step, feeds them as they are."""
        if (scaling := self._transform("NormalizeImage")) is None and self._transform("Decode") is not None:
            return {"is_scale": False, "norm_type": "none"}
        return scaling

    def _transform(self, name: str) -> dict[str, Any] | None:
        return next((step[name] or {} for step in self.get("TestReader.sample_transforms", []) if name in step), None)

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
