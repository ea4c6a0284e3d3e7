"""Imports go one way, between packages and between files, and other runtimes stay out of the compiler."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from chervil.devices import KINDS

SOURCE = Path(__file__).resolve().parents[1] / "src"
# Each may import from itself and from those before it. "" is the package's own __init__.
LAYERS = [
    *(
        "version",
        "errors",
        "installing",
        "frozen",
        "forking",
        "ir",
        "formats",
        "passes",
        "lower",
        "devices",
        "runtime",
        "eager",
        "llm",
        "api",
    ),
    *("", "deploy", "compat", "onnxruntime", "onnx_backend", "ray", "cli", "__main__"),
]
BASELINES = (
    "onnxruntime",
    "openvino",
    "torch",
    "tensorflow",
    "ai_edge_litert",
    "jax",
    "nnef",
    "tract",
    "transformers",
    "onnx.reference",
)
# The stages inside a package, in the same way.
STAGES = {
    "lower": ["size_estimates", "select", "fusion", "codegen", "schedules", "prepare", "plan"],
    "runtime": ["options", "request", "compile", "cache", "run", "model", "calibration"],
}
# device="xla" is XLA itself, by the user's choice.
ALLOWED = {("chervil/devices/xla/backend.py", "jax"), ("chervil/compat/type_helper.py", "torch")}
# Here PyTorch is the host, which hands over a program. A .pt2 file must not need it.
PYTORCH_HOSTS = (
    "chervil/compat/torch/",
    *(f"chervil/formats/torch/{x}.py" for x in ("capture", "decompositions", "exported")),
)
# Here "cpu" is no device of ours, but ONNX Runtime's host memory, JAX's platform, or a kind of kernel.
OTHER_CPUS = ("chervil/compat/values.py", "chervil/formats/stablehlo/model.py", "chervil/ir/kernel/verify.py")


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
        stages, own = STAGES.get(layer, []), path.parts[-1 if len(path.parts) < 3 else 2].removesuffix(".py")
        later = stages[stages.index(own) + 1 :] if own in stages else []
        if any(f"{name}.".startswith(f"chervil.{layer}.{stage}.") for stage in later):
            yield f"{path} imports {name}, which is a later stage"
        is_baseline = any(f"{name}.".startswith(f"{other}.") for other in BASELINES)
        is_baseline &= not (
            top == "torch" and path.as_posix().startswith((*PYTORCH_HOSTS, "chervil/formats/source.py"))
        )
        if is_baseline and layer != "cli" and (path.as_posix(), top) not in ALLOWED:
            yield f"{path} imports {name}, which is only an oracle"


def cycle_in(texts):
    """Some cycle of modules, or None. Imports inside functions and for type checking count too."""
    modules = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): path for path in texts}

    def module_of(name):
        return name if name in modules or not name else module_of(name.rpartition(".")[0])

    needs = {
        module: set(map(module_of, imported(texts[path], ".".join(path.parts[:-1])))) - {"", module}
        for module, path in modules.items()
    }
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return error.args[1]
    return None


@pytest.fixture(scope="module")
def texts():
    found = {file.relative_to(SOURCE): file.read_text("utf-8") for file in sorted(SOURCE.glob("chervil/**/*.py"))}
    assert found
    return found


def test_imports_go_one_way(texts):
    assert [fault for path, text in texts.items() for fault in faults(path, text)] == []


def test_files_have_no_cycle(texts):
    assert cycle_in(texts) is None


@pytest.mark.parametrize(
    "text", ["import p.a", "from p import a", "from p.a import f", "def f():\n    from . import a"]
)
def test_a_cycle_is_found(text):
    texts = {Path("p/__init__.py"): "", Path("p/a.py"): "from p.b import g", Path("p/b.py"): "import p.c"}
    assert cycle_in({**texts, Path("p/c.py"): ""}) is None
    assert set(cycle_in({**texts, Path("p/c.py"): text})) == {"p.a", "p.b", "p.c"}


def test_an_import_of_a_later_stage_is_found():
    text = "from chervil.runtime.cache.disk import Cache"
    assert len(list(faults(Path("chervil/runtime/request/inputs.py"), text))) == 1
    assert not list(faults(Path("chervil/runtime/run/router.py"), text))


def test_only_devices_asks_which_device_it_has(texts):
    """Elsewhere, nothing is compared with a device's name, and no device's own folder is imported."""
    names = {*KINDS, "webgl"}
    for path, text in texts.items():
        if path.parts[1] not in ("devices", "deploy"):  # an export is for a named platform
            compared = [
                x for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Compare) for x in ast.walk(node)
            ]
            found = {x.value for x in compared if isinstance(x, ast.Constant)} & names
            folders = tuple(f"chervil.devices.{name}." for name in names - {"cpu"})
            found |= {x for x in imported(text, ".".join(path.parts[:-1])) if f"{x}.".startswith(folders)}
            assert found <= ({"cpu"} if path.as_posix() in OTHER_CPUS else set()), path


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
