"""Chooses a route onto the driver, and plans and runs a model with it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from chervil.devices.cpu import Cpu
from chervil.devices.device import Capabilities, Device, Hardware, Memoize, OnKernel, OpenOptions
from chervil.devices.executable import RunContext
from chervil.devices.openvx.network import Piece
from chervil.devices.openvx.process import Library, find_library
from chervil.devices.openvx.session import Session, nnef_container
from chervil.devices.openvx.steps import pieces_of, with_weights
from chervil.errors import DeviceError
from chervil.frozen import frozen
from chervil.ir.dtypes import Array
from chervil.ir.plan import CallHost, Plan
from chervil.ir.target import CpuTarget, Target

if TYPE_CHECKING:
    from chervil.devices.openvx.routes import Route
    from chervil.ir.graph import Graph
    from chervil.ir.kernel import Kernel
    from chervil.lower import Lowered

# A route is of no use without these rules. Any node may need a multiply, to change a scale.
_VITAL = ("convolution", "multiply")

_probed: dict[str, dict[str, str]] = {}


@frozen(kw_only=True)
class OpenVxTarget(Target):
    kind = "openvx"
    device: str = "openvx"
    channels_last: bool = False
    host: CpuTarget  # runs the CPU fallbacks
    route: str  # "nnef", or nodes in "float32" or "q7.8"
    distrusted: tuple[str, ...]  # the route's rules that the driver failed

    def can_run(self, saved: dict[str, Any]) -> bool:
        if saved["kind"] != self.kind or saved["route"] != self.route:
            return False
        return {*self.distrusted} <= {*saved["distrusted"]} and self.host.can_run({"kind": "cpu", **saved["host"]})


class OpenVx(Device):
    """Its kernels and its code are the CPU's."""

    title, name = "OpenVX", "openvx"
    capabilities = Capabilities(("exact", "q7.8"), needs_static_shapes=True, tensors="offloaded")
    target: OpenVxTarget

    def __init__(self, is_fixed: bool, memoize: Memoize) -> None:
        self.library, self._cpu = find_library(), Cpu()
        self.session = Session(self.library)  # of the offloaded operators
        route, self._faults = _choose_route(self.library, is_fixed, memoize)
        description = f"{self.library.description} on {self._cpu.target.description}"
        self.target = OpenVxTarget(
            description=description, host=self._cpu.target, route=route, distrusted=tuple(self._faults)
        )

    def route(self, magnitudes: Mapping[str, float] | None = None) -> Route:
        from chervil.devices.openvx.routes import route_of

        return route_of(self.target.route, self._faults, magnitudes)

    @classmethod
    def discover(cls, kind: str) -> list[Hardware]:
        library = find_library()
        return [Hardware(library.description, library.is_software)]

    @classmethod
    def open(cls, name: str, options: OpenOptions) -> OpenVx:
        return cls(options.precision == "q7.8", options.memoize)

    @classmethod
    def connection(cls, name: str) -> Library:
        return find_library()

    def lower(self, graph: Graph, target: Target, on_kernel: OnKernel) -> Lowered:
        from chervil.devices.openvx.partition import Partition
        from chervil.passes import optimize

        host = self._cpu.target.with_numerics(target.numerics)
        split = Partition(graph, self.route(dict(target.numerics.magnitudes)))
        # What is left takes the CPU's own layout.
        lowered = self._cpu.lower(optimize(split.graph, host), host, on_kernel)
        plan = replace(lowered.plan, fallbacks=tuple(split.fallbacks))
        return replace(lowered, plan=with_weights(plan, split.pieces))

    def render(self, kernel: Kernel) -> str:
        return self._cpu.render(kernel)

    def assembly(self, kernel: Kernel) -> str:
        return self._cpu.assembly(kernel)

    def generate(self, kernel: Kernel) -> Callable[[], bytes]:
        return self._cpu.generate(kernel)

    def start_compiler(self) -> None:
        self._cpu.start_compiler()

    def link(self, parts: Sequence[tuple[Kernel, bytes]]) -> bytes:
        return self._cpu.link(parts)

    def load(self, plan: Plan, code: bytes) -> OpenVxExecutable:
        return OpenVxExecutable(plan, code, self._cpu, Session(self.library))

    def subgraphs(self, plan: Plan) -> Mapping[CallHost, dict[str, Any]]:
        return {
            step: {"route": "nnef" if x.files else "vx_khr_nn", "rules": Counter(x.rules), "nodes": x.origin}
            for step, (x, _) in pieces_of(plan)
        }

    def offload(self, graph: Graph) -> Callable[[Sequence[Array]], Array] | str:
        from chervil.devices.openvx.builder import Declined
        from chervil.devices.openvx.partition import whole

        try:
            piece, order = whole(graph, self.route())
        except Declined as declined:
            return str(declined)
        return lambda arrays: self.session.run(piece, [arrays[n] for n in order], lambda: None)[0]

    def release(self) -> None:
        self.session.close()

    def peak_flops(self, threads: int, instruction: str = "float32") -> float:
        """The CPU's: OpenVX has no way to ask for the device's."""
        return self._cpu.peak_flops(threads, instruction)

    def peak_bandwidth(self, threads: int) -> float:
        return self._cpu.peak_bandwidth(threads)


class OpenVxExecutable:
    def __init__(self, plan: Plan, code: bytes, cpu: Cpu, session: Session) -> None:
        self.session, pieces = session, dict(pieces_of(plan))
        for piece in pieces.values():
            session.verify(piece, lambda: None)
        self._outer = cpu.load(plan, code, {step: partial(_process, session, piece) for step, piece in pieces.items()})

    @property
    def peak_bytes(self) -> int:
        return self._outer.peak_bytes

    def run(self, inputs: Sequence[Array], context: RunContext) -> list[Array]:
        return self._outer.run(inputs, context)

    def release(self) -> None:
        self._outer.release()
        self.session.close()


def _process(session: Session, piece: Piece, operands: Sequence[Array], context: RunContext) -> list[Array]:
    return session.run(piece, operands, context.check)


def _choose_route(library: Library, is_fixed: bool, memoize: Memoize) -> tuple[str, dict[str, str]]:
    """The first that works, and its faults."""
    problems = []
    for route in ["q7.8"] if is_fixed else ["nnef", "float32"]:
        extension = "vx_khr_import_kernel" if route == "nnef" else "vx_khr_nn"
        if extension not in library.extensions:
            problems.append(f"it lacks the extension {extension}")
            continue
        faults = _faults(library, route, memoize)
        if (rule := next((rule for rule in _VITAL if rule in faults), None)) is None:
            return route, faults
        problems.append(f"on a {rule} by {extension}, {faults[rule]}")
    advice = ". Its vx_khr_nn may work with precision='q7.8'" * (not is_fixed and "vx_khr_nn" in library.extensions)
    problem = f"cannot run a network in {'Q7.8' if is_fixed else 'float32'}: {'; '.join(problems)}"
    raise DeviceError(f"the OpenVX library {library.path!r} ({library.implementation}) {problem}{advice}")


def _faults(library: Library, route: str, memoize: Memoize) -> dict[str, str]:
    def probe() -> dict[str, dict[str, str]]:
        from chervil.devices.openvx.probe import faults_of

        return {"faults": _probed[key] if key in _probed else faults_of(Session(library), route)}

    key = f"probe {library} {route} {nnef_container()}"
    _probed[key] = memoize(key, probe)["faults"]
    return _probed[key]
