"""Imports go one way, and other runtimes stay out of the compiler."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[1] / "src"
# Each may import from itself and from those before it. "" is the package's own __init__.
LAYERS = [
    *("version", "errors", "ir", "formats", "passes", "lower", "devices", "runtime"),
    *("", "deploy", "compat", "onnxruntime", "onnx_backend", "ray", "cli", "__main__"),
]
PEERS = ("onnxruntime", "openvino", "torch", "tensorflow", "ai_edge_litert", "jax", "nnef", "tract", "onnx.reference")
# device="xla" is XLA itself, by the user's choice.
ALLOWED = {("chervil/devices/xla/backend.py", "jax")}


def imported(text, package):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from (name.value for name in node.args[:1] if isinstance(name, ast.Constant))


def faults(path, text):
    layer = path.parts[1].removesuffix(".py").replace("__init__", "")
    for name in imported(text, ".".join(path.parts[:-1])):
        top, second, *_ = [*name.split("."), ""]
        if top == "chervil" and LAYERS.index(second if second in LAYERS else "") > LAYERS.index(layer):
            yield f"{path} imports {name}, which is below it"
        is_peer = any(f"{name}.".startswith(f"{peer}.") for peer in PEERS)
        if is_peer and layer != "cli" and (path.as_posix(), top) not in ALLOWED:
            yield f"{path} imports {name}, which is only an oracle"


def test_imports_go_one_way():
    files = sorted(SOURCE.glob("chervil/**/*.py"))
    assert files
    assert [fault for file in files for fault in faults(file.relative_to(SOURCE), file.read_text("utf-8"))] == []


@pytest.mark.parametrize(
    "text",
    [
        "import chervil.lower.schedules.cpu",
        "from chervil import runtime",
        "from chervil import compile",
        "def late():\n    from ..devices import open_device",
        "from onnx import reference",
        "import onnxruntime as ort",
        "importlib.import_module('openvino')",
    ],
)
def test_a_wrong_import_is_found(text):
    assert len(list(faults(Path("chervil/passes/rules.py"), text))) == 1
