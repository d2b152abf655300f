"""The versioned description that travels inside an ONNX file and beside an engine."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from detbake.core.errors import InputError
from detbake.core.fields import Field, kind_of
from detbake.core.settings import (
    InputType,
    Layout,
    NmsForm,
    NmsSettings,
    Precision,
    Preprocess,
    Size,
    TargetName,
    parse_size,
    require_choice,
)
from detbake.core.targets import TRAITS, TargetTraits
from detbake.core.tensors import INPUT_NAME, candidate_layouts, detection_layouts, map_layouts

METADATA_KEY = "detbake"
FORMAT_VERSION = 3
"""Each field that an earlier version lacks defaults to what that version meant."""

ReferenceKind = Literal["rebuild", "own_network", "own_code", "onnx_network", "onnx_outputs"]
REFERENCES: dict[ReferenceKind, str] = {
    "rebuild": "detbake's rebuild from the weights, which takes each layer for upstream's; no code of the model's ran",
    "own_network": "the model's own network, with detbake's decode",
    "own_code": "the model's own code",
    "onnx_network": "the ONNX file's own network, with detbake's decode",
    "onnx_outputs": "the ONNX file's own outputs",
}
"""What an export can be compared with, in words that follow "checked against"."""


@dataclass(frozen=True)
class Assumption:
    """A guess at something that the checkpoint does not record."""

    key: str
    """What settles it: a key of `--set`, "size", "family" or "cfg" for those options, or another word."""
    text: str
    """What was assumed, in words that follow "Assuming"."""
    flag: str
    """What changes it, such as "--set activation=NAME"."""
    value: str | None = None
    """The value of `--set` that repeats the guess, where another run could guess otherwise."""

    def describe(self) -> str:
        """The guess, and the flag that changes it."""
        return f"{self.text}; change it with {self.flag}"


@dataclass(frozen=True)
class Origin:
    """The checkpoint that an artifact was exported from, and the versions that exported it."""

    checkpoint: str
    """The file's name, without its folder."""
    sha256: str
    weights: str
    """The checkpoint entry that was used, such as "ema"."""
    detbake: str
    torch: str


@dataclass(frozen=True)
class Fidelity:
    """How well one model repeats another's detections on the same images."""

    photos: int
    detections: int
    """The reference's."""
    agreement: float
    """AP50-95 with the reference's detections as the labels, from 0 to 100."""
    agreement_error: float
    """Its standard error."""
    score_drift: float
    """The mean change in the score of a detection that both have."""
    recall: float
    """The share of the reference's detections that stay above the deployed threshold."""
    field_agreement: dict[str, float] = field(default_factory=dict)
    """For each further field, from 0 to 100: over the detections that both have, the share whose similarity (mask IoU,
    OKS, rotated IoU, or 1 - relative error) reaches a threshold, averaged over 0.5 to 0.95 as `agreement` is."""

    def describe(self, images: str = "held-out images") -> str:
        """The figures in one line. `images` is what to call those that they were measured on."""
        fields = "".join(f"{name} {value:.1f}, " for name, value in self.field_agreement.items())
        return (
            f"agreement {self.agreement:.1f} +/- {self.agreement_error:.1f}, {fields}"
            f"score drift {self.score_drift:+.3f}, "
            f"recall {self.recall:.0%} on {self.detections} detections in {self.photos} {images}"
        )


@dataclass(frozen=True)
class Quantization:
    """What INT8 calibration did, and the accuracy that it kept."""

    photos: int
    """Used for fitting."""
    int8_share: float
    """Of all multiply-adds, from 0 to 1."""
    boundaries: int
    """Convolutions whose output is read by one of the other precision."""
    rescaled_tensors: int
    """Tensors with a scale of their own inside a concatenation, or with a multiplication before their Q."""
    float_layers: tuple[str, ...]
    sensitivity: dict[str, float]
    """Each convolution's share of the error that quantizing all of them would cause."""
    fidelity: Fidelity | None = None
    """None if the held-out images held no detections."""
    fits_16_bits: bool = False
    """No two neighbouring products can overflow 16 bits, so the fast integer kernels of every x86 CPU are exact."""

    def describe(self) -> str:
        """The figures in one line."""
        layout = f"{self.int8_share:.1%} of multiply-adds, {self.boundaries} INT8-to-float boundaries"
        return f"{layout}; {self.fidelity.describe() if self.fidelity else 'accuracy not measured'}"


@dataclass(frozen=True)
class ShapeProfile:
    """Batch, height and width that an engine accepts at least, is tuned for, and accepts at most."""

    min: tuple[int, int, int]
    opt: tuple[int, int, int]
    max: tuple[int, int, int]


@dataclass(frozen=True)
class EngineInfo:
    """How an engine was built."""

    tensorrt: str
    """Such as "TensorRT 10.3.0" or "TensorRT-RTX 1.7.1"."""
    profile: ShapeProfile
    tf32: bool
    onnx: str
    """The name of the file that it was built from."""
    sha256: str | None = None
    """Of the plan; None if that is built elsewhere."""
    gpu: str | None = None
    """The one in the machine that built it, if any."""


