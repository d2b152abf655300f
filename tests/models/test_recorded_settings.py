"""What a checkpoint records is honoured or refused, and a class is not taken for upstream's by its name."""

import copy
import sys
import types

import dill
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torchvision.models import detection
from train_demo import make_model

from detbake import Detector, InputError, export_onnx
from detbake.demo import CHECKPOINTS
from detbake.images.letterbox import normalise
from detbake.images.scenes import make_scene
from detbake.models.loading import load_checkpoint
from tests.support import seeded
from tests.support.compare import assert_same, columns

IMAGE = make_scene(seeded.SIZE, 7).pixels


@pytest.fixture
def load(tmp_path):
    def save_and_load(module, pickle_module=torch.serialization.pickle, **options):
        torch.save({"model": module}, tmp_path / "a.pt", pickle_module=pickle_module)
        return load_checkpoint(tmp_path / "a.pt", **options).model

    return save_and_load


@pytest.fixture
def module(seeded_model):
    def fresh(name):
        return demo(name) if name in CHECKPOINTS else copy.deepcopy(seeded_model(name).module)

    return fresh


@pytest.fixture
def subclass(monkeypatch):
    """Give a layer a class of the same name, from the user's module, with the given methods."""
    monkeypatch.setitem(sys.modules, "my_layers", home := types.ModuleType("my_layers"))

    def change(layer, **methods):
        name = type(layer).__name__
        layer.__class__ = vars(home)[name] = type(name, (type(layer),), {"__module__": "my_layers", **methods})

    return change


def demo(family, **options):
    model = make_model(family, **options)
    model.load_state_dict(torch.load(CHECKPOINTS[family])["model"])
    return model.eval()


def gated(self, x):
    x = type(self).__base__.forward(self, x)
    return x * x.sigmoid()


def halve(layer, inputs, output):
    return output / 2


@torch.no_grad()
def best_scores(model, image=IMAGE):
    heads = model.network(torch.from_numpy(normalise(image[None], model.preprocess)))
    return model.decoder.decode_all(heads, image.shape[:2])["scores"][0].max().item()


@torch.no_grad()
def upstream_best(name, module):
    """The highest score in the model's own output."""
    if name in CHECKPOINTS or name.startswith("ssd"):
        module.transform.min_size, module.transform.max_size = seeded.SIZE[:1], seeded.SIZE[1]
        return seeded.torchvision_detect(module, IMAGE, 0.01)[1].max().item()
    table = module(seeded.as_batch(IMAGE[..., ::-1], 1))[0] if name == "x" else module(seeded.as_batch(IMAGE))[0][0]
    if name == "26":
        return table[:, 4].max().item()
    return (table[4:] if name in ("v8", "11") else table[:, 4:5] * table[:, 5:]).max().item()


BLOCKS = {
    "v5": "model.9",
    "v7": "model.2",
    "11": "model.9",
    "26": "model.9",
    "x": "backbone.backbone.dark5.1",
    "fcos": "backbone.body.layer2.0",
    "retinanet": "backbone.body.layer2.0",
    "ssdlite-pickled": "backbone.features.0.3",
}


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("change", ["subclass", "hook"])
def test_changed_code_is_refused_unless_trusted_and_then_run(name, change, module, subclass, load):
    model = module(name)
    stock = upstream_best(name, copy.deepcopy(model))
    assert best_scores(load(model)) == pytest.approx(stock, abs=1e-4)
    block = model.get_submodule(BLOCKS[name])
    if change == "hook":
        block.register_forward_hook(halve)
    else:
        subclass(block, forward=gated)
    with pytest.raises(InputError, match=f"{BLOCKS[name]} .*--trust-checkpoint"):
        load(model)
    trusted, changed = load(model, trust=True), upstream_best(name, model)
    assert trusted.reference == "own_code"
    assert best_scores(trusted) == pytest.approx(changed, abs=2e-5)
    assert changed != pytest.approx(stock, abs=1e-4)


@pytest.mark.parametrize("name", ["v5", "v7", "v8", "x", "fcos"])
def test_a_trusted_model_that_changes_its_own_input_is_refused(name, module, subclass, load):
    def forward(self, x):
        return type(self).__base__.forward(self, [1 - x[0]] if name == "fcos" else x.flip(1))

    subclass(model := module(name), forward=forward)
    with pytest.raises(InputError, match=r"the model .*my_layers.*--trust-checkpoint"):
        load(model)
    with pytest.raises(InputError, match=r"other boxes or scores.*CustomModel"):
        load(model, trust=True)


