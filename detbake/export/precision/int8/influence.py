"""How strongly each value in the network bears on the detections.

One backward pass of a randomly signed sum of all scores and corners gives every tensor a gradient g. A small error e
in that tensor then changes the detections by (g . e)^2, in the mean. So all layers are weighed at the cost of one pass.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from detbake.export.precision.int8.layout import Layer
from detbake.export.precision.simulator import Simulator, execute
from detbake.models.heads.decoder import Decoder

_CORNER_WEIGHT = 3.0
"""A corner that moves by 1% of its box counts as much as a score that moves by 0.03."""


class Observer(Protocol):
    """Arrays are [1, C, H, W]. Calls come in the order that the gradient flows: from the heads to the input."""

    def on_output(self, layer: Layer, inputs: Tensor, outputs: Tensor, gradient: Tensor) -> None: ...

    def on_read(self, layer: Layer, tensor: str, values: Tensor, gradient: Tensor) -> None: ...


def observe(
    simulator: Simulator, layers: Sequence[Layer], decoder: Decoder, inputs: Iterable[np.ndarray], *observers: Observer
) -> None:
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
    def signs(like: Tensor) -> Tensor:
        return torch.empty(like.shape).bernoulli_(generator=random).mul_(2).sub_(1)

    candidates = decoder.decode_all(heads, size)
    boxes, scores = candidates["boxes"], candidates["scores"]
    # The root gives weak scores a say, so that classes which these images hardly show are protected too.
    score_term = ((scores + 1e-3).sqrt() * signs(scores)).sum()
    sides = (boxes[..., 2:] - boxes[..., :2]).detach().clamp(min=4).repeat(1, 1, 2)
    confidence = scores.detach().amax(2, keepdim=True).sqrt()
    is_live = confidence > 0.1
    corners = torch.where(is_live, boxes, 0) / sides
    total = score_term + _CORNER_WEIGHT * (corners * confidence * signs(boxes)).sum()
    for field in decoder.fields:  # a change of one standard deviation in all its values counts as a score of 1
        values = candidates[field.name].reshape(*scores.shape[:2], -1)
        weights = confidence * is_live / (values.detach().std().clamp(min=1e-6) * field.size**0.5)
        total = total + (values * weights * signs(values)).sum()
    return total
