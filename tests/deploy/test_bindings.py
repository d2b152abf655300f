"""Each TensorRT name that we use, looked up in the real bindings of 10.3, 10.16, 11 and RTX.

Full TensorRT's libraries are not needed for this: its bindings import against empty libraries of the same names.
"""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

from detbake.deploy.backends.tensorrt import api as tensorrt_api

CLASSES = {
    "builder": "Builder",
    "config": "IBuilderConfig",
    "context": "IExecutionContext",
    "engine": "ICudaEngine",
    "parser": "OnnxParser",
    "problem": "ParserError",
    "registry": "IPluginRegistry",
    "runtime": "Runtime",
    "runtime_config": "IRuntimeConfig",
}
# Defined in the package's __init__.py, beside the compiled module.
IN_PYTHON = {"nptype", "__version__", "__version__.split", "__name__"}

# The functions whose addresses the bindings take while loading. None is called.
_FUNCTIONS = ("getNvOnnxParserVersion", "getPluginRegistry", "getBuilderPluginRegistry", "initLibNvInferPlugins")
STUB = " ".join(f"void {name}() {{}}" for name in _FUNCTIONS)

LOOK_UP = """
import ctypes, functools, importlib.util, json, os, sys
module, names, *stubs = sys.argv[1:]
for stub in stubs:
    ctypes.CDLL(stub)
if stubs:
    sys.setdlopenflags(os.RTLD_LAZY)
    trt = importlib.util.module_from_spec(importlib.util.spec_from_file_location("tensorrt", module))
    trt.__spec__.loader.exec_module(trt)
else:
    trt = importlib.import_module(module)
find = lambda name: functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), trt)
print(json.dumps([name for name in json.loads(names) if find(name) is None]))
"""


def used_names(with_rtx):
    """Such as "IExecutionContext.execute_async_v3". Without `with_rtx`, branches that test `is_rtx` are left out."""
    names = set()

    def visit(node):
        if isinstance(node, ast.Attribute):
            *_, owner = parts = ast.unparse(node.value).split(".")
            if "trt" in parts and "(" not in ast.unparse(node):
                names.add(".".join([*parts[parts.index("trt") + 1 :], node.attr]))
            elif isinstance(node.value, ast.Name) and owner in CLASSES:
                names.add(f"{CLASSES[owner]}.{node.attr}")
        skips = isinstance(node, ast.If) and not with_rtx and "is_rtx" in ast.unparse(node.test)
        for child in node.orelse if skips else ast.iter_child_nodes(node):
            visit(child)

    visit(ast.parse(Path(tensorrt_api.__file__).read_text()))
    assert {"IExecutionContext.execute_async_v3", "NetworkDefinitionCreationFlag.STRONGLY_TYPED"} < names
    return names


def missing(module, names, *stubs):
    asked = json.dumps([*sorted(names), "Builder.no_such_name"])
    return json.loads(subprocess.check_output([sys.executable, "-c", LOOK_UP, module, asked, *stubs]))


@pytest.mark.parametrize("version", ["10.3.0", "10.16.1.11", "11.4.0.106"])
def test_full_tensorrt(version, upstream, tmp_path):
    package = upstream / f"tensorrt-{version}/tensorrt_bindings"
    if not package.exists():
        pytest.skip(f"needs TensorRT {version}'s bindings, which `make test` installs on x86-64 Linux")
    stubs = [tmp_path / f"lib{name}.so.{version[:2]}" for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser")]
    for stub in stubs:
        command = ["cc", "-shared", f"-Wl,-soname,{stub.name}", "-x", "c", "-", "-o", stub]
        subprocess.run(command, input=STUB, text=True, check=True)
    assert missing(package / "tensorrt.so", used_names(False) - IN_PYTHON, *stubs) == ["Builder.no_such_name"]
    assert "def nptype(" in (package / "__init__.py").read_text()


def test_rtx(rtx):
    assert missing("tensorrt_rtx", used_names(True)) == ["Builder.no_such_name"]
