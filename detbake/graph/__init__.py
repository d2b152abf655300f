"""Reading, building and writing ONNX graphs, and running them on onnxruntime."""
