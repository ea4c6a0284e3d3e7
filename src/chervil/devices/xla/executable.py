"""Runs a graph's pieces on XLA, and the steps between them in Python."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from chervil.devices.executable import InputTypes, RunContext
from chervil.devices.timing import Span, host_launch
from chervil.devices.xla.backend import XlaBackend, XlaWeight
from chervil.devices.xla.faults import Site, expect_no_fault
from chervil.devices.xla.pieces import Piece, cut, has_type
from chervil.formats.files import digest_of
from chervil.formats.writing.loops import with_counted_trips
from chervil.frozen import frozen
from chervil.ir import ops
from chervil.ir.dtypes import Array
from chervil.ir.evaluate import Sizes, evaluate_node
from chervil.ir.graph import Graph, Node, Value, origin_of
from chervil.ir.plan import Launch, Port
from chervil.ir.work import Work

_MAX_PROGRAMS = 256  # of those that are compiled for sizes from data


def name_of(text: str) -> str:
    return f"xla_{digest_of(text.encode())[:32]}"


def launch_of(name: str, piece: Piece) -> Launch:
    return Launch(name, label=f"{len(piece.nodes)} in one program", origin=origin_of(piece.nodes))


class XlaSteps:
    """The steps of a graph, and those of each region that Python enters."""

    def __init__(self, graph: Graph) -> None:
        self.graph = with_counted_trips(graph)
        self.steps: dict[Graph, list[Piece | Node]] = {}
        self._add(self.graph)

    def __iter__(self) -> Iterator[Piece | Node]:
        return (step for steps in self.steps.values() for step in steps)

    def fixed_pieces(self) -> Iterator[Piece]:
        """Those that can be compiled before any run."""
        for step in self:
            if isinstance(step, Piece) and step.outputs and not step.symbols and not step.requirements:
                yield step

    def _add(self, graph: Graph) -> None:
        self.steps[graph] = list(cut(graph))
        for step in self.steps[graph]:
            for region in step.op.regions if isinstance(step, Node) else ():
                self._add(region)


@frozen
class _LoadedModule:
    loaded: Any
    launch: Launch
    weights: Sequence[XlaWeight]
    sites: Sequence[Site]


class XlaExecutable:
    def __init__(self, backend: XlaBackend, steps: XlaSteps, ports: Sequence[Port], code: Mapping[str, bytes]) -> None:
        self._backend, self._steps, self._types = backend, steps, InputTypes.of(ports)
        self._programs = _Programs(backend, steps, code)

    @property
    def peak_bytes(self) -> int:
        return self._programs.peak_bytes

    def run(self, inputs: Sequence[Array], context: RunContext) -> list[Array]:
        run = _XlaRun(self._backend, self._steps, self._programs, context)
        sizes = self._types.sizes([x.shape for x in inputs])
        return list(map(np.array, run.graph(self._steps.graph, inputs, sizes)))

    def release(self) -> None:
        """XLA frees a run's memory when the run ends."""


class _Programs:
    """Each piece's program for the sizes that it has met."""

    def __init__(self, backend: XlaBackend, steps: XlaSteps, code: Mapping[str, bytes]) -> None:
        self._backend, self._lock, self.peak_bytes = backend, threading.Lock(), 0
        self._fixed = {piece: self._make(piece, (), code) for piece in steps.fixed_pieces()}
        self._recent: dict[tuple[Piece, tuple[int, ...]], _LoadedModule] = {}

    def find(self, piece: Piece, sizes: Sizes) -> _LoadedModule:
        if piece in self._fixed:
            return self._fixed[piece]
        key = piece, tuple(sizes[symbol] for symbol in piece.symbols)
        with self._lock:
            program = self._recent.pop(key) if key in self._recent else self._make(*key, {})
            self._recent[key] = program
            if len(self._recent) > _MAX_PROGRAMS:
                del self._recent[next(iter(self._recent))]
        return program

    def _make(self, piece: Piece, sizes: Sequence[int], code: Mapping[str, bytes]) -> _LoadedModule:
        source, backend = piece.source(dict(zip(piece.symbols, sizes))), self._backend
        name = name_of(source.text)
        loaded = backend.deserialize(code[name]) if name in code else backend.compile(source.text)
        self.peak_bytes = max(self.peak_bytes, backend.working_bytes(loaded))
        return _LoadedModule(loaded, launch_of(name, piece), list(map(backend.weight, source.weights)), source.sites)


class _XlaRun:
    """Its tensors are NumPy's or XLA's, whichever made them."""

    def __init__(self, backend: XlaBackend, steps: XlaSteps, programs: _Programs, context: RunContext) -> None:
        self._backend, self._steps, self._programs, self._context = backend, steps, programs, context

    def graph(self, graph: Graph, inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
        tensors = dict(zip(graph.inputs, inputs))

        def found(values: Sequence[Value]) -> list[Any]:
            return [x.op.array if isinstance(x.op, ops.Constant) else tensors[x] for x in values]

        self._context.check()
        for step in self._steps.steps[graph]:
            operands = found(step.inputs)
            if isinstance(step, Piece):
                results = self._piece(step, operands, sizes)
            elif step.op.regions:  # what a loop captures is uploaded once
                operands = [self._backend.upload(x) if has_type(x.dtype) else x for x in operands]
                results = evaluate_node(step, operands, sizes, self.graph)
            else:
                results = self._on_host(step, operands, sizes)
            tensors.update(zip(step.outputs, results))
            self._context.check()
        return found(graph.outputs)

    def _on_host(self, node: Node, operands: Sequence[Any], sizes: Sizes) -> list[Any]:
        began = perf_counter()
        results = evaluate_node(node, list(map(np.asarray, operands)), sizes)
        if self._context.timings is not None and results:
            launch = replace(host_launch(node.op.label, node.origin), work=Work("host", results[0].shape))
            self._context.record(node, launch, Span(began, perf_counter() - began, {}))
        return results

    def _piece(self, piece: Piece, operands: Sequence[Any], sizes: Sizes) -> list[Any]:
        for requirement in piece.requirements:
            evaluate_node(requirement, [], sizes)
        if not piece.outputs:
            return []
        began = perf_counter()
        program = self._programs.find(piece, sizes)
        self._context.began += (ready := perf_counter()) - began  # compiling does not count against the timeout
        buffers = [*map(self._backend.upload, operands), *(weight.buffer for weight in program.weights)]
        results = self._backend.execute(program.loaded, buffers)
        if program.sites:
            expect_no_fault(program.sites, np.asarray(results.pop()))
        if self._context.timings is not None:
            span, (flops, nbytes) = Span(ready, perf_counter() - ready, {}), self._backend.cost(program.loaded)
            work = Work(
                "program", results[0].shape, flops, nbytes=nbytes
            )  # XLA does not say which instructions it chose
            self._context.record(
                program.launch.kernel, replace(program.launch, flops=flops, traffic=nbytes, work=work), span
            )
        return results
