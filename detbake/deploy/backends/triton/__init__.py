"""A client for a model that Triton serves."""
