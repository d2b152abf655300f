"""Upstream's own inference, for record_oracles.py.

Each oracle has `shapes()`, its model's tensors by name, and `detect(weights, images)`, which gives for each uint8 RGB
image the rows [x1, y1, x2, y2, score, class] in that image's pixels.
"""
