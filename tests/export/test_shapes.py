import numpy as np
import onnx_graphsurgeon as gs
import pytest

from detbake.export.passes.shapes import derive_shapes
from detbake.graph.artifact import OPSET, to_onnx
from detbake.graph.builder import Builder
from detbake.graph.session import cpu_session


@pytest.mark.parametrize("batch", [1, "batch"])
def test_a_maps_shape_comes_from_the_input_only_where_it_is_proportional(batch):
    graph = gs.Graph(opset=OPSET, inputs=[pixels := gs.Variable("pixels", np.float32, [batch, 3, "height", "width"])])
    b = Builder(graph, "network")
    even = b.op("Conv", pixels, np.ones((5, 3, 8, 8)), strides=[8, 8])
    trimmed = b.op("Conv", even, np.ones((7, 5, 2, 2)))
    graph.outputs = [b.cast(b.op("Shape", each), np.int32) for each in (even, trimmed)]
    derive_shapes(graph, size=(32, 32), stride=8)
    assert {node.inputs[0].name for node in graph.nodes if node.op == "Shape"} == {"pixels", trimmed.name}
    count = 1 if batch == 1 else 4
    shapes = cpu_session(to_onnx(graph).SerializeToString()).run(None, {"pixels": np.zeros((count, 3, 80, 24), "f")})
    assert np.array(shapes).tolist() == [[count, 5, 10, 3], [count, 7, 9, 2]]
