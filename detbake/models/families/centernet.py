"""CenterNet on ResNet or DLA-34: one heat map at stride 4, whose 3x3 peaks take the place of NMS."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.core.settings import Preprocess
from detbake.models.formats.checkpoint import Checkpoint
from detbake.models.formats.origins import require_research_code
from detbake.models.heads.codings import CenterSize
from detbake.models.heads.grid import GridDecoder, unit_anchors
from detbake.models.heads.scores import HEATMAP
from detbake.models.layers.blocks import Wired
from detbake.models.layers.resnet import block, normalised, resnet, staged
from detbake.models.layers.state import State
from detbake.models.model import IMAGENET_MEAN, IMAGENET_STD, NMS_FREE, Model, guessed_size

_PREPROCESS = Preprocess(
    restore="nominal",
    pad=(0, 0, 0),
    color="bgr",
    mean=(0.408, 0.447, 0.470),
    std=(0.289, 0.274, 0.278),
    interpolation="warp",
)
_ASSUMPTION = Assumption(
    "family", "COCO's mean and std", "--family centernet-pascal, or --set mean=B,G,R and --set std=B,G,R"
)


def is_centernet(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has CenterNet's heat-map and size heads."""
    return checkpoint.has("hm") and checkpoint.has("wh")


def load(checkpoint: Checkpoint, pascal: bool) -> Model:
    """Rebuild a CenterNet, with Pascal VOC's settings if `pascal`. Raises InputError for another backbone."""
    require_research_code(checkpoint.module, r"(src\.)?(lib\.)?models\.networks(\.\w+)+")
    state = State(checkpoint.tensors)
    if not (state / "deconv_layers" or state / "ida_up"):
        raise InputError(
            "it holds a CenterNet on a backbone other than ResNet or the deformable DLA-34; "
            "describe it with detbake.CustomModel"
        )
    heat = _head(state / "hm")
    network = Wired(
        _forward,
        features=_dla(state) if state / "ida_up" else _resnet(state),
        heat=heat,
        size=_head(state / "wh", outputs=2),
        offset=_head(state / "reg", outputs=2) if state / "reg" else None,
    )
    state.require_all_used()
    coding = CenterSize("linear", offset=0.0 if state / "reg" else 0.5)
    return Model(
        network=network,
        decoder=GridDecoder((4,), unit_anchors([4]), coding, HEATMAP),
        classes=int(heat[-1].out_channels),  # type: ignore[arg-type]
        # Its Pascal models apply ImageNet's RGB figures to BGR.
        preprocess=replace(_PREPROCESS, mean=IMAGENET_MEAN, std=IMAGENET_STD) if pascal else _PREPROCESS,
        nms=NMS_FREE,
        size=(512, 512),
        stride=32,
        assumptions=(guessed_size((512, 512)), *([] if pascal else [_ASSUMPTION])),
    )


def _forward(m: Any, x: Tensor) -> list[Tensor]:
    feature = m.features(x)
    size = m.size(feature)
    return [torch.cat([m.offset(feature) if m.offset else size * 0, size], 1), m.heat(feature)]


def _head(state: State, outputs: int | None = None) -> nn.Sequential:
    if state / "weight":
        return nn.Sequential(state.conv(bias=True, outputs=outputs))
    return nn.Sequential((state / 0).conv(bias=True), nn.ReLU(), (state / 2).conv(bias=True, outputs=outputs))


def _deformable(state: State) -> nn.Module:
    return state.deformable(state / "conv_offset_mask", bias=True)


def _resnet(state: State) -> nn.Module:
    container = state / "deconv_layers"
    layers: list[nn.Module] = []
    for index, member in enumerate(container.members(step=3)):
        conv = _deformable(member) if member / "conv_offset_mask" else member.upconv()
        layers += [conv, (container / (3 * index + 1)).norm(), nn.ReLU()]
    return Wired(lambda m, x: m.up(m.body(x)[-1]), body=resnet(state, state), up=nn.Sequential(*layers))


def _dla(state: State) -> nn.Module:
    base = state / "base"
    (base / "fc").discard()
    starts = [normalised(base / name, stride) for name, stride in (("base_layer", 1), ("level0", 1), ("level1", 2))]
    stem = nn.Sequential(*(layer for start in starts for layer in (start, nn.ReLU())))
    return Wired(
        _aggregate,
        body=staged(stem, [_tree(base / f"level{level}", 2, keeps_input=level > 2) for level in range(2, 6)]),
        rounds=[nn.ModuleList(_merges(state / f"dla_up.ida_{index}", index + 1)) for index in range(3)],
        last=_merges(state / "ida_up", 2),
    )


def _tree(state: State, stride: int, keeps_input: bool = False) -> nn.Module:
    """Takes a tensor, and those that its last root must join as well."""
    pool = nn.MaxPool2d(stride) if stride > 1 else nn.Identity()
    if state / "tree1.tree1":
        (state / "project").discard()  # upstream computes it, and its first subtree then ignores it
        first, second = _tree(state / "tree1", stride), _tree(state / "tree2", 1)
        return Wired(_branch, first=first, second=second, pool=pool, keeps_input=keeps_input)
    shortcut = nn.Sequential(pool, normalised(state / "project")) if state / "project" else pool
    root = nn.Sequential((state / "root.conv").conv(), (state / "root.bn").norm(), nn.ReLU())
    first, second = block(state / "tree1", stride, shortcut), block(state / "tree2", 1, None)
    return Wired(_leaf, first=first, second=second, root=root, pool=pool, keeps_input=keeps_input)


def _branch(m: Any, x: Tensor, *joined: Tensor) -> Tensor:
    first = m.first(x)
    return m.second(first, *joined, *[m.pool(x)] * m.keeps_input, first)


def _leaf(m: Any, x: Tensor, *joined: Tensor) -> Tensor:
    first = m.first(x)
    return m.root(torch.cat([m.second(first), first, *joined, *[m.pool(x)] * m.keeps_input], 1))


def _merges(state: State, count: int) -> list[nn.Module]:
    """Each takes a coarse map and a finer one, and gives a map of the finer one's size."""

    def unit(place: State) -> nn.Module:
        return nn.Sequential(_deformable(place / "conv"), (place / "actf.0").norm(), nn.ReLU())

    return [
        Wired(
            lambda m, coarse, fine: m.node(m.up(m.project(coarse)) + fine),
            project=unit(state / f"proj_{number}"),
            up=(state / f"up_{number}").upconv(depthwise=True),
            node=unit(state / f"node_{number}"),
        )
        for number in range(1, count + 1)
    ]


def _merge_into(maps: list[Tensor], merges: nn.ModuleList) -> list[Tensor]:
    """Bring all of `maps`, finest first, to the size of the first, each merged with the one before."""
    merged = maps[:1]
    for coarse, merge in zip(maps[1:], merges, strict=True):
        merged.append(merge(coarse, merged[-1]))
    return merged


def _aggregate(m: Any, x: Tensor) -> Tensor:
    maps = m.body(x)
    results: list[Tensor] = []
    for merges in m.rounds:
        start = -len(merges) - 1
        maps[start:] = _merge_into(maps[start:], merges)
        results.insert(0, maps[-1])
    return _merge_into(results, m.last)[-1]
