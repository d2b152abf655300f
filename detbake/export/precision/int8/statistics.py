"""Activations' ranges and correlations, in memory that does not grow with the number of images."""

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from detbake.export.precision.int8.layout import Layer

BINS_AN_OCTAVE = 8
_LOWEST_BIN, _BINS, _SHIFT = (127 - 16) * BINS_AN_OCTAVE, 38 * BINS_AN_OCTAVE, 20
"""A float's exponent and three more bits make eight bins an octave, from 2^-16 to 2^22."""
MAGNITUDES = ((torch.arange(_BINS, dtype=torch.int32) + _LOWEST_BIN << _SHIFT) + (1 << _SHIFT - 1)).view(torch.float32)
"""The middle of each bin."""
_EVEN_SHARE = 0.1
"""Every value gets this share of the mean weight, for what matters in images that we have not seen."""
_PATCHES = 192
_LARGEST_BLOCK = 1152
"""Inputs are decorrelated in blocks of at most this many, which keeps memory in proportion to the model."""
_GEOMETRY = (("pads", 0), ("strides", 1), ("dilations", 1))


@dataclass
class PatchMoments:
    """Of a convolution's input patches, sampled where they matter. Patches are cut into equal blocks."""

    count: int
    total: Tensor
    """[blocks, size]"""
    products: Tensor
    """[blocks, size, size]"""

    def variances(self) -> Tensor:
        """[blocks, size]"""
        return (self.products.diagonal(dim1=1, dim2=2) / self.count - (self.total / self.count).square()).clamp(min=0)

    def covariance(self) -> Tensor:
        """[blocks, size, size]"""
        mean = self.total / self.count
        return self.products / self.count - mean[:, :, None] * mean[:, None]


@dataclass
class Statistics:
    """An observer that collects what scales and weights are chosen from."""

    histograms: dict[str, Tensor] = field(default_factory=dict)
    """For each quantized tensor, [channels, bins]: magnitudes, weighted by their squared gradient."""
    output_weights: dict[str, Tensor] = field(default_factory=dict)
    """For each layer, [output channels]: the summed squared gradient."""
    moments: dict[str, PatchMoments] = field(default_factory=dict)
    multiply_adds: dict[str, int] = field(default_factory=dict)
    _random: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def on_read(self, layer: Layer, tensor: str, values: Tensor, gradient: Tensor) -> None:
        """Count the magnitudes of a tensor that `layer` reads."""
        values, gradient = layer.planes(values), layer.planes(gradient)
        channels = torch.arange(values.shape[1], dtype=torch.int32, device=values.device)
        counted = weighted_histogram(values, gradient, lambda by_pixel: channels, len(channels))
        self.histograms[tensor] = self.histograms.get(tensor, 0) + counted

    def on_output(self, layer: Layer, inputs: Tensor, outputs: Tensor, gradient: Tensor) -> None:
        """Weigh the layer's output channels, and sample the patches of its input."""
        name, weight_shape = layer.name, layer.as_conv.inputs[1].shape
        inputs, gradient = layer.planes(inputs), layer.planes(gradient)
        squares = _by_pixel(gradient).square()
        self.output_weights[name] = self.output_weights.get(name, 0) + squares.sum(0).cpu()
        self.multiply_adds[name] = squares.numel() * weight_shape[1] * weight_shape[2] * weight_shape[3]
        positions = torch.multinomial(pixel_importance(gradient).cpu(), _PATCHES, True, generator=self._random)
        patches = _patches(layer.as_conv, inputs, positions.to(inputs.device), gradient.shape[3])
        blocks = patches.view(_PATCHES, -1, block_size(layer.as_conv)).transpose(0, 1)
        if name not in self.moments:
            count, size = blocks.shape[0], blocks.shape[2]
            self.moments[name] = PatchMoments(0, blocks.new_zeros(count, size), blocks.new_zeros(count, size, size))
        moments = self.moments[name]
        moments.count += _PATCHES
        moments.total += blocks.sum(1)
        moments.products.baddbmm_(blocks.transpose(1, 2), blocks)


def weighted_histogram(values: Tensor, gradient: Tensor, row_of: Callable[[Tensor], Tensor], rows: int) -> Tensor:
    """float64 [rows, bins] of the magnitudes in [1, C, H, W]. `row_of` takes them as [H * W, C]."""
    values, weights = _by_pixel(values), _by_pixel(gradient).square()
    weights += _EVEN_SHARE * weights.mean() + 1e-30
    bins = (values.abs().view(torch.int32) >> _SHIFT).clamp_(_LOWEST_BIN, _LOWEST_BIN + _BINS - 1)
    bins += row_of(values).int() * _BINS - _LOWEST_BIN
    # On a GPU, bincount adds in no fixed order, and calibration would not be repeatable.
    return torch.bincount(bins.flatten().cpu(), weights.flatten().cpu(), rows * _BINS).view(rows, _BINS).double()


def pixel_importance(gradient: Tensor) -> Tensor:
    """[H * W], positive. The gradient's length, not its square, so that a few objects do not decide everything."""
    length = _by_pixel(gradient).square().sum(1).sqrt_()  # vector_norm is several times slower
    return length + _EVEN_SHARE * length.mean() + 1e-30


def block_size(conv: gs.Node) -> int:
    """How many of a patch's values are decorrelated together: whole channels, in equal blocks."""
    _, channels, height, width = conv.inputs[1].shape
    fitting = max(1, _LARGEST_BLOCK // (height * width))
    return height * width * max(count for count in range(1, fitting + 1) if channels % count == 0)


def _by_pixel(array: Tensor) -> Tensor:
    """[H * W, C] from [1, C, H, W]; free in the channels-last layout."""
    return array[0].permute(1, 2, 0).reshape(-1, array.shape[1])


def _patches(conv: gs.Node, inputs: Tensor, positions: Tensor, output_width: int) -> Tensor:
    """[positions, C * kernel height * kernel width]: what the convolution sees at each flat output position."""
    pads, strides, dilations = (conv.attrs.get(key, [default] * 2) for key, default in _GEOMETRY)
    coordinates, inside = [], []
    for axis, cells in enumerate((positions // output_width, positions % output_width)):
        taps = torch.arange(conv.inputs[1].shape[2 + axis], device=inputs.device) * dilations[axis]
        places = cells[:, None] * strides[axis] - pads[axis] + taps
        coordinates.append(places.clamp(0, inputs.shape[2 + axis] - 1))
        inside.append(coordinates[-1] == places)
    patches = inputs[0].permute(1, 2, 0)[coordinates[0][:, :, None], coordinates[1][:, None]]
    patches *= (inside[0][:, :, None] & inside[1][:, None])[..., None]
    return patches.permute(0, 3, 1, 2).reshape(len(positions), -1)
