import numpy as np
import pytest

from detbake import InputError
from detbake.core.geometry import place, tight_canvas
from detbake.core.spec import Preprocess
from detbake.images.prepare import letterbox


@pytest.mark.parametrize(("placement", "box"), [("center", [300, 300, 600, 600]), ("top_left", [300, 720, 600, 1020])])
def test_boxes_return_to_a_full_hd_frame(placement, box):
    at = place((1080, 1920), (640, 640), Preprocess(placement=placement))
    assert at.restore(np.array([[100, 240, 200, 340]])).tolist() == [box]


def test_boxes_are_clipped_to_the_picture():
    at = place((1080, 1920), (640, 640), Preprocess())
    assert at.restore(np.array([[-5, 0, 700, 640]])).tolist() == [[0, 0, 1920, 1080]]


@pytest.mark.parametrize("seed", range(50))
def test_the_pictures_own_outline_comes_back(seed):
    rng = np.random.default_rng(seed)
    height, width = (int(side) for side in np.exp(rng.uniform(0, 7.5, 2)))
    rule = Preprocess(rng.choice(["nearest", "down"]), rng.choice(["center", "top_left"]))
    canvas, at = letterbox(np.full((height, width, 3), 255, np.uint8), (96, 160), rule)
    assert canvas.shape == (96, 160, 3)
    rows, columns = np.nonzero(canvas[..., 0] == 255)
    left, top, right, bottom = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    first_quarter = np.array([[left, top, (left + right) / 2, (top + bottom) / 2]])
    np.testing.assert_allclose(at.restore(first_quarter), [[0, 0, width / 2, height / 2]], atol=1e-3)


@pytest.mark.parametrize("interpolation", ["linear", "corners", "cubic", "antialiased", "warp"])
@pytest.mark.parametrize("seed", range(12))
def test_a_drawn_box_comes_back_under_any_rule(interpolation, seed):
    rng = np.random.default_rng(seed)
    pixels = np.zeros((*rng.integers(150, 900, 2), 3), np.uint8)
    placement, restore = (rng.choice(["center", "top_left", "stretch"]), rng.choice(["exact", "nominal", "centered"]))
    rule = Preprocess(
        rng.choice(["nearest", "down", "integer"]), placement, restore, (0, 0, 0), interpolation=interpolation
    )
    box = (np.tile(pixels.shape[1::-1], 2) * rng.uniform([0.1, 0.1, 0.6, 0.6], [0.4, 0.4, 0.9, 0.9])).astype(int)
    pixels[box[1] : box[3], box[0] : box[2]] = 255
    size = tight_canvas(pixels.shape[:2], (256, 320), rule, 32) if seed % 2 else (256, 320)
    canvas, at = letterbox(pixels, size, rule)
    rows, columns = np.nonzero(canvas[..., 0] > 127)
    found = at.restore(np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]))
    # The families' own rules are each off by up to a pixel of the input, and the threshold by half of one.
    assert (np.abs(found[0] - box) * (at.gain * 2)).max() <= 1.5


@pytest.mark.parametrize(
    "fault", [{"divisor": float("nan")}, {"divisor": None}, {"std": (1, 0, 1)}, {"mean": "abc"}, {"pad": (0.5, 0, 0)}]
)
def test_a_rule_that_would_give_no_picture_is_refused(fault):
    with pytest.raises(InputError, match=next(iter(fault))):
        Preprocess(**fault)
