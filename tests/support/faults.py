import onnx_graphsurgeon as gs

from detbake.export import pipeline
from detbake.graph.artifact import to_onnx


def plant_in_exports(monkeypatch, plant):
    """`plant` edits each graph that is assembled from now on, before the export checks it."""
    honest = pipeline.assemble

    def assemble(network, model, metadata):
        graph = gs.import_onnx(honest(network, model, metadata))
        plant(graph)
        return to_onnx(graph, metadata)

    monkeypatch.setattr(pipeline, "assemble", assemble)
