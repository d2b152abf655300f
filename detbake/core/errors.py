"""The errors that users are meant to read."""

from typing import Literal

Stage = Literal["preprocess", "network", "decode", "NMS"]


class DetbakeError(Exception):
    """The work failed for a stated reason."""

    exit_status = 1


class InputError(DetbakeError):
    """A file or an option cannot be used as given."""

    exit_status = 2


class CheckError(DetbakeError):
    """A result did not match what it was checked against, and was not written."""


class StageError(CheckError):
    """One stage of a graph does not do what its reference does."""

    def __init__(self, stage: Stage, reason: str) -> None:
        super().__init__(stage, reason)
        self.stage, self.reason = stage, reason

    def __str__(self) -> str:
        return f"{self.stage} check failed: {self.reason}"
