"""A device that takes the graph whole, as StableHLO, and compiles it for each shape."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from io import BytesIO
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from chervil.devices.cpu import host
from chervil.devices.device import Capabilities, Device, Hardware, OnKernel, OpenOptions
from chervil.devices.xla.backend import backends, open_backend
from chervil.devices.xla.executable import XlaExecutable, XlaSteps, launch_of, name_of
from chervil.devices.xla.pieces import fallback_reason
from chervil.formats.stablehlo.writing.module import module_text
from chervil.formats.writing.names import input_names, output_names
from chervil.frozen import frozen
from chervil.ir import build
from chervil.ir.dtypes import FLOAT32, INT64, Array
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.kernel import Kernel, Register
from chervil.ir.plan import CpuFallback, Plan, Port
from chervil.ir.target import CpuTarget, Target
from chervil.ir.text import format_graph, parse_graph

if TYPE_CHECKING:
    from chervil.lower import Lowered


@frozen(kw_only=True)
class XlaTarget(Target):
    kind = "xla"
    narrows_activations: bool = True
    host: CpuTarget
    client: str  # its version, its flags and the device's number


@frozen(eq=False)
class _Module(Kernel):
    """A kernel that is a whole StableHLO module, and has no statements."""

    text: str = ""


class Xla(Device):
    """A plan's launches only tell people what runs: the graph's text is its last constant, and the graph's arrays are
    the others. Its code is a line of JSON with the length of each compiled program, then the programs.
    """

    title = "XLA"
    capabilities = Capabilities(needs_static_shapes=True, has_buckets=False, sets_threads=False, has_own_compiler=True)

    def __init__(self, name: str) -> None:
        self.name, self.backend = name, open_backend(name)
        self.target = XlaTarget(
            device=name, description=self.backend.description, host=host.host_target(), client=self.backend.identity
        )

    @classmethod
    def discover(cls, kind: str) -> list[Hardware]:
        return [Hardware(backend.description) for backend in backends()]

    @classmethod
    def open(cls, name: str, options: OpenOptions) -> Xla:
        return cls(name)

    def lower(self, graph: Graph, target: Target, on_kernel: OnKernel) -> Lowered:
        from chervil.lower import Lowered

        arrays: list[Array] = []
        text = format_graph(graph, arrays)
        steps, unused = XlaSteps(parse_graph(text, arrays)), Register(0, INT64, 1)
        texts = {piece: piece.source({}).text for piece in steps.fixed_pieces()}
        modules = {x: _Module(name_of(x), unused, unused, (), (), (), (), kind="xla", text=x) for x in texts.values()}
        plan = Plan(
            inputs=tuple(Port(name, x.type, 0) for name, x in zip(input_names(graph), graph.inputs)),
            outputs=tuple(Port(name, x.type, 0) for name, x in zip(output_names(graph), graph.outputs)),
            buffers=(),
            constants=(*(np.asarray(x, order="C") for x in arrays), np.frombuffer(text.encode(), np.uint8)),
            setup=(),
            arena_bytes=0,
            steps=tuple(launch_of(modules[x].name, piece) for piece, x in texts.items()),
            fallbacks=tuple(
                CpuFallback((why,), x.origin) for x in steps if isinstance(x, Node) and (why := fallback_reason(x))
            ),
        )
        return Lowered(graph, tuple(modules.values()), plan)

    def render(self, kernel: Kernel) -> str:
        assert isinstance(kernel, _Module)
        return kernel.text

    def assembly(self, kernel: Kernel) -> str:
        """The HLO that XLA's passes leave."""
        return "\n".join(module.to_string() for module in self.backend.compile(self.render(kernel)).hlo_modules())

    def generate(self, kernel: Kernel) -> Callable[[], bytes]:
        return lambda: self.backend.serialize(self.backend.compile(self.render(kernel)))

    def link(self, parts: Sequence[tuple[Kernel, bytes]]) -> bytes:
        table = json.dumps({kernel.name: len(code) for kernel, code in parts})
        return b"".join([table.encode(), b"\n", *(code for _, code in parts)])

    def load(self, plan: Plan, code: bytes) -> XlaExecutable:
        stream, (*arrays, text) = BytesIO(code), plan.constants
        programs = {name: stream.read(length) for name, length in json.loads(stream.readline()).items()}
        steps = XlaSteps(parse_graph(text.tobytes().decode(), arrays))
        return XlaExecutable(self.backend, steps, plan.inputs, programs)

    def peak_flops(self, threads: int, instruction: str = "float32") -> float:
        side = 1024 if self.backend.is_cpu else 8192
        return 2 * side**3 / self._min_seconds(lambda x: build.matmul(x, x), side)

    def peak_bandwidth(self, threads: int) -> float:
        side = 8192  # more than a GPU's caches hold
        return 4 * side**2 / self._min_seconds(lambda x: build.reduce("add", x, [1]), side)

    def _min_seconds(self, work: Callable[[Value], Value], side: int) -> float:
        x = build.parameter("x", FLOAT32, (side, side))
        program = self.backend.compile(module_text(Graph((x,), (work(x),))))
        square, times = self.backend.upload(np.ones((side, side), FLOAT32)), []
        for _ in range(5):
            began = perf_counter()
            self.backend.execute(program, [square])
            times.append(perf_counter() - began)
        return min(times)
