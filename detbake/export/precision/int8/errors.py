"""Each layer's mean error, and what the rest of its error does to the detections."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from detbake.export.precision.int8.layout import Layer
from detbake.export.precision.int8.rounding import RoundedWeights
from detbake.export.precision.int8.scales import Scaling
from detbake.export.precision.int8.statistics import pixel_importance
from detbake.models.formats.onnx.operators import run_in_torch


class LayerErrors:
    """An observer that measures given scales and weights on `images` images."""

    def __init__(
        self,
        layers: Sequence[Layer],
        scalings: Mapping[str, Scaling],
        weights: Mapping[str, RoundedWeights],
        images: int,
    ) -> None:
        self.scalings, self.weights = scalings, weights
        # One row an image, allocated now: small tensors kept from every image would fragment the heap.
        self._means = {layer.name: torch.zeros(images, len(weights[layer.name].steps)) for layer in layers}
        self._pulls = {name: torch.zeros_like(rows) for name, rows in self._means.items()}
        self._effects = {layer.name: torch.zeros(images) for layer in layers}
        self._seen = dict.fromkeys(self._means, 0)

    def on_output(self, layer: Layer, inputs: Tensor, outputs: Tensor, gradient: Tensor) -> None:
        """Measure what quantizing its input and weights does to the layer's output on one image."""
        conv, name, image = layer.as_conv, layer.name, self._seen[layer.name]
        inputs, gradient = layer.planes(inputs), layer.planes(gradient)
        quantized = self.scalings[layer.conv.inputs[0].name].quantize(inputs)
        error = run_in_torch(conv, [quantized, self.weights[name].dequantize().to(inputs.device)])[0]
        error -= run_in_torch(conv, [inputs, torch.tensor(conv.inputs[1].values, device=inputs.device)])[0]
        importance = pixel_importance(gradient)
        self._means[name][image] = error[0].flatten(1) @ (importance / importance.sum())
        self._pulls[name][image] = gradient.sum((0, 2, 3))
        self._effects[name][image] += float((error * gradient).sum())
        if layer.rounds_output:  # what is clipped there, the activation flattens, so it is no error for the bias
            self._add_rounding(layer, conv.outputs[0].name, outputs, gradient)
        self._seen[name] += 1

    def on_read(self, layer: Layer, tensor: str, values: Tensor, gradient: Tensor) -> None:
        """Add the effect of rounding a residual Add's input."""
        if tensor not in (layer.conv.inputs[0].name, layer.conv.outputs[0].name):  # a residual, whose gradient is first
            self._add_rounding(layer, tensor, values, gradient)

    def _add_rounding(self, layer: Layer, tensor: str, values: Tensor, gradient: Tensor) -> None:
        error = self.scalings[tensor].quantize(values) - values
        self._effects[layer.name][self._seen[layer.name]] += float((error * gradient).sum())

    def mean_error(self, layer: Layer) -> Tensor:
        """[output channels], to be taken out of the bias."""
        return self._means[layer.name].mean(0)

    def harm(self, layer: Layer) -> float:
        """The mean squared change in the detections from quantizing this layer alone, with its bias corrected."""
        return float((self._effects[layer.name] - self._pulls[layer.name] @ self.mean_error(layer)).square().mean())
