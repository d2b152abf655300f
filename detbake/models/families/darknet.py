"""YOLOv1 to v4 from Darknet's cfg and weights files."""

import math
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.files import open_input
from detbake.core.metadata import Assumption
from detbake.core.settings import MAX_SIDE, NmsSettings, Preprocess
from detbake.models.formats.darknet_cfg import Section, read_cfg
from detbake.models.heads.codings import AnchorBoxes, CenterSize
from detbake.models.heads.grid import GridDecoder, as_anchors
from detbake.models.heads.scores import ScoreRule
from detbake.models.layers.blocks import Wired
from detbake.models.layers.darknet import HEADS, Layer, Shape, build_layers, stored_tensors
from detbake.models.layers.weights import load_strictly, split_yolo_head
from detbake.models.model import Model
from detbake.models.overrides import Overrides

_STRETCHED = Preprocess(placement="stretch", interpolation="corners")
_LETTERBOXED = Preprocess("integer", restore="centered", pad=(128, 128, 128), interpolation="corners")


@dataclass(frozen=True)
class Description:
    """A cfg's network, before it has weights."""

    net: Section
    image: Shape
    layers: list[Layer]

    @classmethod
    def read(cls, cfg: Path) -> "Description":
        """Parse a cfg and build its layers without weights. Raises InputError for what is not read."""
        net, *sections = read_cfg(cfg)
        image = Shape(net.whole("channels", 3), net.whole("height", least=1), net.whole("width", least=1))
        if image.channels not in (1, 3) or max(image.height, image.width) > MAX_SIDE:
            raise net.error(f"the input must have 1 or 3 channels, and sides of at most {MAX_SIDE}")
        return cls(net, image, build_layers(sections, image))

    def tensor_shapes(self) -> dict[str, torch.Size]:
        """The shape of every tensor, in the order of the weights file."""
        modules = enumerate(layer.module for layer in self.layers)
        return {
            f"{n}.{name}": module.state_dict()[name].shape for n, module in modules for name in stored_tensors(module)
        }


def load(weights: Path, cfg: Path, overrides: Overrides) -> Model:
    """Rebuild a network from its cfg and weights. Raises InputError if they do not fit each other."""
    description = Description.read(cfg)
    image, layers = description.image, description.layers
    heads = [layer for layer in layers if layer.section.kind in HEADS]
    if not heads:
        raise InputError(f"{cfg} has no [yolo], [region] or [detection] layer, so it is no detector")
    last = heads[-1].section
    for head in heads:
        for key in ("classes", "new_coords"):
            if (head.section.kind, head.section.whole(key, 0)) != (last.kind, last.whole(key, 0)):
                raise head.section.error(f"its kind or its {key} differs from that of the last head")
    classes = last.whole("classes", least=1)
    body = nn.ModuleList(layer.module for layer in layers)
    load_strictly(body, _read_weights(weights, description.tensor_shapes(), cfg))
    branches, decoder = (_v1_head if last.kind == "detection" else _anchor_heads)(description, heads, classes)

    is_padded = description.net.whole("letter_box", int(last.kind == "region"))
    placement = overrides.take("placement", "center" if is_padded else "stretch")
    assumption = Assumption(
        "placement",
        f"that images are {'padded' if is_padded else 'stretched'}, which depends on the Darknet that trained it",
        f"--set placement={'stretch' if is_padded else 'center'}, or letter_box={1 - is_padded} under [net]",
    )
    is_fixed = any(layer.section.kind in ("connected", "conn", "local") for layer in layers)
    is_sure = last.kind == "detection" or "letter_box" in description.net.options
    return Model(
        network=Wired(_forward, body=body, sources=tuple(layer.sources for layer in layers), heads=branches),
        decoder=decoder,
        classes=classes,
        preprocess=_STRETCHED if placement == "stretch" else replace(_LETTERBOXED, placement=placement),
        nms=_suppression(last),
        size=(image.height, image.width),
        stride=1 if is_fixed else max(image.width // layer.shape.width for layer in _maps(layers)),
        fixed_size="its connected layers are made for that size" if is_fixed else None,
        assumptions=() if is_sure else (assumption,),
        channels=image.channels,
    )


def _maps(layers: list[Layer]) -> list[Layer]:
    """Without the gates that a global pooling feeds."""
    return [layer for layer in layers if layer.shape.width > 1 or layer.section.kind in HEADS]


def _forward(m: Any, x: Tensor) -> list[Tensor]:
    outputs = {-1: x}
    for index, (layer, sources) in enumerate(zip(m.body, m.sources, strict=True)):
        outputs[index] = layer(*(outputs[source] for source in sources))
    return [head_map for head in m.heads for head_map in head(outputs[head.tap])]


def _read_weights(path: Path, shapes: dict[str, torch.Size], cfg: Path) -> dict[str, Tensor]:
    counts = [math.prod(shape) for shape in shapes.values()]
    with open_input(path) as file:
        major, minor, _ = struct.unpack("<3i", file.read(12).ljust(12, b"\xff"))
        if not (0 <= major < 1000 and 0 <= minor < 1000):
            raise InputError(f"{path} is not a Darknet weights file")
        header = 12 + (8 if 10 * major + minor >= 2 else 4)  # the count of images seen grew in version 0.2
        if spare := path.stat().st_size - header - 4 * sum(counts):
            raise InputError(
                f"{path} has {abs(spare):,} bytes {'more' if spare > 0 else 'fewer'} than the network in {cfg} takes; "
                "it is damaged, or was trained with another cfg (other classes and filters, say)"
            )
        file.seek(header)
        values = torch.from_numpy(np.fromfile(file, "<f4"))
    return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), values.split(counts), strict=True)}


