"""What the user gave to be loaded, with the options that bear on reading it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detbake.models.overrides import Overrides


@dataclass(frozen=True)
class Source:
    """A file, a folder or a `CustomModel`, on its way through the table of formats."""

    given: Any
    """A local path, or a `CustomModel`."""
    family: str | None = None
    """The one that the user asked for."""
    cfg: Path | None = None
    trust: bool = False
    """Whether the checkpoint's own code may run."""
    overrides: Overrides = field(default_factory=Overrides)
    published: str | None = None
    """torchvision's name for the model, if these are its own weights."""
    needs_names: bool = True
    """False if the user gave class names, so that unusable ones in the file do no harm."""
    images: Sequence[Path] = ()
    """The calibration images, if the user gave any."""

    @property
    def suffix(self) -> str:
        """In lower case. Empty for anything but a path."""
        return self.given.suffix.lower() if isinstance(self.given, Path) else ""
