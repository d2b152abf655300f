"""Made-up masks, keypoints and rotated boxes."""

import functools

import cv2
import numpy as np
import torch
from torch import nn

from detbake import CustomModel, Detections, Distances, Preprocess
from detbake.core.fields import Field, ImageMap, Masks
from detbake.models.heads import field_codings

MASKS = Field("masks", (4,), "masks", (ImageMap("prototypes", 4, 4),))
KEYPOINTS = Field("keypoints", (17, 3), "keypoints")
ROTATED = Field("rotated_boxes", (5,), "rotated_boxes")
RIPENESS = Field("ripeness", (3,))


def blobs(size, count, seed=0):
    """Bool arrays with several parts and holes."""
    noise = np.random.default_rng(seed).normal(size=(count, 6, 6))
    return [cv2.resize(each, size[::-1], interpolation=cv2.INTER_CUBIC) > 0.2 for each in noise]


def random_rotated(count, extent, seed=0):
    low, high = (0, 0, 3, 3, -3), (extent, extent, 30, 30, 3)
    return np.random.default_rng(seed).uniform(low, high, (count, 5)).astype("f")


def detections(count, fields=(MASKS, KEYPOINTS, ROTATED, RIPENESS), seed=0, field_seed=0):
    """Boxes of 40 px in an image of 200 x 300. Another `field_seed` changes the fields and nothing else."""
    corners = np.random.default_rng(seed).integers(0, (260, 160), (count, 2))
    rng, arrays = np.random.default_rng([seed, field_seed]), np.zeros((count, 200, 300), bool)
    for array, (x, y), blob in zip(arrays, corners, blobs((40, 40), count, [seed, field_seed]), strict=True):
        array[y : y + 40, x : x + 40] = blob
    points = corners[:, None] + rng.uniform(0, 40, (count, 17, 2))
    columns = {
        MASKS: Masks.from_arrays((200, 300), arrays),
        KEYPOINTS: np.dstack([points, rng.uniform(0, 1, (count, 17))]).astype("f"),
        ROTATED: np.column_stack([corners + 20, [(44, 12)] * count, rng.uniform(-1, 2, count)]).astype("f"),
        RIPENESS: rng.normal(size=(count, 3)).astype("f"),
    }
    boxes, scores = np.hstack([corners, corners + 40]).astype("f"), np.linspace(0.9, 0.3, count, dtype="f")
    located = (boxes, scores, np.zeros(count, np.int32), ["a"] * count, 300, 200)
    return Detections(*located, columns={field: columns[field] for field in fields})


class _Network(nn.Module):
    """One level, with a map for each field, and then the prototypes."""

    def __init__(self, codings):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.prototypes = nn.Conv2d(3, 16, 8, 8), nn.Conv2d(3, 4, 4, 4)
        self.heads = nn.ModuleList(nn.Conv2d(16, n, 3, 1, 1) for n in (4, 2, *(coding.values for coding in codings)))
        self.heads[0].bias.data += 1
        self.heads[1].weight.data *= 8

    def forward(self, x):
        features = self.stem(x).relu()
        return [[head(features) for head in self.heads], self.prototypes(x - 0.5)]


@functools.cache
def model_of_every_kind():
    """A custom model with masks, five keypoints, rotated boxes and plain values."""
    codings = (
        field_codings.Masks(4),
        field_codings.Keypoints(5),
        field_codings.RotatedBoxes(),
        field_codings.Values("ripeness", 3),
    )
    return CustomModel(_Network(codings).eval(), 64, Preprocess(), boxes=Distances(), fields=codings)


def assert_same_fields(expected, found, pixels=0.01, least_iou=0.999):
    """For two runs of `model_of_every_kind`."""
    assert len(found) == len(expected) > 5
    for name in ("keypoints", "rotated_boxes", "ripeness"):
        np.testing.assert_allclose(found.fields[name], expected.fields[name], atol=pixels)
    ours, theirs = np.asarray(found.masks), np.asarray(expected.masks)
    assert (ours & theirs).sum() > least_iou * (ours | theirs).sum()
