"""Networks with attention: tracing, the check of selected queries, FP16 and INT8."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
import torch
from torch import nn

from detbake import CheckError, CustomModel, Detector, Preprocess, export_onnx
from detbake.export.checks.stages import check_heads
from detbake.export.precision.half import plan_half, run_rounded
from detbake.export.tracing import trace
from detbake.graph.artifact import OPSET
from detbake.images.scenes import make_scene
from detbake.models.layers.blocks import Wired
from detbake.models.loading import load_checkpoint
from tests.support import detrs

SIZE, WIDTH, CELLS, QUERIES = 64, 16, 64, 12


class Queries(nn.Module):
    """The best cells become queries. Each rank has an embedding of its own, as in RF-DETR, so their order matters."""

    def __init__(self):
        super().__init__()
        self.patches, self.rank = nn.Conv2d(3, WIDTH, 8, 8), nn.Linear(WIDTH, 1)
        self.places, self.ranks = nn.Parameter(torch.empty(CELLS, WIDTH)), nn.Parameter(torch.empty(QUERIES, WIDTH))
        self.layer = nn.TransformerDecoderLayer(WIDTH, 2, 32, batch_first=True)
        self.boxes, self.classes = nn.Linear(WIDTH, 4), nn.Linear(WIDTH, 8)

    def tokens(self, x):
        return self.patches(x).flatten(2).transpose(1, 2) + self.places

    def answer(self, tokens, cells):
        queries = self.layer(tokens.gather(1, cells[..., None].expand(-1, -1, WIDTH)) + self.ranks, tokens)
        return self.boxes(queries).sigmoid(), self.classes(queries)

    def forward(self, x):
        tokens = self.tokens(x)
        return self.answer(tokens, self.rank(tokens)[..., 0].topk(QUERIES).indices)


def decode(boxes, logits):
    center, extent = boxes[..., :2], boxes[..., 2:]
    return torch.cat([center - extent / 2, center + extent / 2], 2) * SIZE, logits.sigmoid()


def described(network):
    return CustomModel(detrs.seed_weights(network), SIZE, Preprocess(placement="stretch"), decode=decode)


@torch.no_grad()
def assert_exports(custom, path, pixels=0.01, score=1e-4, **options):
    metadata = export_onnx(custom, path, conf=0.001, iou=1.0, **options)
    image = make_scene((SIZE, SIZE), 9).pixels
    boxes, scores = decode(*custom.network(torch.tensor(image).permute(2, 0, 1)[None] / 255))
    expected = boxes[0].numpy().clip(0, SIZE), scores[0].amax(1).numpy(), scores[0].argmax(1).numpy()
    assert detrs.share_matched(expected, Detector(path)(image, color="rgb"), pixels, score) >= 0.9
    return metadata


def test_a_stock_decoder_layer_exports(tmp_path):
    assert_exports(described(Queries()), tmp_path / "a.onnx", batch="dynamic")
    assert torch.backends.mha.get_fastpath_enabled()


def test_the_default_attention_of_transformers_exports(tmp_path):
    detector, _ = detrs.save("detr", tmp_path)
    assert detector.config._attn_implementation == "sdpa"

    def heads(m, x):
        outputs = m.detector(x)
        return outputs.pred_boxes, outputs.logits

    assert_exports(described(Wired(heads, detector=detector)), tmp_path / "a.onnx")


@torch.no_grad()
def test_queries_are_matched_by_the_cells_that_they_came_from():
    custom = described(Queries())
    model, network = load_checkpoint(custom).model, custom.network
    pixels = torch.rand(1, 3, SIZE, SIZE)
    tokens = network.tokens(pixels)
    scores, order = network.rank(tokens)[..., 0].sort(descending=True)
    nearest = int((scores[0, :QUERIES] - scores[0, 1 : QUERIES + 1]).argmin())
    swapped = order.clone()
    swapped[0, [nearest, nearest + 1]] = order[0, [nearest + 1, nearest]]

    def check(cells, told, damage=0.0):
        heads = [head.numpy() + damage for head in network.answer(tokens, cells)]
        check_heads(heads, model, pixels.numpy(), "fp16", [cells.numpy()] if told else [])

    check(swapped[:, :QUERIES], told=True)
    for arguments in ((swapped[:, :QUERIES], False), (order[:, -QUERIES:], True), (swapped[:, :QUERIES], True, 0.2)):
        with pytest.raises(CheckError, match="differs from PyTorch"):
            check(*arguments)


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def split_layer_norm(x):
    centered = x - x.mean(-1, keepdim=True)
    return centered / ((centered * centered).mean(-1, keepdim=True) + 1e-12).sqrt()


def sampled(x):
    line = (torch.arange(4096) % 2).float().view(1, 1, 1, -1)
    return nn.functional.grid_sample(line, 0.9 + x[..., :2] * 1e-5, align_corners=False, padding_mode="border")


@pytest.mark.parametrize(
    ("step", "gain"),
    [
        (rms_norm, 1000),
        (split_layer_norm, 1000),
        (split_layer_norm, 0),
        (sampled, 1),
        (lambda x: (x + 2000).softmax(-1), 1),
    ],
)
def test_fp16_stays_right_where_plain_rounding_does_not(step, gain):
    """The norms are planned on a mild image, and then meet one that is far brighter, or blank."""
    pixels = np.random.default_rng(0).random((1, 3, 8, 8), np.float32) * 4
    graph = trace(Wired(lambda m, x: step(x)), {"pixels": torch.tensor(pixels)}, ["head"], {}, OPSET)
    kept, expected = plan_half(graph, [pixels]).keep_float32, step(torch.tensor(pixels * gain)).numpy()
    assert np.allclose(run_rounded(graph, kept, pixels * gain)[0], expected, atol=0.01)
    assert not np.allclose(run_rounded(graph, (), pixels * gain)[0], expected, atol=0.01)


@pytest.mark.parametrize("target", ["tensorrt", "cpu"])
def test_int8_covers_linear_layers_and_counts_all_multiply_adds(target, shapes, tmp_path):
    network = Queries()
    # Its cells are fixed, as a change in their order would hide the error of INT8 itself.
    fixed = Wired(lambda m, x: m.own.answer(m.own.tokens(x), torch.arange(QUERIES)[None]), own=network)
    options = {"precision": "int8", "calib": shapes, "min_agreement": 0, "min_int8": 100, "target": target}
    report = assert_exports(described(fixed), tmp_path / "a.onnx", 1.5, 0.03, **options).quantization

    projections, outputs = (4 * QUERIES + 2 * CELLS) * WIDTH**2, 2 * QUERIES * WIDTH**2
    weighted = CELLS * WIDTH * 3 * 64 + projections + QUERIES * WIDTH * (2 * 32 + 8)
    attention, boxes = 2 * QUERIES * (QUERIES + CELLS) * WIDTH, QUERIES * WIDTH * 4
    quantized = weighted + outputs * (target == "cpu")
    assert report.int8_share == pytest.approx(quantized / (weighted + outputs + attention + boxes), abs=1e-4)
    products = [node for node in gs.import_onnx(onnx.load(tmp_path / "a.onnx")).nodes if node.op == "MatMul"]
    assert sum([t.inputs[0].op for t in node.inputs if t.inputs] == ["DequantizeLinear"] * 2 for node in products) >= 6
