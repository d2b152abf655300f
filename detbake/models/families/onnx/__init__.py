"""Other tools' ONNX exports of known families."""
