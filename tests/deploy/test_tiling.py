"""Tiles, against the objects that were drawn."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from detbake import Detections, Detector, InputError
from detbake.core.fields import Masks
from detbake.core.geometry import box_iou
from detbake.deploy.tiling import merge_tiles, tile_windows
from detbake.images.scenes import make_scene
from tests.support.commands import run
from tests.support.kinds import KEYPOINTS, MASKS, RIPENESS, ROTATED

SIZE = (230, 300)


@pytest.mark.parametrize("size", [(100, 100), (20, 101), (230, 300), (1000, 181)])
def test_tiles_cover_the_image_and_overlap(size):
    whole, *tiles = tile_windows(size, (100, 100)).tolist()
    assert whole == [0, 0, size[1], size[0]]
    assert bool(tiles) == (max(size) > 100)
    for axis in (0, 1) if tiles else ():
        spans = np.array(sorted({(tile[axis], tile[axis + 2]) for tile in tiles}))
        assert (spans[0, 0], spans[-1, 1]) == (0, whole[axis + 2])
        assert (spans[:-1, 1] - spans[1:, 0] >= 20).all()


def bar(x, y, length, width, degrees):
    mask = np.zeros(SIZE, np.uint8)
    cv2.fillConvexPoly(mask, cv2.boxPoints(((x, y), (length, width), degrees)).round().astype(np.int32), 1)
    return mask


def seen_in(window, objects, fields, is_blind=False):
    """What a perfect detector finds of each mask in a window. Keypoints are 17 of the mask's own pixels."""
    left, top, right, bottom = window.tolist()
    crops = {n: mask[top:bottom, left:right] for n, mask in enumerate(objects) if not is_blind}
    crops = {n: crop for n, crop in crops.items() if crop.sum() > 20}
    boxes, rotated, keypoints = [], [], []
    for n, crop in crops.items():
        x, y, width, height = cv2.boundingRect(crop)
        boxes.append((x, y, x + width, y + height))
        centre, sides, degrees = cv2.minAreaRect(cv2.findNonZero(crop))
        rotated.append((*centre, *sides, np.radians(degrees)))
        points = points_of(objects[n]) - (left, top)
        is_inside = ((points >= 0) & (points < crop.shape[::-1])).all(axis=1, keepdims=True)
        keypoints.append(np.hstack([points * is_inside, is_inside]))
    columns = {
        MASKS: Masks.from_arrays((bottom - top, right - left), crops.values()),
        ROTATED: np.array(rotated, "f").reshape(-1, 5),
        KEYPOINTS: np.array(keypoints, "f").reshape(-1, 17, 3),
        RIPENESS: np.array([[n] * 3 for n in crops], "f").reshape(-1, 3),
    }
    scores, count = np.array([0.9 - 0.1 * n for n in crops], "f"), len(crops)
    located = (np.array(boxes, "f").reshape(-1, 4), scores, np.zeros(count, np.int32), ["a"] * count)
    return Detections(*located, right - left, bottom - top, columns={field: columns[field] for field in fields})


def points_of(mask):
    points = cv2.findNonZero(mask).reshape(-1, 2)
    return points[np.linspace(0, len(points) - 1, 17).astype(int)]


@pytest.mark.parametrize("is_blind", [False, True], ids=["with the whole image", "from parts alone"])
@pytest.mark.parametrize("fields", [(MASKS, KEYPOINTS, RIPENESS), (ROTATED, RIPENESS)], ids=["masks", "rotated"])
def test_each_object_comes_out_once_and_whole(fields, is_blind):
    # One crosses every column of tiles, one lies where four overlap, and two lie side by side on a seam.
    objects = [bar(150, 30, 260, 20, 3), bar(83, 82, 14, 14, 0), bar(140, 160, 90, 8, 45), bar(152, 150, 90, 8, 45)]
    windows = tile_windows(SIZE, (100, 100))
    results = [seen_in(window, objects, fields, is_blind and n == 0) for n, window in enumerate(windows)]
    found, expected = merge_tiles(results, windows), seen_in(windows[0], objects, fields)
    assert sum(map(len, results)) > 12
    assert found.fields["ripeness"][:, 0].tolist() == [0, 1, 2, 3]
    if MASKS in fields:
        assert found.boxes.tolist() == expected.boxes.tolist()
        assert np.array_equal(found.masks, objects)
        assert found.keypoints.tolist() == expected.keypoints.tolist()
    else:
        apart = np.linalg.norm(found.corners[:, :, None] - expected.corners[:, None], axis=3)
        assert apart.min(axis=2).max() < 3  # each part's angle is fitted to whole pixels


def test_slanted_neighbours_that_different_windows_see_stay_apart():
    objects, windows = [bar(45, 50, 80, 6, 45), bar(53, 42, 80, 6, 45)], tile_windows(SIZE, (100, 100))
    results = [seen_in(window, objects[n : n + 1], [ROTATED]) for n, window in enumerate(windows)]
    assert box_iou(results[0].boxes, results[1].boxes) > 0.5
    assert len(merge_tiles(results, windows)) == 2


def test_tiles_find_what_the_whole_image_is_too_large_for(exported, tmp_path):
    scenes = [make_scene((256, 256), seed) for seed in range(6)]
    pixels = np.hstack([scene.pixels for scene in scenes])
    truth = np.vstack([scene.boxes + np.array([256 * n, 0] * 2) for n, scene in enumerate(scenes)])
    Image.fromarray(pixels).save(path := tmp_path / "wide.png")
    detector = Detector(exported(), tile=True, conf=0.5)
    found, plain = detector(path), Detector(exported(), conf=0.5)(path)
    recalls = [(box_iou(truth, each.boxes).max(axis=1, initial=0) > 0.7).mean() for each in (found, plain)]
    assert recalls[0] > 0.9 > 0.5 > recalls[1]
    assert len(found) <= 1.15 * len(truth)
    assert (np.diff(found.scores) <= 0).all()
    record = json.loads(run("predict", exported(), path, "--tile", "--conf", 0.5, "--jsonl", "-").stdout)
    assert record == found.to_dict()
    assert detector(pixels[..., ::-1], "bgr").to_dict() == record | {"source": None}


def test_a_small_or_unreadable_image_is_as_without_tiles(exported, shapes, tmp_path):
    paths, errors = [shapes / "00.png", tmp_path / "absent.png", shapes / "03.png"], []
    detector = Detector(exported(), tile=True, tile_size=256)
    found = [each.to_dict() for each in detector.stream(paths, on_error=errors.append)]
    assert found == [Detector(exported())(path).to_dict() for path in paths[::2]]
    assert all(record["scores"] for record in found)
    assert len(errors) == 1
    with pytest.raises(InputError, match="absent"):
        list(detector.stream(paths))
