"""Families whose own code is too heavy to run in the tests.

`scripts/record_oracles.py` ran that code on the seeded weights that `write_checkpoint` makes, and stored what it found.
"""

import gzip
import json
import pickle
import re
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn

from detbake.images.scenes import make_scene
from detbake.models.families.darknet import Description
from detbake.models.loading import load_checkpoint

FOLDER = Path(__file__).parents[1] / "models/recorded"
CLASSES = 3


@dataclass(frozen=True)
class Case:
    oracle: str
    config: str
    """The oracle's own name for the model."""
    family: str
    heads: dict
    """For the layers whose names match each pattern: their bias, and a factor on their weights."""
    size: tuple = (128, 192)
    other_image: tuple = (160, 256)
    input_range: tuple = (0, 1)
    """Roughly what the network takes, for giving its norms real statistics."""
    options: dict = field(default_factory=dict)
    """What the export must be told."""
    narrowing: int = 8
    """What the filters of a Darknet cfg are divided by."""

    @property
    def needs_stock_cfg(self):
        return self.family == "darknet" and not (FOLDER / f"{self.config}.cfg").exists()

    def images(self):
        """One of the network's size, and one that must be resized."""
        return [make_scene(size, 7).pixels for size in (self.size, self.other_image)]


def _darknet(config, oracle="darknet-alexeyab", **changes):
    """The other images resample in whole steps or thirds, so that no pixel lies near a tie when it is rounded."""
    return Case(oracle, config, "darknet", **({"heads": {"head": (-1.0, 2.5)}, "other_image": (255, 574)} | changes))


def _paddle(config, family, **changes):
    heads = {"pred_cls": (-3.0, 3.0), "pred_reg": (0.0, 4.0), "yolo_output": (-0.7, 2.0)}
    return Case("paddle", config, family, heads, **({"input_range": (-2, 2.5)} | changes))


def _fcos(config, family, box, **changes):
    heads = {"cls_logits": (-3.0, 2.0), "bbox_pred": box}
    return Case("fcos", config, family, heads, other_image=(300, 450), input_range=(-115, 140), **changes)


def _centernet(config):
    heads = {r"^hm\.2": (-3.0, 3.0), r"^wh\.2": (8.0, 4.0), r"^reg\.2": (0.5, 0.5)}
    return Case("centernet", config, "centernet", heads, other_image=(190, 310), input_range=(-1.5, 2))


_V1 = {"oracle": "darknet-pjreddie", "size": (448, 448), "other_image": (299, 597), "heads": {"head": (0.4, 0.3)}}
_PADDED = {"size": (192, 256), "other_image": (81, 171)}
CASES = {
    "yolov1": _darknet("yolov1", **_V1),
    "yolov1-tiny": _darknet("yolov1-tiny", **_V1),
    "yolov2": _darknet("yolov2", "darknet-pjreddie", **_PADDED),
    "yolov2-tiny": _darknet("yolov2-tiny", "darknet-pjreddie", **_PADDED),
    **{name: _darknet(name) for name in ("yolov3", "yolov3-spp", "yolov3-tiny", "yolov4", "yolov4-tiny")},
    "yolov4-csp-like": _darknet("csp-like", **_PADDED),
    "ppyoloe": _paddle("ppyoloe/ppyoloe_crn_s_300e_coco", "ppyoloe"),
    "ppyoloe-plus": _paddle("ppyoloe/ppyoloe_plus_crn_s_80e_coco", "ppyoloe-plus", input_range=(0, 1)),
    "ppyoloe-plus-m": _paddle("ppyoloe/ppyoloe_plus_crn_m_80e_coco", "ppyoloe-plus", input_range=(0, 1)),
    "ppyolo": _paddle("ppyolo/ppyolo_r50vd_dcn_1x_coco", "ppyolo"),
    "ppyolo-r18": _paddle("ppyolo/ppyolo_r18vd_coco", "ppyolo"),
    "ppyolov2": _paddle("ppyolo/ppyolov2_r50vd_dcn_365e_coco", "ppyolov2"),
    "fcos-original": _fcos("fcos_R_50_FPN_1x", "fcos-original", (2.5, 0.3), options={"family": "fcos-original"}),
    "fcos-improved-dcn": _fcos("fcos_imprv_dcnv2_R_50_FPN_1x", "fcos-improved", (2.0, 0.7)),
    "fcos-improved-resnext": _fcos(
        "fcos_imprv_X_101_32x8d_FPN_2x", "fcos-improved", (2.0, 0.7), options={"family": "fcos-improved"}
    ),
    "centernet-res18": _centernet("res_18"),
    "centernet-resdcn18": _centernet("resdcn_18"),
    "centernet-dla34": _centernet("dla_34"),
}


def read_record(name):
    return json.loads(gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes()))


