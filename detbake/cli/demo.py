"""`detbake demo`"""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from detbake.cli.overwrite import OverwriteOption
from detbake.cli.predict import predict
from detbake.core import output_kinds
from detbake.core.outputs import check_outputs

log = logging.getLogger(__name__)

_SAMPLES = 4


def demo(
    output: Annotated[Path, Option("-o", "--output", help="A folder for all that it writes.")] = Path("demo-output"),
    overwrite: OverwriteOption = False,
) -> None:
    """Run the whole job, offline, on two tiny detectors that come with detbake.

    \b
    detbake demo -o demo-output/
    """
    from detbake.demo import CHECKPOINTS, sample_names, write_samples
    from detbake.deploy.backends.tensorrt.api import INSTALL_HINT, installed_module
    from detbake.deploy.backends.tensorrt.build import build_engine
    from detbake.export.pipeline import export_onnx
    from detbake.images.gallery import ANNOTATED_IMAGE

    kinds = {".onnx": output_kinds.ONNX, ".jsonl": output_kinds.DETECTIONS}
    kinds |= {f"/{name}": ANNOTATED_IMAGE for name in sample_names(_SAMPLES)}
    if installed_module():
        kinds |= {".engine": output_kinds.ENGINE, ".engine.json": output_kinds.ENGINE_METADATA}
    outputs = [(output / f"{family}{ending}", kind) for family in CHECKPOINTS for ending, kind in kinds.items()]
    check_outputs(outputs, [], overwrite)
    images = write_samples(output / "pictures", _SAMPLES, overwrite=overwrite)
    for family, checkpoint in CHECKPOINTS.items():
        onnx = output / f"{family}.onnx"
        export_onnx(checkpoint, onnx, conf=0.5, overwrite=overwrite)
        print(f"Exported {onnx}")
        if installed_module():
            build_engine(onnx, onnx.with_suffix(".engine"), overwrite=overwrite)
            print(f"Built {onnx.with_suffix('.engine')}")
        predict(
            str(onnx),
            list(map(str, images)),
            jsonl=output / f"{family}.jsonl",
            save=output / family,
            overwrite=overwrite,
        )
        print(f"Detections are in {output / f'{family}.jsonl'}, and drawn in {output / family}")
    if not installed_module():
        log.info("No engines were built, as there is no TensorRT; %s", INSTALL_HINT)
