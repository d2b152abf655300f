"""--tile against SAHI on 4K mosaics, and --track against Ultralytics' ByteTrack on PETS09-S2L1, with yolo11n.

The peers are no dependencies. Ultralytics is in the `.upstream/` that `make test` leaves, and the rest go beside it:

    pip install --no-deps --target .upstream/peers sahi==0.12.8 shapely lap trackers==2.6.1
    PYTHONPATH=.:.upstream:.upstream/peers python scripts/benchmark_applications.py

pycocotools scores mAP, and the `trackers` package scores IDF1. Loading and one warm-up are not timed.
"""

import contextlib
import io
import json
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import peers  # noqa: F401 (it keeps the peers offline)
from measuring import argument_parser, print_header, print_machine, print_row
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detbake import Detector, detect_video, export_onnx
from detbake.core.geometry import box_iou

MOSAIC, CELL = (3840, 2160), (480, 432)
"""Width and height. Forty images fill a mosaic, and the cells do not line up with the tiles."""
VIDEO = "video/PETS09-S2L1.avi"
Rows = np.ndarray
"""[N, 6]: corners, and then score and class, or for tracks score and id."""


def write_mosaics(data: Path, folder: Path, count: int) -> tuple[list[Path], dict]:
    """The mosaics' files, and their COCO labels."""
    labels = json.loads((data / "coco/val.json").read_text())
    corners = [(x, y) for y in range(0, MOSAIC[1], CELL[1]) for x in range(0, MOSAIC[0], CELL[0])]
    images, annotations, paths = iter(labels["images"]), [], []
    for number in range(count):
        mosaic = Image.new("RGB", MOSAIC, (114, 114, 114))
        for (left, top), entry in zip(corners, images, strict=False):
            image = Image.open(data / "coco/val" / entry["file_name"]).convert("RGB")
            scale = min(CELL[0] / image.width, CELL[1] / image.height)
            mosaic.paste(image.resize((round(image.width * scale), round(image.height * scale))), (left, top))
            for label in labels["annotations"]:
                if label["image_id"] == entry["id"]:
                    box = np.array(label["bbox"]) * scale + (left, top, 0, 0)
                    moved = {"image_id": number, "bbox": box.tolist(), "area": label["area"] * scale**2}
                    annotations.append(label | moved)
        paths.append(folder / f"mosaic{number}.jpg")
        mosaic.save(paths[-1], quality=95)
    entries = [{"id": number} for number in range(count)]
    return paths, {"info": {}, "images": entries, "annotations": annotations, "categories": labels["categories"]}


