"""The tiny detector that the files of tests/artifacts/version2 were exported from. It must never change."""

import numpy as np
import torch
from torch import nn

from detbake import CustomModel, Distances, Preprocess


class Tiny(nn.Module):
    """Two levels, each with one map of four distances and three classes."""

    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU())
        self.coarse = nn.Sequential(nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU())
        self.heads = nn.ModuleList(nn.Conv2d(16, 7, 1) for _ in range(2))
        random = np.random.RandomState(0)  # NumPy keeps this stream the same in every version, which torch does not
        for conv in (layer for layer in self.modules() if isinstance(layer, nn.Conv2d)):
            weights = random.normal(0, (2 / conv.weight[0].numel()) ** 0.5, tuple(conv.weight.shape))
            conv.weight.data, conv.bias.data = torch.tensor(weights, dtype=torch.float32), torch.zeros(len(weights))
        for head in self.heads:
            head.weight.data[:4] *= 0.2
            head.bias.data = torch.tensor([2.0] * 4 + [-2.0] * 3)

    def forward(self, x):
        fine = self.fine(x)
        return [self.heads[0](fine), self.heads[1](self.coarse(fine))]


def stored_model():
    return CustomModel(Tiny().eval(), (96, 128), Preprocess(mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25)), Distances())
