"""A PyTorch model in an engine's place, so that the CUDA pipeline can be tested and timed without TensorRT."""

import contextlib
import copy
import ctypes
import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.ops import box_iou

from detbake.core.metadata import Metadata
from detbake.core.tensors import INPUT_NAME
from detbake.models.model import Model
from detbake.plugins.static_form import DEPTH


def static_nms(boxes: Tensor, scores: Tensor, metadata: Metadata) -> list[Tensor]:
    """The static form's method, in torch. Boxes are [B, K, 4] and scores [B, K, C]."""
    settings, classes = metadata.nms, scores.shape[2]
    values, labels = (scores.flatten(1), None) if settings.multi_label else scores.max(2)
    values, picks = values.topk(min(settings.candidate_cap(), values.shape[1]))
    cells, labels = (picks // classes, picks % classes) if labels is None else (picks, labels.gather(1, picks))
    boxes = boxes.take_along_dim(cells[..., None], 1)
    rivals = settings.agnostic | (labels[:, :, None] == labels[:, None])
    suppresses = (torch.stack([box_iou(image, image) for image in boxes]) >= settings.iou) & rivals
    penalties, keep = -suppresses.triu(1).float(), torch.ones_like(values)[:, None]
    ones = keep
    for _ in range(DEPTH):
        keep = torch.baddbmm(ones, keep, penalties).relu()
    values, rows = torch.where(keep[:, 0] > 0.5, values, -1.0).topk(settings.max_det)
    found = values >= settings.conf
    boxes, labels = boxes.take_along_dim(rows[..., None], 1), labels.gather(1, rows)
    return [found.sum(1, keepdim=True).int(), boxes * found[..., None], values * found, (labels * found).int()]


class TorchNetwork:
    """Called with a shape of `images`, it gives a binding, as the CUDA pipeline's `network` module describes."""

    def __init__(self, model: Model, metadata: Metadata, device: str = "cuda") -> None:
        self.decoder, self.metadata, self.device = model.decoder, metadata, torch.device(device)
        self.dtype = torch.float16 if metadata.precision == "fp16" else torch.float32
        network = copy.deepcopy(model.network)
        for block in network.modules():
            if isinstance(getattr(block, "bn", None), torch.nn.BatchNorm2d) and hasattr(block, "conv"):
                block.conv, block.bn = fuse_conv_bn_eval(block.conv, block.bn), torch.nn.Identity()
        self.network = network.to(device, self.dtype, memory_format=torch.channels_last).requires_grad_(False)

    def candidates(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes [B, K, 4] and scores [B, K, C] of the best cells."""
        rule, pixels = self.metadata.preprocess, images
        if self.metadata.input == "uint8":
            pixels = images.permute(0, 3, 1, 2).to(self.dtype) / rule.divisor
            pixels = pixels.flip(1) if rule.color == "bgr" else pixels
        heads = [head.float() for head in self.network(pixels.to(self.dtype))]
        best = self.decoder.decode_best(heads, pixels.shape[2:], self.metadata.nms.candidate_cap(), False)
        return best["boxes"], best["scores"]

    def __call__(self, shape: tuple[int, ...]) -> "TorchBinding":
        """Trace the network, decode and NMS at one input shape."""
        example = torch.zeros(shape, dtype=torch.uint8 if self.metadata.input == "uint8" else torch.float32)
        has_nms = self.metadata.nms_form != "none"

        def detect(images: Tensor) -> Sequence[Tensor]:
            candidates = self.candidates(images)
            return static_nms(*candidates, self.metadata) if has_nms else candidates

        # Tracing turns the small tensors that decode makes on the way into constants: a graph cannot upload them.
        with self.device:
            traced = make_fx(detect)(example.to(self.device))
        return TorchBinding(traced, example.to(self.device), list(self.metadata.output_layouts()))


class TorchBinding:
    """A traced function at one input shape."""

    def __init__(self, function: torch.nn.Module, example: Tensor, names: Sequence[str]) -> None:
        self.function, self.device = function, example.device
        examples = {INPUT_NAME: example, **dict(zip(names, function(example), strict=True))}
        self.layouts = {name: (tuple(value.shape), value.cpu().numpy().dtype) for name, value in examples.items()}
        self.outputs = {name: self.layouts[name] for name in names}
        self.tensors: dict[str, Tensor] = {}

    def enqueue(self, addresses: Mapping[str, int], stream: int) -> None:
        """Put one run on the stream, with the tensors at these addresses."""
        if not self.tensors:
            self.tensors = {name: _view(addresses[name], *layout, self.device) for name, layout in self.layouts.items()}
        # torch keeps freed blocks for the stream that they were made on, so a captured run finds its memory again.
        on_gpu = self.device.type == "cuda"
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)) if on_gpu else contextlib.nullcontext():
            for name, value in zip(self.outputs, self.function(self.tensors[INPUT_NAME]), strict=True):
                self.tensors[name].copy_(value)


def _view(address: int, shape: tuple[int, ...], dtype: np.dtype, device: torch.device) -> Tensor:
    if device.type == "cuda":
        interface = {"shape": shape, "typestr": dtype.str, "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    memory = (ctypes.c_uint8 * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.from_numpy(np.ndarray(shape, dtype, memory))
