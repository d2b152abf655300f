"""OpenCV 4's Darknet importer, as a script because OpenCV 5 has none: CFG WEIGHTS SIDE IMAGE... gives JSON lines."""

import json
import sys

import cv2
import numpy as np

if __name__ == "__main__":
    cfg, weights, side, *images = sys.argv[1:]
    network = cv2.dnn.readNetFromDarknet(cfg, weights)
    for image in images:
        pixels = cv2.imread(image)
        network.setInput(cv2.dnn.blobFromImage(pixels, 1 / 255, (int(side), int(side)), swapRB=True))
        rows = np.concatenate(network.forward(network.getUnconnectedOutLayersNames()))
        cells, classes = np.nonzero(rows[:, 5:] > 0.001)
        centers, sizes = (rows[cells, n : n + 2] * pixels.shape[1::-1] for n in (0, 2))
        scores = rows[cells, 5 + classes]
        kept = list(cv2.dnn.NMSBoxesBatched(np.hstack([centers - sizes / 2, sizes]), scores, classes, 0, 0.45))[:300]
        boxes = np.hstack([centers - sizes / 2, centers + sizes / 2]).clip(0, pixels.shape[1::-1] * 2)
        print(json.dumps([column[kept].tolist() for column in (boxes, scores, classes)]))
