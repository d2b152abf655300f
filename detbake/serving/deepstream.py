"""`package_deepstream`: a folder that NVIDIA's DeepStream runs with nothing to compile."""

import hashlib
import logging
import shlex
from pathlib import Path

import onnx

from detbake.core.errors import InputError
from detbake.core.files import PathLike
from detbake.core.metadata import Metadata
from detbake.core.output_kinds import OutputKind, starting_with
from detbake.core.outputs import check_outputs, write_together
from detbake.core.settings import MAX_BATCH, require_count
from detbake.core.tensors import INPUT_NAME
from detbake.deploy.artifact_files import is_engine
from detbake.graph.artifact import read_artifact
from detbake.graph.frame import without_frame
from detbake.plugins.attach import with_nms
from detbake.serving.deepstream_graph import Parser, adapt_graph, choose_parser

log = logging.getLogger(__name__)

MODEL, CONFIG, LABELS, SCRIPT = "model.onnx", "config_infer.txt", "labels.txt", "run.sh"
_MARK = "Written by detbake for DeepStream"
_CONFIG = starting_with("an nvinfer config", f"# {_MARK}".encode())
_KINDS = {
    MODEL: starting_with("an ONNX file for DeepStream", rb"\x08.\x12\x07detbake\x1a.{,64}" + _MARK.encode()),
    CONFIG: _CONFIG,
    # The format has no room for a mark, so the config beside it vouches for it.
    LABELS: OutputKind(
        "a file of labels", lambda path: (c := path.with_name(CONFIG)).is_file() and _CONFIG.recognises(c)
    ),
    SCRIPT: starting_with("a script", f"#!/bin/sh\n# {_MARK}".encode()),
}
_PARSER_LIBRARY = "/opt/nvidia/deepstream/deepstream/lib/libnvds_infercustomparser.so"
_LABEL_BYTES = 127
_SCRIPT = """#!/bin/sh
# {mark}. Usage: sh run.sh VIDEO_OR_URI
# SINK=fakesink runs without a display, and a Jetson takes SINK=nv3dsink.
set -eu
source=${{1:?give a video file or a URI}}
case $source in
    *://*) element=uridecodebin property=uri ;;
    *) element=filesrc property=location source=$(realpath -- "$source") ;;
esac
cd "$(dirname "$0")"

# Before it had the key strongly-typed, nvinfer's own build ignored the precision in the graph.
if [ ! -s {engine} ]; then
    PATH=$PATH:/usr/src/tensorrt/bin {build}
fi

gst-launch-1.0 $element "$property=$source" $([ $element = uridecodebin ] || echo '! decodebin') ! mux.sink_0 \\
    nvstreammux name=mux batch-size=1 width=1920 height=1080 enable-padding=1 \\
    ! nvinfer config-file-path={config} ! nvvideoconvert ! nvdsosd{masks} ! "${{SINK:-nveglglessink}}"
"""


def package_deepstream(
    artifact: PathLike, folder: PathLike, *, batch: int | None = None, overwrite: bool = False
) -> str:
    """Write an ONNX file, an nvinfer config, labels and a script that builds the engine and runs a video.

    Args:
        artifact: An ONNX file from `export_onnx`.
        folder: Where the four files go. Any others in it stay.
        batch: The number of streams, for a file with a dynamic batch. By default it is 1.
        overwrite: Replace files that are not those of an earlier package.

    Returns:
        The command that runs the package, which takes a video's path or URI as its last word.

    Raises:
        InputError: DeepStream cannot run this artifact, or an output would destroy a file.
    """
    artifact, folder = Path(artifact), Path(folder)
    if is_engine(artifact):
        raise InputError(f"nvinfer cannot feed {artifact} or read its outputs; package the ONNX file that it came from")
    check_outputs([(folder / name, kind) for name, kind in _KINDS.items()], [artifact], overwrite)
    model, metadata = _read(artifact)
    if batch is not None:
        require_count("--batch", batch, MAX_BATCH)
        if metadata.batch not in (None, batch):
            raise InputError(f"--batch {batch} needs a file exported with --batch dynamic; this takes {metadata.batch}")
    batch, parser = batch or metadata.batch or 1, choose_parser(metadata)
    adapted = adapt_graph(model, metadata, parser)
    adapted.doc_string = _MARK
    contents = adapted.SerializeToString()
    # nvinfer loads any engine that has the configured name, even one of an earlier model.
    engine = f"model-{hashlib.sha256(contents).hexdigest()[:12]}-b{batch}.engine"
    texts = {
        CONFIG: _config(metadata, parser, engine, batch),
        LABELS: "".join(f"{_label(name, number)}\n" for number, name in enumerate(metadata.class_names)),
        SCRIPT: _script(metadata, parser, engine, batch),
    }
    write_together({folder / MODEL: contents} | {folder / name: text.encode() for name, text in texts.items()})
    log.info("A frame gives at most %d objects; for more, export with a larger --max-det", metadata.nms.max_det)
    return shlex.join(["sh", str(folder / SCRIPT)])


