"""Post-training INT8 quantization of a network graph, guided by each layer's effect on the detections."""
