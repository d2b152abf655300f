"""Matching detections by class, position and score, never by row."""

import numpy as np


def count_matches(expected, found, pixels, score):
    """Both are (boxes, scores, class ids). Each found detection answers for at most one expected."""
    boxes, scores, classes = (np.asarray(column) for column in found)
    free = np.ones(len(scores), bool)
    for box, value, class_id in zip(*expected, strict=True):
        distance = np.abs(boxes.reshape(-1, 4) - np.asarray(box)).max(axis=1)
        fits = free & (classes == class_id) & (distance <= pixels) & (np.abs(scores - value) <= score)
        if fits.any():
            free[np.where(fits, distance, np.inf).argmin()] = False
    return int((~free).sum())


def columns(detections):
    return detections.boxes, detections.scores, detections.class_ids


def assert_same(expected, found, pixels=0.05, score=1e-3, least=1):
    """The default tolerances are for FP32 sums taken in another order. Two empty results prove nothing."""
    assert len(expected[1]) >= least
    assert count_matches(expected, found, pixels, score) == len(expected[1]) == len(found[1])
