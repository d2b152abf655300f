import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detbake import InputError
from detbake.core.geometry import place, tight_canvas
from detbake.core.settings import Preprocess
from detbake.images.letterbox import letterbox


@pytest.mark.parametrize(("placement", "box"), [("center", [300, 300, 600, 600]), ("top_left", [300, 720, 600, 1020])])
def test_boxes_return_to_a_full_hd_frame(placement, box):
    at = place((1080, 1920), (640, 640), Preprocess(placement=placement))
    assert at.restore(np.array([[100, 240, 200, 340]])).tolist() == [box]


def test_boxes_are_clipped_to_the_image():
    at = place((1080, 1920), (640, 640), Preprocess())
    assert at.restore(np.array([[-5, 0, 700, 640]])).tolist() == [[0, 0, 1920, 1080]]


seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
CANVASES = st.tuples(*[st.integers(1, 10).map(lambda steps: 32 * steps)] * 2)
ROUNDINGS = st.sampled_from(["nearest", "down", "integer"])
PLACEMENTS = st.sampled_from(["center", "top_left", "stretch"])


@seeded
@given(st.integers(1, 1500), st.integers(1, 1500), CANVASES, ROUNDINGS, PLACEMENTS, st.booleans())
def test_the_images_own_outline_comes_back(height, width, size, rounding, placement, is_tight):
    rule = Preprocess(rounding, placement)
    size = tight_canvas((height, width), size, rule, 32) if is_tight else size
    canvas, at = letterbox(np.full((height, width, 3), 255, np.uint8), size, rule)
    assert canvas.shape == (*size, 3)
    rows, columns = np.nonzero(canvas[..., 0] == 255)
    left, top, right, bottom = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    first_quarter = np.array([[left, top, (left + right) / 2, (top + bottom) / 2]])
    np.testing.assert_allclose(at.restore(first_quarter), [[0, 0, width / 2, height / 2]], atol=1e-3)


@seeded
@given(
    st.tuples(st.integers(1, 30_000), st.integers(1, 30_000)),
    CANVASES,
    st.builds(Preprocess, ROUNDINGS, PLACEMENTS, st.sampled_from(["exact", "nominal", "centered"])),
    st.lists(st.floats(-500, 900), min_size=4, max_size=4),
)
def test_any_box_comes_back_inside_the_image_with_its_corners_in_order(original, size, rule, numbers):
    corners = np.sort(np.reshape(numbers, (2, 2)), axis=0)
    ((left, top, right, bottom),) = place(original, size, rule).restore(corners.reshape(1, 4))
    assert 0 <= left <= right <= original[1] and 0 <= top <= bottom <= original[0]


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
def test_a_rule_that_would_give_no_image_is_refused(fault):
    with pytest.raises(InputError, match=next(iter(fault))):
        Preprocess(**fault)
