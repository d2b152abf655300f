"""NMS and nothing else: its three graph forms, and the NumPy reference that defines their one meaning."""
