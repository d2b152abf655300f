"""Checkpoints in, raw heads and their decode out. The only package that knows model families."""
