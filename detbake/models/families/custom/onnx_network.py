"""An ONNX file in the place of a CustomModel's module."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from detbake.core.errors import InputError
from detbake.core.settings import Size, format_size
from detbake.models.families.custom.slips import Replacing
from detbake.models.formats.onnx.file import OnnxFile, UnreadableError
from detbake.models.formats.onnx.heads import ForeignGraph, OnnxNetwork, Pick, with_heads


class OnnxSource:
    """The file's outputs, by name and in their order, for an input of `size`."""

    def __init__(self, path: Path, size: Size) -> None:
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
        self.size, self.names = size, self.foreign.output_names
        self._body = self.foreign.body(self.names)
        heads = self.foreign.sample(self.names, [torch.zeros(1, 3, *size).numpy()])[0]
        for name, head in heads.items():
            if head.shape[:1] != (self.foreign.batch,) or head.dtype != "float32":
                given = f"{head.dtype} {list(head.shape)}"
                raise InputError(f"{path}: output {name} must be a float tensor with the batch first; got {given}")
        self.outputs = {name: torch.tensor(head[:1]) for name, head in heads.items()}

    def by_level(self, maps: int) -> list[list[str]]:
        """Its outputs, grouped by the size of their maps. Each of the last `maps`, of the whole image, is by itself."""
        count, levels = len(self.names) - maps, defaultdict(list)
        for name in self.names[:count]:
            levels[self.outputs[name].shape[2:]].append(name)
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
