"""Decodes whose results can be worked out by hand."""

import pytest
import torch

from detbake.models.heads.codings import AnchorBoxes, CenterSize, Distances
from detbake.models.heads.grid import GridDecoder, unit_anchors
from detbake.models.heads.scores import CLASS


@pytest.mark.parametrize(
    ("coding", "box"),
    [
        (AnchorBoxes("squared_sigmoid", spread=2.0), [544, 64, 576, 96]),
        (CenterSize(), [528, 48, 560, 80]),
        (Distances(size="exp"), [528, 48, 592, 112]),
    ],
)
@pytest.mark.parametrize("any_size", [False, True])
def test_one_hot_cell_in_a_wide_grid(coding, box, any_size):
    classes = torch.full((1, 1, 12, 20), -9.0)
    classes[0, 0, 2, 17] = 9
    decoder = GridDecoder((32,), unit_anchors([32]), coding, CLASS)
    assert decoder.decode_best([torch.zeros(1, 4, 12, 20), classes], (384, 640), 1, any_size)["boxes"].tolist() == [
        [box]
    ]
