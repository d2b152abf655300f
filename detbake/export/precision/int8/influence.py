"""How strongly each value in the network bears on the detections.

One backward pass of a randomly signed sum of all scores, corners and fields gives every tensor a gradient g. A small
error e in that tensor then changes the detections by (g . e)^2, in the mean. So one pass weighs all layers.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from detbake.export.precision.int8.field_influence import OVERLAP_WEIGHT, Cells, field_term, signs
from detbake.export.precision.int8.layout import Layer
from detbake.export.precision.simulator import Simulator, execute
from detbake.models.heads.decoder import Decoder


class Observer(Protocol):
    """Arrays are [1, C, H, W]. Calls come in the order that the gradient flows: from the heads to the input."""

    def on_output(self, layer: Layer, inputs: Tensor, outputs: Tensor, gradient: Tensor) -> None:
        """See a convolution's input, and its output with that one's gradient."""

    def on_read(self, layer: Layer, tensor: str, values: Tensor, gradient: Tensor) -> None:
        """See a tensor that the layer would quantize, with the gradient that this reader gives it."""


def observe(
    simulator: Simulator, layers: Sequence[Layer], decoder: Decoder, inputs: Iterable[np.ndarray], *observers: Observer
) -> None:
    """Run each of `inputs` [1, 3, H, W] forward and backward, and show every layer to the `observers`."""
    readers: dict[str, list[tuple[Layer, int]]] = {}
    for layer in layers:
        for node, index in layer.reads:
            readers.setdefault(node.name, []).append((layer, index))

    def visit(node: gs.Node, operands: list[Any]) -> list[Tensor]:
        for layer, index in readers.get(node.name, ()):
            # A view of its own gives this reader's gradient apart from that of the tensor's other readers.
            operands[index] = view = operands[index].view_as(operands[index]).requires_grad_()
            for observer in observers:
                view.register_hook(partial(observer.on_read, layer, node.inputs[index].name, view.detach()))
        results = execute(node, operands)
        for layer, _ in readers.get(node.name, ()):
            # Kept only if needed, since it would otherwise be freed after the forward pass.
            outputs = results[0].detach() if layer.rounds_output else torch.empty(0)
            for observer in observers if node is layer.conv else ():
                results[0].register_hook(partial(observer.on_output, layer, operands[0].detach(), outputs))
        return results

    random = torch.Generator().manual_seed(0)
    with torch.enable_grad(), simulator.exact_arithmetic():
        for pixels in inputs:
            heads = simulator.run(torch.from_numpy(pixels).requires_grad_(), visit)
            _signed_sum(decoder, [head.cpu() for head in heads], pixels.shape[2:], random).backward()


def _signed_sum(decoder: Decoder, heads: Sequence[Tensor], size: Sequence[int], random: torch.Generator) -> Tensor:
    candidates = decoder.decode_all(heads, size)
    boxes, scores = candidates["boxes"], candidates["scores"]
    # The root gives weak scores a say, so that classes which these images hardly show are protected too.
    score_term = ((scores + 1e-3).sqrt() * signs(scores, random)).sum()
    sides = (boxes[..., 2:] - boxes[..., :2]).detach().clamp(min=4).repeat(1, 1, 2)
    confidence = scores.detach().amax(2, keepdim=True).sqrt()
    is_live = confidence > 0.1
    corners = torch.where(is_live, boxes, 0) / sides
    total = score_term + OVERLAP_WEIGHT * (corners * confidence * signs(boxes, random)).sum()
    # The best cell always takes part, so that every layer of every branch has a gradient.
    rows = (is_live | (confidence == confidence.max()))[0, :, 0]
    cells = Cells(boxes[0, rows].detach(), confidence[0, rows, 0].clamp(min=1e-6), random)
    by_name = dict(zip(decoder.head_names, heads, strict=True))
    for field in decoder.fields:
        maps = [by_name[each.name][0] for each in field.maps]
        total = total + field_term(field, candidates[field.name][0, rows], maps, cells)
    return total
