"""`detbake demo`"""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from detbake.cli.predict import predict

log = logging.getLogger(__name__)


def demo(
    output: Annotated[Path, Option("-o", "--output", help="A folder for all that it writes.")] = Path("demo-output"),
) -> None:
    """Run the whole job, offline, on two tiny detectors that come with detbake.

    \b
    detbake demo -o demo-output/
    """
    from detbake.demo import CHECKPOINTS, write_samples
    from detbake.deploy.build import build_engine
    from detbake.deploy.tensorrt_api import INSTALL_HINT, installed_module
    from detbake.export.pipeline import export_onnx

    pictures = write_samples(output / "pictures", 4)
    for family, checkpoint in CHECKPOINTS.items():
        onnx = output / f"{family}.onnx"
        export_onnx(checkpoint, onnx, conf=0.5)
        print(f"Exported {onnx}")
        if installed_module():
            build_engine(onnx, onnx.with_suffix(".engine"))
            print(f"Built {onnx.with_suffix('.engine')}")
        predict(str(onnx), list(map(str, pictures)), jsonl=output / f"{family}.jsonl", save=output / family)
        print(f"Detections are in {output / f'{family}.jsonl'}, and drawn in {output / family}")
    if not installed_module():
        log.info("No engines were built, as there is no TensorRT; %s", INSTALL_HINT)
