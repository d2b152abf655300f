"""Labelled images, as COCO, YOLO and Pascal VOC store them."""
