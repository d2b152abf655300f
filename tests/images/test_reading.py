import cv2
import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from detbake import InputError
from detbake.images.pages import split_pages
from detbake.images.reading import read_image
from detbake.images.sources import list_images

# Flat blocks, which survive JPEG and a palette.
UPRIGHT = np.array([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [90, 90, 90]], [[0, 0, 0], [250, 250, 0]]], np.uint8)
UPRIGHT = UPRIGHT.repeat(32, axis=0).repeat(32, axis=1)
NOISE = np.random.default_rng(0).integers(0, 256, (99, 101, 3), np.uint8)


def assert_reads_as(path, expected):
    for image in (path, Image.open(path)):
        np.testing.assert_allclose(read_image(image)[16::32, 16::32], expected[16::32, 16::32], atol=4)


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
def test_a_truncated_image_is_refused(suffix, kept, tmp_path):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"cannot decode .*a.{suffix}"):
        read_image(path)


def test_listing_a_folder(tmp_path):
    for name in ("b.JPG", "a/b.JPG", "._b.JPG", ".DS_Store", "notes.txt", ".cache/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_images(tmp_path) == [tmp_path / "a/b.JPG", tmp_path / "b.JPG"]


def test_linked_folders_are_followed_once_and_other_kinds_are_named(tmp_path, caplog):
    for name in ("set/real/a.jpg", "set/b.HEIC", "elsewhere/c.jpg", "outside.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for name, target in (("a twin", "set/real"), ("linked", "elsewhere"), ("real/loop", "set"), ("up", ".")):
        (tmp_path / "set" / name).symlink_to(tmp_path / target)
    assert list_images(tmp_path / "set") == [tmp_path / "set/linked/c.jpg", tmp_path / "set/real/a.jpg"]
    assert "b.HEIC" in caplog.text


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "avif", "webp"])
def test_every_orientation(suffix, orientation, tmp_path):
    """Pillow writes an AVIF's orientation as its rotation and mirror boxes."""
    stored = {
        1: UPRIGHT,
        2: UPRIGHT[:, ::-1],
        3: UPRIGHT[::-1, ::-1],
        4: UPRIGHT[::-1],
        5: UPRIGHT.swapaxes(0, 1),
        6: np.rot90(UPRIGHT),
        7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
        8: np.rot90(UPRIGHT, -1),
    }[orientation]
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True, quality=95)
    assert_reads_as(tmp_path / f"a.{suffix}", UPRIGHT)


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}])
def test_a_jpeg_has_the_pixels_that_opencv_trains_on(options, tmp_path):
    Image.fromarray(NOISE).save(tmp_path / "a.jpg", **options)
    np.testing.assert_array_equal(read_image(tmp_path / "a.jpg"), cv2.imread(str(tmp_path / "a.jpg"))[..., ::-1])


def test_a_corrupt_jpeg_is_named(tmp_path, caplog):
    Image.fromarray(NOISE).save(path := tmp_path / "a.jpg")
    whole, clean = path.read_bytes(), read_image(path)
    path.write_bytes(whole[:2000] + whole[3500:])
    with pytest.raises(InputError, match=r"a\.jpg: it is damaged.*Corrupt JPEG data"):
        read_image(path)
    path.write_bytes(whole[:-2] + bytes(99) + whole[-2:])  # as some webcams pad their frames
    np.testing.assert_array_equal(read_image(path), clean)
    assert "a.jpg may be damaged" in caplog.text


@pytest.mark.parametrize(
    ("dtype", "factor"), [("f4", 1 / 255), ("f4", 1), ("i4", 1), ("i4", 257), ("u2", 256), (">u2", 257)]
)
def test_deep_samples_whose_range_is_clear(dtype, factor, tmp_path):
    Image.fromarray((UPRIGHT[..., 0] * float(factor)).astype(dtype)).save(tmp_path / "a.tif")
    assert_reads_as(tmp_path / "a.tif", UPRIGHT[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("name", "dtype", "factor", "cause"),
    [
        ("a.png", "u2", 1, "low 8 of its 16 bits"),
        ("a.png", "u2", 16, "low 12 of its 16 bits"),
        ("a.tif", "u2", 64, "low 14 of its 16 bits"),
        ("a.tif", "f4", 100, "float samples run from 0 to 25000"),
        ("a.tif", "f4", np.nan, "from nan"),
        ("a.tif", "i4", -1, "integer samples run from -250"),
    ],
)
def test_deep_samples_whose_range_is_in_doubt(name, dtype, factor, cause, tmp_path):
    Image.fromarray((UPRIGHT[..., 0] * float(factor)).astype(dtype)).save(path := tmp_path / name)
    for image in (path, Image.open(path)):
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read_image(image)


@pytest.mark.parametrize("brightest", [0, 40])
def test_a_dark_image_that_was_widened_to_16_bits(brightest, tmp_path):
    dark = UPRIGHT // 250 * brightest
    cv2.imwrite(str(tmp_path / "a.png"), dark[..., ::-1].astype(np.uint16) * 257)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), dark)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp", "avif"])
def test_several_images_are_not_taken_for_one(suffix, tmp_path):
    first, second = Image.fromarray(UPRIGHT), Image.fromarray(UPRIGHT[::-1])
    first.save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    with pytest.raises(InputError, match=f"a.{suffix}: it (has 2 pages|is an animation)"):
        read_image(path)


@pytest.mark.parametrize("big", [False, True])
def test_pages_leave_out_thumbnails(big, tmp_path):
    def write(*pages):
        with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", new=True) as file:
            for pixels, is_thumbnail in pages:
                Image.fromarray(pixels).save(file, "TIFF", tiffinfo={254: is_thumbnail}, big_tiff=big)
                file.newFrame()
        return [read_image(page).tolist() for page in split_pages(tmp_path / "a.tif")]

    assert write((UPRIGHT, 0), (UPRIGHT[::8, ::8], 1)) == [UPRIGHT.tolist()]
    assert write((UPRIGHT[::8, ::8], 1), (UPRIGHT, 0)) == [UPRIGHT.tolist()]
    assert write((UPRIGHT, 0), (UPRIGHT[::8, ::8], 1), (NOISE, 0)) == [UPRIGHT.tolist(), NOISE.tolist()]


def test_a_page_that_was_cut_off_is_named(tmp_path):
    Image.fromarray(NOISE).save(path := tmp_path / "a.tif", save_all=True, append_images=[Image.fromarray(NOISE)] * 2)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    first, *rest = split_pages(path)
    np.testing.assert_array_equal(read_image(first), NOISE)
    assert len(rest) == 2
    for page in rest:
        with pytest.raises(InputError, match=rf"page {page.number} of .*a\.tif"):
            read_image(page)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_truncated_pil_image_is_refused(suffix, tmp_path):
    Image.fromarray(NOISE).save(path := tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[:3000])
    with Image.open(path) as image, pytest.raises(InputError, match=f"a.{suffix}: .*truncated"):
        read_image(image)
