"""What each rewrite is worth: the FP32 CPU target on one core of onnxruntime, with it and without it.

Run it with the repository's root on PYTHONPATH.
"""

import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from measuring import CHECKPOINTS, argument_parser, print_header, print_machine, print_row

from detbake import export_onnx
from detbake.graph.session import cpu_session
from detbake.images.letterbox import as_input, fit
from detbake.images.reading import read_image
from tests.support import recorded


def without(name: str, target: str = "base"):
    return patch(f"detbake.export.targets.{target}.{name}")


FOR_TENSORRT = {
    "Merging siblings": "merge_siblings",
    "Merging heads": "merge_heads",
    "Keeping small convolutions": "keep_small_convolutions",
    "Standard attention": "standardise_attention",
    "Joining pools at once": "join_pools_at_once",
}
"""The passes that benchmark_plan.py counts, and benchmark_gpu.py times."""
CASES = [
    ("Merging re-parameterised branches", "ppyoloe-plus", without("merge_branches")),
    ("Focus as one convolution", "yolox_nano", without("fold_focus")),
    ("Splitting weights in place of maps", "yolo11n", without("split_weights")),
    ("Convolving before upsampling", "yolo11n", without("convolve_before_upsampling", "cpu")),
    (
        "Folding the normalisation",
        "yolo11n",
        patch("detbake.export.targets.cpu.CpuTarget.takes_raw_pixels", lambda *_: False),
    ),
    ("Mish from a sigmoid", "yolov4", without("vectorise_mish", "cpu")),
    *(
        ("Selecting by score", name, patch("detbake.export.targets.cpu.CpuTarget.selects_by_score", lambda *_: False))
        for name in ("yolo11n", "yolov5n", "yolox_nano")
    ),
]


def _milliseconds(checkpoint: Path, switch, images: list[Path], folder: Path) -> list[float]:
    metadata = export_onnx(checkpoint, folder / "with.onnx", target="cpu")
    with switch:
        export_onnx(checkpoint, folder / "without.onnx", target="cpu")
    sessions = [cpu_session((folder / f"{name}.onnx").read_bytes(), threads=1) for name in ("without", "with")]
    times: list[list[float]] = [[], []]
    for image in images:
        feed = {"images": as_input(fit(read_image(image), metadata)[0][None], metadata)}
        for session, own in zip(sessions, times, strict=True):
            session.run(None, feed)
            start = time.perf_counter()
            session.run(None, feed)
            own.append(1000 * (time.perf_counter() - start))
    return [statistics.mean(own) for own in times]


if __name__ == "__main__":
    data = argument_parser(__doc__).parse_args().data
    print_machine("onnxruntime-gpu")
    print_header("Rewrite", "Model", "Without", "With", "Time saved")
    with tempfile.TemporaryDirectory() as scratch:
        for title, name, switch in CASES:
            if name in CHECKPOINTS:
                checkpoint = data / "weights" / CHECKPOINTS[name]
            else:
                shapes = recorded.read_record(name)["shapes"]
                checkpoint, _ = recorded.write_checkpoint(
                    replace(recorded.CASES[name], narrowing=1), shapes, Path(scratch), data
                )
            before, after = _milliseconds(
                checkpoint, switch, sorted((data / "coco/calib").iterdir())[:48], Path(scratch)
            )
            print_row(title, name, f"{before:.2f} ms", f"{after:.2f} ms", f"{1 - after / before:.1%}")
