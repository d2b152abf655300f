"""PP-YOLOE and PP-YOLOE+: no anchors, and a distribution over each side's distance. Levels come coarsest first."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from detbake.core.metadata import Assumption
from detbake.core.settings import NmsSettings
from detbake.models.formats.checkpoint import Checkpoint
from detbake.models.formats.paddle_config import IMAGENET, PLAIN, PaddleConfig
from detbake.models.heads.codings import Distances
from detbake.models.heads.grid import GridDecoder, unit_anchors
from detbake.models.heads.scores import CLASS
from detbake.models.layers.blocks import Wired, spatial_pyramid
from detbake.models.layers.path_aggregation import both_ways
from detbake.models.layers.resnet import staged
from detbake.models.layers.state import State
from detbake.models.model import Model
from detbake.models.norm_statistics import settle_activation

_SECTIONS = ("CSPResNet", "CustomCSPPAN", "PPYOLOEHead")
_OR_SET = "--cfg FILE, or --set mean=R,G,B and --set std=R,G,B"
_IMAGENET_GUESS = Assumption("family", "PP-YOLOE's ImageNet mean and std", f"--family ppyoloe-plus, {_OR_SET}")
_PLUS_GUESS = Assumption("family", "PP-YOLOE+'s input from 0 to 1", f"--family ppyoloe, {_OR_SET}")


def is_ppyoloe(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has PP-YOLOE's backbone and head."""
    return checkpoint.has("yolo_head.pred_reg") and checkpoint.has("backbone.stem")


def is_plus(checkpoint: Checkpoint) -> bool:
    """Only PP-YOLOE+ has alphas, but not every PP-YOLOE+ has."""
    has_alphas = any(name.endswith(".alpha") for name in checkpoint.tensors)
    return PaddleConfig(checkpoint.cfg).preprocess(PLAIN if has_alphas else IMAGENET).mean == PLAIN.mean


def load(checkpoint: Checkpoint, plus: bool) -> Model:
    """Rebuild a PP-YOLOE or PP-YOLOE+. Raises InputError for a tensor or a config entry that does not fit."""
    state, config = State(checkpoint.tensors), PaddleConfig(checkpoint.cfg)
    body, neck, head = state / "backbone", state / "neck", state / "yolo_head"
    for training_only in (state / "aux_head", head / "anchor_points", head / "stride_tensor"):
        training_only.discard()
    in_body, in_neck, in_head = (_Parts(config, name) for name in _SECTIONS)
    stem = [in_body.unit(body / "stem.conv1", 2), in_body.unit(body / "stem.conv2")]
    stem += [in_body.unit(body / "stem.conv3")] if body / "stem.conv3" else []
    bins, classes = tuple((head / "proj_conv.weight").values()), (head / "pred_cls.0").shape()[0]
    strides = tuple(32 >> level for level in range(len((head / "pred_cls").members())))
    config.require("PPYOLOEHead.fpn_strides", list(strides))
    network = Wired(
        _forward,
        body=staged(nn.Sequential(*stem), [in_body.stage(stage) for stage in (body / "stages").members()]),
        neck=Wired(
            both_ways,
            down=[in_neck.neck_stage(stage) for stage in (neck / "fpn_stages").members()],
            down_routes=[in_neck.unit(route) for route in (neck / "fpn_routes").members()],
            up=[in_neck.neck_stage(stage) for stage in (neck / "pan_stages").members()],
            up_routes=[in_neck.unit(route, 2) for route in (neck / "pan_routes").members()],
        ),
        heads=[in_head.head(head, level, len(bins), classes) for level in range(len(strides))],
    )
    state.require_all_used()
    preprocess = config.preprocess(PLAIN if plus else IMAGENET)
    guesses = config.guesses(640, _PLUS_GUESS if plus else _IMAGENET_GUESS)
    if not any(config.get(f"{section}.act", None) for section in _SECTIONS):
        guesses += (settle_activation(network, preprocess, checkpoint.overrides),)
    if not checkpoint.cfg:
        guesses += (Assumption("cfg", "the stock config's resizing, cell offset and NMS", "--cfg FILE"),)
    coding = Distances(config.get("PPYOLOEHead.grid_cell_offset", 0.5), bins)
    return Model(
        network=network,
        decoder=GridDecoder(
            strides, unit_anchors(strides), coding, CLASS, pairs_per_class=config.pairs_per_class("PPYOLOEHead.nms")
        ),
        classes=classes,
        preprocess=preprocess,
        nms=config.suppression("PPYOLOEHead.nms", NmsSettings(iou=0.7, multi_label=True)),
        size=config.size(640),
        stride=32,
        assumptions=guesses,
    )


