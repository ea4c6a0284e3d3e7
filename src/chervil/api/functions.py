"""The functions that the package exports."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chervil.api.engine import Engine
from chervil.devices import KINDS, accepts_budget, discover, open_device, resolve
from chervil.errors import DeviceError, ModelError, UnsupportedError, listed
from chervil.formats.chv import Archive
from chervil.formats.files import OpenFile
from chervil.formats.source import ModelLike, Source, open_pytorch, open_source
from chervil.ir.graph import Graph
from chervil.runtime.calibration import ranges_for
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Buckets, Options, Settings, Shapes, checked_path, checked_threads
from chervil.runtime.request.dynamic_graph import generic_graph

if TYPE_CHECKING:
    from chervil.formats.cuda.operators import CudaOperator


@dataclass(frozen=True)
class DeviceInfo:
    name: str  # what `compile` takes as its device
    description: str
    threads: int  # the default, for work on the CPU
    is_software: bool = False  # a GPU's driver that runs on the CPU


def compile(
    model: ModelLike,
    device: str = "cpu",
    *,
    strict: bool = False,
    threads: int | None = None,
    precision: str = "exact",
    calibration: Iterable[Mapping[str, Any]] | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    buckets: Buckets | None = None,
    memory_budget: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    specialize_singletons: bool = False,
    tune: bool = False,
    winograd: bool = True,
    operators: Sequence["CudaOperator"] = (),
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
) -> Engine:
    """Compile a model: a path, "hf:OWNER/REPO[@REVISION]/FILE", bytes, an onnx.ModelProto or a Graph.

    It may also be PyTorch's ExportedProgram or ONNXProgram, or a module with `example_inputs`: a tuple of arguments, or
    a dict of keyword arguments. `dynamic_shapes` is then as for `torch.export.export`.

    `shapes` fixes dynamic inputs, and `outputs` names the tensors to compute, inner ones too. `buckets` gives the
    capacities at which named sizes get plans of their own, or is "pow2". With `specialize_singletons`, a request with
    a dynamic size of 1 gets a static plan. With `tune`, tiles and algorithms are chosen by timing them, once.
    `precision` is "exact", "tf32", "bf16", "fp16", or "int8", which needs typical feeds as `calibration`. On OpenVX
    it may be "q7.8", which scales each layer to fit such feeds if there are any.
    With `winograd=False`, a CPU computes every convolution directly, which is slower and rounds less.
    `operators` are CUDA kernels for an ONNX model's custom nodes.
    """
    options = Options(
        device, strict, precision, shapes, outputs, buckets, memory_budget, specialize_singletons, tune, None, winograd
    )
    settings = _settings(threads, cache_dir, may_compile=True)
    source = _opened(model, operators, example_inputs, dynamic_shapes)
    options.ranges = ranges_for(source, calibration, options, settings)
    return Engine(CompiledModel(source, options, settings))


def load(
    path: str | os.PathLike[str],
    device: str | None = None,
    *,
    threads: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    compile: bool = True,
) -> Engine:
    """Open what `Engine.save` wrote. The file holds native code: trust it as you would a program.

    On another CPU or release the model inside is compiled again, unless `compile` is False.
    """
    settings = _settings(threads, cache_dir, may_compile=compile)
    archive = Archive(OpenFile.open(Path(checked_path(path, "the file to load"))))
    saved = archive.index["options"]
    if unknown := saved.keys() - Options.__dataclass_fields__.keys():
        raise UnsupportedError(f"{archive.label} uses options that this release lacks: {listed(sorted(unknown))}")
    options = Options(**saved if device is None else {**saved, "device": device})
    if device is not None and not accepts_budget(device):  # the budget was for a GPU
        options.memory_budget = None
    model = CompiledModel(Source.from_archive(archive), options, settings, archive)
    return Engine(model.rewarm(archive.index["warmed"]))


def read(model: ModelLike, shapes: Shapes | None = None, *, operators: Sequence["CudaOperator"] = ()) -> Graph:
    """A model as a graph, before any optimisation. Sizes that `shapes` does not fix are symbols.

    An input with a default becomes a constant. A Graph is for `optimize`, `write` and `compile`, and its attributes are
    private.
    """
    options, source = Options(shapes=shapes), _opened(model, operators)
    return generic_graph(source.model(), source.label, options, "read")


def optimize(graph: Graph) -> Graph:
    """The graph after the rewrites that suit every device. The argument is not changed."""
    from chervil import passes

    return passes.optimize(_checked_graph(graph))


def write(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Save a graph as ONNX (.onnx), StableHLO (.mlir) or NNEF (.nnef, a folder), by the path's suffix.

    What the format cannot express is listed in one UnsupportedError, and then nothing is written.
    """
    from chervil.formats.writing.destination import write_model
    from chervil.passes.widening import without_implicit_rounding

    write_model(without_implicit_rounding(_checked_graph(graph)), Path(checked_path(path, "the file to write")))


def devices() -> list[DeviceInfo]:
    """The devices that `compile` can use on this machine.

    Each has a `name`, a `description`, its default `threads`, and `is_software` for a GPU driver that runs on the CPU.
    """
    return discover_devices()[0]


def discover_devices() -> tuple[list[DeviceInfo], dict[str, str]]:
    """The devices, and for each kind that has none, how to get one."""
    found, missing, threads = list[DeviceInfo](), {}, open_device("cpu").default_threads()
    for kind in KINDS:
        try:
            for number, x in enumerate(discover(kind)):
                found.append(DeviceInfo(resolve(f"{kind}:{number}"), x.description, threads, x.is_software))
        except DeviceError as error:
            missing[kind] = str(error)
    return found, missing


def _opened(model: ModelLike, operators: Sequence["CudaOperator"], *tracing: Any) -> Source:
    source = open_pytorch(model, *tracing) if any(x is not None for x in tracing) else open_source(model)
    if not operators:
        return source
    from chervil.formats.cuda.operators import with_operators

    return with_operators(source, operators)


def _checked_graph(graph: object) -> Graph:
    if not isinstance(graph, Graph):
        raise ModelError(f"expected a Graph, as chervil.read gives, but got {type(graph).__name__}")
    return graph


def _settings(threads: int | None, cache_dir: str | os.PathLike[str] | None, may_compile: bool) -> Settings:
    folder = None if cache_dir is None else checked_path(cache_dir, "cache_dir")
    return Settings(checked_threads(threads), folder, bool(may_compile))
