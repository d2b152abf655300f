"""Reading checkpoint files without running their code: pickles, Paddle, Darknet, ONNX and hubs."""