def _forward(m: Any, x: Tensor) -> list[Tensor]:
    return [head_map for head, feature in zip(m.heads, m.neck(m.body(x)), strict=True) for head_map in head(feature)]


def _mean(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True)


class _Parts:
    """Builds the blocks of one section of the config, which has its own activation."""

    def __init__(self, config: PaddleConfig, section: str) -> None:
        self.activation = config.activation(section, "swish")

    def unit(self, state: State, stride: int = 1) -> nn.Sequential:
        return nn.Sequential((state / "conv").conv(stride), (state / "bn").norm(), self.activation())

    def rep_block(self, state: State) -> nn.Module:
        if state / "conv.weight":  # saved after the two branches were merged
            (state / "alpha").discard()
            return nn.Sequential((state / "conv").conv(bias=True), self.activation())
        alpha = (state / "alpha").values()[0] if state / "alpha" else 0
        return Wired(
            lambda m, x: m.act(m.wide(x) + (m.narrow(x) * alpha if alpha else m.narrow(x))),
            wide=self.unit(state / "conv1")[:2],
            narrow=self.unit(state / "conv2")[:2],
            act=self.activation(),
        )

    def block(self, state: State) -> nn.Module:
        return nn.Sequential(self.unit(state / "conv1"), self.rep_block(state / "conv2"))

    def cross_stage(self, state: State, blocks: list[nn.Module], attention: nn.Module) -> nn.Module:
        return Wired(
            lambda m, x: m.join(m.attention(torch.cat([m.passed(x), m.worked(x)], 1))),
            passed=self.unit(state / "conv1"),
            worked=nn.Sequential(self.unit(state / "conv2"), *blocks),
            attention=attention,
            join=self.unit(state / "conv3"),
        )

    def stage(self, state: State) -> nn.Module:
        blocks: list[nn.Module] = [
            Wired(lambda m, x: x + m.block(x), block=self.block(block)) for block in (state / "blocks").members()
        ]
        gate = (state / "attn.fc").conv(bias=True)
        attention = Wired(lambda m, x: x * functional.hardsigmoid(m.gate(_mean(x))), gate=gate)
        return nn.Sequential(self.unit(state / "conv_down", 2), self.cross_stage(state, blocks, attention))

    def neck_stage(self, container: State) -> nn.Module:
        stages = []
        for state in container.members():
            blocks = [self.block(block) for block in (state / "convs").members()]
            if state / "convs.spp":
                pooling = nn.Sequential(spatial_pyramid(), self.unit(state / "convs.spp.conv"))
                blocks.insert((len(blocks) + 1) // 2, pooling)
            stages.append(self.cross_stage(state, blocks, nn.Identity()))
        return nn.Sequential(*stages)

    def attention(self, state: State) -> nn.Module:
        after: nn.Module = nn.Identity()
        if state / "conv":
            after = (self.unit if state / "conv.bn" else self.rep_block)(state / "conv")
        return Wired(
            lambda m, x: m.after(x * m.gate(_mean(x)).sigmoid()), gate=(state / "fc").conv(bias=True), after=after
        )

    def head(self, state: State, level: int, bins: int, classes: int) -> nn.Module:
        return Wired(
            lambda m, x: [m.boxes(m.box_stem(x)), m.classes(m.class_stem(x) + x)],
            box_stem=self.attention(state / "stem_reg" / level),
            class_stem=self.attention(state / "stem_cls" / level),
            boxes=(state / "pred_reg" / level).conv(bias=True, outputs=4 * bins),
            classes=(state / "pred_cls" / level).conv(bias=True, outputs=classes),
        )
