"""Upstream's own inference, for record_oracles.py.

Each oracle has `shapes()`, its model's tensors by name, and `detect(weights, pictures)`, which gives for each uint8 RGB
picture the rows [x1, y1, x2, y2, score, class] in that picture's pixels.
"""
