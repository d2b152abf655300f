import numpy as np
import pytest
from PIL import Image

from detbake import InputError
from detbake.images.reading import read_picture
from detbake.images.sources import list_pictures

# Flat blocks, which survive JPEG and a palette.
UPRIGHT = np.array([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [90, 90, 90]], [[0, 0, 0], [250, 250, 0]]], np.uint8)
UPRIGHT = UPRIGHT.repeat(32, axis=0).repeat(32, axis=1)


def assert_reads_as(path, expected):
    for picture in (path, Image.open(path)):
        np.testing.assert_allclose(read_picture(picture)[16::32, 16::32], expected[16::32, 16::32], atol=4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_rotation_by_every_route(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(UPRIGHT)).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    assert_reads_as(tmp_path / f"a.{suffix}", UPRIGHT)


@pytest.mark.parametrize(("mode", "suffix"), [("CMYK", "jpg"), ("RGBA", "png"), ("P", "png"), ("RGB", "bmp")])
def test_colour_modes(mode, suffix, tmp_path):
    Image.fromarray(UPRIGHT).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / f"猫 a.{suffix}")
    assert_reads_as(tmp_path / f"猫 a.{suffix}", UPRIGHT)


@pytest.mark.parametrize(("dtype", "factor"), [(np.uint8, 1), (np.uint16, 257)])
def test_grey(dtype, factor, tmp_path):
    Image.fromarray(UPRIGHT[..., 0].astype(dtype) * factor).save(tmp_path / "a.png")
    assert_reads_as(tmp_path / "a.png", UPRIGHT[..., [0, 0, 0]])


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("kept", [0, 0.05, 0.8])
def test_a_truncated_picture_is_refused(suffix, kept, tmp_path):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"cannot decode .*a.{suffix}"):
        read_picture(path)


def test_listing_a_folder(tmp_path):
    for name in ("b.JPG", "a/b.JPG", "._b.JPG", ".DS_Store", "notes.txt", ".cache/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_pictures(tmp_path) == [tmp_path / "a/b.JPG", tmp_path / "b.JPG"]


def test_linked_folders_are_followed_once_and_other_kinds_are_named(tmp_path, caplog):
    for name in ("set/real/a.jpg", "set/b.HEIC", "elsewhere/c.jpg", "outside.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for name, target in (("a twin", "set/real"), ("linked", "elsewhere"), ("real/loop", "set"), ("up", ".")):
        (tmp_path / "set" / name).symlink_to(tmp_path / target)
    assert list_pictures(tmp_path / "set") == [tmp_path / "set/linked/c.jpg", tmp_path / "set/real/a.jpg"]
    assert "b.HEIC" in caplog.text
