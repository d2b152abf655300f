import subprocess
import sys

from typer.testing import CliRunner

from detbake.cli import app


def run(*arguments):
    """In this process. An exception that would have been a traceback is raised."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_fresh(*arguments, **options):
    """In a new process, which has no training library."""
    command = [sys.executable, "-m", "detbake", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