def _anchor_heads(description: Description, heads: list[Layer], classes: int) -> tuple[list[nn.Module], GridDecoder]:
    branches, strides, anchors = [], [], []
    is_region = heads[0].section.kind == "region"  # which reads neither new_coords nor scale_x_y
    is_squared = not is_region and heads[0].section.whole("new_coords", 0)
    for head in heads:
        section, maker = head.section, description.layers[head.sources[0]]
        stride = description.image.width // head.shape.width
        sizes = np.array(section.numbers("anchors", float)) * (stride if is_region else 1)  # YOLOv2 measures in cells
        mask = section.numbers("mask", int, list(range(min(section.whole("num", 1), len(sizes)))))
        if len(sizes) % 2 or not mask or not all(0 <= index < len(sizes) // 2 for index in mask):
            raise section.error(f"its {len(sizes)} anchor values do not hold the pairs {mask}")
        if head.shape.channels != len(mask) * (5 + classes):
            raise section.error(
                f"{len(mask)} anchors and {classes} classes need filters={len(mask) * (5 + classes)} in the layer "
                f"before it, which has {head.shape.channels}"
            )
        conv, activation = getattr(maker.module, "core", None), "logistic" if is_squared else "linear"
        is_plain = isinstance(conv, nn.Conv2d) and conv.bias is not None and conv.groups == 1
        if not is_plain or maker.section.options.get("activation", "logistic") != activation:
            raise section.error(f"the layer before it must be a plain convolution with activation={activation}")
        # That convolution is cut up and its sigmoid left to the decode, so the head starts from its input.
        parts = split_yolo_head(conv, len(mask))  # type: ignore[arg-type]
        branches.append(Wired(lambda m, x: [part(x) for part in m.parts], parts=parts, tap=maker.sources[0]))
        strides.append(stride)
        anchors.append(sizes.reshape(-1, 2)[mask].tolist())
    spreads = tuple(1.0 if is_region else head.section.numbers("scale_x_y", float, [1.0])[0] for head in heads)
    coding = AnchorBoxes("squared_sigmoid" if is_squared else "exp", spreads)
    rule = ScoreRule("softmax" if is_region and heads[0].section.whole("softmax", 0) else "sigmoid", quality=(1.0,))
    return list(branches), GridDecoder(tuple(strides), as_anchors(anchors), coding, rule)


def _v1_head(description: Description, heads: list[Layer], classes: int) -> tuple[list[nn.Module], GridDecoder]:
    """One vector of three blocks, each in order of cell: class values, confidences, and boxes."""
    section, image = heads[-1].section, description.image
    side, count, is_softmax = section.whole("side", 7, 1), section.whole("num", 1, 1), section.whole("softmax", 0)
    lengths = [side * side * values for values in (classes, count, 4 * count)]
    if (given := math.prod(vars(heads[-1].shape).values())) != sum(lengths):
        raise section.error(f"it needs {sum(lengths)} values from the layer before it, which has {given}")
    by_class, confidences, boxes = torch.arange(sum(lengths)).split(lengths)
    orders = (
        boxes.view(-1, count, 4).permute(2, 1, 0).flatten(),
        by_class.view(-1, 1, classes).expand(-1, count, -1).permute(2, 1, 0).flatten(),
        confidences.view(-1, count).T.flatten(),
    )

    def forward(m: Any, x: Tensor) -> list[Tensor]:
        maps = [x.flatten(1)[:, order].reshape(-1, len(order) // side**2, side, side) for order in orders]
        if is_softmax:
            maps[1] = maps[1].reshape(-1, classes, count * side, side).softmax(1).reshape(maps[1].shape)
        return maps

    decoder = GridDecoder(
        (image.width // side,),
        (((image.width, image.height),) * count,),
        CenterSize("square" if section.whole("sqrt", 0) else "linear"),
        ScoreRule("none", quality=(1.0,)),
        spacing="even",
    )
    return [Wired(forward, tap=heads[-1].sources[0])], decoder


def _suppression(last: Section) -> NmsSettings:
    """Darknet goes by its last head. Despite its name, greedynms is DIoU with a fixed power."""
    plain = NmsSettings(iou=0.4 if last.kind == "detection" else 0.45, multi_label=True)
    powers = {"greedynms": 0.6, "diounms": last.numbers("beta_nms", float, [0.6])[0]}
    kind = last.options.get("nms_kind")
    if kind == "cornersnms":
        raise last.error("nms_kind=cornersnms is not reproduced; choose another, such as diounms")
    return replace(plain, rule="diou", diou_power=powers[kind]) if kind in powers else plain
