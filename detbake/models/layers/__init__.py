"""Blocks, backbones and necks, and loading weights into them."""
