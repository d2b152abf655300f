"""What a validation found."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from detbake.core.detections import Detections
from detbake.core.errors import Stage
from detbake.core.metadata import REFERENCES, Assumption, Metadata, ReferenceKind
from detbake.deploy.artifact_files import is_engine
from detbake.evaluation.metrics.accuracy import Accuracy
from detbake.validation.comparison import PIPELINE_TOLERANCE, TOLERANCES, Comparison, Tolerance

State = Literal["passed", "failed", "not run"]
REFERENCE_NAMES: dict[ReferenceKind, str] = {
    "rebuild": "detbake's rebuild",
    "own_network": "your network",
    "own_code": "your code",
    "onnx_network": "the source's network",
    "onnx_outputs": "the source's outputs",
}
"""Short enough for a table's cell."""
_RUN_ELSEWHERE = "validate an engine on the machine that it was built for, or give its ONNX file"


@dataclass(frozen=True)
class Fault:
    """Why a link failed, and what to try."""

    stage: Stage | None
    """None where no stage is to blame, as when nothing was detected."""
    reason: str
    next_step: str

    def __str__(self) -> str:
        what = f"The first stage to diverge is {self.stage}: {self.reason}" if self.stage else self.reason
        return f"{what}. Next step: {self.next_step}"


@dataclass
class Link:
    """One artifact against its reference."""

    artifact: Path
    metadata: Metadata
    reference: str = ""
    """What it was compared with: the checkpoint's model, an engine's ONNX file, or the file of `--expected`."""
    state: State = "not run"
    fault: Fault | None = None
    runtime: str = ""
    comparison: Comparison | None = None
    accuracy: Accuracy | None = None
    reference_accuracy: Accuracy | None = None
    first_layer: str | None = None
    notes: list[str] = field(default_factory=list)
    expected: list[Detections] = field(default_factory=list, repr=False)
    found: list[Detections] = field(default_factory=list, repr=False)
    is_pipeline: bool = False
    """The reference is the user's own pipeline."""
    assumptions: tuple[Assumption, ...] = ()
    """The export's guesses. The reference shares them, so this link does not test them."""
    overrides: dict[str, str] = field(default_factory=dict)
    """The user's `--set` values that the reference was loaded with."""

    @property
    def tolerance(self) -> Tolerance:
        """What it is held to."""
        return PIPELINE_TOLERANCE if self.is_pipeline else TOLERANCES[self.metadata.precision]

    @property
    def title(self) -> str:
        """Such as "FP16 engine"."""
        return f"{self.metadata.precision.upper()} {'engine' if is_engine(self.artifact) else 'ONNX'}"

    def cells(self) -> dict[str, str]:
        """Its row in the table of the chain."""
        figures = self.comparison.figures() if self.comparison else {}
        boxes, scores, agreement = (figures.get(name) for name in ("box_error", "score_error", "agreement"))
        return {
            "link": self.title,
            "artifact": self.artifact.name,
            "against": self.reference,
            "state": self.state,
            "matched": f"{figures['matched']} of {figures['expected']}" if figures else "",
            **{name: str(figures.get(name, "")) for name in ("missing", "extra")},
            "box error": f"{boxes['p99']:.3f} px" if boxes else "",
            "score error": f"{scores['p99']:.4f}" if scores else "",
            "agreement": "" if agreement is None else f"{agreement:.1f}",
        }

    def remarks(self) -> list[str]:
        """What there is to say besides its row in the table."""
        remarks = [str(self.fault or ""), self.first_layer and f"Layers: {self.first_layer}", *self.notes]
        for name, figures in (self.comparison.figures()["fields"] if self.comparison else {}).items():
            remarks.append(_describe_field(name, **figures))
        if self.overrides:
            flags = " ".join(f"--set {key}={value}" for key, value in self.overrides.items())
            remarks.append(f"The reference was loaded with {flags}")
        remarks += [f"Assuming {guess.describe()}" for guess in self.assumptions]
        if self.accuracy and self.reference_accuracy:
            remarks.append(
                f"mAP {100 * self.accuracy.map:.2f}, and the reference's {100 * self.reference_accuracy.map:.2f}"
            )
            for title, ours in self.accuracy.measured_fields.items():
                theirs = self.reference_accuracy.measured_fields[title]
                remarks.append(f"{title} mAP {100 * ours.map:.2f}, and the reference's {100 * theirs.map:.2f}")
        if self.runtime and not self.is_pipeline:
            remarks.append(f"Run by {self.runtime}")
        return [remark for remark in remarks if remark]

    def to_dict(self) -> dict[str, Any]:
        """Its entry in `validate --json`."""
        ours, theirs = (side.field_figures() if side else {} for side in (self.accuracy, self.reference_accuracy))
        return {
            "artifact": str(self.artifact),
            "kind": self.title,
            "reference": self.reference,
            "state": self.state,
            "stage": self.fault and self.fault.stage,
            "reason": self.fault and self.fault.reason,
            "next_step": self.fault and self.fault.next_step,
            "assumptions": [asdict(guess) for guess in self.assumptions],
            "set": self.overrides,
            "runtime": self.runtime,
            **(self.comparison.figures() if self.comparison else {}),
            "map": self.accuracy and self.accuracy.map,
            "reference_map": self.reference_accuracy and self.reference_accuracy.map,
            **ours,
            **{f"reference_{name}": value for name, value in theirs.items()},
            "first_layer": self.first_layer,
            "notes": self.notes,
            "nms": asdict(self.metadata.nms),
        }