def mosaic_map(found: Iterable[Rows], labels: dict) -> float:
    """AP50-95 from 0 to 100, with no cap on detections, since a mosaic has over 100 people."""
    categories = sorted(category["id"] for category in labels["categories"])
    results = [
        {"image_id": number, "category_id": categories[int(label)], "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for number, rows in enumerate(found)
        for x1, y1, x2, y2, score, label in rows.tolist()
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = labels
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.params.maxDets, evaluation.params.areaRng = [100_000], evaluation.params.areaRng[:1]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"]
    return 100 * float(precision[precision > -1].mean())


def idf1(found: list[Rows], data: Path) -> float:
    """From 0 to 100, at IoU 0.5, over the frames in `found`."""
    from trackers.eval.identity import compute_identity_metrics

    table = np.loadtxt((data / VIDEO).with_suffix(".gt.txt"), delimiter=",")
    table[:, 4:6] += table[:, 2:4]
    truths = [table[(table[:, 0] == frame + 1) & (table[:, 6] != 0)] for frame in range(len(found))]
    overlaps = [box_iou(truth[:, 2:6], rows[:, :4].astype(float)) for truth, rows in zip(truths, found, strict=True)]
    ids = [truth[:, 1].astype(int) for truth in truths], [rows[:, 5].astype(int) for rows in found]
    return 100 * compute_identity_metrics(*ids, overlaps)["IDF1"]


def our_tiles(artifact: Path, conf: float, tile: bool = True) -> Callable[[list[Path]], list[Rows]]:
    detector = Detector(artifact, conf=conf, tile=tile)
    return lambda paths: [np.column_stack([one.boxes, one.scores, one.class_ids]) for one in detector.stream(paths)]


def sahi_tiles(weights: Path, conf: float) -> Callable[[list[Path]], list[Rows]]:
    """With its defaults, and tiles of the model's size."""
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    model = AutoDetectionModel.from_pretrained("ultralytics", str(weights), confidence_threshold=conf, device="cpu")

    def detect(path: Path) -> Rows:
        found = get_sliced_prediction(str(path), model, 640, 640, verbose=0).object_prediction_list
        return np.array([[*one.bbox.to_xyxy(), one.score.value, one.category.id] for one in found]).reshape(-1, 6)

    return lambda paths: list(map(detect, paths))


def our_tracks(artifact: Path, video: Path) -> Callable[[int], list[Rows]]:
    detector = Detector(artifact, classes=["person"])
    return lambda frames: [
        np.column_stack([found.boxes, found.scores, found.track_ids])[found.track_ids >= 0]
        for found in detect_video(detector, video, max_frames=frames, track=True)
    ]


def ultralytics_tracks(weights: Path, video: Path) -> Callable[[int], list[Rows]]:
    from ultralytics import YOLO

    model = YOLO(weights)

    def track(frames: int) -> list[Rows]:
        with contextlib.closing(model.track(video, tracker="bytetrack.yaml", classes=[0], stream=True)) as results:
            boxes = [result.boxes for _, result in zip(range(frames), results, strict=False)]
        return [one.data.numpy()[:, [0, 1, 2, 3, 5, 4]] if one.is_track else np.zeros((0, 6)) for one in boxes]

    return track


def timed(run: Callable, warm_up: object, work: object) -> tuple[list[Rows], float]:
    run(warm_up)
    start = time.perf_counter()
    return run(work), time.perf_counter() - start


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--mosaics", type=int, default=5, choices=range(6), help="0 leaves tiling out")
    parser.add_argument("--conf", type=float, nargs="+", default=[0.25], help="for tiling; SAHI uses NMS under 0.1")
    parser.add_argument("--frames", type=int, default=795, help="0 leaves tracking out")
    parser.add_argument("--artifact", type=Path, help="yolo11n, exported with --target cpu")
    options = parser.parse_args()
    data, weights = options.data, options.data / "weights/yolo11n.pt"
    print_machine("onnx", "ultralytics", "sahi", "edgefirst-tracker")
    with tempfile.TemporaryDirectory() as scratch:
        if not (artifact := options.artifact):
            export_onnx(weights, artifact := Path(scratch, "yolo11n.onnx"), target="cpu")
        if options.mosaics:
            paths, labels = write_mosaics(data, Path(scratch), options.mosaics)
            small = sorted((data / "coco/val").glob("*.jpg"))[:1]
            print_header("4K mosaics", "Threshold", "mAP", "Seconds an image")
            for conf in options.conf:
                for name, run in (
                    ("detbake, whole image", our_tiles(artifact, conf, tile=False)),
                    ("detbake --tile", our_tiles(artifact, conf)),
                    ("SAHI", sahi_tiles(weights, conf)),
                ):
                    found, seconds = timed(run, small, paths)
                    print_row(name, conf, f"{mosaic_map(found, labels):.1f}", f"{seconds / len(paths):.2f}")
        if options.frames:
            print()
            print_header("PETS09-S2L1", "IDF1", "Frames a second")
            for name, track in (
                ("detbake --track", our_tracks(artifact, data / VIDEO)),
                ("Ultralytics' ByteTrack", ultralytics_tracks(weights, data / VIDEO)),
            ):
                found, seconds = timed(track, 4, options.frames)
                print_row(name, f"{idf1(found, data):.1f}", f"{len(found) / seconds:.1f}")


if __name__ == "__main__":
    main()
