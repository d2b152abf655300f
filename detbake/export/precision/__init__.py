"""Lowering a network to FP16 or INT8."""
