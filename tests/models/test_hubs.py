"""Both clients are given a filled cache, so nothing is downloaded."""

import os

import pytest
import torch
from torchvision.models import detection

from detbake import InputError
from detbake.demo import CHECKPOINTS
from detbake.models.loading import load_checkpoint
from tests.support.commands import run_fresh


def test_torchvision_gives_its_weights_and_names(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cached = tmp_path / "hub/checkpoints" / detection.SSDLite320_MobileNet_V3_Large_Weights.DEFAULT.url.split("/")[-1]
    cached.parent.mkdir(parents=True)
    torch.save(detection.ssdlite320_mobilenet_v3_large(weights_backbone=None).state_dict(), cached)
    loaded = load_checkpoint("torchvision:ssdlite320_mobilenet_v3_large")
    assert (loaded.family, loaded.file, loaded.class_names[1], loaded.model.assumptions) == (
        *("ssdlite", cached.name, "person", ()),
    )
    assert load_checkpoint(cached, names=[f"thing{n}" for n in range(90)]).class_names[:2] == ("background", "thing0")


@pytest.mark.slow
def test_hugging_face_gives_a_file_of_a_revision(tmp_path):
    repo, commit = tmp_path / "models--acme--shapes", "0" * 40
    for name, contents in (
        ("refs/v1", commit.encode()),
        (f"snapshots/{commit}/a/b.pt", CHECKPOINTS["fcos"].read_bytes()),
    ):
        (repo / name).parent.mkdir(parents=True)
        (repo / name).write_bytes(contents)
    offline = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = run_fresh("export", "hf://acme/shapes@v1/a/b.pt", "-o", tmp_path / "a.onnx", env=offline)
    assert done.returncode == 0, done.stderr
    assert "fcos" in done.stdout
    done = run_fresh("export", "hf://acme/shapes/absent.pt", "-o", tmp_path / "a.onnx", env=offline)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "cannot get hf://acme/shapes/absent.pt" in done.stderr


@pytest.mark.parametrize(
    ("address", "message"), [("torchvision:resnet50", "ssd300_vgg16"), ("hf://acme", "hf://OWNER/REPO/FILE")]
)
def test_a_bad_address(address, message):
    with pytest.raises(InputError, match=message):
        load_checkpoint(address)
