"""The DETRs of the transformers library, which run in its own modules."""
