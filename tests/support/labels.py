"""One set of labels, written in each format."""

import json
from xml.sax.saxutils import escape

import yaml


def write_formats(folder, images, names):
    """`images` holds (path, width, height, [(corners, class id)]). Returns what `--data` takes, by format."""
    for name in ("images/val", "labels/val", "Annotations"):
        (folder / name).mkdir(parents=True)
    # In an order and with ids that are not the model's.
    ids = {index: 1000 - 7 * index for index in range(len(names))}
    coco = {
        "images": [],
        "annotations": [],
        "categories": [{"id": ids[n], "name": names[n]} for n in sorted(ids)[::-1]],
    }
    for number, (path, width, height, labels) in enumerate(images):
        (folder / "images/val" / path.name).symlink_to(path)
        coco["images"].append({"id": number, "file_name": path.name, "width": width, "height": height})
        lines, objects = [], []
        for (x1, y1, x2, y2), class_id in labels:
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            coco["annotations"].append(
                {"id": len(coco["annotations"]) + 1, "image_id": number, "category_id": ids[class_id], **box}
            )
            fractions = ((x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height)
            lines.append(" ".join(map(str, (len(names) - 1 - class_id, *fractions))) + "\n")
            corners = f"<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
            objects.append(f"<object>\n<name>{escape(names[class_id])}</name>\n<bndbox>{corners}</bndbox>\n</object>\n")
        (folder / f"labels/val/{path.stem}.txt").write_text("".join(lines))
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        (folder / f"Annotations/{path.stem}.xml").write_text(f"<annotation>\n{size}\n{''.join(objects)}</annotation>\n")
    (folder / "val.json").write_text(json.dumps(coco, indent=1))
    (folder / "data.yaml").write_text(yaml.safe_dump({"val": "images/val", "names": list(names)[::-1]}))
    return {"coco": folder / "val.json", "yolo": folder / "data.yaml", "voc": folder / "Annotations"}


BOX_FORMATS = {
    "fractions": lambda x, y, w, h: [x, y, w, h],
    "corners": lambda x, y, w, h: [x, y, x + w, y + h],
    "corners in fractions": lambda x, y, w, h: [x, y, x + w, y + h],
    "centres": lambda x, y, w, h: [x + w / 2, y + h / 2, w, h],
    "centres in fractions": lambda x, y, w, h: [x + w / 2, y + h / 2, w, h],
}


def rewrite_coco_boxes(file, box_format, areas):
    """As faulty converters write them. `areas` is "true", "none", or "product" for that of the last two numbers."""
    contents = json.loads(file.read_text())
    for record in contents["annotations"]:
        image = contents["images"][record["image_id"]]
        sides = (image["width"], image["height"]) * 2 if "fractions" in box_format else (1, 1, 1, 1)
        box = [value / side for value, side in zip(BOX_FORMATS[box_format](*record["bbox"]), sides, strict=True)]
        record.update(bbox=box, area={"true": record["area"], "none": None, "product": box[2] * box[3]}[areas])
    file.write_text(json.dumps(contents))
