"""Reading another tool's ONNX file, and cutting it at its raw heads."""
