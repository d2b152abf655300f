// Print the objects in a JPEG, with onnxruntime-web and a file from `detbake export --input frame`.
//
//   npm ci
//   node detect.mjs model.onnx image.jpg
import { readFileSync } from "node:fs";
import jpeg from "jpeg-js";
import * as ort from "onnxruntime-web";

// `image` is RGBA, as a canvas's getImageData() gives it, so this function also runs in a browser.
async function detect(session, { data, width, height }) {
  const rgb = new Uint8Array(data.filter((_, index) => index % 4 !== 3));
  const found = await session.run({ images: new ort.Tensor("uint8", rgb, [1, height, width, 3]) });
  return Array.from({ length: found.num_dets.data[0] }, (_, row) => ({
    class_id: found.det_classes.data[row],
    score: found.det_scores.data[row],
    box: Array.from(found.det_boxes.data.subarray(4 * row, 4 * row + 4)),
  }));
}

const [model, path] = process.argv.slice(2);
const session = await ort.InferenceSession.create(readFileSync(model));
if (session.inputMetadata[0].shape[1] !== "frame_height") throw new Error(`export ${model} with --input frame`);
for (const detection of await detect(session, jpeg.decode(readFileSync(path), { useTArray: true }))) {
  console.log(JSON.stringify(detection));
}
