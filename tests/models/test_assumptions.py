"""What a file cannot tell is measured or stated, and `--set` changes it."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from train_demo import make_model

from detbake import Detector, InputError, export_onnx, validate
from detbake.demo import CHECKPOINTS
from detbake.graph.artifact import read_artifact
from detbake.images.letterbox import normalise
from detbake.images.scenes import make_scene
from detbake.models.loading import load_checkpoint
from detbake.models.model import IMAGENET_MEAN, IMAGENET_STD
from detbake.models.norm_statistics import doubts, measure_fit, settle_activation
from detbake.models.overrides import ACTIVATIONS, Overrides
from tests.support import seeded
from tests.support.commands import run
from tests.support.compare import assert_same, columns
from tests.support.matrix import slow_except

IMAGE = make_scene(seeded.SIZE, 7).pixels
TRAINED = ["weights/yolov5n.pt", "weights/yolov7-tiny.pt", "darknet/yolo-fastest-1.1.weights"]


def guesses(path, **options):
    return {guess.key: guess for guess in load_checkpoint(path, **options).model.assumptions}


@pytest.fixture
def state():
    return torch.load(CHECKPOINTS["retinanet"])["model"]


def test_guesses_are_printed_stored_and_shown_until_they_are_answered(state, tmp_path):
    torch.save(state, tmp_path / "a.pt")
    assert "800x1344, as the file records no training size; change it with --size" in " ".join(
        run("inspect", tmp_path / "a.pt").stdout.split()
    )
    done = run("export", tmp_path / "a.pt", "-o", tmp_path / "a.onnx", "--size", 64, "--set", "mean=0.5")
    assert "--set std=" in done.stderr
    assert "detbake's rebuild" in done.stderr
    metadata = read_artifact(tmp_path / "a.onnx")[1]
    assert (metadata.overrides, metadata.reference) == ({"mean": "0.5"}, "rebuild")
    assert [guess.key for guess in metadata.assumptions] == ["anchors", "std", "eps", "model"]
    assert "--set std=" in run("inspect", tmp_path / "a.onnx").stdout


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["colour=bgr"], "no key 'colour'; choose from"),
        (["color"], "takes KEY=VALUE"),
        (["color=grb"], "one of rgb, bgr"),
        (["color=rgb", "color=bgr"], "given twice"),
        (["std=1,0,1"], "above 0"),
        (["mean=nan"], "one number, or three"),
        (["divisor="], "a number above 0"),
        (["anchors=1,2,3"], "a width and a height"),
        (["anchors=1,2"], "has 1 anchors"),
        (["placement=stretch", "pad=0"], "pad has no effect"),
        (["head=one2many"], "head has no effect on this retinanet"),
        (["size=64"], "give --size"),
    ],
)
def test_a_setting_that_cannot_be_used_is_refused(pairs, message, tmp_path):
    done = run("export", CHECKPOINTS["retinanet"], "-o", tmp_path / "a.onnx", *(f"--set={pair}" for pair in pairs))
    assert (done.exit_code, message in " ".join(done.stderr.split())) == (2, True), done.stderr


def test_settings_give_a_state_dict_back_what_it_lost(state, shapes, tmp_path):
    sizes, ratios = [(side, side * 1.2, side * 1.7) for side in (30, 60, 120, 240, 480)], [(0.6, 1.0, 1.8)] * 5
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    options = {"image_mean": [0.4, 0.5, 0.45], "image_std": [0.25] * 3, "min_size": seeded.SIZE[0]}
    model = make_model("retinanet", anchor_generator=AnchorGenerator(sizes, ratios), **options)
    model.load_state_dict(state)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eps = 0.01
    anchors = [2 * level[:, 2:] for level in model.anchor_generator.cell_anchors]
    given = {"anchors": anchors, "mean": options["image_mean"], "std": 0.25, "eps": 0.01, "color": "bgr"}
    export_onnx(CHECKPOINTS["retinanet"], tmp_path / "a.onnx", size=seeded.SIZE, conf=0.1, set=given)
    expected = seeded.torchvision_detect(model, IMAGE[..., ::-1], 0.1)
    assert_same(expected, columns(Detector(tmp_path / "a.onnx")(IMAGE, "rgb")))
    assert validate(CHECKPOINTS["retinanet"], tmp_path / "a.onnx", images=sorted(shapes.iterdir())[:3]).passed


def test_an_ssd_state_dict_that_was_trained_at_another_size(seeded_model, tmp_path):
    torch.save(seeded_model("ssdlite-pickled").module.state_dict(), tmp_path / "a.pt")
    assert "--set size=" in guesses(tmp_path / "a.pt")["priors"].flag
    told = load_checkpoint(tmp_path / "a.pt", overrides={"size": seeded.SIZE}).model
    recorded = load_checkpoint(seeded_model("ssdlite-pickled").path).model
    assert (told.size, told.decoder.anchors) == (recorded.size, recorded.decoder.anchors)


@pytest.mark.parametrize(
    ("recorded", "size"),
    [
        *((value, (1280, 1280)) for value in ("1280", 1280.0, [1280], ["1280"], np.int64(1280), torch.tensor(1270))),
        *((value, (384, 640)) for value in ("384,640", "[384, 640]", "384x640", (np.int32(384), 640), ["384", "640"])),
        *((value, None) for value in ("auto", -1, 0.5, [1, 2, 3], 10**9, True)),
    ],
)
def test_the_training_size_as_people_type_it(recorded, size, state, tmp_path):
    torch.save({"model": state, "train_args": {"imgsz": recorded}}, tmp_path / "a.pt")
    model = load_checkpoint(tmp_path / "a.pt").model
    assert model.size == (size or (800, 1344))
    assert any(guess.key == "size" for guess in model.assumptions) == (size is None)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("v5", {"size"}),
        ("v8", set()),
        ("26", {"head"}),
        ("x", {"size", "color", "family", "activation", "eps"}),
        ("ssdlite", {"priors", "anchors", "mean", "std", "eps", "model"}),
        ("ssdlite-pickled", set()),
    ],
)
def test_each_family_states_its_guesses(name, keys, seeded_model):
    assert guesses(seeded_model(name).path).keys() == keys


@pytest.mark.parametrize(
    ("name", "keys"),
    [("ppyolo-r18", {"size", "mean", "anchors", "cfg"}), ("ppyoloe", {"size", "family", "activation", "cfg"})],
)
def test_paddle_states_its_guesses(name, keys, recorded_model):
    assert guesses(recorded_model(name)).keys() == keys


def test_yolo26_s_other_head(seeded_model):
    model = seeded_model("26")
    theirs = copy.deepcopy(model.module)
    theirs.end2end = False
    ours = load_checkpoint(model.path, overrides={"head": "one2many"}).model
    with torch.no_grad():
        scores = ours.decoder.decode_all(ours.network(seeded.as_batch(IMAGE)), seeded.SIZE)["scores"][0]
        assert torch.allclose(scores, theirs(seeded.as_batch(IMAGE))[0][0, 4:].T, rtol=1e-3, atol=0)
    assert (ours.nms.rule, ours.assumptions) == ("iou", ())


def trained_yolox(activation, prepare):
    """Its norms have seen other images than those that detbake generates."""
    import yolox.config

    torch.manual_seed(0)
    settings = yolox.config.YoloxNano()
    settings.num_classes, settings.act = 3, activation
    model = settings.get_model().eval()
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.weight.data.uniform_(0.5, 1.5)
        norm.bias.data.uniform_(-0.5, 0.5)
        norm.momentum = 1.0
        norm.train()
    with torch.no_grad():
        model(prepare(torch.cat([seeded.as_batch(make_scene((256, 320), 50 + n).pixels, 1) for n in range(4)])))
    return model.eval()


INPUTS = {
    "bytes": lambda rgb: rgb.flip(1),
    "unit": lambda rgb: rgb.flip(1) / 255,
    "legacy": lambda rgb: (
        (rgb / 255 - torch.tensor(IMAGENET_MEAN).view(3, 1, 1)) / torch.tensor(IMAGENET_STD).view(3, 1, 1)
    ),
}


@pytest.mark.parametrize(
    ("activation", "scaling"),
    slow_except([("relu", "legacy")], [("lrelu", "bytes"), ("relu", "legacy"), ("silu", "legacy"), ("silu", "unit")]),
)
def test_yolox_s_norms_tell_its_activation_and_input(activation, scaling, upstream, tmp_path, caplog):
    theirs = trained_yolox(activation, INPUTS[scaling])
    torch.save({"model": theirs.state_dict()}, tmp_path / "a.pth")
    loaded = load_checkpoint(tmp_path / "a.pth")
    ours = loaded.model
    with torch.no_grad():
        table = theirs(INPUTS[scaling](seeded.as_batch(IMAGE, 1)))[0]
        heads = ours.network(torch.from_numpy(normalise(IMAGE[None], ours.preprocess)))
    assert torch.allclose(
        ours.decoder.decode_all(heads, seeded.SIZE)["scores"][0], table[:, 4:5] * table[:, 5:], rtol=0.02
    )
    assert loaded.family == ("yolox-legacy" if scaling == "legacy" else "yolox")
    assert {guess.key: guess.value for guess in ours.assumptions}["activation"] == activation
    told = load_checkpoint(tmp_path / "a.pth", "yolox", overrides={"activation": "mish", "divisor": 2}).model
    assert (type(told.network.head.stems[0].act), told.preprocess.divisor) == (nn.Mish, 2)
    assert f"fit the activation {activation} far better than mish" in caplog.text


@pytest.mark.parametrize("statistics", slow_except(["identity"], ["identity", "made up"]))
def test_norms_that_saw_no_training_change_nothing(statistics, seeded_model, tmp_path):
    state = copy.deepcopy(seeded_model("x").module.state_dict())
    torch.manual_seed(0)
    for name, value in state.items():
        if name.endswith("running_mean"):
            value.normal_(0, 0.1 * (statistics == "made up"))
        elif name.endswith("running_var"):
            value.uniform_(0.5, 1.5)
    torch.save(state, tmp_path / "a.pth")
    loaded = load_checkpoint(tmp_path / "a.pth")
    assert (loaded.family, loaded.model.preprocess.divisor, doubts(loaded.model)) == ("yolox", 1, [])
    assert "silu, which the file does not record" in guesses(tmp_path / "a.pth")["activation"].text


@pytest.mark.parametrize("file", TRAINED)
def test_trained_files_raise_no_alarm_and_a_wrong_scale_does(file, data, val_images):
    import cv2

    model = load_checkpoint(data / file).model
    images = [cv2.imread(str(path))[..., ::-1].copy() for path in val_images[:2]]
    assert measure_fit(model.network, model.preprocess).is_genuine
    assert doubts(model) == doubts(model, images) == doubts(model, [image // 6 for image in images]) == []
    (doubt,) = doubts(replace(model, preprocess=replace(model.preprocess, divisor=1.0)), images)
    assert "--set divisor" in doubt


@pytest.mark.parametrize(("file", "activation"), list(zip(TRAINED, ["silu", "lrelu", "lrelu"], strict=True)))
def test_trained_norms_give_the_activation_that_the_file_records(file, activation, data):
    model = load_checkpoint(data / file).model
    for owner in list(model.network.modules()):
        if isinstance(getattr(owner, "act", None), type(ACTIVATIONS[activation]())):
            owner.act = nn.SiLU()
    guess = settle_activation(model.network, model.preprocess, Overrides())
    assert (guess.value, "fits the statistics" in guess.text) == (activation, True)


def test_a_block_that_is_not_the_trained_one_is_named(data):
    model = load_checkpoint(data / TRAINED[0]).model
    model.network.model[9].register_forward_hook(lambda layer, inputs, output: output * 4)
    assert "model.10.bn" in doubts(model)[0]


PADDLE_NMS = "BBoxPostProcess: {nms: {%s}}"


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("ppyolo-r18", PADDLE_NMS % "name: MatrixNMS", "background_label"),
        ("ppyolo-r18", PADDLE_NMS % "name: MultiClassNMS, nms_eta: 0.9", "nms_eta"),
        ("ppyolo-r18", PADDLE_NMS % "name: SoftNMS", "SoftNMS"),
        ("ppyolo-r18", "BBoxPostProcess: {decode: {downsample_ratio: 16}}", "downsample_ratio"),
        ("ppyolo-r18", "BBoxPostProcess: {decode: {conf_thresh: 0.5}}", "conf_thresh"),
        ("ppyoloe", "TestReader: {sample_transforms: [{Pad: {size: 640}}]}", "transform Pad"),
        ("ppyoloe", "PPYOLOEHead: {fpn_strides: [64, 32, 16]}", "fpn_strides"),
        ("ppyoloe", "CSPResNet: {act: leaky_relu}", "activation 'leaky_relu'"),
    ],
)
def test_paddle_settings_that_are_not_reproduced(name, config, message, recorded_model, tmp_path):
    (tmp_path / "a.yml").write_text(config)
    with pytest.raises(InputError, match=message):
        load_checkpoint(recorded_model(name), cfg=tmp_path / "a.yml")


def test_paddle_settings_that_are_honoured(recorded_model, tmp_path):
    (tmp_path / "a.yml").write_text(
        "BBoxPostProcess:\n  decode: {name: YOLOBox}\n"
        "  nms: {name: MultiClassNMS, score_threshold: 0.4, keep_top_k: 20, nms_top_k: 50, normalized: false}\n"
        "TestReader: {sample_transforms: [{Decode: {}}, {Permute: {}}]}\n"
    )
    anchors = {"anchors": "1x2 3x4 5x6; 7x8 9x10 11x12"}
    model = load_checkpoint(recorded_model("ppyolo-r18"), cfg=tmp_path / "a.yml", overrides=anchors).model
    assert (model.nms.conf, model.nms.iou, model.nms.max_det, model.nms.inclusive) == (0.4, 0.5, 20, True)
    assert (model.decoder.pairs_per_class, model.decoder.coding.spread, model.preprocess.divisor) == (50, 1, 1)
    assert dict(zip(model.decoder.strides, model.decoder.anchors, strict=True))[16] == ((1, 2), (3, 4), (5, 6))
