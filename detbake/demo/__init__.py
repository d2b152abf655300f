"""Two tiny detectors of shapes, made by scripts/train_demo.py: RetinaNet has anchors, and FCOS has none."""

import io
from pathlib import Path

from PIL import Image

from detbake.core.output_kinds import OutputKind
from detbake.core.outputs import check_outputs, write_together
from detbake.core.settings import Size
from detbake.images.scenes import make_scene

CHECKPOINTS = {family: Path(__file__).with_name(f"shapes_{family}.pt") for family in ("retinanet", "fcos")}


def write_samples(folder: Path, count: int, size: Size = (480, 640), overwrite: bool = False) -> list[Path]:
    """JPEG images that neither detector was trained on, and that need scaling and padding."""
    samples = {folder / name: _encode(size, seed) for seed, name in enumerate(sample_names(count))}
    unchanged = OutputKind("a sample image", lambda path: path.read_bytes() == samples[path])
    check_outputs([(path, unchanged) for path in samples], [], overwrite)
    write_together(samples)
    return list(samples)


def sample_names(count: int) -> list[str]:
    """The file names that `write_samples` gives its `count` images."""
    return [f"shapes{seed}.jpg" for seed in range(count)]


def _encode(size: Size, seed: int) -> bytes:
    Image.fromarray(make_scene(size, seed).pixels).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()
