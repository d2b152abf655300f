"""The checks that every export passes before it is written."""