def narrow_cfg(case, data):
    """A stock cfg made narrower, with three classes, at the case's size."""
    text = ((data / "darknet" if case.needs_stock_cfg else FOLDER) / f"{case.config}.cfg").read_text()
    classes = int(re.search(r"(?m)^classes *= *(\d+)", text)[1])

    def width(match):
        count = int(match[2])
        if match[1] == "output":
            return f"output={count - 49 * (classes - CLASSES)}"
        is_head = count % (5 + classes) == 0 and count % 32
        return f"filters={count // (5 + classes) * (5 + CLASSES) if is_head else max(8, count // case.narrowing)}"

    text = re.sub(r"(?m)^(filters|output) *= *(\d+)", width, text)
    for key, value in (("classes", CLASSES), ("height", case.size[0]), ("width", case.size[1]), ("batch", 1)):
        text = re.sub(rf"(?m)^{key} *=.*", f"{key}={value}", text)
    return re.sub(r"(?m)^subdivisions *=.*", "subdivisions=1", text)


def write_checkpoint(case, shapes, folder, data):
    """The file, and a fingerprint of its norms' statistics. Darknet's `shapes` come from its cfg."""
    path = folder / {"paddle": "model.pdparams", "darknet": "model.weights"}.get(case.oracle.split("-")[0], "model.pth")
    heads = case.heads
    if case.family == "darknet":
        path.with_suffix(".cfg").write_text(narrow_cfg(case, data))
        description = Description.read(path.with_suffix(".cfg"))
        shapes = description.tensor_shapes()
        last = [n - 1 for n, layer in enumerate(description.layers) if "classes" in layer.section.options]
        heads = {rf"^{n}\.": heads["head"] for n in last}
        if "pjreddie" in case.oracle:  # on a CPU it adds its epsilon outside the root, which large variances hide
            heads |= {rf"^{name.split('.')[0]}\.core": (0, 30) for name in shapes if name.endswith("running_var")}
    tensors = {name: _seeded(name, shapes, heads) for name in shapes}
    _save(tensors, path)
    statistics = _measure_norms(load_checkpoint(path, case.options.get("family")).model.network, case)
    _save(tensors | statistics, path)
    return path, float(sum(np.abs(values).sum(dtype=float) for values in statistics.values()))


def _seeded(name, shapes, heads):
    random, shape = np.random.RandomState(zlib.crc32(name.encode())), tuple(shapes[name])
    layer, _, member = name.rpartition(".")
    bias, gain = next((aim for pattern, aim in heads.items() if re.search(pattern, name)), (0, 1))
    if "proj_conv" in name:
        values = np.arange(np.prod(shape)).reshape(shape)
    elif member == "weight" and len(shape) > 1:
        values = (
            (random.random_sample(shape) - 0.5) * gain * (12 / np.prod(shape[2 if len(shape) == 3 else 1 :])) ** 0.5
        )
    elif f"{layer}.running_mean" in shapes:
        # Small gains keep activations near their linear range, so rounding is not amplified layer after layer.
        values = random.uniform(*{"weight": (0.3, 0.6), "bias": (0.1, 0.5)}.get(member, (1, 1)), shape)
    else:
        values = bias + random.uniform(-0.1, 0.1, shape) if member == "bias" else random.uniform(0.7, 1.3, shape)
    return np.asarray(values, np.float32)


@torch.no_grad()
def _measure_norms(network, case):
    norms = {
        getattr(layer, "source", name.removeprefix("body.")): layer
        for name, layer in network.named_modules()
        if isinstance(layer, nn.BatchNorm2d)
    }
    for norm in norms.values():
        norm.train().momentum = 1.0
    scenes = torch.from_numpy(np.stack([make_scene(case.size, seed).pixels for seed in range(4)])).permute(0, 3, 1, 2)
    low, high = case.input_range
    network(low + (high - low) / 255 * scenes.contiguous())
    members = ("running_mean", "running_var")
    return {f"{name}.{member}": getattr(norm, member).numpy() for name, norm in norms.items() for member in members}


def _save(tensors, path):
    if path.suffix == ".weights":
        path.write_bytes(struct.pack("<3iq", 0, 2, 5, 0) + b"".join(values.tobytes() for values in tensors.values()))
    elif path.suffix == ".pdparams":
        named = {n.replace("running_mean", "_mean").replace("running_var", "_variance"): v for n, v in tensors.items()}
        path.write_bytes(pickle.dumps(named | {"StructuredToParameterName@@": {}}, protocol=4))
    else:  # as both repositories save a model that trained on several GPUs
        state = {f"module.{name}": torch.from_numpy(values) for name, values in tensors.items()}
        entry = "state_dict" if "hm.2.weight" in tensors else "model"
        torch.save({entry: state, "epoch": 1}, path, _use_new_zipfile_serialization=False)


def expected(name):
    """For each of the case's images: upstream's boxes, clipped to it, and their scores and classes."""
    sizes = CASES[name].size, CASES[name].other_image
    tables = zip(map(np.array, read_record(name)["found"]), sizes, strict=True)
    return [(rows[:, :4].clip(0, size[::-1] * 2), rows[:, 4], rows[:, 5]) for rows, size in tables]
