"""Checkpoints as training runs save them, and as they should not be."""

import argparse
import collections
import copy
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from detbake import InputError
from detbake.demo import CHECKPOINTS
from detbake.models.loading import load_checkpoint

HEAD_BIAS = "head.classification_head.cls_logits.bias"


@pytest.fixture
def load(tmp_path):
    def save_and_load(contents, family=None, names=None, **options):
        torch.save(contents, tmp_path / "model.pt", **options)
        return load_checkpoint(tmp_path / "model.pt", family, names)

    return save_and_load


@pytest.fixture
def state():
    return torch.load(CHECKPOINTS["fcos"])["model"]


@pytest.fixture
def yolo(seeded_model):
    return copy.deepcopy(seeded_model("v5").module)


def heads(loaded):
    pixels = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    return torch.cat([head.flatten() for head in loaded.model.network(pixels)])


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model."])
@pytest.mark.parametrize("entry", [None, "model", "state_dict", "model_state_dict"])
def test_wrapped_state_dicts(load, state, prefix, entry):
    tensors = {prefix + name: value for name, value in state.items()}
    loaded = load({entry: tensors, "epoch": 3} if entry else tensors)
    assert torch.equal(heads(loaded), heads(load_checkpoint(CHECKPOINTS["fcos"])))


def test_the_format_before_zip(load, state):
    assert torch.equal(heads(load(state, _use_new_zipfile_serialization=False)), heads(load(state)))


def test_ema_wins_and_is_reported(load, state):
    averaged = state | {HEAD_BIAS: state[HEAD_BIAS] + 1}
    wrapped = {f"module.{name}": value for name, value in averaged.items()} | {"n_averaged": torch.tensor(9)}
    loaded = load({"model": state, "model_ema": wrapped})
    assert loaded.weights == "model_ema"
    assert torch.equal(heads(loaded), heads(load(averaged)))
    assert not torch.equal(heads(loaded), heads(load(state)))


def test_pickled_ema_in_half_precision_under_data_parallel(load, yolo):
    averaged = copy.deepcopy(yolo).half()
    averaged.model[-1].m[0].bias.data += 1
    loaded = load({"model": yolo, "ema": nn.DataParallel(averaged)})
    assert loaded.weights == "ema"
    assert torch.equal(heads(loaded), heads(load({"model": averaged.float(), "ema": None})))


def test_training_leftovers_do_not_get_in_the_way(load, state):
    leftovers = {
        "args": argparse.Namespace(folder=Path("runs"), lr=np.float32(0.1)),
        "history": collections.defaultdict(list, loss=[np.arange(3)]),
        "epochs": range(3),
    }
    assert load({"model": state, **leftovers}).family == "fcos"


def test_published_torchvision_names(load):
    state = torch.load(CHECKPOINTS["retinanet"])["model"]
    old = {}
    for name, value in state.items():
        parts = name.split(".")
        if "_blocks." in name and "extra" not in name:
            del parts[-2]
        elif parts[0] == "head" and parts[2] == "conv":
            parts[3:5] = [str(2 * int(parts[3]))]
        old[".".join(parts)] = value
    assert "head.regression_head.conv.6.weight" in old
    assert torch.equal(heads(load(old)), heads(load(state)))


def test_size_and_names_come_from_the_file(seeded_model, load, state):
    assert load_checkpoint(seeded_model("v8").path).model.size == (256, 256)
    assert load_checkpoint(seeded_model("v5").path).class_names == ("thing0", "thing1", "thing2")
    assert load(state).class_names == ("0", "1", "2")
    assert load(state).model.size == (800, 1344)


@pytest.mark.parametrize(("name", "strides"), [("v5-p2", (4, 8, 16, 32)), ("v8-p6", (8, 16, 32, 64))])
def test_strides_come_from_the_file(seeded_model, name, strides):
    model = load_checkpoint(seeded_model(name).path).model
    assert (model.decoder.strides, model.stride) == (strides, strides[-1])


@pytest.mark.parametrize(
    "name",
    [HEAD_BIAS, "backbone.body.layer3.0.bn1.running_var", "backbone.body.bn1.weight", "backbone.body.conv1.weight"],
)
def test_a_missing_tensor_is_named(load, state, name):
    del state[name]
    with pytest.raises(InputError, match=f"{name} is missing"):
        load(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({HEAD_BIAS: torch.zeros(17)}, rf"{HEAD_BIAS} has shape \[17\], expected \[3\]"),
        ({HEAD_BIAS: torch.full([3], torch.nan)}, f"{HEAD_BIAS} holds NaN"),
        ({"head.mask_head.weight": torch.zeros(3)}, "head.mask_head.weight belongs to no known layer"),
    ],
)
def test_a_wrong_tensor_is_named(load, state, change, message):
    with pytest.raises(InputError, match=message):
        load(state | change)


