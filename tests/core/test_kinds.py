"""Masks, keypoints and rotated boxes against pycocotools, PyTorch and OpenCV."""

import json
import pickle

import cv2
import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask

from detbake import InputError, Preprocess
from detbake.core.fields import Field, Masks, RawField, kind_of
from detbake.core.fields.rotated_boxes import rotated_corners, shared_areas
from detbake.core.fields.runs import decode_rle, shared_area, unite_runs
from detbake.core.geometry import place
from tests.support.kinds import KEYPOINTS, MASKS, ROTATED, blobs, detections, random_rotated


@pytest.mark.parametrize("size", [(1, 1), (1, 7), (7, 1), (23, 31), (700, 900)])
def test_masks_survive_as_the_rle_that_pycocotools_writes(size):
    low = np.zeros(size, bool)
    low[size[0] // 2 :, size[1] // 3 :] = True
    arrays = [*blobs(size, 4), np.zeros(size, bool), np.ones(size, bool), low, ~low]
    masks = Masks.from_arrays(size, arrays)
    np.testing.assert_array_equal(np.asarray(masks), arrays)
    written = json.loads(json.dumps(kind_of(MASKS).to_json(masks)))
    for array, rle in zip(arrays, written, strict=True):
        assert rle["counts"] == coco_mask.encode(np.asfortranarray(array, np.uint8))["counts"].decode()
    np.testing.assert_array_equal(kind_of(MASKS).from_json(MASKS, written, size), arrays)
    assert masks.areas.tolist() == [array.sum() for array in arrays]
    for index, array in enumerate(arrays):
        assert shared_area(masks.runs(0), masks.runs(index)) == (arrays[0] & array).sum()
        np.testing.assert_array_equal(
            Masks(size, [unite_runs([masks.runs(0), masks.runs(index)])])[0], arrays[0] | array
        )


@pytest.mark.parametrize("counts", ["", "!", "o", "5", "é", [3, 2], [-1, 13], [[12]]])
def test_counts_of_no_such_image_are_refused(counts):
    with pytest.raises(ValueError, match="counts"):
        decode_rle(counts, (3, 4))


@pytest.mark.parametrize(
    ("original", "canvas", "placement"),
    [
        ((240, 320), (64, 64), "center"),
        ((240, 320), (48, 64), "center"),
        ((320, 160), (64, 64), "top_left"),
        ((100, 333), (64, 96), "stretch"),
        ((12, 10), (64, 64), "stretch"),
    ],
)
def test_a_mask_is_the_enlarged_logits_inside_its_box(original, canvas, placement):
    rng, at = np.random.default_rng(0), place(original, canvas, Preprocess(placement=placement))
    prototypes = rng.normal(size=(4, canvas[0] // 4, canvas[1] // 4)).astype("f")
    boxes = np.array([(-5, -5, 99, 99), (10.3, 12.7, 30.2, 41.9), (20, 20, 20, 40), (0, 30, 9, 70)], "f")
    rows = rng.normal(size=(4, 4)).astype("f")
    masks = pickle.loads(pickle.dumps(kind_of(MASKS).restore(RawField(MASKS, rows, boxes, [prototypes]), at)))
    y, x = np.mgrid[: original[0], : original[1]]
    u, v = (x + 0.5) / original[1] * at.resized[1] + at.left, (y + 0.5) / original[0] * at.resized[0] + at.top
    grid = torch.tensor(np.stack([u / canvas[1], v / canvas[0]], 2)[None] * 2 - 1)
    logits = torch.tensor(np.tensordot(rows, prototypes, 1)[None]).double()
    enlarged = torch.nn.functional.grid_sample(logits, grid, padding_mode="border", align_corners=False)[0].numpy()
    for mask, values, (x1, y1, x2, y2) in zip(masks, enlarged, at.restore(boxes), strict=True):
        expected = (values > 0) & (x >= x1) & (x < x2) & (y >= y1) & (y < y2)
        assert (mask == expected)[np.abs(values) > 1e-5].all()
    assert masks.areas[0] > 0.2 * x.size and masks.areas[2] == 0


def test_keypoints_return_through_the_padding_and_are_clipped():
    rows = np.array([[(32, 32, 0.9), (70, 2, 0.4)]], "f")
    raw = RawField(KEYPOINTS, rows, np.zeros((1, 4), "f"), [])
    restored = kind_of(KEYPOINTS).restore(raw, place((100, 200), (64, 64), Preprocess()))
    np.testing.assert_allclose(restored, [[(100, 50, 0.9), (200, 0, 0.4)]])


def test_a_rotated_box_turns_clockwise_and_is_not_clipped():
    raw = RawField(ROTATED, np.array([(2, 32, 40, 8, 2.0)], "f"), np.zeros((1, 4), "f"), [])
    restored = kind_of(ROTATED).restore(raw, place((64, 128), (64, 64), Preprocess()))
    np.testing.assert_allclose(restored, [(4, 32, 80, 16, 2.0)], rtol=1e-6)
    expected = cv2.boxPoints(((4, 32), (80, 16), np.degrees(2.0)))
    np.testing.assert_allclose(rotated_corners(restored)[0], np.roll(expected, -1, axis=0), atol=1e-4)


def test_a_stretched_rotated_box_keeps_its_centre_area_and_longer_side():
    at, rows = place((100, 300), (64, 64), Preprocess(placement="stretch")), random_rotated(50, 64)
    restored = kind_of(ROTATED).restore(RawField(ROTATED, rows, np.zeros((50, 4), "f"), []), at)
    for ours, exact in zip(rotated_corners(restored), rotated_corners(rows) * (300 / 64, 100 / 64), strict=True):
        np.testing.assert_allclose(ours.mean(0), exact.mean(0), atol=1e-3)
        assert cv2.contourArea(ours.astype("f")) == pytest.approx(cv2.contourArea(exact.astype("f")), rel=1e-4)
        side = np.linalg.norm(np.diff(exact[:3], axis=0), axis=1).argmax()
        np.testing.assert_allclose(ours[side + 1] - ours[side], exact[side + 1] - exact[side], atol=1e-3)


def test_the_shared_area_of_rotated_boxes_is_opencvs():
    first, second = random_rotated(300, 40), random_rotated(300, 40, seed=1)
    pairs = zip(rotated_corners(first).astype("f"), rotated_corners(second).astype("f"), strict=True)
    expected = np.array([cv2.intersectConvexConvex(*pair)[0] for pair in pairs])
    assert 30 < np.count_nonzero(expected) < 290
    np.testing.assert_allclose(shared_areas(first, rotated_corners(second)), expected, atol=1e-2)
    np.testing.assert_allclose(shared_areas(first, rotated_corners(first)), first[:, 2] * first[:, 3], rtol=1e-5)


def test_rows_of_every_field_are_selected():
    found = detections(5)
    for rows, kept in ((found.scores < found.scores[2], [3, 4]), (slice(1, 3), [1, 2]), (-1, [4]), ([], [])):
        np.testing.assert_array_equal(found[rows].masks, np.asarray(found.masks)[kept])
        np.testing.assert_array_equal(found[rows].keypoints, found.keypoints[kept])
        np.testing.assert_array_equal(found[rows].rotated_boxes, found.rotated_boxes[kept])
    plain = detections(5, fields=())
    assert plain.masks is plain.keypoints is plain.rotated_boxes is None


@pytest.mark.parametrize("name", ["masks", "keypoints", "rotated_boxes"])
def test_a_kinds_name_and_shape_are_its_own(name):
    with pytest.raises(InputError, match="cannot be named"):
        Field(name, (5,))
    with pytest.raises(InputError, match="needs"):
        kind_of(wrong := Field(name, (7,), name)).check(wrong)
