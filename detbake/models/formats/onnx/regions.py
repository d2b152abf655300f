"""The regions of another tool's ONNX graph: its network, the decode after that, and its final selection."""

from collections.abc import Collection, Iterable

import onnx_graphsurgeon as gs

_SELECTORS = ("NonMaxSuppression", "TopK", "NonZero", "ArgMax")


class Regions:
    """Sets of tensor names in a graph whose nodes are in topological order.

    Attributes:
        varying: Those that change with the image's content, and not only with its shape.
        network: The outputs of layers with learned weights, and all that leads to them.
        selected: Those that follow a threshold, a top-k or NMS outside the network. A DETR's choice of queries is
            inside it.
    """

    def __init__(self, graph: gs.Graph) -> None:
        self._graph = graph
        self._sources = {tensor.name: _input_names(node) for node in graph.nodes for tensor in node.outputs}
        self.network = self._ancestors(node.outputs[0].name for node in graph.nodes if is_learned(node))
        self.varying, self.selected = {tensor.name for tensor in graph.inputs}, set[str]()
        for node in graph.nodes:
            sources, names = _input_names(node), {tensor.name for tensor in node.outputs}
            is_varying = node.op != "Shape" and not self.varying.isdisjoint(sources)
            if not self.selected.isdisjoint(sources) or (is_varying and _selects(node) and not names & self.network):
                self.selected |= names
                self.varying |= names
            elif is_varying:
                self.varying |= names

    def _ancestors(self, names: Iterable[str]) -> set[str]:
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self._sources.get(name, ())
        return found

    def frontier(self, ends: Iterable[str], stops: Collection[str] = ()) -> list[str]:
        """The varying tensors from which `ends` are computed: those of `stops`, or else the network's last."""
        found, seen, waiting = set(), set(), list(ends)
        while waiting:
            name = waiting.pop()
            if name in seen or name not in self.varying:
                continue
            seen.add(name)
            if name in stops or name in self.network or name not in self._sources:
                found.add(name)
            else:
                waiting += self._sources[name]
        return [name for name in (*(t.name for t in self._graph.inputs), *self._sources) if name in found]

    def is_cut(self, names: Collection[str]) -> bool:
        """Whether the graph's outputs are computed from all of `names` alone, and none of those from another."""
        if sorted(self.frontier((output.name for output in self._graph.outputs), names)) != sorted(names):
            return False
        return all(
            set(self.frontier(self._sources[name], names)).isdisjoint(names) for name in set(names) - self.network
        )

    def decoded(self) -> list[str]:
        """The varying tensors from the network's last up to the selection, the latest first."""
        last = set(self.frontier(output.name for output in self._graph.outputs))
        between = (self.varying - self.network - self.selected) | last
        return [name for name in reversed(self._sources) if name and name in between]

    def last_layers(self) -> list[gs.Node]:
        """The layers with learned weights that no other follows."""
        learned = [node for node in self._graph.nodes if is_learned(node)]
        earlier = self._ancestors(name for node in learned for name in _input_names(node))
        return [node for node in learned if node.outputs[0].name not in earlier]


def is_learned(node: gs.Node) -> bool:
    """Whether it is a layer with learned weights.

    One that averages a softmax's bins belongs to the decode, as does a 4 x 4 matrix, which turns centres into corners.
    """
    if node.op not in ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum"):
        return False
    return not any(_is_softmax(tensor) or _is_box_matrix(tensor) for tensor in node.inputs[:2])


def _is_box_matrix(tensor: gs.Tensor) -> bool:
    return isinstance(tensor, gs.Constant) and tuple(tensor.shape) in ((4, 4), (1, 4, 4))


def _is_softmax(tensor: gs.Tensor) -> bool:
    while tensor.inputs and tensor.inputs[0].op in ("Transpose", "Reshape"):
        tensor = tensor.inputs[0].inputs[0]
    return bool(tensor.inputs) and tensor.inputs[0].op == "Softmax"


def _nested(node: gs.Node) -> list[gs.Node]:
    """The node, and those in its branches."""
    return [node, *(inner for graph in node.subgraphs(recursive=True) for inner in graph.nodes)]


def _input_names(node: gs.Node) -> list[str]:
    return [tensor.name for inner in _nested(node) for tensor in inner.inputs if tensor.name]


def _selects(node: gs.Node) -> bool:
    return any(inner.op in _SELECTORS for inner in _nested(node))
