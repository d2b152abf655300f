"""`detbake inspect`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from detbake.cli.options import CfgOption, FamilyOption, MetadataOption, SetOption, TrustOption, parse_set
from detbake.cli.summary import (
    describe_artifact,
    describe_assumptions,
    describe_classes,
    describe_fields,
    describe_preprocess,
)
from detbake.cli.terminal import print_fields
from detbake.core.errors import InputError
from detbake.core.settings import format_size

if TYPE_CHECKING:
    from detbake.core.metadata import Metadata


def inspect(
    file: Annotated[Path, Argument(help="A checkpoint, an ONNX file or an engine.")],
    metadata: MetadataOption = None,
    family: FamilyOption = None,
    cfg: CfgOption = None,
    trust_checkpoint: TrustOption = False,
    overrides: SetOption = None,
) -> None:
    """Summarise a checkpoint, an ONNX file or an engine.

    \b
    detbake inspect best.pt
    detbake inspect best.engine
    """
    from detbake.deploy.artifact_files import is_engine, read_engine

    if is_engine(file):
        if overrides:
            raise InputError("--set has no effect on an engine; give it to export")
        fields = _artifact_fields(read_engine(file, metadata)[1])
    elif file.suffix.lower() == ".onnx" and not (overrides or family):
        fields = _onnx_fields(file)
    else:
        fields = _checkpoint_fields(file, family, cfg, trust_checkpoint, parse_set(overrides))
    print_fields({"file": f"{file}, {file.stat().st_size / 2**20:.1f} MiB", **fields})


def _artifact_fields(metadata: "Metadata") -> dict[str, str]:
    from detbake.core.metadata import REFERENCES

    checked = {"reference": REFERENCES[metadata.reference]} if metadata.reference else {}
    return describe_artifact(metadata) | checked | describe_assumptions(metadata.assumptions)


def _onnx_fields(path: Path) -> dict[str, str]:
    import onnx

    from detbake.core.metadata import Metadata
    from detbake.graph.artifact import find_metadata, parse_onnx

    def describe(values: Any) -> str:
        return "; ".join(f"{value.name} {onnx.helper.printable_type(value.type)}" for value in values)

    model = parse_onnx(path)
    text = find_metadata(model)
    foreign = {"metadata": "none; detbake did not export this file", "inputs": describe(model.graph.input)}
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)
    return {
        **(_artifact_fields(Metadata.from_json(text, path)) if text else foreign),
        "outputs": describe(model.graph.output),
        "graph": f"{len(model.graph.node)} nodes, opset {opset}, IR version {model.ir_version}",
    }


def _checkpoint_fields(
    path: Path, family: str | None, cfg: str | None, trust: bool, overrides: dict[str, str]
) -> dict[str, str]:
    from detbake.models.loading import load_checkpoint

    loaded = load_checkpoint(path, family, cfg=cfg, trust=trust, overrides=overrides)
    model = loaded.model
    fields = {
        "family": loaded.family,
        "weights": loaded.weights,
        "parameters": f"{sum(parameter.numel() for parameter in model.network.parameters()):,}",
        "classes": describe_classes(loaded.class_names),
        "size": format_size(model.size) + (" only" if model.fixed_size else f", or any multiple of {model.stride}"),
        **model.decoder.describe(),
        **describe_fields(model.decoder.fields),
        "preprocess": describe_preprocess(model.preprocess),
        "nms": model.nms.describe(),
    }
    return fields | describe_assumptions(model.assumptions)
