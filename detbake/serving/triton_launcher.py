"""Starts Triton on the model repository that this file lies in (written-by-detbake).

It takes `tritonserver` from the PATH, or else from the nvidia-pytriton package of this Python. Triton has no
authentication, so it listens on this machine alone. Arguments are passed on, such as --http-address=0.0.0.0.
"""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path


def _from_pytriton(scratch: Path) -> tuple[list[str], dict[str, str]]:
    """That package leaves it to its caller to pair the Python backend with this very Python."""
    spec = importlib.util.find_spec("pytriton")
    if spec is None or spec.origin is None:
        sys.exit("error: there is no tritonserver on the PATH; for a CPU, pip install nvidia-pytriton")
    root = Path(spec.origin).parent / "tritonserver"
    (backend := scratch / "python").mkdir()
    for file in (root / "backends/python").iterdir():
        (backend / file.name).symlink_to(file)
    stub = root / f"python_backend_stubs/3.{sys.version_info.minor}/triton_python_backend_stub"
    Path(shutil.copy(stub, backend)).chmod(0o755)
    # The backend ignores PYTHONPATH, and takes the environment of the first python3 on the PATH.
    venv.create(home := scratch / "env", symlinks=True)
    (next(home.glob("lib/*/site-packages")) / "launcher.pth").write_text("\n".join(sys.path[1:]))
    libraries = (
        sysconfig.get_config_var("LIBDIR"),
        root.parents[1] / "nvidia_pytriton.libs",
        os.getenv("LD_LIBRARY_PATH"),
    )
    environment = {
        "PATH": os.pathsep.join([str(home / "bin"), *os.get_exec_path()]),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, filter(None, libraries))),
    }
    return [str(root / "bin/tritonserver"), f"--backend-directory={scratch}"], environment


def main() -> int:
    """Run the server on the repository that holds this file, and return its exit status."""
    with tempfile.TemporaryDirectory(prefix="detbake-") as scratch:
        program = shutil.which("tritonserver")
        command, environment = ([program], {}) if program else _from_pytriton(Path(scratch))
        # The Python backend gives this path to a shell unquoted (Triton 2.51), so it must hold none of the user's text.
        (repository := Path(scratch, "models")).symlink_to(Path(__file__).absolute().parent, target_is_directory=True)
        command.append(f"--model-repository={repository}")
        command += [f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")]
        server = subprocess.Popen([*command, *sys.argv[1:]], env=os.environ | environment, start_new_session=True)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: server.terminate())
        return server.wait()


if __name__ == "__main__":
    sys.exit(main())