@dataclass(frozen=True)
class Metadata:
    """Everything that is needed to run an artifact and to read its outputs."""

    family: str
    class_names: tuple[str, ...]
    size: Size
    stride: int
    dynamic_size: bool
    batch: int | None
    """None for a dynamic batch."""
    input: InputType
    precision: Precision
    preprocess: Preprocess
    nms_form: NmsForm
    nms: NmsSettings
    origin: Origin
    quantization: Quantization | None = None
    engine: EngineInfo | None = None
    target: TargetName = "tensorrt"
    minimal_padding: bool = False
    """An image is scaled to fit `size`, but padded only to a multiple of `stride`."""
    overrides: dict[str, str] = field(default_factory=dict)
    """The user's `--set` values."""
    assumptions: tuple[Assumption, ...] = ()
    reference: ReferenceKind | None = None
    """What the export was checked against. Versions 1 and 2 do not say."""
    fields: tuple[Field, ...] = ()
    """What each detection has besides its box, score and class."""
    any_batch: bool = False
    """A fixed batch is only declared, and the graph's nodes would compute any other."""

    def __post_init__(self) -> None:
        require_choice("input", self.input, InputType)
        require_choice("precision", self.precision, Precision)
        require_choice("target", self.target, TargetName)
        require_choice("nms", self.nms_form, NmsForm)
        if self.reference is not None:
            require_choice("reference", self.reference, ReferenceKind)
        parse_size(self.size, self.stride)
        for declared in self.fields:
            kind_of(declared).check(declared)

    @property
    def traits(self) -> TargetTraits:
        """What the `target` means for running the file."""
        return TRAITS[self.target]

    @property
    def compares_all_candidates(self) -> bool:
        """Whether NMS is the static form in fixed shapes, which TensorRT fuses and onnxruntime runs slowly."""
        return self.nms_form == "static" and self.nms.rule != "none" and self.traits.builds_engines

    @property
    def fits_16_bits(self) -> bool:
        """See `Quantization`."""
        return self.quantization is not None and self.quantization.fits_16_bits

    def overrides_to_rebuild(self) -> dict[str, str]:
        """The `--set` values with which the checkpoint loads as it did for this export."""
        return {guess.key: guess.value for guess in self.assumptions if guess.value} | self.overrides

    @property
    def input_dtype(self) -> str:
        """The NumPy type of `images`."""
        return "float32" if self.input == "float" else "uint8"

    def input_shape(self, batch: Any, height: Any, width: Any) -> tuple[Any, ...]:
        """The shape of `images`; the extents may be numbers or names."""
        return (batch, 3, height, width) if self.input == "float" else (batch, height, width, 3)

    def input_layout(self) -> Layout:
        """The shape and NumPy type of `images`. A free axis is -1."""
        size = (-1, -1) if self.dynamic_size or self.input == "frame" else self.size
        return self.input_shape(self.batch or -1, *size), self.input_dtype

    def output_layouts(self) -> dict[str, Layout]:
        """The shape and NumPy type of each output, by name. A free axis is -1."""
        batch = self.batch or -1
        maps = map_layouts(batch, None if self.dynamic_size else self.size, self.fields)
        if self.nms_form == "none":
            return candidate_layouts(batch, -1, len(self.class_names), self.fields) | maps
        return detection_layouts(batch, self.nms.max_det, self.fields) | maps

    def layouts(self) -> dict[str, Layout]:
        """The input's layout, and then the outputs'."""
        return {INPUT_NAME: self.input_layout(), **self.output_layouts()}

    def to_json(self, indent: int | None = None) -> str:
        """The text that is stored, with its format version."""
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, ensure_ascii=False, indent=indent)

    @classmethod
    def from_json(cls, text: str | bytes, source: object) -> "Metadata":
        """`source` names the file in errors."""
        try:
            fields = json.loads(text, object_hook=_lists_to_tuples)
            version = fields.pop("version")
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{source} has metadata version {version}, and this detbake reads up to {FORMAT_VERSION}; "
                    "upgrade detbake"
                )
            fields["assumptions"] = tuple(Assumption(**guess) for guess in fields.get("assumptions", ()))
            fields["overrides"] = dict(fields.get("overrides", {}))
            fields["fields"] = tuple(map(Field.from_dict, fields.get("fields", ())))
            return _build(cls, fields)
        except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise InputError(f"{source} does not hold valid detbake metadata: {error!r}") from error


_SECTIONS = {
    "preprocess": Preprocess,
    "nms": NmsSettings,
    "origin": Origin,
    "quantization": Quantization,
    "fidelity": Fidelity,
    "engine": EngineInfo,
    "profile": ShapeProfile,
}


def _build(kind: Any, fields: dict[str, Any]) -> Any:
    sections = {name: _build(_SECTIONS[name], value) for name, value in fields.items() if name in _SECTIONS and value}
    return kind(**(fields | sections))


def _lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
