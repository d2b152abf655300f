"""Running an ONNX file on onnxruntime."""