def test_yolox_levels_must_agree_on_the_classes(load, seeded_model):
    state = seeded_model("x").module.state_dict()
    state["head.cls_preds.1.weight"] = torch.zeros(17, 64, 1, 1)
    with pytest.raises(InputError, match=r"head.cls_preds.1.weight has shape \[17, 64, 1, 1\]"):
        load({"model": state})


class Gate(nn.Module):
    pass


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: delattr(m.model[2].cv1.conv, "weight"), "model.2.cv1.conv.weight is missing"),
        (lambda m: delattr(m.model[2].cv1.bn, "running_mean"), "model.2.cv1.bn.running_mean is missing"),
        (lambda m: delattr(m.model[2].cv1, "bn"), "model.2.cv1.bn is missing"),
        (lambda m: delattr(m.model[2], "cv3"), "model.2.cv3 is missing"),
        (lambda m: delattr(m.model[6].m, "1"), "model.6.m.1 is missing"),
        (lambda m: delattr(m.model[24].m[1], "bias"), "model.24.m.1.bias is missing"),
        (lambda m: delattr(m.model[24], "anchors"), "model.24.anchors is missing"),
        (lambda m: setattr(m.model[1].conv.weight, "data", torch.zeros(16, 8, 1, 1)), "model.1.conv.weight has shape"),
        (lambda m: setattr(m.model[1], "conv", nn.Conv2d(5, 16, 3, 2, 1)), "model.1.conv.weight is shaped for 5"),
        (lambda m: setattr(m.model[24], "nc", 80), "model.24.m.0.weight has shape"),
        (lambda m: setattr(m.model[24], "stride", torch.tensor([8, 16, 64])), r"records strides \[8, 16, 64\]"),
        (lambda m: setattr(m.model[1], "act", Gate()), r"unknown layer model.1.act \(.*Gate\)"),
        (lambda m: setattr(m.model[2], "attention", nn.Identity()), "unknown layer model.2.attention"),
        (lambda m: setattr(m, "names", ["one"]), "3 classes but 1 names"),
    ],
)
def test_a_damaged_module_tree_is_named(load, yolo, damage, message):
    damage(yolo)
    with pytest.raises(InputError, match=message):
        load({"model": yolo})


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("ClassificationModel", "yolo11n-cls.yaml", r"Classify\) is a classification head"),
        ("WorldModel", "yolov8n-world.yaml", "YOLO-World v1.*take v2"),
    ],
)
def test_other_tasks_and_architectures_are_named(load, upstream, kind, config, message):
    from ultralytics.nn import tasks

    with pytest.raises(InputError, match=message):
        load({"model": getattr(tasks, kind)(config, verbose=False)})


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda: nn.Linear(2, 2).state_dict(), "none of the detectors"),
        (lambda: nn.Linear(2, 2), "Linear.* is none of the detectors"),
        (lambda: [1, 2], "holds no model"),
        (lambda: {"model.0.conv.weight": torch.zeros(1)}, "YOLO state dict"),
    ],
)
def test_foreign_contents(load, contents, message):
    with pytest.raises(InputError, match=message):
        load(contents())


def test_a_family_that_contradicts_the_file(load, state):
    with pytest.raises(InputError, match="holds a fcos model, not yolov5"):
        load(state, family="yolov5")


def test_legacy_yolox_normalises(seeded_model):
    rule = load_checkpoint(seeded_model("x").path, "yolox-legacy").model.preprocess
    assert (114 / rule.divisor - rule.mean[0]) / rule.std[0] == pytest.approx(-0.166, abs=1e-3)


@pytest.mark.parametrize("call", ["system", "popen", "exec"])
@pytest.mark.parametrize("zipped", [True, False])
def test_code_is_refused_and_never_run(load, state, tmp_path, call, zipped):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return {
                "system": (os.system, (f"touch {marker}",)),
                "popen": (subprocess.Popen, (["touch", str(marker)],)),
                "exec": (exec, (f"open({str(marker)!r}, 'w')",)),
            }[call]

    with pytest.raises(InputError, match="carries code" if zipped else "cannot be read safely"):
        load({"model": state, "extra": Payload()}, _use_new_zipfile_serialization=zipped)
    assert not marker.exists()
