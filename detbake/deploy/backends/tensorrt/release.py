"""Which TensorRT an engine is for, and the graph that it can build."""

import logging
import re
from dataclasses import dataclass

import onnx

from detbake.core.errors import InputError
from detbake.core.metadata import Metadata, ShapeProfile
from detbake.core.settings import NmsChoice, NmsForm, NmsSettings
from detbake.deploy.artifact_files import tensorrt_name
from detbake.deploy.backends.tensorrt.profile import require_fit
from detbake.plugins.attach import with_nms
from detbake.plugins.static_form import DEPTH

log = logging.getLogger(__name__)

_OLDEST = (10, 3)


@dataclass(frozen=True)
class Release:
    """One release of TensorRT or TensorRT-RTX, here or on another machine."""

    is_rtx: bool
    version: tuple[int, ...]
    """As far as it is known."""
    has_plugin: bool

    def __post_init__(self) -> None:
        if not self.is_rtx and self.version < _OLDEST[: len(self.version)]:
            raise InputError(f"detbake needs TensorRT 10.3 or later, for strongly typed engines; got {self}")

    def __str__(self) -> str:
        return tensorrt_name(self.is_rtx, self.version)

    @classmethod
    def parse(cls, text: str) -> "Release":
        """Read the value of `--for`. Raises InputError unless it is "rtx" or a version from 10.3 on."""
        if text.lower() == "rtx":
            return cls(is_rtx=True, version=(), has_plugin=False)
        if not re.fullmatch(r"\d{1,3}(\.\d{1,3}){0,3}", text):
            raise InputError(f"--for takes a TensorRT version such as 10.3 or 11, or rtx; got {text!r}")
        return cls(is_rtx=False, version=tuple(map(int, text.split("."))), has_plugin=True)

    def can_build(self, form: NmsForm) -> bool:
        """Whether this release can build that form of NMS."""
        # RTX parses NonMaxSuppression but has no implementation of it.
        return {"plugin": self.has_plugin, "onnx": not self.is_rtx}.get(form, True)


def lower(
    model: onnx.ModelProto,
    metadata: Metadata,
    release: Release,
    nms: NmsChoice,
    settings: NmsSettings,
    shapes: ShapeProfile,
) -> tuple[bytes, Metadata]:
    """The serialised graph for `release` and its metadata. With `nms` "auto", it has a form that this can build.

    Raises:
        InputError: The release cannot build the form that was asked for.
    """
    form = metadata.nms_form if nms == "auto" else nms
    if not release.can_build(form):
        if nms != "auto":
            raise InputError(f"{release} cannot build the {form} form of NMS; use --nms static")
        log.info("%s cannot build the %s form of NMS, so the static form takes its place", release, form)
        form = "static"
    if (form, settings) != (metadata.nms_form, metadata.nms):
        model, metadata = with_nms(model, metadata, form, settings)
    require_fit(model.SerializeToString(), metadata, shapes)
    if release.is_rtx and metadata.precision == "int8":
        log.warning(
            "INT8 is unlikely to be faster than FP16 on TensorRT-RTX, which gives each INT8 convolution a second "
            "kernel and FP32 results. Export with --precision fp16 too, and compare the engines with `detbake bench`"
        )
    if form == "plugin":
        # Parsers before 10.7 would build the function instead, and later ones do so whenever the plugin is not found.
        del model.functions[:]
        log.info("NMS: the EfficientNMS plugin, as a bare node")
    elif form == "static" and metadata.nms.rule in ("iou", "diou"):
        cap = metadata.nms.candidate_cap()
        log.info("NMS: the static form, exact for up to %d candidates and chains of %d overlaps", cap, DEPTH)
    return model.SerializeToString(), metadata
