"""Decoders, box codings and score rules: from raw heads to candidates."""