def test_a_trusted_head_with_its_own_decode_is_refused(module, subclass, load):
    def decode_bboxes(self, distances, *arguments):
        return type(self).__base__.decode_bboxes(self, distances * 1.1, *arguments)

    subclass((model := module("v8")).model[-1], decode_bboxes=decode_bboxes)
    with pytest.raises(InputError, match="other boxes or scores"):
        load(model, trust=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m.model[1], "forward", m.model[1].conv.forward), "model.1 .* forward method replaced"),
        (lambda m: m.model[2].register_buffer("gain", torch.ones(1)), "unexpected tensor model.2.gain"),
        (lambda m: m.model[1].conv.add_module("quantizer", nn.Identity()), "unknown layer model.1.conv.quantizer"),
        (lambda m: m.add_module("enhancer", nn.Conv2d(3, 3, 1)), "unknown layer enhancer"),
        (lambda m: setattr(m.model[-1], "no", m.model[-1].no + 10), "10 more values .* landmarks"),
    ],
)
def test_changes_to_one_instance_are_named(change, message, module, load):
    change(model := module("v5"))
    with pytest.raises(InputError, match=message):
        load(model)


def test_a_class_that_its_module_never_had_is_refused(module, load, monkeypatch):
    from ultralytics.nn.modules import C2f
    from yolov5.models import common

    monkeypatch.setattr(C2f, "__module__", common.__name__)
    monkeypatch.setattr(common, "C2f", C2f, raising=False)
    with pytest.raises(InputError, match=r"yolov5\.models\.common\.C2f.*--trust-checkpoint"):
        load(module("v8"))


def test_the_module_paths_of_early_2023_are_upstream_s(module, load, monkeypatch):
    model = module("v8")
    for kind in {type(layer) for layer in model.model.modules() if "ultralytics" in type(layer).__module__}:
        monkeypatch.setattr(kind, "__module__", "ultralytics.nn.modules")
    assert best_scores(load(model)) == pytest.approx(upstream_best("v8", model), abs=1e-4)


@pytest.mark.parametrize("name", ["v5", "v7", "11"])
@pytest.mark.parametrize("options", [{}, {"pickle_module": dill}, {"trust": True}], ids=["pickle", "dill", "trusted"])
def test_a_fused_model(name, options, module, load):
    """YOLOv7 folds its implicit vectors into the head and keeps them, so they must not be applied again."""
    model = module(name)
    expected = upstream_best(name, model)
    with torch.no_grad():
        model.fuse()
    model.leftovers = {"losses": np.arange(3.0), "best": np.float64(1), "epochs": range(3), "cut": slice(2)}
    assert best_scores(load(model, **options)) == pytest.approx(expected, abs=1e-4)


def test_code_saved_with_dill_is_refused_and_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return (lambda path: path.touch()), (tmp_path / "ran",)

    torch.save({"model": demo("fcos"), "extra": Payload()}, tmp_path / "a.pt", pickle_module=dill)
    with pytest.raises(InputError, match="carries code"):
        load_checkpoint(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "form"),
    [("v5", "pickled"), ("v5", "trusted"), ("11", "pickled"), ("x", "state"), ("fcos", "state"), ("fcos", "pickled")],
)
def test_pruning_masks_are_applied(name, form, module, load):
    model = module(name)
    dense = upstream_best(name, model)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.out_channels > 1:
            prune.l1_unstructured(layer, "weight", 0.1)
    ours = load(model.state_dict() if form == "state" else model, trust=form == "trusted")
    assert best_scores(ours) == pytest.approx(upstream_best(name, model), abs=1e-5)
    assert best_scores(ours) != pytest.approx(dense, abs=1e-4)


def with_coder_weights(model):
    model.box_coder.weights = (2.0, 3.0, 1.5, 0.8)
    model.box_coder.bbox_xform_clip = 0.1


def with_other_layers(model):
    model.backbone.body.relu = nn.LeakyReLU(0.05)
    model.backbone.body.maxpool = nn.AvgPool2d(3, 2, 1)
    model.backbone.body.conv1.padding_mode = "reflect"


@pytest.mark.parametrize(
    ("name", "change", "size"),
    [
        ("retinanet", with_coder_weights, (256, 256)),
        pytest.param("retinanet", with_other_layers, (256, 256), marks=pytest.mark.slow),
        ("retinanet", lambda m: setattr(m.transform, "fixed_size", (250, 200)), (200, 250)),
        ("fcos", lambda m: vars(m.transform).update(fixed_size=(288, 160), size_divisible=64), (160, 288)),
        pytest.param(
            "fcos", lambda m: setattr(m.box_coder, "normalize_by_size", False), (256, 256), marks=pytest.mark.slow
        ),
        ("fcos", lambda m: vars(m).update(score_thresh=0.6, detections_per_img=2), (256, 256)),
        pytest.param("ssdlite-pickled", with_coder_weights, seeded.SIZE, marks=pytest.mark.slow),
    ],
)
def test_a_pickled_torchvision_model_keeps_its_settings(name, change, size, module, tmp_path):
    model = module(name)
    model.score_thresh, model.detections_per_img = 0.3, 40
    change(model)
    torch.save(model, tmp_path / "a.pt")
    assert export_onnx(tmp_path / "a.pt", tmp_path / "a.onnx").size == size
    detector = Detector(tmp_path / "a.onnx")
    for seed in (3, 7):
        image = make_scene(size, seed).pixels
        with torch.no_grad():
            found = model(list(seeded.as_batch(image)))[0]
        assert_same([found[key].numpy() for key in ("boxes", "scores", "labels")], columns(detector(image, "rgb")))


