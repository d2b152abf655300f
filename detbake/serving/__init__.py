"""Running an artifact behind Triton Inference Server, or on a Ray cluster."""
