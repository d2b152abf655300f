"""What a detector expects before its network, and does after it."""

import math
import re
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Literal, get_args, get_origin

from detbake.core.errors import InputError

Precision = Literal["fp32", "fp16", "int8"]
NmsForm = Literal["plugin", "onnx", "static", "none"]
NmsChoice = Literal["auto", "plugin", "onnx", "static", "none"]
InputType = Literal["uint8", "float", "frame"]
Color = Literal["rgb", "bgr"]
Device = Literal["auto", "cpu", "cuda"]
TargetName = Literal["tensorrt", "cpu"]
Suppression = Literal["iou", "diou", "matrix", "probiou", "none"]
Interpolation = Literal["linear", "corners", "cubic", "antialiased", "warp"]

Size = tuple[int, int]
"""Height, width."""
SizeLike = int | str | Size
Layout = tuple[tuple[Any, ...], str]
"""A tensor's shape and NumPy type. A free axis is -1, or a name."""

REJECTED = -1.0
"""A score below every threshold."""
MAX_TOP_K = 3840
"""The largest K that TensorRT's TopK accepts."""
DEFAULT_MAX_DET = 300
DEFAULT_CANDIDATES = 3840
"""The box-class pairs that NMS sees for the default `max_det`, and the fewest that it sees unless told."""
MAX_DETECTIONS = 30_000
MAX_CANDIDATES = MAX_DETECTIONS * DEFAULT_CANDIDATES // DEFAULT_MAX_DET
MAX_MATRIX_CANDIDATES = 2 * DEFAULT_CANDIDATES
"""Matrix NMS cannot work in passes, so its memory grows with the square of its candidates."""
DEFAULT_MIN_AGREEMENT = 90.0
MAX_SIDE = 8192
MAX_BATCH = 1024
MAX_CLASSES = 32_768
MAX_CONFIG_BYTES = 4 << 20
"""Of a cfg, a YAML config or a file of names."""


def require_choice(option: str, value: Any, choices: Any) -> None:
    """Refuse a value that is not a member of the Literal type `choices`."""
    if value not in get_args(choices):
        raise InputError(f"{option} must be one of {', '.join(get_args(choices))}; got {value!r}")


def require_count(option: str, value: Any, highest: int) -> None:
    """Refuse a value that is not a whole number from 1 to `highest`."""
    if not isinstance(value, int) or not 1 <= value <= highest:
        raise InputError(f"{option} must be a whole number from 1 to {highest}; got {value!r}")


def require_score(option: str, value: float) -> None:
    """Refuse a value outside 0 to 1."""
    if not 0 <= value <= 1:
        raise InputError(f"{option} must be from 0 to 1; got {value}")


def parse_size(size: SizeLike, stride: int) -> Size:
    """Read 640, "384x640" or (384, 640) as height and width, both multiples of `stride`."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    match = re.fullmatch(r"(\d{1,9})(?:[xX](\d{1,9}))?", text.strip())
    if not match:
        raise InputError(f"a size is one number or HEIGHTxWIDTH, such as 640 or 384x640; got {text!r}")
    height, width = int(match[1]), int(match[2] or match[1])
    for side in (height, width):
        require_count("each side of a size", side, MAX_SIDE)
    if height % stride or width % stride:
        fitting = round_to_stride((height, width), stride)
        raise InputError(f"size {text} is not a multiple of the model's stride, {stride}; use {format_size(fitting)}")
    return height, width


def round_to_stride(size: Size, stride: int) -> Size:
    """The least multiples of `stride` that hold `size`."""
    return math.ceil(size[0] / stride) * stride, math.ceil(size[1] / stride) * stride


def format_size(size: Size) -> str:
    """HEIGHTxWIDTH, as `parse_size` reads it."""
    return f"{size[0]}x{size[1]}"


@dataclass(frozen=True)
class Preprocess:
    """How an image becomes the network's input: scaled, padded, then `(value / divisor - mean) / std`."""

    rounding: Literal["nearest", "down", "integer"] = "nearest"
    """How the scaled sides become whole pixels. "integer" rounds down too, but without floating-point error."""
    placement: Literal["center", "top_left", "stretch"] = "center"
    restore: Literal["exact", "nominal", "centered"] = "exact"
    """Boxes return to the image through the whole-pixel sizes and padding used, through the unrounded ones, or
    through the whole-pixel sizes and the unrounded padding."""
    pad: tuple[int, int, int] = (114, 114, 114)
    """RGB, before normalisation."""
    color: Color = "rgb"
    """The channel order that the network takes, and that `mean` and `std` are in."""
    divisor: float = 255.0
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    interpolation: Interpolation = "linear"

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if get_origin(field.type) is Literal:
                require_choice(field.name, value, field.type)
            elif get_origin(field.type) is tuple:
                if len(value) != 3:
                    raise InputError(f"{field.name} takes one value for each of three channels; got {value}")
                object.__setattr__(self, field.name, tuple(value))  # a list could not key the caches of resize plans
        numbers = (self.divisor, *self.std, *self.mean)
        if not all(isinstance(number, Real) and math.isfinite(number) for number in numbers) or 0 in numbers[:4]:
            given = f"{self.divisor!r}, {self.mean} and {self.std}"
            raise InputError(f"divisor, mean and std must be numbers, and only a mean may be 0; got {given}")
        if not all(level in range(256) for level in self.pad):
            raise InputError(f"pad takes whole numbers from 0 to 255; got {self.pad}")


