"""A query detector's mAP in each precision, on labelled images.

python scripts/benchmark_detr.py hf://facebook/detr-resnet-50 DATA/coco --coco-ids --library

FP16 is simulated with every tensor rounded, since onnxruntime's CPU provider computes most of it in FP32.
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detbake import Detector, export_onnx
from detbake.export.checks.reference import reference_candidates, reference_detections
from detbake.export.precision.half import run_rounded
from detbake.export.precision.lowering import measured_half_plan
from detbake.export.tracing import trace_network
from detbake.images.letterbox import fit, normalise
from detbake.images.reading import read_image
from detbake.models.formats.hubs import locate
from detbake.models.loading import load_checkpoint

CONF = 0.001
Detect = Callable[[Path], tuple[np.ndarray, np.ndarray, np.ndarray]]
"""From an image to boxes, scores and class ids."""


def library(source: str, **settings: object) -> Detect:
    """transformers' own processor, with any other `settings`, and its model and post-processing."""
    import transformers

    folder = locate(source).path
    model = transformers.AutoModelForObjectDetection.from_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, **settings)

    def detect(image: Path) -> tuple:
        pixels = read_image(image)
        outputs = model(**processor(images=pixels, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, CONF, [pixels.shape[:2]])
        return found["boxes"].numpy(), found["scores"].numpy(), found["labels"].numpy()

    return detect


def exported(source: str, file: Path, **options: object) -> Detect:
    """An export, run by onnxruntime."""
    if report := export_onnx(source, file, conf=CONF, **options).quantization:
        print(report.describe(), flush=True)
    detector = Detector(file, device="cpu")
    return lambda image: ((found := detector(image)).boxes, found.scores, found.class_ids)


def simulated_half(source: str, file: Path, size: str | None) -> Detect:
    """The FP16 export's network, as a GPU would round it."""
    metadata, model = export_onnx(source, file, conf=CONF, size=size, precision="fp16"), load_checkpoint(source).model
    network = trace_network(model, metadata)
    kept = measured_half_plan(network, metadata, None).keep_float32

    def detect(image: Path) -> tuple:
        canvas, at = fit(read_image(image), metadata)
        heads = run_rounded(network, kept, normalise(canvas[None], metadata.preprocess))
        candidates = reference_candidates(model.decoder, list(map(torch.from_numpy, heads)), metadata.size, 1000)
        found = reference_detections(candidates, at, metadata, metadata.nms)
        return found.boxes, found.scores, found.class_ids

    return detect


def count_matches(source: str, file: Path, images: list[Path]) -> str:
    """Against transformers on the same input: the export's canvas, with the library's own mask."""
    ours = exported(source, file)
    metadata = Detector(file, device="cpu").metadata
    (height, width), matched, total = metadata.size, 0, 0
    theirs = library(source, do_resize=False, do_pad=True, pad_size={"height": height, "width": width})
    for image in images:
        canvas, at = fit(read_image(image), metadata)
        Image.fromarray(canvas[: at.resized[0], : at.resized[1]]).save(scaled := file.with_name("scaled.png"))
        (boxes, scores, labels), found = theirs(scaled), ours(scaled)
        boxes = boxes.clip(0, at.resized[::-1] * 2)
        is_near = (np.abs(boxes[:, None] - found[0]).max(2) <= 1) & (np.abs(scores[:, None] - found[1]) <= 0.005)
        matched, total = matched + (is_near & (labels[:, None] == found[2])).any(1).sum(), total + len(boxes)
    return f"{matched} of {total} detections in {len(images)} images are within 1 px and 0.005"


def mean_ap(detect: Detect, coco: Path, step: int, has_coco_ids: bool) -> float:
    """AP50-95 on every `step`th image of `coco`/val."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth, rows = COCO(coco / "val.json"), []
        images, categories = sorted(truth.imgs)[::step], sorted(truth.cats)
        for image in images:
            for box, score, label in zip(*detect(coco / "val" / truth.imgs[image]["file_name"]), strict=True):
                category = int(label) if has_coco_ids else categories[label]
                rows.append([image, *box[:2], *(box[2:] - box[:2]), score, category])
        evaluation = COCOeval(truth, truth.loadRes(np.array(rows)), "bbox")
        evaluation.params.imgIds = images
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[0]


@torch.no_grad()
def main() -> None:
    """Print one line for each precision."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("coco", type=Path, help="Holds val/, val.json and calib/.")
    parser.add_argument("--coco-ids", action="store_true", help="Class ids are COCO's 1 to 90, and not 0 to 79.")
    parser.add_argument("--library", action="store_true", help="Also score transformers' own pipeline.")
    parser.add_argument("--precisions", nargs="*", default=["fp32", "fp16", "int8"])
    parser.add_argument("--matches", type=int, help="Also match detections with transformers' on so many images.")
    parser.add_argument("--calib", type=Path, help="In place of calib/.")
    parser.add_argument("--size")
    parser.add_argument("--step", type=int, default=1, help="Score only every so many images.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        export = partial(exported, given.source, Path(folder, "a.onnx"), size=given.size)
        if given.matches:
            images = sorted((given.coco / "val").iterdir())[: given.matches]
            print(count_matches(given.source, Path(folder, "a.onnx"), images), flush=True)
        makers = {
            "library": partial(library, given.source),
            "fp32": export,
            "fp16": partial(simulated_half, given.source, Path(folder, "a.onnx"), given.size),
            "int8": partial(export, precision="int8", calib=given.calib or given.coco / "calib"),
        }
        for name in ["library"] * given.library + given.precisions:
            print(f"{name}: {mean_ap(makers[name](), given.coco, given.step, given.coco_ids):.2f} mAP", flush=True)


if __name__ == "__main__":
    main()