def _read(artifact: Path) -> tuple[onnx.ModelProto, Metadata]:
    """The graph with NMS, and without a letterbox of its own."""
    model, metadata = without_frame(*read_artifact(artifact))
    if not metadata.traits.builds_engines:
        raise InputError(f"{artifact} was exported with --target cpu, which TensorRT cannot build; export it without")
    if metadata.nms_form == "none":
        return with_nms(model, metadata, "plugin" if metadata.nms.rule == "iou" else "static", metadata.nms)
    return model, metadata


def _config(metadata: Metadata, parser: Parser, engine: str, batch: int) -> str:
    placement = metadata.preprocess.placement
    masks = {
        "network-type": 3,
        "parse-bbox-instance-mask-func-name": parser.function,
        "output-instance-mask": 1,
        "segmentation-threshold": 0.5,
    }
    groups: dict[str, dict[str, object]] = {
        "property": {
            "gie-unique-id": 1,
            "onnx-file": MODEL,
            "model-engine-file": engine,
            "labelfile-path": LABELS,
            "num-detected-classes": len(metadata.class_names),
            "batch-size": batch,
            "network-mode": 0,  # no precision flag, since the precision is in the graph
            "strongly-typed": 1,
            "model-color-format": 0,
            "net-scale-factor": 1.0,
            "maintain-aspect-ratio": int(placement != "stretch"),
            "symmetric-padding": int(placement == "center"),
            "scaling-filter": 1,
            "custom-lib-path": _PARSER_LIBRARY,
            **(masks if parser.has_masks else {"network-type": 0, "parse-bbox-func-name": parser.function}),
            "cluster-mode": 4,
            "crop-objects-to-roi-boundary": 1,  # or else nvinfer drops a box that passes the frame's lower edge
        },
        "class-attrs-all": {"pre-cluster-threshold": metadata.nms.conf, "topk": metadata.nms.max_det},
    }
    sections = (f"\n[{name}]\n" + "".join(f"{k}={v}\n" for k, v in keys.items()) for name, keys in groups.items())
    return f"# {_MARK}. Scaling to 0..1, colour order and NMS are in the graph.\n{''.join(sections)}"


def _label(name: str, number: int) -> str:
    """nvinfer ends a label at a semicolon or at 127 bytes, and skips an empty line, which would shift all the rest."""
    plain = " ".join(name.replace(";", ",").replace("\0", " ").split())
    label = plain.encode(errors="replace")[:_LABEL_BYTES].decode(errors="ignore") or str(number)
    if label != name:
        log.warning("DeepStream cannot show the class name %r, so it is written as %r", name, label)
    return label


def _script(metadata: Metadata, parser: Parser, engine: str, batch: int) -> str:
    build = ["trtexec", f"--onnx={MODEL}", f"--saveEngine={engine}", "--stronglyTyped", "--noTF32", "--skipInference"]
    if metadata.batch is None:
        height, width = metadata.size
        bounds = {"min": 1, "opt": batch, "max": batch}
        build += [f"--{bound}Shapes={INPUT_NAME}:{count}x3x{height}x{width}" for bound, count in bounds.items()]
    masks = " display-mask=1" if parser.has_masks else ""
    return _SCRIPT.format(mark=_MARK, engine=engine, build=shlex.join(build), config=CONFIG, masks=masks)
