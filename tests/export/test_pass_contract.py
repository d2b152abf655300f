"""A pass that is misused, or that breaks the graph, is named."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest

from detbake import CheckError
from detbake.export.passes import rewrite
from detbake.export.passes.branches import merge_branches
from detbake.export.passes.contract import Condition, graph_pass
from detbake.graph.builder import Builder


def small_graph(dtype=np.float32):
    graph = gs.Graph(inputs=[gs.Variable("pixels", dtype, [1, 3, 8, 8])], opset=18)
    b = Builder(graph, "net")
    graph.outputs = [b.op("Relu", b.op("Conv", graph.inputs[0], np.ones((4, 3, 1, 1), dtype)))]
    return graph


def does_nothing(graph):
    pass


def raises(graph):
    graph.nodes[0].attrs["absent"]


def leaves_a_loose_end(graph):
    graph.nodes[1].inputs = [gs.Variable("from nowhere")]


def renames_the_output(graph):
    graph.outputs[0].name = "other"


def names_two_alike(graph):
    graph.nodes[0].outputs[0].name = graph.outputs[0].name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (does_nothing, "should leave no Relu, which does not hold at net/Relu_2"),
        (raises, "failed: KeyError"),
        (leaves_a_loose_end, "should leave every tensor computed before it is read, .* at from nowhere"),
        (renames_the_output, "changed the inputs and outputs"),
        (names_two_alike, "should leave no two tensors of one name"),
    ],
)
def test_a_faulty_pass_is_named(change, message):
    no_relu = Condition("no Relu", lambda graph: (node for node in graph.nodes if node.op == "Relu"))
    with pytest.raises(CheckError, match=f"the graph pass {change.__name__} {message}"):
        rewrite(small_graph(), [graph_pass(leaves=[no_relu])(change)])


def test_a_pass_refuses_a_graph_that_it_was_not_written_for():
    assert len(rewrite(small_graph(), [merge_branches]).nodes) == 2
    with pytest.raises(CheckError, match=r"merge_branches needs weights in FP32.* at net/Conv_1"):
        rewrite(small_graph(np.float16), [merge_branches])
