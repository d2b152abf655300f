"""What an ONNX file's input must be, given the arithmetic that the file does to it by itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.metadata import Assumption
from detbake.core.settings import Preprocess, Size
from detbake.core.tensors import PIXELS
from detbake.images.letterbox import normalise
from detbake.images.scenes import make_scene
from detbake.models.formats.onnx.file import open_graph, run

_LUMA = np.array([0.299, 0.587, 0.114], np.float32).reshape(1, 3, 1, 1)
"""RGB's shares in grey, as OpenCV has them."""
_FAINTEST = 0.03
"""A first convolution's response to an image, as a standard deviation. It is 1 to 3 in trained networks and 0.1 in
untrained ones, and 255 times less where the input's division was folded into the weights and then done again."""


_STRONGEST = 70
"""The same. Levels from 0 to 255 raise it 58 times in a network that was trained on normalised input."""


def take_color(graph: gs.Graph) -> None:
    """Make a graph that takes one channel take RGB, and turn it grey."""
    grey = graph.inputs[0]
    grey.name, graph.inputs = "grey", [gs.Variable(PIXELS, np.float32)]
    readers = list(grey.outputs)
    if all(node.op == "Conv" and isinstance(node.inputs[1], gs.Constant) for node in readers):
        for conv in readers:
            weights = gs.Constant(f"{conv.outputs[0].name}.color", conv.inputs[1].values * _LUMA)
            conv.inputs = [graph.inputs[0], weights, *conv.inputs[2:]]
    else:
        graph.nodes.append(gs.Node("Conv", "grey", {}, [graph.inputs[0], gs.Constant("grey.shares", _LUMA)], [grey]))
    graph.cleanup().toposort()


def is_overdriven(body: gs.Graph, size: Size, rule: Preprocess) -> bool:
    """Whether input made by `rule` is far larger than the first convolution can have been trained on."""
    return _first_response(body, size, rule) > _STRONGEST


def _run_first_conv(body: gs.Graph, inputs: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """For each of `inputs` [1, 3, H, W], the first convolution's input and output."""
    graph = body.copy()
    conv = next(node for node in graph.nodes if node.op == "Conv" and node.name != "grey")
    names, graph.outputs = [conv.inputs[0].name, conv.outputs[0].name], [conv.outputs[0]]
    session = open_graph(graph, names)
    return [run(session, names, {PIXELS: pixels}) for pixels in inputs]


def _first_response(body: gs.Graph, size: Size, rule: Preprocess) -> float:
    [(_, response)] = _run_first_conv(body, [normalise(make_scene(size, 0).pixels[None], rule)])
    return float(response.std((2, 3)).mean())


def infer_input(
    body: gs.Graph, size: Size, usual: Preprocess, is_grey: bool, takes_bytes: bool, why: str = "as its family's is"
) -> tuple[Preprocess, tuple[Assumption, ...]]:
    """The `usual` preprocessing less what `body` does itself, and the guesses that this leaves, with `why`."""
    flats = [np.zeros((1, 3, *size), np.float32) + color.reshape(3, 1, 1) for color in np.eye(4, 3, -1, np.float32)]
    # For black and then each primary, what reaches the convolution away from any padding.
    shift, *primaries = (x[0, :3, x.shape[2] // 2, x.shape[3] // 2] for x, _ in _run_first_conv(body, flats))
    gains = np.stack(primaries, 1) - shift[:, None]  # [channel seen, channel given]
    gain, swaps = float(np.abs(gains).sum(1).mean()), len(gains) == 3 and np.abs(gains).argmax(1).tolist() == [2, 1, 0]
    is_plain = np.allclose(gain, 1, atol=1e-3) and np.allclose(shift, 0, atol=1e-3)

    rule, scale_reason = usual, why
    if takes_bytes or not is_plain:
        # Networks take values near 1, or else levels from 0 to 255, from which a mean of about 120 may be taken.
        takes_levels = takes_bytes or gain < 0.1 or (gain < 1.5 and np.abs(shift).max() > 10)
        rule = _scaled_by(usual, 1.0 if takes_levels else 255.0)
        scale_reason = "as the file takes uint8" if takes_bytes else "as the file scales it itself"
        if usual.divisor == 1 and shift.any() and np.abs(shift).max() < 10:
            rule = replace(rule, color="rgb")  # only the first YOLOX models normalise, and they take RGB
    elif usual.divisor != 1 and _first_response(body, size, usual) < _FAINTEST:
        rule, scale_reason = _scaled_by(usual, 1.0), "as its first weights are too small for less"

    flag = f"--set divisor={255 if rule.divisor == 1 else 1}, --set mean=R,G,B and --set std=R,G,B"
    guesses = [Assumption("divisor", f"{describe_scale(rule)}, {scale_reason}", flag)]
    if is_grey:
        rule = replace(rule, color="rgb")
    else:
        rule = replace(rule, color=_other(rule.color)) if swaps else rule  # type: ignore[arg-type]
        reason = "as the file swaps the channels itself" if swaps else why
        guesses.append(
            Assumption("color", f"{rule.color.upper()} input, {reason}", f"--set color={_other(rule.color)}")
        )
    if rule.placement == "stretch":
        guesses.append(Assumption("placement", "that the image is stretched to the input", "--set placement=center"))
    else:
        place = "centred" if rule.placement == "center" else "at the top left"
        guesses.append(Assumption("placement", f"a letterbox with the image {place}", "--set placement=stretch"))
    return rule, tuple(guesses)


def describe_scale(rule: Preprocess) -> str:
    """Its divisor, mean and std in words."""
    text = f"input from 0 to {255 / rule.divisor:g}"
    mean, std = (",".join(f"{value:g}" for value in values) for values in (rule.mean, rule.std))
    return f"{text}, less the mean {mean} and over the std {std}" if any(rule.mean) else text


def _scaled_by(rule: Preprocess, divisor: float) -> Preprocess:
    return replace(rule, divisor=divisor, mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))


def _other(color: str) -> str:
    return "bgr" if color == "rgb" else "rgb"
