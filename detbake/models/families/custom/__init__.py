"""A user's own network, described with `CustomModel`."""