def test_a_fixed_size_stretches_and_default_thresholds_stay_detbake_s(load):
    model = load(demo("retinanet", fixed_size=(256, 192), min_size=800, max_size=1333))
    assert (model.size, model.preprocess.placement) == ((192, 256), "stretch")
    assert (model.nms.conf, model.nms.max_det, model.assumptions) == (0.25, 300, ())


def test_an_option_wins_over_a_recorded_threshold(tmp_path):
    torch.save(demo("fcos", score_thresh=0.6, detections_per_img=2), tmp_path / "a.pt")
    nms = export_onnx(tmp_path / "a.pt", tmp_path / "a.onnx", conf=0.1).nms
    assert (nms.conf, nms.max_det) == (0.1, 2)


def test_a_trusted_transform_that_resizes_in_its_own_way_is_refused(subclass, load):
    subclass((model := demo("fcos")).transform, resize=lambda self, image, target: (image, target))
    with pytest.raises(InputError, match="resize method of its transform"):
        load(model, trust=True)


def test_a_wrapper_is_not_looked_through(subclass, load):
    subclass(wrapper := nn.ModuleDict({"module": demo("fcos")}))
    for trust, message in ((False, "my_layers"), (True, "wraps a detector")):
        with pytest.raises(InputError, match=message):
            load(wrapper, trust=trust)


@pytest.mark.parametrize("parts", [("hm", "wh"), ("rpn.head.centerness", "backbone.body.stem")])
def test_a_pickled_centernet_or_original_fcos_may_record_nothing_else(parts, load):
    model = nn.ModuleDict({"act": nn.SiLU()})
    for part in parts:
        owner = model
        for name in part.split("."):
            owner[name] = owner = nn.ModuleDict()
        owner["conv"] = nn.Conv2d(1, 1, 1)
    with pytest.raises(InputError, match=r"SiLU.* is not as upstream builds it"):
        load(model, family="centernet" if "hm" in parts else "fcos-original")


def test_a_pickled_yolox_keeps_its_activation_and_epsilon(module, load):
    model = module("x")
    for layer in model.modules():
        if hasattr(layer, "act"):
            layer.act, layer.bn.eps = nn.LeakyReLU(0.2), 1e-5
    assert best_scores(load(model)) == pytest.approx(upstream_best("x", model), abs=1e-4)


def test_a_one_channel_model_takes_opencv_s_grey(module, tmp_path):
    import cv2
    from ultralytics.utils.nms import non_max_suppression

    model = module("v8")
    first = model.model[0].conv
    first.weight, first.in_channels = nn.Parameter(first.weight.sum(1, keepdim=True)), 1
    torch.save({"model": model}, tmp_path / "a.pt")
    export_onnx(tmp_path / "a.pt", tmp_path / "a.onnx", size=seeded.SIZE, conf=0.2, target="cpu")
    grey = cv2.cvtColor(IMAGE.astype(np.float32), cv2.COLOR_RGB2GRAY)
    with torch.no_grad():
        rows = non_max_suppression(model(seeded.as_batch(grey[..., None]))[0], 0.2, 0.7)[0].numpy()
    expected = rows[:, :4].clip(0, seeded.SIZE[::-1] * 2), rows[:, 4], rows[:, 5].astype(int)
    assert_same(expected, columns(Detector(tmp_path / "a.onnx")(IMAGE, "rgb")), least=10)


@pytest.mark.parametrize("form", ["pickled", "state"])
def test_a_one_channel_torchvision_model(form, load):
    model = demo("fcos", image_mean=[0.45], image_std=[0.22], min_size=192)
    first = model.backbone.body.conv1
    first.weight, first.in_channels = nn.Parameter(first.weight.sum(1, keepdim=True)), 1
    if form == "state":
        with pytest.raises(InputError, match=r"one channel.*--set mean"):
            load(model.state_dict())
    ours = load(model) if form == "pickled" else load(model.state_dict(), overrides={"mean": 0.45, "std": 0.22})
    grey = IMAGE @ np.float32([[0.299], [0.587], [0.114]])
    assert best_scores(ours) == pytest.approx(seeded.torchvision_detect(model, grey, 0.01)[1].max(), abs=1e-4)


def test_what_is_no_checkpoint_is_told_the_way_forward(load, tmp_path):
    with pytest.raises(InputError, match=r"got a FCOS.*torch.save.*CustomModel"):
        export_onnx(demo("fcos"), tmp_path / "a.onnx")
    with pytest.raises(InputError, match="two-stage"):
        load(nn.ModuleDict({"roi_heads": detection.faster_rcnn.FastRCNNPredictor(2, 2)}).state_dict())
    (tmp_path / "a.pt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with pytest.raises(InputError, match="git lfs pull"):
        load_checkpoint(tmp_path / "a.pt")
