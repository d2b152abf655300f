"""The GPU runtime beside its targets: FP16, from a 1080p frame in host memory to boxes in host memory.

With a TensorRT installed the network is an engine. Without one it is the PyTorch model inside the same pipeline, and
the rows say so. The peer always runs the same kind of network. It needs `ultralytics` and `yolov5` on the path.
"""

import itertools
import math
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from benchmark_rewrites import FOR_TENSORRT, without
from measuring import CHECKPOINTS, argument_parser, print_header, print_machine, print_row
from torch_network import TorchNetwork

from detbake import Detector, build_engine, export_onnx
from detbake.core.metadata import Metadata
from detbake.core.tensors import INPUT_NAME
from detbake.deploy.backends.tensorrt.api import installed_module, load_tensorrt
from detbake.deploy.backends.tensorrt.cuda.driver import Gpu, find_gpu
from detbake.deploy.backends.tensorrt.cuda.network import Network
from detbake.deploy.backends.tensorrt.cuda.pipeline import GpuRunner
from detbake.models.loading import load_checkpoint

DEVICE = "cuda"
BATCH = 8
Peer = Callable[[np.ndarray], int]
"""From a BGR frame to its number of boxes, once those are on the host."""


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def open_network(checkpoint: Path, onnx: Path, metadata: Metadata, engine: bool, nms: str = "auto") -> Network:
    """Call inside `gpu.current()`. With nms "none", it ends at the selected candidates."""
    if not engine:
        return TorchNetwork(
            load_checkpoint(checkpoint).model, replace(metadata, nms_form=nms.replace("auto", "static")), DEVICE
        )
    # The static form's cost is measured at batch 1, and throughput at BATCH.
    build_engine(onnx, onnx.with_suffix(".plan"), max_batch=BATCH if nms == "auto" else 1, nms=nms)
    return load_tensorrt().load(onnx.with_suffix(".plan").read_bytes()).bind


def network_seconds(gpu: Gpu, network: Network, shape: tuple[int, ...], runs: int) -> float:
    """One run of the network alone, as a CUDA graph, with no copies."""
    binding, stream = network(shape), gpu.stream()
    layouts = {INPUT_NAME: (shape, np.dtype(np.uint8)), **binding.outputs}
    addresses = {name: gpu.allocate(math.prod(extent) * dtype.itemsize) for name, (extent, dtype) in layouts.items()}
    binding.enqueue(addresses, int(stream))
    gpu.wait_for_stream(stream)
    graph = gpu.capture(lambda: binding.enqueue(addresses, int(stream)), stream)
    return repeated_seconds(gpu, stream, lambda: gpu.replay(graph, stream), runs)


def upload_seconds(gpu: Gpu, length: int, runs: int) -> float:
    buffer, stream = gpu.buffer(length), gpu.stream()
    return repeated_seconds(
        gpu, stream, lambda: gpu.copy(buffer.device_address, buffer.host_address, length, stream), runs
    )


def repeated_seconds(gpu: Gpu, stream: object, enqueue: Callable[[], None], runs: int) -> float:
    def all_runs() -> None:
        for _ in range(runs):
            enqueue()
        gpu.wait_for_stream(stream)

    return min(seconds_of(all_runs) for _ in range(3)) / runs


def open_peer(name: str, checkpoint: Path, engine: bool) -> Peer:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLOv5_AUTOINSTALL="false")
    if name == "yolov5n":  # Ultralytics' package refuses the classic files
        import torch
        import yolov5
        from yolov5.models.common import AutoShape

        sys.path.append(str(Path(yolov5.__file__).parent))  # the pickle names a top-level `models`
        saved = torch.load(checkpoint, weights_only=False)["model"].float().fuse().eval()
        for layer in saved.modules():
            layer.recompute_scale_factor = None  # Upsample gained this after the file was saved
        classic = AutoShape(saved.to(DEVICE).half(), verbose=False)
        return lambda frame: len(classic(frame[..., ::-1]).xyxy[0].cpu())
    from ultralytics import YOLO

    model = YOLO(YOLO(checkpoint).export(format="engine", half=True) if engine else checkpoint)
    return lambda frame: len(model.predict(frame, half=True, device=DEVICE, verbose=False)[0].boxes.data.cpu())


def compare_latency(name: str, kind: str, detector: Detector, peer: Peer, frames: list[np.ndarray], runs: int) -> None:
    counts = [sum(len(detector(frame, "bgr")) for frame in frames), sum(map(peer, frames))]
    if not 0.8 < counts[0] / counts[1] < 1.25:
        raise SystemExit(f"detbake found {counts[0]} boxes and the peer {counts[1]}: they are not doing the same work")
    pairs = [
        (seconds_of(lambda: detector(frame, "bgr")), seconds_of(lambda: peer(frame)))  # noqa: B023
        for frame in itertools.islice(itertools.cycle(frames), runs)
    ]
    ours, theirs = (1000 * statistics.median(column) for column in zip(*pairs, strict=True))
    result = f"{ours:.2f} ms against {theirs:.2f} ms: {theirs / ours:.1f}x"
    print_row(name, f"Latency, {kind} against {kind}", result, f"2x, {verdict(theirs >= 2 * ours)}")


