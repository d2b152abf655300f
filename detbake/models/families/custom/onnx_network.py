"""An ONNX file in the place of a CustomModel's module."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from detbake.core.errors import InputError
from detbake.core.settings import Size, format_size
from detbake.graph.builder import Builder
from detbake.models.families.custom.slips import Replacing
from detbake.models.formats.onnx.file import OnnxFile, UnreadableError
from detbake.models.formats.onnx.heads import ForeignGraph, OnnxNetwork, Pick, with_heads


class OnnxSource:
    """The file's outputs, by name and in their order, for an input of `size`.

    Each has the batch first. With `as_maps`, a level's table [B, h * w, channels] becomes a map [B, channels, h, w].
    """

    def __init__(self, path: Path, size: Size, as_maps: bool) -> None:
        try:
            self.foreign = ForeignGraph(OnnxFile.read(path))
        except (InputError, UnreadableError) as error:
            raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from error
        if self.foreign.size not in (None, size):
            raise InputError(f"{path} takes only {format_size(self.foreign.size)}; got the size {format_size(size)}")
        if self.foreign.regions.selected:
            raise InputError(
                f"{path} ends in a threshold, a top-k or NMS, and a CustomModel needs every candidate. Give the file "
                "itself to export_onnx, or export it again without that step"
            )
        self.size = size
        for name, head in self._sample().items():
            if head.dtype != np.float32:
                raise InputError(f"{path}: output {name} must be a float tensor; got {head.dtype}")
            self._arrange(name, head.shape, as_maps)
        self.names, self.outputs = (
            self.foreign.output_names,
            {n: torch.tensor(h[:1]) for n, h in self._sample().items()},
        )
        self._body = self.foreign.body(self.names)

    def _sample(self) -> dict[str, np.ndarray]:
        return self.foreign.sample(self.foreign.output_names, [np.zeros((1, 3, *self.size), np.float32)])[0]

    def _arrange(self, name: str, shape: tuple[int, ...], as_maps: bool) -> None:
        graph, batch = self.foreign.graph, self.foreign.batch
        place, b = self.foreign.output_names.index(name), Builder(graph, f"arranged/{name}")
        output = graph.outputs[place]
        if shape[:1] != (batch,):  # the file has folded its batch into the first axis
            shape = (batch, shape[0] // batch, *shape[1:])
            output = b.op("Reshape", output, [-1, *shape[1:]])
        grids = [tuple(math.ceil(side / 2**power) for side in self.size) for power in range(1, 9)]
        if as_maps and len(shape) == 3 and (grid := next((g for g in grids if math.prod(g) == shape[1]), None)):
            output = b.op("Reshape", b.op("Transpose", output, perm=[0, 2, 1]), [0, shape[2], *grid])
        output.dtype, graph.outputs[place] = np.dtype(np.float32), output
        self.foreign.refresh()

    def by_level(self, maps: int, box_values: int) -> list[list[str]]:
        """Its outputs, grouped by the size of their maps. Each of the last `maps`, of the whole image, is by itself.

        The order of a file's outputs is not its user's to change, so a map of `box_values` channels goes first.
        """
        count, levels = len(self.names) - maps, defaultdict(list)
        for name in self.names[:count]:
            levels[self.outputs[name].shape[2:]].append(name)
        for level in levels.values():
            level.sort(key=lambda name: self.outputs[name].shape[1] != box_values)
        return [*levels.values(), *([name] for name in self.names[count:])]

    def network(self, picks: Sequence[Pick]) -> OnnxNetwork:
        """A module that returns `picks`."""
        return OnnxNetwork(self._body, picks)

    def graph(self, picks: Sequence[Pick], names: Sequence[str]) -> gs.Graph:
        """The same as a graph, whose outputs have these `names`."""
        return with_heads(self._body, picks, names)

    def replacing(self, picks: Sequence[Pick]) -> Replacing:
        """A function that gives `picks` with the results of the network's last layers replaced."""
        tail = self.foreign.tail(self.foreign.regions.frontier(self.names), self.size)

        def run(values: Callable[[Tensor], Tensor]) -> list[Tensor]:
            maps = {name: values(torch.zeros(shape)) for name, shape in tail.shapes.items()}
            outputs = dict(zip(tail.output_names, tail.run(maps), strict=True))
            return [pick.take(outputs[pick.head][:1]) for pick in picks]

        return run
