"""Turning a convolution's `auto_pad` into numbers, which is the form that the other passes and INT8 read."""

import onnx_graphsurgeon as gs

from detbake.export.passes.contract import Condition, graph_pass
from detbake.export.passes.units import has_fixed_weights


def _automatic(graph: gs.Graph) -> list[gs.Node]:
    convs = (node for node in graph.nodes if node.op == "Conv" and "auto_pad" in node.attrs)
    return [conv for conv in convs if conv.attrs.get("strides", [1, 1]) == [1, 1] and has_fixed_weights(conv)]


@graph_pass(leaves=[Condition("no auto_pad on a 2-D convolution of stride 1", _automatic)])
def make_padding_explicit(graph: gs.Graph) -> None:
    """Replace `auto_pad` by `pads`, except on a strided convolution of a map whose size varies."""
    for conv in [node for node in graph.nodes if node.op == "Conv" and "auto_pad" in node.attrs]:
        mode, kernel = conv.attrs["auto_pad"], (conv.inputs[1].shape or ())[2:]
        if mode.startswith("SAME"):
            strides, dilations = (conv.attrs.get(name, [1, 1]) for name in ("strides", "dilations"))
            sides = [1, 1] if max(strides) == 1 else (conv.inputs[0].shape or ())[2:]
            if len(sides) != 2 or len(kernel) != 2 or not all(isinstance(n, int) for n in (*sides, *kernel)):
                continue
            totals = [
                max(0, (taps - 1) * dilation - (side - 1) % stride)
                for side, taps, stride, dilation in zip(sides, kernel, strides, dilations, strict=True)
            ]
            less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
            conv.attrs = conv.attrs | {"pads": less + more if mode == "SAME_UPPER" else more + less}
        conv.attrs = {name: value for name, value in conv.attrs.items() if name != "auto_pad"}