@dataclass(frozen=True)
class NmsSettings:
    """By default greedy suppression as EfficientNMS defines it: keep at score >= `conf`, suppress at IoU >= `iou`."""

    conf: float = 0.25
    iou: float = 0.45
    max_det: int = DEFAULT_MAX_DET
    multi_label: bool = False
    agnostic: bool = False
    max_candidates: int | None = None
    """How many of an image's best box-class pairs enter NMS. None leaves it to `candidate_cap`."""
    rule: Suppression = "iou"
    """Besides "iou": "diou" takes (distance of centres / enclosing diagonal) ** (2 * `diou_power`) off each IoU.
    "matrix" lowers scores instead of dropping boxes. "none" keeps the best pairs as they are. "probiou" is
    Fast-NMS on the Gaussian overlap of rotated boxes: any better box suppresses, even one that is suppressed itself."""
    diou_power: float = 0.6
    inclusive: bool = False
    """A box includes its last row and column, so its sides count one pixel longer."""

    def __post_init__(self) -> None:
        require_choice("rule", self.rule, Suppression)
        require_score("conf", self.conf)
        if not 0 < self.iou <= 1:
            raise InputError(f"iou must be above 0 and at most 1; got {self.iou}")
        require_count("max_det", self.max_det, MAX_DETECTIONS)
        if self.max_candidates is not None:
            require_count("max_candidates", self.max_candidates, self._most_candidates)

    def describe(self) -> str:
        """The settings in one line of text."""
        labels = "multi-label" if self.multi_label else "best class"
        scope = "across classes" if self.agnostic else "per class"
        rules = {
            "iou": f"IoU {self.iou:g} {scope}",
            "diou": f"DIoU {self.iou:g} {scope}",
            "matrix": f"Matrix NMS {scope}",
            "probiou": f"ProbIoU {self.iou:g} {scope}",
        }
        return f"conf {self.conf:g}, {rules.get(self.rule, 'no suppression')}, {labels}, at most {self.max_det}"

    def changed(self, conf: float | None = None, multi_label: bool | None = None) -> "NmsSettings":
        """A copy with the given settings replaced."""
        given = {"conf": conf, "multi_label": multi_label}
        return replace(self, **{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]

    def in_form(self, form: NmsForm) -> "NmsSettings":
        """What `form` can do of this: the plugin and ONNX's operator know plain IoU only."""
        return replace(self, rule="iou") if form in ("plugin", "onnx") else self

    def candidate_cap(self) -> int:
        """How many of an image's best box-class pairs enter NMS. By default that grows with `max_det`."""
        if self.max_candidates:
            return self.max_candidates
        if self.rule == "none":
            return self.max_det
        in_proportion = self.max_det * DEFAULT_CANDIDATES // DEFAULT_MAX_DET
        return min(max(DEFAULT_CANDIDATES, in_proportion), self._most_candidates)

    @property
    def _most_candidates(self) -> int:
        return MAX_MATRIX_CANDIDATES if self.rule == "matrix" else MAX_CANDIDATES


@dataclass(frozen=True)
class Int8Budget:
    """How accurate an INT8 network must be, and how much of it must be INT8."""

    min_agreement: float = DEFAULT_MIN_AGREEMENT
    """0 turns every accuracy gate off."""
    min_int8: float | None = None
    """Percent of all multiply-adds."""

    def __post_init__(self) -> None:
        # 0.9 is far likelier to be a mistaken 90 than a wish for no accuracy at all.
        if self.min_agreement and not 1 < self.min_agreement <= 100:
            raise InputError(
                f"--min-agreement is on a scale to 100, such as 90, or 0 for no gate; got {self.min_agreement}"
            )
        if self.min_int8 is not None and not 50 <= self.min_int8 <= 100:
            raise InputError(f"--min-int8 is a percentage from 50 to 100; got {self.min_int8}")

    @property
    def float_shares(self) -> tuple[float, ...]:
        """What may stay in FP16, to be tried in turn. Beyond the last, INT8 gains too little."""
        return (0.1, 0.2, 0.3) if self.min_int8 is None else (1 - self.min_int8 / 100,)
