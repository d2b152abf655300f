"""Two tiny detectors of shapes, made by scripts/train_demo.py: RetinaNet has anchors, and FCOS has none."""

from pathlib import Path

from PIL import Image

from detbake.core.files import replacing
from detbake.core.spec import Size
from detbake.images.scenes import make_scene

CHECKPOINTS = {family: Path(__file__).with_name(f"shapes_{family}.pt") for family in ("retinanet", "fcos")}


def write_samples(folder: Path, count: int, size: Size = (480, 640)) -> list[Path]:
    """JPEG pictures that neither detector was trained on, and that need scaling and padding."""
    paths = [folder / f"shapes{seed}.jpg" for seed in range(count)]
    for seed, path in enumerate(paths):
        with replacing(path) as scratch:
            Image.fromarray(make_scene(size, seed).pixels).save(scratch, "JPEG", quality=90)
    return paths
