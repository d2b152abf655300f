"""Building engines and running artifacts. Never imports torch."""
