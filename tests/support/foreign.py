"""Writing another tool's ONNX file, and running it beside our export of it."""

import numpy as np
import onnxruntime as ort
import torch

from detbake import export_onnx
from detbake.images.scenes import make_scene

SIZE = (64, 96)
IMAGE = make_scene(SIZE, 3).pixels
PIXELS = torch.from_numpy(IMAGE).permute(2, 0, 1)[None] / 255


def save(module, folder, inputs=None, **options):
    """`inputs` are the examples by name."""
    inputs, path = inputs or {"images": PIXELS}, folder / "theirs.onnx"
    options = {"opset_version": 17, "dynamo": False, "input_names": list(inputs)} | options
    torch.onnx.export(module.eval().requires_grad_(False), tuple(inputs.values()), path, **options)
    return path


def run_theirs(path, *inputs):
    session = ort.InferenceSession(path)
    given = zip(session.get_inputs(), inputs or [PIXELS], strict=True)
    return session.run(None, {tensor.name: np.asarray(values) for tensor, values in given})


def run_ours(source, folder, image=IMAGE, **options):
    """The metadata, and the outputs by name for `image`, as the last of a batch and without any padding rows."""
    metadata = export_onnx(source, folder / "ours.onnx", **options)
    session = ort.InferenceSession(folder / "ours.onnx")
    batch = np.stack([image[::-1]] * ((metadata.batch or 2) - 1) + [image])
    names = [output.name for output in session.get_outputs()]
    found = {name: values[-1] for name, values in zip(names, session.run(None, {"images": batch}), strict=True)}
    rows = {name[4:]: values[: found["num_dets"][0]] for name, values in found.items() if name.startswith("det_")}
    return metadata, found | rows
