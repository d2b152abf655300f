import os
import pickle

import numpy as np
import pytest

from detbake import InputError
from detbake.models.formats.pdparams import read_pdparams
from detbake.models.loading import load_checkpoint

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("array", [VALUES, np.asfortranarray(VALUES), VALUES.astype(">f2"), ("name", VALUES)])
def test_every_way_of_pickling_an_array(protocol, array, tmp_path):
    stored = pickle.dumps({"bn._mean": array, "StructuredToParameterName@@": {"a": "b"}}, protocol)
    (tmp_path / "a.pdparams").write_bytes(stored.replace(b"numpy._core", b"numpy.core") if protocol < 4 else stored)
    assert {name: value.tolist() for name, value in read_pdparams(tmp_path / "a.pdparams").items()} == {
        "bn.running_mean": VALUES.tolist()
    }


def test_code_is_refused_and_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.system, (f"touch {tmp_path}/ran",)

    (tmp_path / "a.pdparams").write_bytes(pickle.dumps({"weight": Payload()}))
    with pytest.raises(InputError, match="carries code"):
        load_checkpoint(tmp_path / "a.pdparams")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (pickle.dumps({"w": VALUES})[:-20], "truncated"),
        (pickle.dumps({"w": np.array([None])}), "only floats"),
        (pickle.dumps({"w": VALUES}), "none of the detectors"),
    ],
)
def test_foreign_files(contents, message, tmp_path):
    (tmp_path / "a.pdparams").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        load_checkpoint(tmp_path / "a.pdparams")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("backbone.stages.1.attn.fc.bias"), "backbone.stages.1.attn.fc.bias is missing"),
        (lambda state: state.update({"neck.encoder.weight": VALUES}), "neck.encoder.weight belongs to no known layer"),
        (lambda state: state.update({"yolo_head.pred_cls.1.bias": VALUES}), "pred_cls.1.bias has shape"),
    ],
)
def test_loading_is_strict(change, message, recorded_model, tmp_path):
    state = pickle.loads(recorded_model("ppyoloe").read_bytes())
    change(state)
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps(state))
    with pytest.raises(InputError, match=message):
        load_checkpoint(tmp_path / "a.pdparams")


def test_normalisation_is_stated_or_told(recorded_model, tmp_path):
    path = recorded_model("ppyoloe")
    assert any("--family ppyoloe-plus" in guess.flag for guess in load_checkpoint(path).model.assumptions)
    assert load_checkpoint(path, "ppyoloe-plus").model.preprocess.mean == (0, 0, 0)
    (tmp_path / "a.yml").write_text("TestReader:\n  sample_transforms:\n  - NormalizeImage: {norm_type: none}\n")
    loaded = load_checkpoint(path, cfg=tmp_path / "a.yml")
    assert (loaded.family, loaded.model.preprocess.std) == ("ppyoloe-plus", (1, 1, 1))
    assert [guess.key for guess in loaded.model.assumptions] == ["size", "activation"]


def test_a_config_and_its_bases_give_anchors_and_size(recorded_model, tmp_path):
    (tmp_path / "base.yml").write_text(
        "TrainDataset: !COCODataSet {a: b}\n"
        "YOLOv3Head: {anchors: [[9, 9]], anchor_masks: [[3, 4, 5], [2, 1, 0]]}\n"
        "TestReader: {sample_transforms: [{Resize: {target_size: [320, 416], keep_ratio: False, interp: 2}}]}\n"
    )
    own = f"_BASE_: ['./base.yml']\nYOLOv3Head:\n  anchors: {[[n, n + 1] for n in range(1, 7)]}\n"
    (tmp_path / "a.yml").write_text(own)
    model = load_checkpoint(recorded_model("ppyolo-r18"), cfg=tmp_path / "a.yml").model
    assert (model.decoder.anchors[1], model.size) == (((3, 4), (2, 3), (1, 2)), (320, 416))
    (tmp_path / "base.yml").write_text("_BASE_: [a.yml]")
    with pytest.raises(InputError, match="include each other"):
        load_checkpoint(recorded_model("ppyolo-r18"), cfg=tmp_path / "a.yml")
