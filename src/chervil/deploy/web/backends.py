"""The three back ends: what each can do, and its kernels in its own language."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from chervil.deploy.web import glsl
from chervil.devices.cpu import wasm
from chervil.devices.gpu.driver import CARD
from chervil.devices.gpu.printer import has_faults, written
from chervil.devices.webgpu import render as wgsl
from chervil.ir.graph import Graph, Node, describe_origin
from chervil.ir.host import Host
from chervil.ir.kernel import Kernel
from chervil.ir.target import FragmentShaderTarget, GpuTarget, Target, Tuning
from chervil.lower.select.partition import obstacle

# Those in chervil-host.js.
_HOST_FUNCTIONS = ("top_k", "non_max_suppression", "random")

_WASM = wasm.wasm_target(relaxed=True)
# The limits are the least that each specification allows.
_WEBGPU = GpuTarget(
    device="webgpu",
    description="WebGPU",
    tuning=replace(CARD, rows=4),  # a page compiles its shaders on each visit, and often for a small GPU
    host=_WASM,
    max_buffers=8,
    max_workgroup_size=256,
    shared_bytes=16384,
    max_buffer_bytes=128 << 20,
    max_weight_bytes=96 << 20,
    has_float64=False,
    has_math_library=False,
)
_WEBGL = FragmentShaderTarget(
    device="webgl",
    description="WebGL 2",
    tuning=Tuning(lanes=4, rows=1, vectors=1, down=1, across=1, staged=0, team=1, workgroup_size=1, pixels=1),
    host=_WASM,
    max_buffers=16,
    max_workgroup_size=1,
    shared_bytes=0,
    max_buffer_bytes=64 << 20,
    max_weight_bytes=48 << 20,
    has_float64=False,
    has_math_library=False,
)


@dataclass(frozen=True)
class Code:
    table: Any  # joins the plan's JSON
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Backend:
    target: Target
    compile: Callable[[Sequence[Kernel]], Code]

    def obstacles(self, graph: Graph) -> Iterator[str]:
        """Each node that it cannot run, with the reason."""
        for node in graph.nodes:
            if reason := self._obstacle(node):
                yield f"{describe_origin(node.origin)} ({reason})"
            for region in node.op.regions:
                yield from self.obstacles(region)

    def _obstacle(self, node: Node) -> str | None:
        if not isinstance(node.op, Host):
            return obstacle(node, self.target) if isinstance(self.target, GpuTarget) else None
        return None if node.op.function in _HOST_FUNCTIONS else f"{node.op.function}, which runs in Python"


def _modules(kernels: Sequence[Kernel]) -> Code:
    targets = map(wasm.wasm_target, (True, False))
    files = {f"kernels-{x.isa}.wasm": wasm.compile_module(kernels, x) for x in targets}
    return Code(
        {
            "firstBuffer": wasm.FIRST_BUFFER,
            "mostArguments": max((len(x.buffers + x.sizes) for x in kernels), default=0),
        },
        files,
    )


def _shaders(render: Callable[[Kernel], str]) -> Callable[[Sequence[Kernel]], Code]:
    def shader(x: Kernel) -> dict[str, Any]:
        writes = [memory in written(x) for memory in x.buffers]
        layout = {
            "workers": x.workgroup_size,
            "writes": writes,
            "checksIndices": has_faults(x),
            "words": 2 + len(x.sizes),
        }
        return {"name": x.name, **layout, "code": render(x)}

    return lambda kernels: Code(list(map(shader, kernels)))


# Best first.
BACKENDS = {
    "webgpu": Backend(_WEBGPU, _shaders(wgsl.render)),
    "wasm": Backend(_WASM, _modules),
    "webgl": Backend(_WEBGL, _shaders(glsl.render)),
}
