"""Two tiny detectors of shapes, made by scripts/train_demo.py: RetinaNet has anchors, and FCOS has none."""

from pathlib import Path

from detbake.images.scenes import Scene, make_scene

CHECKPOINTS = {family: Path(__file__).with_name(f"shapes_{family}.pt") for family in ("retinanet", "fcos")}


def sample_scenes(count: int) -> list[Scene]:
    """Pictures that neither detector was trained on, and that need scaling and padding."""
    return [make_scene((480, 640), seed) for seed in range(count)]
