"""The three back ends: what each can do, and its kernels in its own language."""

import base64
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, field, replace
from typing import Any

from chervil.deploy.web import glsl
from chervil.deploy.web.boundary import with_stored_operands
from chervil.devices.cpu import wasm
from chervil.devices.gpu.driver import Shader
from chervil.devices.webgpu import render as wgsl
from chervil.errors import UnsupportedError, listed
from chervil.frozen import frozen
from chervil.ir.graph import Graph, Node, describe_origin
from chervil.ir.host import Host
from chervil.ir.kernel import Kernel
from chervil.ir.plan import Plan
from chervil.ir.target import Target
from chervil.ir.target.gpu import DISCRETE_GPU_TUNING, FragmentShaderTarget, GpuTarget, Tuning
from chervil.lower import lower
from chervil.lower.schedules.kinds import schedules_for

# Those in chervil-host.js.
_HOST_FUNCTIONS = ("top_k", "non_max_suppression", "best_kept", "random")

WASM_TARGET = wasm.wasm_target(relaxed=True)
# The limits are the minimums that each specification guarantees.
_WEBGPU = GpuTarget(
    device="webgpu",
    description="WebGPU",
    tuning=replace(DISCRETE_GPU_TUNING, tile_m=4),  # a page compiles on each visit, and often for a small GPU
    host=WASM_TARGET,
    max_buffers=8,
    max_workgroup_size=256,
    shared_bytes=16384,
    max_buffer_bytes=128 << 20,
    max_weight_bytes=96 << 20,
)
_WEBGL = FragmentShaderTarget(
    device="webgl",
    description="WebGL 2",
    tuning=Tuning(lanes=4),
    host=WASM_TARGET,
    max_buffers=16,
    max_workgroup_size=1,
    shared_bytes=0,
    max_buffer_bytes=64 << 20,
    max_weight_bytes=48 << 20,
)


@frozen
class BackendCode:
    table: Any  # joins the plan's JSON
    files: dict[str, bytes] = field(default_factory=dict)


@frozen
class WebBackend:
    target: Target
    compile: Callable[[Sequence[Kernel]], BackendCode]
    scripts: tuple[str, ...]  # each is static/chervil-NAME.js

    def obstacles(self, graph: Graph) -> Iterator[str]:
        """Each node that it cannot run, with the reason."""
        for node in schedules_for(self.target).with_kernels(graph).all_nodes():
            if reason := self._obstacle(node):
                yield f"{describe_origin(node.origin)} ({reason})"

    def build(self, graph: Graph) -> tuple[Plan, BackendCode]:
        if obstacles := dict.fromkeys(self.obstacles(graph)):
            raise UnsupportedError(listed(obstacles, 32))
        if isinstance(self.target, GpuTarget):
            graph = with_stored_operands(schedules_for(self.target).with_kernels(graph))
        lowered = lower(graph, self.target)
        return lowered.plan, self.compile(lowered.kernels)

    def _obstacle(self, node: Node) -> str | None:
        if not isinstance(node.op, Host):
            return schedules_for(self.target).unsupported(node)
        return None if node.op.function in _HOST_FUNCTIONS else f"{node.op.function}, which runs in Python"


def _modules(kernels: Sequence[Kernel]) -> BackendCode:
    files = {f"kernels-{x.isa}.wasm": wasm.compile_module(kernels, x) for x in map(wasm.wasm_target, (True, False))}
    max_arguments = max((len(x.buffers + x.sizes) for x in kernels), default=0)
    sharing = {file: asdict(wasm.sharing_patch(module)) for file, module in files.items()}
    return BackendCode({"firstBuffer": wasm.FIRST_BUFFER, "maxArguments": max_arguments, "sharing": sharing}, files)


def _shaders(render: Callable[[Kernel], str]) -> Callable[[Sequence[Kernel]], BackendCode]:
    """They are deflated, since their text can be half the size of a small model."""

    def compile(kernels: Sequence[Kernel]) -> BackendCode:
        text = json.dumps([asdict(Shader.of(x, render(x))) for x in kernels])
        return BackendCode(base64.b64encode(zlib.compress(text.encode(), 9)).decode())

    return compile


# Best first.
BACKENDS = {
    "webgpu": WebBackend(_WEBGPU, _shaders(wgsl.render), ("webgpu",)),
    "wasm": WebBackend(WASM_TARGET, _modules, ("wasm", "kernels", "threads", "worker")),
    "webgl": WebBackend(_WEBGL, _shaders(glsl.render), ("webgl",)),
}
