"""Print the objects in an image, with plain onnxruntime and a file from `detbake export --input frame`.

pip install onnxruntime pillow
python detect.py model.onnx image.jpg
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

model, path = sys.argv[1:]
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
metadata = json.loads(session.get_modelmeta().custom_metadata_map["detbake"])
if metadata["input"] != "frame":
    sys.exit(f"export {model} with --input frame")

image = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
count, boxes, scores, classes = session.run(
    ["num_dets", "det_boxes", "det_scores", "det_classes"], {"images": image[None]}
)
for row in range(count[0, 0]):
    class_id, score, box = classes[0, row].item(), scores[0, row].item(), boxes[0, row].tolist()
    print(json.dumps({"name": metadata["class_names"][class_id], "class_id": class_id, "score": score, "box": box}))
