"""A model as an ES module that runs on WebGPU, WebAssembly or WebGL 2. static/ holds its runtime and its demo page."""

import json
import warnings
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

from chervil.deploy.export_model import ExportModel
from chervil.deploy.web.backends import BACKENDS, BackendCode, WebBackend
from chervil.deploy.web.boundary import widened
from chervil.deploy.web.entry import entry_files, ports_of, static_file
from chervil.deploy.web.table import plan_table
from chervil.deploy.web.weights import Packer, ship
from chervil.errors import UnsupportedError, listed
from chervil.formats.files import digest_of
from chervil.ir import dtypes
from chervil.ir.graph import Graph
from chervil.ir.plan import Plan
from chervil.lower import lower
from chervil.runtime.compile.progress import report_progress
from chervil.version import __version__

_RUNTIME = ("load", "adapters", "errors", "files", "plan", "tensors", "host", "demo", "images")


def export(model: ExportModel) -> dict[str, bytes]:
    model.expect_precision("the web", "exact", "fp16", "int8")
    return bundle(model.optimized(BACKENDS["wasm"].target, cautious=True), model.name, model.label)


def bundle(graph: Graph, name: str, label: str, backends: Collection[str] = BACKENDS) -> dict[str, bytes]:
    """The files for an optimised graph. A back end that cannot run it is left out, with a warning."""
    if lacks := dict.fromkeys(_needs_python(graph)):
        raise UnsupportedError(f"{label} needs what a browser lacks: {listed(lacks, 32)}")
    wide, packer = widened(graph), Packer()
    built: dict[str, tuple[Plan, BackendCode]] = {}
    lacking: dict[str, str] = {}
    for done, backend in enumerate(backends):
        report_progress("generating code", done, len(backends))
        try:
            built[backend] = _build(BACKENDS[backend], wide, packer)
        except UnsupportedError as error:
            lacking[backend] = str(error)
    if not built:
        raise UnsupportedError(f"{label} needs what a browser lacks: {listed(dict.fromkeys(lacking.values()))}")
    for backend, problem in lacking.items():
        warnings.warn(f"the back end {backend!r} is left out, as it cannot run {problem}", RuntimeWarning, stacklevel=2)

    files, constants = ship({backend: plan.constants for backend, (plan, _) in built.items()}, packer)
    for backend, (plan, code) in built.items():
        table = {"plan": plan_table(plan), "weights": constants[backend], "kernels": code.table}
        files |= {f"plan-{backend}.json": json.dumps(table, separators=(",", ":")).encode(), **code.files}
    manifest: dict[str, Any] = {
        "chervil": __version__,
        "backends": list(built),
        "lacking": lacking,
        "files": {file: {"bytes": len(data), "digest": digest_of(data)[:16]} for file, data in files.items()},
    }
    scripts = [f"chervil-{part}.js" for part in (*_RUNTIME, *built)]
    texts = entry_files(name, graph, manifest) | {file: static_file(file) for file in (*scripts, "chervil-demo.css")}
    return {file: text.encode() for file, text in texts.items()} | files


def _needs_python(graph: Graph) -> Iterator[str]:
    for x in chain(*ports_of(graph)):
        if x.dtype == dtypes.OBJECT:
            yield f"{x.name!r} (a string, a sequence or an optional)"
    yield from BACKENDS["wasm"].obstacles(graph)  # it runs every kernel


def _build(backend: WebBackend, graph: Graph, packer: Packer) -> tuple[Plan, BackendCode]:
    if obstacles := dict.fromkeys(backend.obstacles(graph)):
        raise UnsupportedError(listed(obstacles, 32))
    lowered = lower(graph, backend.target, pack=packer)
    return lowered.plan, backend.compile(lowered.kernels)
