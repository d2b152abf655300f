import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from detbake import Detector, InputError
from detbake.core.geometry import place
from detbake.core.settings import Preprocess
from detbake.images.reading import read_reduced
from detbake.images.scenes import make_scene
from tests.support.commands import run
from tests.support.compare import assert_same, columns, count_matches


def save(pixels, path, orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(path, exif=exif, quality=98, subsampling=0)
    return path


def centre_of(pixels):
    """x, y of the brightness, with a pixel's corner at its index."""
    weights = np.asarray(pixels, float)[..., 0]
    return np.array([weights.sum(axis) @ (np.arange(weights.shape[1 - axis]) + 0.5) for axis in (0, 1)]) / weights.sum()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("size", "factor"), [(64, 8), (96, 4), (192, 2), (384, 1)])
def test_a_mark_maps_back_to_where_pillow_shows_it(orientation, size, factor, tmp_path):
    pixels = np.zeros((401, 601, 3), np.uint8)  # the last block of each side holds one pixel
    pixels[320:352, 496:544] = 255
    path, rule = save(pixels, tmp_path / "a.jpg", orientation), Preprocess()
    upright = ImageOps.exif_transpose(Image.open(path))
    small, reduction = read_reduced(path, lambda original: place(original, (size, size), rule).resized)
    assert small.shape[:2] == tuple(-(-side // factor) for side in upright.size[::-1])
    at = place(small.shape[:2], (size, size), rule)
    in_input = centre_of(small) * at.gain + at.shift
    at = reduction.undo(at) if reduction else at
    assert at.original == upright.size[::-1]
    np.testing.assert_allclose(at.to_original(in_input), centre_of(upright), atol=0.05)


@pytest.fixture
def large(tmp_path):
    scene = Image.fromarray(make_scene((300, 400), 101).pixels).resize((2403, 1801), Image.Resampling.BICUBIC)
    return save(np.rot90(scene), tmp_path / "large.jpg", 6)


@pytest.mark.parametrize("target", ["tensorrt", "cpu"])
def test_the_same_objects_are_found_in_the_images_own_pixels(target, exported, large):
    file = exported("fcos", target=target)
    full, fast = Detector(file, conf=0.5)(large), Detector(file, conf=0.4, fast_decode=True)(large)
    assert (fast.width, fast.height) == (2403, 1801)
    assert count_matches(columns(full), columns(fast), 12, 0.1) == len(full) > 1  # 12 is about a pixel of the input
    assert fast.scores[0] != full.scores[0]
    printed = run("predict", file, large, "--fast-decode", "--conf", 0.4, "--jsonl", "-").stdout
    assert json.loads(printed) == fast.to_dict()


def test_all_else_is_read_as_before(exported, large, tmp_path):
    Image.open(large).save(tmp_path / "large.png", compress_level=0)
    Image.open(large).convert("CMYK").save(tmp_path / "cmyk.jpg")
    small = save(make_scene((300, 400), 101).pixels, tmp_path / "small.jpg")
    images = [tmp_path / "large.png", tmp_path / "cmyk.jpg", small, Image.open(large)]
    both = (Detector(exported("fcos"), fast_decode=fast).stream(images) for fast in (False, True))
    for full, fast in zip(*both, strict=True):
        assert_same(columns(full), columns(fast))


def test_damage_is_still_noticed(exported, large):
    large.write_bytes(large.read_bytes()[: large.stat().st_size // 2])
    with pytest.raises(InputError, match=r"large\.jpg: it is damaged"):
        Detector(exported("fcos"), fast_decode=True)(large)


def test_tiles_and_servers_refuse_it(exported):
    with pytest.raises(InputError, match="every pixel"):
        Detector(exported("fcos"), fast_decode=True, tile=True)
    with pytest.raises(InputError, match="decodes its images itself"):
        Detector("http://127.0.0.1:9/model", fast_decode=True)
