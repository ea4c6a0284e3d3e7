"""A model as an ES module that runs on WebGPU, WebAssembly or WebGL 2. static/ holds its runtime and its demo page."""

import json
import warnings
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any

from chervil.deploy.export_model import ExportModel, Variable
from chervil.deploy.web.backends import BACKENDS, WASM_TARGET, BackendCode
from chervil.deploy.web.boundary import widened
from chervil.deploy.web.demo import Demo
from chervil.deploy.web.entry import Interface, static_file
from chervil.deploy.web.recipes import Recipes
from chervil.deploy.web.table import plan_table
from chervil.deploy.web.weights import ship
from chervil.errors import InputError, UnsupportedError, listed
from chervil.formats.files import digest_of
from chervil.ir import dtypes
from chervil.ir.graph import Graph
from chervil.ir.plan import Plan
from chervil.lower.select.weights import recording
from chervil.runtime.compile.progress import report_progress
from chervil.runtime.request.size_hints import size_hints
from chervil.version import __version__

_RUNTIME = ("load", "adapters", "errors", "files", "weights", "model", "state", "plan", "sizes", "tensors", "host")
_DEMO = ("demo", "images", "results")
_PLAIN_DEMO = Demo()


def export(model: ExportModel, backends: Collection[str] = (), demo: Demo = _PLAIN_DEMO) -> dict[str, bytes]:
    model.expect_precision("the web", "exact", "fp16", "int8")
    if unknown := [name for name in backends if name not in BACKENDS]:
        raise InputError(f"there is no back end {unknown[0]!r}; the web has {listed(BACKENDS)}")
    variables = model.expose_variables()
    graph = model.optimized(WASM_TARGET, cautious=True)
    return bundle(graph, model.name, model.label, backends, demo, variables)


def bundle(
    graph: Graph,
    name: str,
    label: str,
    backends: Collection[str] = (),
    demo: Demo = _PLAIN_DEMO,
    variables: Sequence[Variable] = (),
) -> dict[str, bytes]:
    """The files for an optimised graph. Without `backends`, it has all that can run it, and warns of the others."""
    interface = Interface(graph, variables)
    if lacks := dict.fromkeys(_needs_python(graph, interface)):
        raise UnsupportedError(f"{label} needs what a browser lacks: {listed(lacks, 32)}")
    settings, wide = demo.settings(*interface.visible()), widened(graph)
    with recording() as evaluated:
        built, lacking = _build_all(wide, label, backends)

    report_progress("packing weights")
    recipes, hints = Recipes(wide, evaluated, WASM_TARGET), size_hints(wide)
    files, weights = ship({backend: list(map(recipes.of, plan.constants)) for backend, (plan, _) in built.items()})
    for backend, (plan, code) in built.items():
        table = {"plan": plan_table(plan, hints), "weights": weights[backend], "kernels": code.table}
        files |= {f"plan-{backend}.json": json.dumps(table, separators=(",", ":")).encode(), **code.files}
    manifest: dict[str, Any] = {
        "chervil": __version__,
        "backends": list(built),
        "lacking": lacking,
        "files": {file: {"bytes": len(data), "digest": digest_of(data)[:16]} for file, data in files.items()},
    }
    parts = (*_RUNTIME, *_DEMO, *(part for backend in built for part in BACKENDS[backend].scripts))
    static = (*(f"chervil-{part}.js" for part in parts), "chervil-demo.css")
    texts = interface.files(name, manifest, settings) | {file: static_file(file) for file in static}
    return {file: text.encode() for file, text in texts.items()} | files


def _needs_python(graph: Graph, interface: Interface) -> Iterator[str]:
    for x, _ in chain(interface.inputs, interface.outputs):
        if x.dtype == dtypes.OBJECT:
            yield f"{x.name!r} (a string, a sequence or an optional)"
    yield from BACKENDS["wasm"].obstacles(graph)  # it runs every kernel


def _build_all(
    graph: Graph, label: str, chosen: Collection[str]
) -> tuple[dict[str, tuple[Plan, BackendCode]], dict[str, str]]:
    """Each back end's plan and code, and for each of the others what it cannot run."""
    names, built, lacking = [name for name in BACKENDS if name in (chosen or BACKENDS)], {}, {}
    for done, name in enumerate(names):
        report_progress("generating code", done, len(names))
        try:
            built[name] = BACKENDS[name].build(graph)
        except UnsupportedError as error:
            if chosen:
                raise UnsupportedError(f"{label} needs what the back end {name!r} lacks: {error}") from None
            lacking[name] = str(error)
    if not built:
        raise UnsupportedError(f"{label} needs what a browser lacks: {listed(dict.fromkeys(lacking.values()))}")
    for name, problem in lacking.items():
        warnings.warn(f"the back end {name!r} is left out, as it cannot run {problem}", RuntimeWarning, stacklevel=3)
    return built, lacking
