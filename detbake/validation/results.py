"""What a validation found."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from detbake.core.detections import Detections
from detbake.core.errors import Stage
from detbake.core.metadata import Metadata
from detbake.deploy.engine_files import is_engine
from detbake.metrics.accuracy import Accuracy
from detbake.validation.comparison import Comparison

State = Literal["passed", "failed", "not run"]


@dataclass(frozen=True)
class Fault:
    stage: Stage | None
    """None where no stage is to blame, as when nothing was detected."""
    reason: str

    def __str__(self) -> str:
        return f"The first stage to diverge is {self.stage}: {self.reason}" if self.stage else self.reason


@dataclass
class Link:
    """One artifact against its reference."""

    artifact: Path
    metadata: Metadata
    reference: str = "PyTorch"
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

    @property
    def title(self) -> str:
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
        remarks = [str(self.fault or ""), self.first_layer and f"Layers: {self.first_layer}", *self.notes]
        if self.accuracy and self.reference_accuracy:
            remarks.append(f"mAP {100 * self.accuracy.map:.2f}, and {100 * self.reference_accuracy.map:.2f} in PyTorch")
        return [remark for remark in (*remarks, self.runtime and f"Run by {self.runtime}") if remark]

    def to_dict(self) -> dict[str, Any]:
        return {
            "artifact": str(self.artifact),
            "kind": self.title,
            "reference": self.reference,
            "state": self.state,
            "stage": self.fault and self.fault.stage,
            "reason": self.fault and self.fault.reason,
            "runtime": self.runtime,
            **(self.comparison.figures() if self.comparison else {}),
            "map": self.accuracy and self.accuracy.map,
            "reference_map": self.reference_accuracy and self.reference_accuracy.map,
            "first_layer": self.first_layer,
            "notes": self.notes,
            "nms": asdict(self.metadata.nms),
        }


@dataclass(frozen=True)
class Validation:
    checkpoint: str
    photos: int
    links: list[Link]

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
        if link := self.failure:
            return f"Failed at the {link.title}, {link.artifact.name}. {link.fault}"
        ran, idle = ([link.artifact.name for link in self.links if link.state == s] for s in ("passed", "not run"))
        if not ran:
            return f"Not validated: {', '.join(idle)} could not be run"
        return f"Passed on {self.photos} photos: {', '.join(ran)}" + (f". Not run: {', '.join(idle)}" if idle else "")

    def to_dict(self) -> dict[str, Any]:
        """What `validate --json` writes."""
        return {
            "passed": self.passed,
            "stage": self.failure and self.failure.fault and self.failure.fault.stage,
            "verdict": self.verdict,
            "checkpoint": self.checkpoint,
            "photos": self.photos,
            "links": [link.to_dict() for link in self.links],
        }
