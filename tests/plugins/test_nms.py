"""Every form gives the reference's outputs, bit for bit. "kernel" is the plugin form around a model of the plugin."""

from dataclasses import replace

import hypothesis
import numpy as np
import pytest
import torch
import torchvision
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from detbake.core.errors import InputError
from detbake.core.settings import NmsSettings
from detbake.plugins.reference import efficient_nms, static_demand
from detbake.plugins.static_form import DEPTH, ROOM
from tests.support.nms import nms_graph, run_form

FORMS = ["plugin", "onnx", "static", "kernel"]
each_form = pytest.mark.parametrize("form", FORMS)


def reference(boxes, scores, settings, **changes):
    return list(efficient_nms({"boxes": boxes, "scores": scores}, replace(settings, **changes)).values())


def agreed(form, settings, boxes, scores, **options):
    boxes, scores = np.array(boxes, np.float32), np.array(scores, np.float32)
    expected = reference(boxes, scores, settings)
    outputs = run_form(form, settings, boxes, scores, **options)
    for ours, theirs in zip(outputs[:4], expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    if options.get("indexed"):
        for image, [count] in enumerate(expected[0]):
            cells, classes = outputs[4][image, :count].astype(int), expected[3][image, :count]
            np.testing.assert_array_equal(boxes[image, cells], expected[1][image, :count])
            np.testing.assert_array_equal(scores[image, cells, classes], expected[2][image, :count])
    return expected


def crowd(rng, batch, cells, classes, field=200):
    corners = rng.uniform(0, field, (batch, cells, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(20, 80, corners.shape)], axis=2)
    return boxes.astype(np.float32), (rng.uniform(0, 1, (batch, cells, classes)) ** 3).astype(np.float32)


def chain(length):
    """Each box overlaps only its neighbours, and scores less than the one before."""
    boxes = np.array([0, 0, 100, 100]) + np.arange(length)[:, None] * np.array([30, 0, 30, 0])
    return boxes[None], np.linspace(0.9, 0.3, length).reshape(1, -1, 1)


@pytest.mark.parametrize("seed", range(5))
def test_the_reference_agrees_with_torchvision(seed):
    boxes, scores = crowd(np.random.default_rng(seed), 1, 400, 4)
    count, kept_boxes, _, kept_classes = reference(boxes, scores, NmsSettings(multi_label=True))
    cells, classes = np.nonzero(scores[0] >= 0.25)
    kept = torchvision.ops.batched_nms(*map(torch.tensor, (boxes[0, cells], scores[0, cells, classes], classes)), 0.45)
    assert 50 < len(kept[:300]) == count[0, 0] < len(cells)
    np.testing.assert_array_equal(kept_boxes[0, : count[0, 0]], boxes[0, cells[kept[:300]]])
    np.testing.assert_array_equal(kept_classes[0, : count[0, 0]], classes[kept[:300]])


@each_form
@pytest.mark.parametrize("seed", range(20))
def test_random_batches(form, seed):
    rng = np.random.default_rng(seed)
    boxes, scores = crowd(rng, 3, int(rng.choice([1, 7, 60, 150])), int(rng.choice([1, 2, 5])))
    if seed % 2:  # a coarse grid makes tied scores, and scores and overlaps exactly at the thresholds
        boxes, scores = (boxes / 20).round() * 20, (scores * 8).round() / 8
    flipped, empty = rng.random((2, *boxes.shape[:2])) < 0.05
    boxes[flipped], boxes[empty, 2] = boxes[flipped][:, [2, 3, 0, 1]], boxes[empty, 0]
    scores[1], scores[2, 0, 0] = 0, 1
    settings = NmsSettings(
        conf=float(rng.choice([0, 0.001, 0.25, 0.5, 1])),
        iou=float(rng.choice([0.25, 0.5, 0.7, 1])),
        max_det=int(rng.choice([1, 10, 100])),
        multi_label=bool(rng.integers(2)),
        agnostic=bool(rng.integers(2)),
        max_candidates=int(rng.choice([20, 1000])),
    )
    counts = agreed(form, settings, boxes, scores)[0]
    assert counts[2] > 0
    assert (counts[1] == 0) == (settings.conf > 0)


@st.composite
def candidates(draw):
    """Coarse values make tied scores, empty and flipped boxes, and scores and overlaps exactly at the thresholds."""
    shape = draw(st.integers(1, 2)), draw(st.integers(1, DEPTH))
    boxes = draw(arrays(np.float32, (*shape, 4), elements=st.integers(-2, 6), fill=st.nothing()))
    scores = draw(arrays(np.float32, (*shape, draw(st.integers(1, 5))), elements=st.integers(0, 8), fill=st.nothing()))
    return boxes * 12.5, scores / 8


any_settings = st.builds(
    NmsSettings,
    conf=st.sampled_from([0, 0.001, 0.25, 0.5]),
    iou=st.sampled_from([0.125, 0.25, 0.5, 1]),
    max_det=st.integers(1, 30),
    multi_label=st.booleans(),
    agnostic=st.booleans(),
    max_candidates=st.none() | st.integers(1, 30),
)


@each_form
@hypothesis.settings(max_examples=60, derandomize=True, deadline=None, database=None)
@hypothesis.given(candidates(), any_settings, st.booleans(), st.booleans(), st.sampled_from([None, "cells"]))
def test_any_candidates(form, candidates, settings, indexed, trimmed, cells):
    fixed_shapes = not trimmed or form in ("plugin", "kernel")
    agreed(form, settings, *candidates, indexed=indexed, fixed_shapes=fixed_shapes, cells=cells)


@each_form
@pytest.mark.parametrize(("multi_label", "indexed"), [(False, False), (False, True), (True, False)])
def test_a_larger_max_det_brings_room_in_proportion(form, multi_label, indexed):
    """500 objects of 12 boxes each. The best boxes of the last objects rank behind all 5,000 that one pass takes."""
    rng, objects = np.random.default_rng(0), np.arange(6000) // 12
    corners = np.stack(np.divmod(objects, 25), axis=1) * 50 + rng.integers(0, 4, (6000, 2))
    scores = np.zeros((6000, 2))
    scores[np.arange(6000), objects % 2] = np.linspace(0.9, 0.3, 6000)
    order, settings = rng.permutation(6000), NmsSettings(max_det=600, multi_label=multi_label)
    boxes = np.concatenate([corners, corners + 40], axis=1)
    assert agreed(form, settings, boxes[None, order], scores[None, order], indexed=indexed)[0] == 500


def test_no_top_k_is_too_large_for_tensorrt():
    graph = nms_graph("static", NmsSettings(max_det=1000, multi_label=True), 8400, 80).cleanup()
    counts = [node.inputs[1].values.item() for node in graph.nodes if node.op == "TopK"]
    assert max(counts) == 3840 and sum(counts) > 12_800


def test_the_cpu_takes_more_detections_than_tensorrt():
    settings, corners = NmsSettings(max_det=5000), np.stack(np.divmod(np.arange(4500), 70), axis=1) * 10
    boxes, scores = np.concatenate([corners, corners + 8], axis=1)[None], np.linspace(0.9, 0.3, 4500).reshape(1, -1, 1)
    assert agreed("onnx", settings, boxes, scores, fixed_shapes=False)[0] == 4500
    with pytest.raises(InputError, match="--target cpu"):
        nms_graph("plugin", settings, 4500, 1)


@pytest.mark.parametrize("form", ["plugin", "onnx"])
def test_the_operator_is_given_one_class(form):
    """onnxruntime's CUDA provider waits for the GPU once for each."""
    graph = nms_graph(form, NmsSettings(), 100, 80)
    [node] = [n for g in (graph, *graph.functions) for n in g.nodes if n.op == "NonMaxSuppression"]
    assert node.i(1).op == "Unsqueeze" and node.i(1).inputs[1].values.tolist() == [1]


@pytest.mark.parametrize("form", ["plugin", "onnx"])
def test_classes_stay_apart_beside_a_boundless_box(form):
    boxes = [[[0, 0, 10, 10], [0, 0, 10, 10], [1, 0, 11, 10], [0, 0, 1e18, 1e18]]]
    scores = np.zeros((1, 4, 1200))
    scores[0, range(4), [0, 1199, 1199, 5]] = 0.9, 0.8, 0.7, 0.6
    assert agreed(form, NmsSettings(), boxes, scores)[0] == 3


@each_form
def test_both_thresholds_are_inclusive(form):
    boxes = [[[0, 0, 10, 10], [0, 0, 10, 5], [50, 50, 60, 60], [80, 80, 90, 90]]]
    scores = [[[0.9], [0.8], [0.3], [np.nextafter(np.float32(0.3), np.float32(0))]]]
    count, _, kept, _ = agreed(form, NmsSettings(conf=0.3, iou=0.5), boxes, scores)
    assert kept[0, : count[0, 0]].tolist() == pytest.approx([0.9, 0.3])


@each_form
@pytest.mark.parametrize("conf", [0.001, 0.25])
def test_no_candidates(form, conf):
    boxes, scores = crowd(np.random.default_rng(0), 2, 50, 3)
    assert not any(output.any() for output in agreed(form, NmsSettings(conf=conf), boxes, scores * 1e-4))


@each_form
@pytest.mark.parametrize(("multi_label", "classes"), [(False, [0]), (True, [0, 1])])
def test_labels_for_one_box(form, multi_label, classes):
    count, _, _, found = agreed(form, NmsSettings(multi_label=multi_label), [[[0, 0, 9, 9]]], [[[0.6, 0.5]]])
    assert found[0, : count[0, 0]].tolist() == classes


@pytest.mark.parametrize("form", FORMS[:3])
@pytest.mark.parametrize("multi_label", [False, True])
def test_more_candidates_than_the_cap(form, multi_label):
    settings = NmsSettings(conf=0.1, multi_label=multi_label)
    boxes, scores = crowd(np.random.default_rng(0), 1, 6000, 2, field=40)
    scores += 0.2
    boxes[0, 0], scores[0, 0] = [900, 900, 950, 950], 0.15  # alone, and the worst of all
    capped = agreed(form, settings, boxes, scores)[0]
    assert 0 < capped[0, 0] < reference(boxes, scores, settings, max_candidates=10**5)[0][0, 0]


@each_form
@pytest.mark.parametrize("length", [2, 3, DEPTH - 1, DEPTH])
def test_chains_within_the_depth(form, length):
    assert agreed(form, NmsSettings(), *chain(length))[0] == (length + 1) // 2


def test_a_chain_beyond_the_depth_loses_nothing():
    boxes, scores = (array.astype(np.float32) for array in chain(DEPTH + 20))
    exact = agreed("onnx", NmsSettings(), boxes, scores)[2]
    static = run_form("static", NmsSettings(), boxes, scores)[2]
    assert set(exact[0]) < set(static[0])


def test_more_undecided_boxes_than_the_room_loses_nothing():
    """Of each chain of four, two rounds leave the last two undecided."""
    links, chains = chain(4), ROOM // 2 + 50
    boxes = (links[0] + np.arange(chains).reshape(-1, 1, 1) * [0, 200, 0, 200]).reshape(1, -1, 4).astype(np.float32)
    scores = np.linspace(0.9, 0.3, 4 * chains, dtype=np.float32).reshape(1, -1, 1)
    settings = NmsSettings(max_det=2000)
    assert static_demand(boxes[0], scores[0], settings, 3840, DEPTH) == (3, 2 * chains)
    exact = agreed("onnx", settings, boxes, scores)[2]
    assert set(exact[0]) < set(run_form("static", settings, boxes, scores)[2][0])


OTHER_RULES = [
    *(("static", {"rule": rule, "inclusive": rule == "matrix"}) for rule in ("diou", "matrix", "none")),
    *((form, {"inclusive": True}) for form in FORMS),
]


@pytest.mark.parametrize(("form", "options"), OTHER_RULES, ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_other_rules(form, options, seed):
    boxes, scores = crowd(np.random.default_rng(seed), 2, 150, 3, field=100)
    boxes[:, 1] = boxes[:, 2] = boxes[:, 0]  # Matrix NMS divides by one less the overlap
    plain = NmsSettings(conf=[0, 0.25][seed % 2], multi_label=seed > 1, agnostic=seed == 3)
    result = agreed(form, replace(plain, **options), boxes, scores)
    assert not np.array_equal(result[2], reference(boxes, scores, plain)[2])


@each_form
def test_boxes_whose_area_is_past_fp16(form):
    scores = np.zeros((1, 2, 80))
    scores[0, :, 79] = 0.9, 0.8
    assert agreed(form, NmsSettings(), [[[800, 800, 1200, 1200], [802, 800, 1202, 1200]]], scores)[0] == 1