def compare_rewrites(name: str, checkpoint: Path, runs: int) -> None:
    """They were chosen by counting kernels. One that costs time here should go."""
    file, probe = checkpoint.with_suffix(".rewrites.onnx"), Gpu()

    def milliseconds() -> float:
        metadata = export_onnx(checkpoint, file, precision="fp16")
        build_engine(file, file.with_suffix(".plan"))
        with probe.current():
            network = load_tensorrt().load(file.with_suffix(".plan").read_bytes()).bind
            return 1000 * network_seconds(probe, network, metadata.input_shape(1, *metadata.size), runs)

    with_all = milliseconds()
    for title, rewrite in FOR_TENSORRT.items():
        with without(rewrite, "tensorrt"):
            other = milliseconds()
        result = f"{with_all:.3f} ms, and {other:.3f} ms without"
        print_row(name, title, result, f"no slower, {verdict(with_all <= 1.01 * other)}")
    probe.close()


def measure(name: str, checkpoint: Path, frames: list[np.ndarray], runs: int, long_run: int) -> None:
    onnx, engine, probe = checkpoint.with_suffix(".detbake.onnx"), installed_module() is not None, Gpu()
    metadata = export_onnx(checkpoint, onnx, precision="fp16", batch="dynamic")
    kind, (one, many) = "engine" if engine else "PyTorch", (metadata.input_shape(n, *metadata.size) for n in (1, BATCH))

    def open_detector(engine: bool, batch: int) -> Detector:
        if engine:
            file = checkpoint.with_suffix(f".batch{batch}.onnx")  # a fixed batch of one has rewrites of its own
            export_onnx(checkpoint, file, precision="fp16", batch=1 if batch == 1 else "dynamic")
            build_engine(file, file.with_suffix(".engine"), max_batch=None if batch == 1 else batch)
            return Detector(file.with_suffix(".engine"))
        network = open_network(checkpoint, onnx, metadata, engine=False)
        return Detector.from_runner(GpuRunner(Gpu(), network, metadata, metadata.size, [1, BATCH], "PyTorch"))

    peer_has_engine = installed_module() == "tensorrt" and name != "yolov5n"
    with open_detector(peer_has_engine, 1) as detector:
        peer = open_peer(name, checkpoint, peer_has_engine)
        compare_latency(name, "engine" if peer_has_engine else "PyTorch", detector, peer, frames, runs)

    with probe.current():
        static, bare = (
            network_seconds(probe, open_network(checkpoint, onnx, metadata, engine, nms), one, runs)
            for nms in ("static", "none")
        )
        alone = network_seconds(probe, open_network(checkpoint, onnx, metadata, engine), many, runs) / BATCH
        upload = upload_seconds(probe, frames[0].nbytes // 3, runs)  # the resize reads one row in three
    added = 1000 * (static - bare)
    print_row(name, f"Static NMS, {kind}", f"adds {added:.3f} ms", f"0.15 ms, {verdict(added <= 0.15)}")

    with open_detector(engine, BATCH) as detector:

        def stream(count: int) -> tuple[float, int, int]:
            """Seconds a frame, and then the bytes in use on the host and free on the GPU."""
            images = list(itertools.islice(itertools.cycle(frames), count))
            seconds = seconds_of(lambda: sum(1 for _ in detector.stream(images, "bgr")))
            with probe.current():
                return seconds / count, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, probe.free_memory()

        (_, host_before, free_before), (seconds, host, free) = stream(runs * BATCH), stream(long_run)
        share = max(alone, upload) / seconds
        limits = f"network alone {1 / alone:.0f}, upload alone {1 / upload:.0f}"
        result = f"{1 / seconds:.0f} frames/s ({limits}): {share:.0%}"
        print_row(name, f"Streaming, {detector.runtime}", result, f"90%, {verdict(share >= 0.9)}")
        growth = [(host - host_before) / 1e6, (free_before - free) / 1e6]
        result = "host {:+.0f} MB, GPU {:+.0f} MB".format(*growth)
        print_row(name, f"Memory over {long_run:,} frames", result, f"flat, {verdict(max(growth) < 32)}")
    probe.close()


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--frames", type=int, default=100_000, help="for streaming and memory")
    parser.add_argument("models", nargs="*", default=["yolo11n", "yolov5n"])
    arguments = parser.parse_args()
    if (gpu := find_gpu()) is None:
        raise SystemExit("This benchmark needs an NVIDIA GPU.")
    print_machine("cuda-bindings")
    print(f"{gpu}, {load_tensorrt() if installed_module() else 'no TensorRT'}\n")
    images = sorted((arguments.data / "coco/val").glob("*.jpg"))[:16]
    frames = [cv2.resize(cv2.imread(str(image)), (1920, 1080)) for image in images]
    print_header("Model", "Case", "Measured", "Target")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:  # the peer writes beside the checkpoint
            checkpoint = Path(shutil.copy(arguments.data / "weights" / CHECKPOINTS[name], scratch))
            measure(name, checkpoint, frames, arguments.runs, arguments.frames)
            if installed_module():
                compare_rewrites(name, checkpoint, arguments.runs)


if __name__ == "__main__":
    main()
