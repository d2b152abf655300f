"""The `detbake` command. Each subcommand imports its machinery only when it runs, which keeps `--help` instant."""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from detbake import __version__
from detbake.cli import bench, build, demo, doctor, evaluate, export, inspect, package, predict, validate
from detbake.cli.terminal import reported, reporting_full_disk

app = typer.Typer(
    help="Turn a trained detector into one checked ONNX file and a TensorRT engine.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "export": export.export,
    "build": build.build,
    "predict": predict.predict,
    "eval": evaluate.evaluate,
    "validate": validate.validate,
    "package": package.package,
    "bench": bench.bench,
    "inspect": inspect.inspect,
    "doctor": doctor.doctor,
}
for name, command in _COMMANDS.items():
    app.command(name, cls=predict.PredictCommand if name == "predict" else None)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"detbake {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks and detailed logs.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    context.with_resource(reported(debug))


def main() -> None:
    """Run the command line, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name must not crash a terminal that cannot show it
        sys.stdout.reconfigure(errors="backslashreplace")
    with reporting_full_disk():
        app(prog_name="detbake")
