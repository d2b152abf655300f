"""The three graph forms of NMS, and the NumPy reference that defines their one meaning."""
