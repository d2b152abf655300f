"""The table through which every source is loaded.

`FORMATS` says how each kind of source is recognised and read. PyTorch and Paddle checkpoints share one reader, and
`FAMILIES` tells their families apart.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from detbake.core.errors import InputError
from detbake.core.settings import round_to_stride
from detbake.labels.names import ordered_names
from detbake.models.families import centernet, darknet, fcos_original
from detbake.models.families.custom import loader as custom
from detbake.models.families.onnx import loader as onnx
from detbake.models.families.paddle import ppyolo, ppyoloe
from detbake.models.families.source import Source
from detbake.models.families.torchvision import retinanet, ssd
from detbake.models.families.transformers import loader as transformers
from detbake.models.families.yolo import rtdetr, yolov5, yolov8
from detbake.models.families.yolo.network import is_ultralytics
from detbake.models.families.yolox import loader as yolox
from detbake.models.formats.checkpoint import Checkpoint, read_checkpoint
from detbake.models.formats.darknet_cfg import find_cfg
from detbake.models.formats.pdparams import read_pdparams
from detbake.models.formats.unpickle import unpickle, unpickle_trusted
from detbake.models.model import LoadedCheckpoint, Model, guessed_size


@dataclass(frozen=True)
class Format:
    """One kind of source."""

    accepts: Callable[[Source], bool]
    load: Callable[[Source], LoadedCheckpoint]
    families: Collection[str] = ()
    """The values of `--family` that it adds."""
    takes_cfg: bool = False


@dataclass(frozen=True)
class Family:
    """One family of PyTorch or Paddle checkpoints."""

    can_read: Callable[[Checkpoint], bool]
    load: Callable[[Checkpoint], Model]
    is_marked: Callable[[Checkpoint], bool] = lambda checkpoint: True
    """Tells this family from a later entry that reads the same files."""


FAMILIES = {
    "yolov7": Family(yolov5.is_v5_or_v7, partial(yolov5.load, v7=True), yolov5.has_v7_layers),
    "yolov5": Family(yolov5.is_v5_or_v7, partial(yolov5.load, v7=False)),
    "rt-detr-ultralytics": Family(rtdetr.is_rtdetr, rtdetr.load),
    "yolov10": Family(
        yolov8.has_nms_free_head, partial(yolov8.load, nms_free=True), partial(yolov8.has_layers, kinds={"v10Detect"})
    ),
    "yolo26": Family(yolov8.has_nms_free_head, partial(yolov8.load, nms_free=True)),
    "yolo12": Family(is_ultralytics, yolov8.load, partial(yolov8.has_layers, kinds={"A2C2f"})),
    "yolov9": Family(is_ultralytics, yolov8.load, partial(yolov8.has_layers, kinds={"RepNCSPELAN4"})),
    "yolo11": Family(is_ultralytics, yolov8.load, partial(yolov8.has_layers, kinds={"C3k2"})),
    "yolov8": Family(is_ultralytics, yolov8.load, partial(yolov8.has_layers, kinds={"C2f", "C2", "C3Ghost"})),
    "yolov5u": Family(is_ultralytics, yolov8.load, partial(yolov8.has_layers, kinds={"C3"})),
    "yolov6": Family(is_ultralytics, yolov8.load, partial(yolov8.has_layers, kinds={"ConvTranspose2d"})),
    "yolov3u": Family(is_ultralytics, yolov8.load),
    "yolox-legacy": Family(yolox.is_yolox, partial(yolox.load, legacy=True), yolox.is_legacy),
    "yolox": Family(yolox.is_yolox, partial(yolox.load, legacy=False)),
    "fcos": Family(retinanet.is_retinanet_or_fcos, partial(retinanet.load, fcos=True), retinanet.has_centerness),
    "retinanet": Family(retinanet.is_retinanet_or_fcos, partial(retinanet.load, fcos=False)),
    "ssd": Family(ssd.is_ssd, partial(ssd.load, lite=False)),
    "ssdlite": Family(ssd.is_ssdlite, partial(ssd.load, lite=True)),
    "fcos-improved": Family(
        fcos_original.is_original_fcos, partial(fcos_original.load, improved=True), fcos_original.is_improved
    ),
    "fcos-original": Family(fcos_original.is_original_fcos, partial(fcos_original.load, improved=False)),
    "centernet": Family(centernet.is_centernet, partial(centernet.load, pascal=False)),
    "centernet-pascal": Family(centernet.is_centernet, partial(centernet.load, pascal=True)),
    "ppyoloe-plus": Family(ppyoloe.is_ppyoloe, partial(ppyoloe.load, plus=True), ppyoloe.is_plus),
    "ppyoloe": Family(ppyoloe.is_ppyoloe, partial(ppyoloe.load, plus=False)),
    "ppyolo": Family(ppyolo.is_ppyolo, partial(ppyolo.load, v2=False)),
    "ppyolov2": Family(ppyolo.is_ppyolov2, partial(ppyolo.load, v2=True)),
}


def _load_darknet(source: Source) -> LoadedCheckpoint:
    if source.family not in (None, "darknet"):
        raise InputError(f"it holds a darknet model, not {source.family}; leave out --family")
    cfg = source.cfg or find_cfg(source.given)
    return LoadedCheckpoint(darknet.load(source.given, cfg, source.overrides), "darknet", f"with {cfg.name}", ())


def _load_paddle(source: Source) -> LoadedCheckpoint:
    return _load_family(Checkpoint("the whole file", read_pdparams(source.given), cfg=source.cfg), source)


def _load_pickle(source: Source) -> LoadedCheckpoint:
    checkpoint = read_checkpoint((unpickle_trusted if source.trust else unpickle)(source.given))
    return _load_family(replace(checkpoint, published=source.published), source)


FORMATS = (
    Format(lambda source: isinstance(source.given, custom.CustomModel), lambda source: custom.load(source.given)),
    Format(transformers.is_pretrained, transformers.load, transformers.FAMILIES),
    Format(lambda s: s.suffix == ".weights" or s.family == "darknet", _load_darknet, ["darknet"], takes_cfg=True),
    Format(lambda source: source.suffix == ".pdparams", _load_paddle, takes_cfg=True),
    Format(lambda source: source.suffix == ".onnx", onnx.load, [onnx.FAMILY]),
    Format(lambda source: True, _load_pickle, FAMILIES),
)
"""The first that accepts a source reads it."""


def family_names() -> list[str]:
    """Every value that `--family` takes."""
    return sorted({name for entry in FORMATS for name in entry.families})


def load_source(source: Source) -> LoadedCheckpoint:
    """Read `source` with the first format that accepts it.

    Raises:
        InputError: It holds no model that detbake reads, or an option does not apply to it.
    """
    entry = next(entry for entry in FORMATS if entry.accepts(source))
    if source.cfg is not None and not entry.takes_cfg:
        raise InputError("--cfg is for Darknet's .weights and Paddle's .pdparams; this file needs none")
    return entry.load(source)


def _load_family(checkpoint: Checkpoint, source: Source) -> LoadedCheckpoint:
    checkpoint = replace(checkpoint, overrides=source.overrides)
    family = _choose_family(checkpoint, source.family)
    model = FAMILIES[family].load(checkpoint)
    if checkpoint.size and guessed_size(model.size) in model.assumptions:
        guesses = tuple(guess for guess in model.assumptions if guess.key != "size")
        model = replace(model, size=round_to_stride(checkpoint.size, model.stride), assumptions=guesses)
    has_names = source.needs_names and checkpoint.names is not None
    names = ordered_names(checkpoint.names, "the checkpoint") if has_names else ()
    return LoadedCheckpoint(model, family, checkpoint.entry, names)


def _choose_family(checkpoint: Checkpoint, requested: str | None) -> str:
    if requested in FAMILIES and FAMILIES[requested].can_read(checkpoint):
        return requested
    found = next((name for name, f in FAMILIES.items() if f.can_read(checkpoint) and f.is_marked(checkpoint)), None)
    if found is None:
        raise InputError(_why_unrecognised(checkpoint))
    if requested is not None:
        raise InputError(f"it holds a {found} model, not {requested}; leave out --family")
    return found


def _why_unrecognised(checkpoint: Checkpoint) -> str:
    first = next(iter(checkpoint.tensors), "none")
    if checkpoint.module is None and first.startswith("model.0."):
        return "it holds a YOLO state dict, which records no architecture; use the .pt file that training wrote"
    if checkpoint.has("roi_heads"):
        return "it holds a two-stage detector, such as Faster or Mask R-CNN; detbake exports one-stage detectors only"
    held = str(checkpoint.module) if checkpoint.module else f"a state dict that starts with {first}"
    return (
        f"{held} is none of the detectors that detbake reads ({', '.join(sorted(FAMILIES))}); "
        "describe a model of your own with detbake.CustomModel"
    )
