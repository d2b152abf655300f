"""Measuring an artifact's accuracy and speed."""
