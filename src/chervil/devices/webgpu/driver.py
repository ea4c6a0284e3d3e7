"""Finds WebGPU adapters, and queues work on one. Launches wait in a list, to go in one submission."""

import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import wgpu

from chervil.devices.cpu.host import host_target
from chervil.devices.gpu.driver import Adapter, Block, Driver, OutOfMemory, Shader, rounded
from chervil.devices.webgpu import features
from chervil.errors import DeviceError
from chervil.frozen import frozen
from chervil.ir.dtypes import Array
from chervil.ir.target.gpu import DISCRETE_GPU_TUNING, GpuTarget, Tuning

if TYPE_CHECKING:
    from chervil.ir.kernel import Kernel

_NO_DRIVER = (
    "no Vulkan, Metal or DirectX 12 adapter was found; install your GPU's driver, or for one that runs on the CPU, "
    "lavapipe (on Debian and Ubuntu: apt install mesa-vulkan-drivers libvulkan1)"
)
# Without any of these, wgpu offers OpenGL, whose compute shaders it supports only in part.
_BACKENDS = ("Vulkan", "Metal", "D3D12")
_KINDS = ("DiscreteGPU", "IntegratedGPU")
# The default limits of the WebGPU specification.
BROWSER_LIMITS = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroups-per-dimension": 65535,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-buffer-size": 256 << 20,
    "min-uniform-buffer-offset-alignment": 256,
    "min-storage-buffer-offset-alignment": 256,
}
# A CPU runs the threads in vector lanes. A load is fast when they all share it, so they share their weights.
_SOFTWARE_TUNING = Tuning(lanes=4, tile_m=4, tile_n=4, threads_m=8, workgroup_size=64, pixels_per_thread=7)
_UNIFORM_BYTES = 1 << 20
_MAX_STAGED = 64 << 20  # uploads wait in the host's memory until a submission
_MAX_KEPT_READBACK = 16 << 20

# For offsets that are no multiple of 4, which a copy command refuses. A thread writes one word.
_COPY = """
@group(0) @binding(0) var<uniform> arguments: vec4u;
@group(0) @binding(1) var<storage, read> source: array<u32>;
@group(0) @binding(2) var<storage, read_write> destination: array<u32>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {
  let i = id.y * grid.x * 64u + id.x;
  let shift = arguments.y % 4u * 8u;
  if (i * 4u >= arguments.y % 4u + arguments.z) { return; }
  var word = destination[arguments.y / 4u + i] & ~(0xffffffffu << shift);
  if (i > 0u) { word = source[i - 1u] >> (32u - shift); }
  if (i * 4u < arguments.z) { word |= source[i] << shift; }
  destination[arguments.y / 4u + i] = word;
}
"""
_COUNT = """
@group(0) @binding(0) var<uniform> arguments: vec4u;
@group(0) @binding(1) var<storage, read_write> count: array<f32>;
@compute @workgroup_size(1)
fn main() {
  count[0] = 0.0;
  for (var i = 0u; i < arguments.y; i++) { count[0] += 1.0; }
}
"""
_PROBED_TRIPS = 1 << 18


def adapters() -> list[Adapter]:
    found = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] in _BACKENDS]
    if not found:
        raise DeviceError(_NO_DRIVER)
    limits = os.environ.get("CHERVIL_WEBGPU_LIMITS", "")
    if limits not in ("", "browser"):
        raise DeviceError(f"CHERVIL_WEBGPU_LIMITS must be 'browser' or empty, not {limits!r}")
    found.sort(key=lambda x: [kind != x.info["adapter_type"] for kind in _KINDS])
    wanted = BROWSER_LIMITS if limits else {}
    return [Adapter(_describe(x), _is_software(x), partial(WebGpuDriver, x, wanted)) for x in found]


def _describe(adapter: Any) -> str:
    return ", ".join(filter(None, (adapter.info[key].strip() for key in ("device", "description", "backend_type"))))


def _is_software(adapter: Any) -> bool:
    return bool(adapter.info["adapter_type"] == "CPU")


@dataclass(eq=False)
class _BufferHandle:
    buffer: Any
    last_submission: int = -1  # that used it
    bind_groups: set[tuple[Any, ...]] = field(default_factory=set)  # the keys of those that hold it


@frozen(eq=False)
class _Pipeline:
    pipeline: Any
    layout: Any
    uniform_bytes: int


