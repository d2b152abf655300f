"""What to try after each kind of failure."""

from detbake.core.errors import Stage
from detbake.deploy.artifact_files import is_engine
from detbake.models.model import LoadedCheckpoint
from detbake.validation.results import Link

OTHER_CHECKPOINT = "give the checkpoint that the artifact was exported from, or export this one"


def after_stage(stage: Stage, link: Link, loaded: LoadedCheckpoint) -> str:
    """The next step for a link that first diverges from the `loaded` checkpoint at `stage`."""
    metadata = link.metadata
    if metadata.origin.sha256 != loaded.sha256:
        return OTHER_CHECKPOINT
    exported = metadata.overrides_to_rebuild()
    if changed := [f"--set {key}={value}" for key, value in link.overrides.items() if exported.get(key) != value]:
        return f"export again with {' '.join(changed)}, or validate without it"
    if is_engine(link.artifact) and stage != "preprocess":
        if not link.reference.lower().endswith(".onnx"):
            return "give the engine's ONNX file too, to learn whether the export or the build is at fault"
        if stage == "NMS":
            return "build it again with another form of NMS, such as --nms static or --nms onnx"
        return "build it again without --tf32 and with a new --timing-cache, or from an export of higher precision"
    if stage == "network" and metadata.precision == "int8":
        return (
            "export again with --calib images that are like these, or with --precision fp16; --layers names the layer"
        )
    if stage == "network" and metadata.precision == "fp16":
        return "add --layers to find the tensor where it diverges, or export again with --precision fp32"
    if stage == "network":
        return "export again, and add --layers to find the tensor where it diverges"
    return "export again, and leave the file and its metadata unedited. If a fresh export fails too, report a bug"


def after_limit(limit: str) -> str:
    """The next step for images past a limit of the artifact's NMS."""
    option = "a higher --max-candidates" if "candidates" in limit else "--nms onnx"
    return f"export again with {option} or a higher --conf"
