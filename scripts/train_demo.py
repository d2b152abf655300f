"""Train the two demo detectors on generated shapes and write them into the package.

    python scripts/train_demo.py [retinanet] [fcos] [--steps N]

Both are torchvision's own models and losses over a very narrow ResNet, so torchvision's inference is their oracle.
"""

import argparse
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.resnet import BasicBlock
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from detbake.images.scenes import SHAPES, make_scene

SIZE = 256
BATCH = 8
WIDTHS = (16, 32, 48, 48)
FOLDER = Path(__file__).parents[1] / "detbake" / "demo"


def narrow_backbone(channels: int) -> BackboneWithFPN:
    layers = OrderedDict(
        conv1=nn.Conv2d(3, WIDTHS[0], 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(WIDTHS[0]),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
        layer1=nn.Sequential(BasicBlock(WIDTHS[0], WIDTHS[0])),
    )
    for stage in (2, 3, 4):
        before, width = WIDTHS[stage - 2], WIDTHS[stage - 1]
        shortcut = nn.Sequential(nn.Conv2d(before, width, 1, 2, bias=False), nn.BatchNorm2d(width))
        layers[f"layer{stage}"] = nn.Sequential(BasicBlock(before, width, 2, shortcut))
    taps = {"layer2": "0", "layer3": "1", "layer4": "2"}
    return BackboneWithFPN(nn.Sequential(layers), taps, list(WIDTHS[1:]), channels, LastLevelP6P7(channels, channels))


def make_model(family: str, **options: object) -> nn.Module:
    options = {"min_size": SIZE, "max_size": SIZE, **options}
    if family == "retinanet":
        return RetinaNet(narrow_backbone(32), len(SHAPES), **options)
    return FCOS(narrow_backbone(64), len(SHAPES), head=FCOSHead(64, 1, len(SHAPES), num_convs=1), **options)


def training_batch(step: int) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
    # Seeds below 10,000 are left for the demo and the tests.
    scenes = [make_scene((SIZE, SIZE), 10_000 + step * BATCH + index) for index in range(BATCH)]
    images = [torch.from_numpy(scene.pixels).permute(2, 0, 1) / 255 for scene in scenes]
    return images, [{"boxes": torch.from_numpy(s.boxes), "labels": torch.from_numpy(s.class_ids)} for s in scenes]


def train(family: str, steps: int) -> None:
    torch.manual_seed(0)
    model = make_model(family).train()
    for name, parameter in model.head.named_parameters():
        # torchvision's 0.01 suits towers of 256 channels; in narrow ones the signal dies out.
        if ".conv." in name and parameter.ndim == 4:
            nn.init.kaiming_normal_(parameter)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        loss = sum(model(*training_batch(step)).values())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"{family} step {step}: loss {loss.item():.3f}", flush=True)
    if family == "retinanet":
        # On so easy a task scores saturate at 1.0, and which of two tied boxes survives NMS is then up to the runtime.
        # So the logits are softened, and shifted to keep the usual threshold about where it was.
        logits = model.head.classification_head.cls_logits
        logits.weight.data *= 0.4
        logits.bias.data = 0.4 * logits.bias.data - 1
    checkpoint = {"model": model.half().state_dict(), "names": list(SHAPES), "imgsz": SIZE}
    torch.save(checkpoint, FOLDER / f"shapes_{family}.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=["retinanet", "fcos"])
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()
    for name in arguments.families:
        train(name, arguments.steps)
