"""The errors that users are meant to read."""


class DetbakeError(Exception):
    """The work failed for a stated reason."""

    exit_status = 1


class InputError(DetbakeError):
    """A file or an option cannot be used as given."""

    exit_status = 2


class CheckError(DetbakeError):
    """A result did not match what it was checked against, and was not written."""