class WebGpuDriver(Driver):
    _errors = (wgpu.GPUError, RuntimeError)

    def __init__(self, adapter: Any, wanted_limits: dict[str, int], name: str) -> None:
        """With a browser's limits it takes no optional feature, as a web export does not."""
        wanted = [x for x in features.WANTED if x in adapter.features and not wanted_limits]
        try:
            self.device = adapter.request_device_sync(required_features=wanted, required_limits=wanted_limits)
        except (wgpu.GPUError, RuntimeError) as error:
            raise DeviceError(f"the device {name!r} ({_describe(adapter)}) cannot be opened: {error}") from None
        limits = {**self.device.limits, **wanted_limits}
        max_threads = min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"])
        max_bytes = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31 - 1) // 16 * 16
        target = GpuTarget(
            device="webgpu",
            description=_describe(adapter),
            tuning=(_SOFTWARE_TUNING if _is_software(adapter) else DISCRETE_GPU_TUNING).clamped(max_threads),
            host=host_target(),
            max_buffers=min(limits["max-storage-buffers-per-shader-stage"], 24),  # Metal has 31 slots for all kinds
            max_workgroup_size=max_threads,
            shared_bytes=limits["max-compute-workgroup-storage-size"],
            max_buffer_bytes=max_bytes,
            max_weight_bytes=max_bytes * 3 // 4,
        )
        super().__init__(name, target, None)
        self._max_grid_width = limits["max-compute-workgroups-per-dimension"]
        self._alignment = limits["min-uniform-buffer-offset-alignment"]
        self._commands: list[tuple[Any, ...]] = []
        self._arguments = bytearray()
        self._bind_groups: dict[tuple[Any, ...], Any] = {}
        self._layouts: dict[tuple[bool, ...], Any] = {}
        self._staged = 0
        self._readback: Any = None
        with self:
            self._uniforms = self.device.create_buffer(size=_UNIFORM_BYTES, usage="UNIFORM|COPY_DST")
            self._marker = self.allocate(4)
            if _is_software(adapter):
                self.target = replace(target, max_trip_count=self._max_trip_count())
        if not wanted_limits:
            self.target = features.tested_target(self, wanted, adapter.info["vendor_id"])

    def render(self, kernel: "Kernel") -> str:
        from chervil.devices.webgpu.render import render

        return render(kernel, self.target.packs_float16)

    def write(self, block: Block, data: Array) -> None:
        # A write goes before the whole of the next submission.
        if block.handle.last_submission == self.submissions or self._staged > _MAX_STAGED:
            self.submit()
        whole = data.size // 4 * 4
        if whole:
            self.device.queue.write_buffer(block.handle.buffer, 0, data[:whole])
        if data.size > whole:
            self.device.queue.write_buffer(block.handle.buffer, whole, data[whole:].tobytes().ljust(4, b"\0"))
        self._staged += data.size

    def read(self, parts: Sequence[tuple[Block, int]]) -> list[Array]:
        sizes = [rounded(nbytes) for _, nbytes in parts]
        if sum(sizes) > self.target.max_buffer_bytes:
            return [array for part in parts for array in self.read([part])]
        total, readback, self._readback = max(sum(sizes), 16), self._readback, None
        if readback is None or readback.size < total:
            readback = self.device.create_buffer(size=total, usage="MAP_READ|COPY_DST")
        starts = np.cumsum([0, *sizes]).tolist()
        for (block, _), start, size in zip(parts, starts, sizes):
            self._commands.append((block.handle.buffer, 0, readback, start, size))
        self.submit()
        readback.map_sync("READ_NOSYNC", 0, total)  # the plain mode makes an empty submission first
        mapped = np.frombuffer(readback.read_mapped(0, total, copy=False), np.uint8)
        arrays = [mapped[start : start + nbytes].copy() for start, (_, nbytes) in zip(starts, parts)]
        del mapped
        readback.unmap()
        self._readback = readback if readback.size <= _MAX_KEPT_READBACK else None
        return arrays

    def copy(self, source: Block, destination: Block, offset: int, nbytes: int) -> None:
        if offset % 4:
            program = self.programs([Shader("copy", _COPY, 64, (False, True), 3)])["copy"]
            self.launch(program, [source, destination], [nbytes // 256 + 2, offset, nbytes])
        else:
            source.handle.last_submission = destination.handle.last_submission = self.submissions
            self._commands.append((source.handle.buffer, 0, destination.handle.buffer, offset, nbytes + -nbytes % 4))

    def launch(self, program: _Pipeline, blocks: Sequence[Block], arguments: Sequence[int]) -> None:
        if len(self._arguments) + program.uniform_bytes > _UNIFORM_BYTES:
            self.submit()
        key = (program.layout, program.uniform_bytes, *[block.handle for block in blocks])
        group = self._bind_groups.get(key) or self._bind(key)
        for block in blocks:
            block.handle.last_submission = self.submissions
        start, rows = len(self._arguments), -(-arguments[0] // self._max_grid_width)
        self._arguments += struct.pack(f"<{len(arguments)}i{-4 * len(arguments) % self._alignment}x", *arguments)
        self._commands.append((program, group, [start], -(-arguments[0] // rows), rows))

    def submit(self) -> None:
        if not self._commands and not self._staged:
            return
        commands, arguments = self._commands, self._arguments
        if arguments:
            self.device.queue.write_buffer(self._uniforms, 0, arguments)
        encoder, compute = self.device.create_command_encoder(), None
        for command in commands:
            if isinstance(command[0], _Pipeline):
                compute = compute or encoder.begin_compute_pass()
                compute.set_pipeline(command[0].pipeline)
                compute.set_bind_group(0, *command[1:3])
                compute.dispatch_workgroups(*command[3:])
            else:
                compute = compute and compute.end()
                encoder.copy_buffer_to_buffer(*command)
        if compute:
            compute.end()
        self._commands, self._arguments, self._staged = [], bytearray(), 0
        self.submissions += 1
        # On a lost device `finish` raises, where `submit` would abort the process.
        self.device.queue.submit([encoder.finish()])

    def finish(self) -> None:
        self.read([(self._marker, 4)])

    def _bind(self, key: tuple[Any, ...]) -> Any:
        layout, uniform_bytes, *handles = key
        resources = [{"buffer": self._uniforms, "size": uniform_bytes}, *({"buffer": x.buffer} for x in handles)]
        entries = [{"binding": number, "resource": resource} for number, resource in enumerate(resources)]
        self._bind_groups[key] = self.device.create_bind_group(layout=layout, entries=entries)
        for handle in handles:
            handle.bind_groups.add(key)
        return self._bind_groups[key]

    def _max_trip_count(self) -> int:
        """Mesa's older software drivers end a shader's loops early, silently."""
        (program,) = self._build([Shader("count", _COUNT, 1, (True,), 2)])
        self.launch(program, [self._marker], [1, _PROBED_TRIPS])
        trips = int(self.read([(self._marker, 4)])[0].view(np.float32)[0])
        return 0 if trips == _PROBED_TRIPS else trips

    def _is_lost(self) -> bool:
        try:
            self.device.create_buffer(size=16, usage="COPY_DST")
        except wgpu.GPUError as error:
            return not isinstance(error, wgpu.GPUOutOfMemoryError)
        return False

    def _allocate(self, nbytes: int) -> _BufferHandle:
        try:
            return _BufferHandle(self.device.create_buffer(size=nbytes, usage="STORAGE|COPY_SRC|COPY_DST"))
        except wgpu.GPUOutOfMemoryError:
            raise OutOfMemory from None

    def _free(self, handle: _BufferHandle) -> None:
        """wgpu frees the buffer when no bind group or command holds it."""
        for key in list(handle.bind_groups):
            del self._bind_groups[key]
            for other in key[2:]:
                other.bind_groups.discard(key)

    def _build(self, shaders: Sequence[Shader]) -> list[_Pipeline]:
        programs = []
        for shader in shaders:
            if (writes := tuple(shader.writes)) not in self._layouts:
                kinds = [{"type": "storage" if flag else "read-only-storage"} for flag in writes]
                buffers = enumerate([{"type": "uniform", "has_dynamic_offset": True}, *kinds])
                entries = [{"binding": number, "visibility": "COMPUTE", "buffer": x} for number, x in buffers]
                self._layouts[writes] = self.device.create_bind_group_layout(entries=entries)
            pipeline = self.device.create_compute_pipeline(
                layout=self.device.create_pipeline_layout(bind_group_layouts=[self._layouts[writes]]),
                compute={"module": self.device.create_shader_module(code=shader.code), "entry_point": "main"},
            )
            programs.append(_Pipeline(pipeline, self._layouts[writes], rounded(4 * shader.argument_count)))
        return programs
