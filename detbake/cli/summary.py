"""Artifacts and results in a few lines, for people."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from detbake.core.settings import Preprocess, format_size

if TYPE_CHECKING:
    from detbake.core.detections import Detections
    from detbake.core.fields import Field
    from detbake.core.metadata import Assumption, Metadata


def describe_classes(names: Sequence[str]) -> str:
    """How many classes there are, and the first few."""
    return f"{len(names)}: {', '.join(names[:8])}{', ...' if len(names) > 8 else ''}"


def describe_preprocess(rule: Preprocess) -> str:
    """How an image is scaled, padded and normalised."""
    scaling = "0 to 255" if rule.divisor == 1 else f"divided by {rule.divisor:g}"
    shift = f", mean {rule.mean}, std {rule.std}" if any(rule.mean) or set(rule.std) != {1} else ""
    fit = (
        "stretch" if rule.placement == "stretch" else f"fit and pad with {rule.pad}, {rule.placement.replace('_', ' ')}"
    )
    how = "" if rule.interpolation == "linear" else f" ({rule.interpolation})"
    return f"{fit}{how}; {rule.color.upper()}, {scaling}{shift}"


def describe_assumptions(assumptions: Sequence["Assumption"]) -> dict[str, str]:
    """A line for each guess, by its heading."""
    return {f"guess {number}": guess.describe() for number, guess in enumerate(assumptions, 1)}


def describe_fields(fields: Sequence["Field"]) -> dict[str, str]:
    """The line for a model's further fields, if it has any."""
    return {"fields": ", ".join(f"{field.name} {list(field.shape)}" for field in fields)} if fields else {}


def describe_artifact(metadata: "Metadata") -> dict[str, str]:
    """The lines that `inspect` and `export` print, by their headings."""
    size = ("height", "width") if metadata.dynamic_size or metadata.input == "frame" else metadata.size
    shape = ", ".join(map(str, metadata.input_shape(metadata.batch or "batch", *size)))
    usual = f", {format_size(metadata.size)} unless told" if metadata.dynamic_size else ""
    if metadata.minimal_padding:
        usual = f", within {format_size(metadata.size)} and padded no more than needed"
    if metadata.input == "frame":
        usual = f", uint8 RGB of any size, which the graph fits into {format_size(metadata.size)}"
    origin = metadata.origin
    fields = {
        "family": metadata.family,
        "classes": describe_classes(metadata.class_names),
        **describe_fields(metadata.fields),
        "input": f"{metadata.input} [{shape}]{usual}",
        "preprocess": describe_preprocess(metadata.preprocess),
        "precision": metadata.precision,
        "target": metadata.target,
        "nms": f"{metadata.nms_form}; {metadata.nms.describe()}",
        "origin": f"{origin.checkpoint} ({origin.weights}), SHA-256 {origin.sha256[:12]}, by detbake {origin.detbake}",
    }
    if metadata.overrides:
        fields["set"] = " ".join(f"{key}={value}" for key, value in metadata.overrides.items())
    if quantization := metadata.quantization:
        fields["int8"] = quantization.describe()
    if engine := metadata.engine:
        fields["engine"] = f"{engine.tensorrt}, TF32 {'on' if engine.tf32 else 'off'}"
        bounds = vars(engine.profile).items()
        fields["profile"] = ", ".join(f"{bound} {extent[0]} of {format_size(extent[1:])}" for bound, extent in bounds)
    return fields


def describe_detections(found: "Detections") -> str:
    """An image's name, and how many objects of each class it holds."""
    counts = Counter(found.class_names).most_common()
    place = "" if found.frame is None else f" page {found.frame}"
    if found.timestamp is not None:
        place = f" frame {found.frame} at {found.timestamp:.2f} s"
    return f"{found.source}{place}: {', '.join(f'{count} {name}' for name, count in counts) or 'nothing'}"
