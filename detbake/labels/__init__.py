"""Labelled photos, as COCO, YOLO and Pascal VOC store them."""
