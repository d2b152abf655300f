"""Images as people have them, each with the clean twin whose pixels it must give."""

import numpy as np
from PIL import Image

from detbake.images.scenes import make_scene


def write_twins(folder):
    """Fills `folder/odd` and `folder/clean`, in the same order. Pillow decodes the twin from the odd file."""
    scene = Image.fromarray(make_scene((240, 320), 5).pixels)
    turned = Image.Exif()
    turned[0x0112] = 6
    kinds = {
        "0 rotated 猫.JPG": (scene.rotate(90, expand=True), {"exif": turned}),
        "1/same.jpeg": (scene, {"progressive": True}),
        "2/same.jpeg": (scene.convert("L"), {}),
        "3 palette.PNG": (scene.quantize(), {}),
        "4 alpha.png": (scene.convert("RGBA"), {}),
        "5 deep.png": (Image.fromarray(np.asarray(scene.convert("L")).astype(np.uint16) * 257), {}),
        "6.webp": (scene, {"lossless": True}),
        "7.bmp": (scene, {}),
        "8.TIFF": (scene, {"compression": "tiff_lzw"}),
        "9 cmyk.tif": (scene.convert("CMYK"), {}),
        "a thin.png": (scene.crop((0, 0, 1, 240)), {}),
    }
    (folder / "clean").mkdir(parents=True)
    for number, (name, (image, options)) in enumerate(kinds.items()):
        (odd := folder / "odd" / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(odd, **options)
        twin = scene.convert("L") if "deep" in name else Image.open(odd)
        twin.rotate(-90 * ("rotated" in name), expand=True).convert("RGB").save(folder / f"clean/{number:02}.png")
    for stray in (".DS_Store", "._6.webp"):
        (folder / "odd" / stray).write_bytes(b"\0\5\x16")
    return folder / "odd", folder / "clean"
