"""The option of every command that writes files."""

from typing import Annotated

from typer import Option

OverwriteOption = Annotated[
    bool, Option("--overwrite", help="Also replace files that are not this command's earlier output.")
]
