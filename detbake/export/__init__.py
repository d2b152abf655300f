"""From a loaded model to a checked ONNX file."""
