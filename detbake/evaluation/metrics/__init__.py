"""Scoring detections against labels, or against another model's detections."""