def _describe_field(
    name: str, distance: dict[str, float] | None, point_error: dict[str, float] | None, agreement: float | None
) -> str | None:
    if distance is None:
        return None
    figures = [f"median similarity {1 - distance['median']:.3f}", f"99% at least {1 - distance['p99']:.3f}"]
    if point_error:
        figures.append(f"99% within {point_error['p99']:.3f} px")
    if agreement is not None:
        figures.append(f"agreement {agreement:.1f}")
    return f"{name}: {', '.join(figures)}"


@dataclass(frozen=True)
class Validation:
    """The outcome of `validate`."""

    checkpoint: str
    photos: int
    links: list[Link]
    """One for each artifact, and then, with `expected`, another for each that ran."""
    reference: ReferenceKind = "rebuild"
    """What stood for the checkpoint."""
    expected: str | None = None
    """The file of detections from the user's own pipeline."""

    @property
    def artifacts(self) -> list[Link]:
        """Each artifact's first link."""
        return [link for link in self.links if not link.is_pipeline]

    @property
    def compared_with(self) -> str:
        """What a pass means, in sentences."""
        text = f"Checked against {REFERENCES[self.reference]}"
        if any(link.is_pipeline for link in self.links):
            return f"{text}, and against your own pipeline's detections in {self.expected}."
        return (
            f"{text}. Both sides share the export's size, preprocessing, NMS settings and guesses. "
            "To test those too, give your own pipeline's detections with --expected."
        )

    @property
    def failure(self) -> Link | None:
        """The earliest in the chain."""
        return next((link for link in self.links if link.state == "failed"), None)

    @property
    def passed(self) -> bool:
        """Something ran, and all that ran passed."""
        return not self.failure and any(link.state == "passed" for link in self.links)

    @property
    def verdict(self) -> str:
        """The outcome in a sentence, with the next step after a failure."""
        if link := self.failure:
            return f"Failed at the {link.title}, {link.artifact.name}. {link.fault}"
        ran, idle = ([link.artifact.name for link in self.artifacts if link.state == s] for s in ("passed", "not run"))
        if not ran:
            return f"Not validated: {', '.join(idle)} could not be run. Next step: {_RUN_ELSEWHERE}"
        return f"Passed on {self.photos} images: {', '.join(ran)}" + (f". Not run: {', '.join(idle)}" if idle else "")

    def to_dict(self) -> dict[str, Any]:
        """What `validate --json` writes."""
        return {
            "passed": self.passed,
            "stage": self.failure and self.failure.fault and self.failure.fault.stage,
            "verdict": self.verdict,
            "checkpoint": self.checkpoint,
            "reference": self.reference,
            "compared_with": self.compared_with,
            "expected": self.expected,
            "photos": self.photos,
            "links": [link.to_dict() for link in self.links],
        }
