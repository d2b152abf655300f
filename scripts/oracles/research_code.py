"""The FCOS and CenterNet repositories. torchvision's operators stand in for their CUDA extensions."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import ops


class _Oracle:
    model: nn.Module

    def shapes(self) -> dict[str, list[int]]:
        state = self.model.state_dict().items()
        return {name: list(value.shape) for name, value in state if not name.endswith("num_batches_tracked")}

    @torch.no_grad()
    def detect(self, weights: Path, images: list[np.ndarray]) -> list[np.ndarray]:
        state = next(iter(torch.load(weights).values()))
        self.model.load_state_dict({name.removeprefix("module."): value for name, value in state.items()})
        self.model.eval()
        return [self._detect(image) for image in images]

    def _detect(self, image: np.ndarray) -> np.ndarray:
        raise NotImplementedError


def _inclusive_nms(boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    return ops.batched_nms(boxes + torch.tensor([0, 0, 1, 1]), scores, labels, threshold)


def _deformable(layer: Any, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
    return ops.deform_conv2d(x, offset, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, mask)


class Fcos(_Oracle):
    def __init__(self, sources: Path, case: Any) -> None:
        sys.path.append(str(sources / "FCOS"))
        sys.modules["fcos_core._C"] = MagicMock(ml_nms=_inclusive_nms)
        torch._six = SimpleNamespace(PY3=True)
        from fcos_core.config import cfg
        from fcos_core.data.transforms import build_transforms
        from fcos_core.layers import ModulatedDeformConv
        from fcos_core.modeling.detector import build_detection_model

        ModulatedDeformConv.forward = _deformable
        settings = cfg.clone()
        settings.merge_from_file(str(sources / f"FCOS/configs/fcos/{case.config}.yaml"))
        sizes = ["INPUT.MIN_SIZE_TEST", case.size[0], "INPUT.MAX_SIZE_TEST", case.size[1]]
        settings.merge_from_list(["MODEL.FCOS.NUM_CLASSES", 4, *sizes])
        self.model, self.transform = build_detection_model(settings), build_transforms(settings, is_train=False)

    def _detect(self, image: np.ndarray) -> np.ndarray:
        from fcos_core.structures.bounding_box import BoxList

        size = image.shape[1::-1]
        pixels, _ = self.transform(Image.fromarray(image), BoxList(torch.zeros(0, 4), size))
        with patch.object(Tensor, "view", Tensor.reshape):  # torch 1.0 made more results contiguous
            found = self.model(pixels[None])[0].resize(size)
        return np.column_stack([found.bbox, found.get_field("scores"), found.get_field("labels") - 1])


class CenterNet(_Oracle):
    def __init__(self, sources: Path, case: Any) -> None:
        sys.path.append(str(sources / "CenterNet/src/lib"))
        for name in ("models.networks.DCNv2.dcn_v2_func", "progress.bar", "utils.debugger"):
            sys.modules[name] = MagicMock()
        dcn = importlib.import_module("models.networks.DCNv2.dcn_v2")
        dcn.DCNv2Function = lambda stride, padding, *_: (
            lambda x, offset, mask, weight, bias: ops.deform_conv2d(x, offset, weight, bias, stride, padding, 1, mask)
        )
        from detectors.ctdet import CtdetDetector
        from opts import opts

        arguments = f"ctdet --arch {case.config} --gpus -1 --input_h {case.size[0]} --input_w {case.size[1]}"
        options = opts().init(arguments.split())
        options.num_classes = options.heads["hm"] = 3
        with (  # nothing is downloaded: every tensor is replaced
            patch("models.networks.pose_dla_dcn.DLA.load_pretrained_model"),
            patch("models.networks.resnet_dcn.PoseResNet.init_weights"),
            patch("models.networks.msra_resnet.PoseResNet.init_weights"),
            patch("detectors.base_detector.load_model", lambda model, path: model),
        ):
            self.detector = CtdetDetector(options)
        self.model = self.detector.model

    def _detect(self, image: np.ndarray) -> np.ndarray:
        with patch("torch.cuda.synchronize"):
            results = self.detector.run(np.ascontiguousarray(image[..., ::-1]))["results"]
        return np.array([[*row, label - 1] for label, rows in results.items() for row in rows])
