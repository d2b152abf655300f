"""PaddleDetection's PP-YOLO and PP-YOLOE."""
