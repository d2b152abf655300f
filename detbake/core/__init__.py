"""Descriptions, results and geometry that every other package shares. NumPy only."""
