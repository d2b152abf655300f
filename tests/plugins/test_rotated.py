"""Fast-NMS on ProbIoU: the reference against Ultralytics, and the static form against the reference."""

import numpy as np
import pytest
import torch

from detbake.core.settings import NmsSettings
from detbake.models.heads.field_codings import RotatedBoxes, upright_boxes
from detbake.plugins import rotated
from detbake.plugins.reference import efficient_nms
from tests.support.nms import nms_graph, run_graph

FIELDS = [RotatedBoxes().field]


def crowd(objects, copies, images=1):
    """Long boxes that lie side by side, each proposed several times."""
    rng, count = np.random.default_rng(0), objects * copies
    places = np.stack(np.divmod(np.arange(objects), 40), 1) * [70, 22] + 30
    boxes = np.column_stack([places, np.tile([60, 16], (objects, 1)), rng.uniform(-0.8, 2.4, objects)])
    boxes = np.tile(boxes, (images, copies, 1)) + rng.normal(0, [3, 2, 4, 1.5, 0.08], (images, count, 5))
    scores = rng.permuted(np.linspace(0.1, 1, images * count * 2)).reshape(images, count, 2)
    boxes = boxes.astype(np.float32)
    return {"boxes": upright_boxes(torch.tensor(boxes)).numpy(), "scores": scores.astype("f"), "rotated_boxes": boxes}


@pytest.mark.parametrize("options", [{}, {"agnostic": True, "iou": 0.3}, {"multi_label": True, "max_det": 100}])
def test_the_reference_is_ultralytics_rule(options, upstream):
    from ultralytics.utils.nms import non_max_suppression

    given, settings = crowd(500, 3), NmsSettings(**{"iou": 0.7, "max_det": 1500, "rule": "probiou"} | options)
    table = np.dstack([given["rotated_boxes"][..., :4], given["scores"], given["rotated_boxes"][..., 4:]])
    keywords = {name: getattr(settings, name) for name in ("agnostic", "multi_label", "max_det")}
    [rows] = non_max_suppression(torch.tensor(table).mT, settings.conf, settings.iou, nc=2, rotated=True, **keywords)
    found = efficient_nms(given, settings, FIELDS)
    assert 100 <= found["num_dets"].item() == len(rows) < 1200
    np.testing.assert_array_equal(found["det_rotated_boxes"][0, : len(rows)], rows[:, [0, 1, 2, 3, 6]])


def assert_equals_reference(given, settings, cells=None, **options):
    graph = nms_graph("static", settings, cells or given["scores"].shape[1], 2, FIELDS, **options)
    expected = efficient_nms(given, settings, FIELDS)
    for output, (name, values) in zip(run_graph(graph, **given), expected.items(), strict=True):
        np.testing.assert_array_equal(output, values, name)
    return expected["num_dets"].ravel()


@pytest.mark.parametrize(("fixed_shapes", "cells"), [(True, None), (True, "cells"), (False, "cells")])
@pytest.mark.parametrize("options", [{}, {"agnostic": True, "iou": 0.1}, {"multi_label": True}, {"iou": 1.0}])
def test_the_static_form_equals_the_reference(fixed_shapes, cells, options, monkeypatch):
    monkeypatch.setattr(rotated, "BLOCK", 100)
    settings = NmsSettings(**{"iou": 0.6, "conf": 0.5, "max_candidates": 450, "rule": "probiou"} | options)
    assert assert_equals_reference(crowd(60, 5, images=2), settings, cells, fixed_shapes=fixed_shapes).min() > 5


@pytest.mark.parametrize("fixed_shapes", [pytest.param(True, marks=pytest.mark.slow), False])
def test_a_crowd_with_more_candidates_than_one_pass_of_greedy_nms_takes(fixed_shapes):
    settings = NmsSettings(iou=0.5, max_det=2000, rule="probiou", agnostic=True)
    assert 500 < assert_equals_reference(crowd(600, 10), settings, fixed_shapes=fixed_shapes) < 2000


@pytest.mark.parametrize("fixed_shapes", [True, False])
def test_empty_and_flipped_boxes_and_an_image_with_none(fixed_shapes):
    given = crowd(10, 4, images=2)
    given["rotated_boxes"][0, ::3, 2] *= -1
    given["rotated_boxes"][0, ::7, 2:4] = 0
    given["scores"][1] = 0
    counts = assert_equals_reference(given, NmsSettings(iou=0.5, rule="probiou"), fixed_shapes=fixed_shapes)
    assert counts[0] > 10 and counts[1] == 0
