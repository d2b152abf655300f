"""The YOLOs that are pickled as a list of layers: v5, v7, and Ultralytics' v3u to 26."""
