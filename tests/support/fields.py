"""A custom model with a made-up field."""

import functools

import torch
from torch import nn

from detbake import CustomModel, Distances, Preprocess, Values


class Orchard(nn.Module):
    """Two levels. Each gives distances, two classes, and three numbers that no part of detbake knows."""

    def __init__(self, in_one_map):
        super().__init__()
        torch.manual_seed(0)
        self.stages = nn.ModuleList([nn.Conv2d(3, 16, 8, 8), nn.Conv2d(16, 16, 2, 2)])
        self.heads = nn.ModuleList(nn.ModuleList(nn.Conv2d(16, n, 3, 1, 1) for n in (4, 2, 3)) for _ in self.stages)
        self.in_one_map = in_one_map
        for boxes, classes, _ in self.heads:
            boxes.bias.data += 1
            classes.weight.data *= 8

    def forward(self, x):
        levels = []
        for stage, heads in zip(self.stages, self.heads, strict=True):
            x = stage(x).relu()
            maps = [head(x) for head in heads]
            levels.append(torch.cat(maps, 1) if self.in_one_map else maps)
        return levels


def decode(*maps):
    """The same decode, written out."""
    tables = []
    for stride, level in zip((8, 16), (maps[:3], maps[3:]), strict=True):
        distances, classes, ripeness = (head.flatten(2).transpose(1, 2) for head in level)
        y, x = torch.meshgrid(*(torch.arange(side) + 0.5 for side in level[0].shape[2:]), indexing="ij")
        points = torch.stack([x, y], 2).reshape(-1, 2)
        boxes = torch.cat([points - distances[..., :2], points + distances[..., 2:]], 2) * stride
        tables.append((boxes, classes.sigmoid(), ripeness.tanh()))
    return [torch.cat(column, 1) for column in zip(*tables, strict=True)]


@functools.cache
def own_model(way="tuple"):
    """`way` is how the model is described: a "tuple" of maps, "one map", or a decode "function"."""
    described = {"decode": decode} if way == "function" else {"boxes": Distances()}
    fields = (Values("ripeness", 3, torch.tanh),)
    return CustomModel(Orchard(way == "one map").eval(), 64, Preprocess(), fields=fields, **described)
