"""Finds OpenCL devices, and queues work on one."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from chervil.devices.cpu.host import host_target
from chervil.devices.gpu.driver import MAX_BUFFER_BYTES, Adapter, Block, Driver, OutOfMemory, Shader
from chervil.devices.gpu.feature_tests import min_subgroup_size
from chervil.devices.opencl import features
from chervil.errors import DeviceError
from chervil.ir.dtypes import Array
from chervil.ir.target.gpu import DISCRETE_GPU_TUNING, GpuTarget, Tuning

if TYPE_CHECKING:
    from chervil.ir.kernel import Kernel

_NO_DRIVER = (
    "no OpenCL 1.2 device was found; install your GPU's OpenCL driver, or for one that runs on the CPU, "
    "PoCL (on Debian and Ubuntu: apt install pocl-opencl-icd)"
)
_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


def adapters() -> list[Adapter]:
    devices: list[Any] = []
    with suppress(cl.Error):  # there is no platform
        for platform in cl.get_platforms():
            with suppress(cl.Error):  # it has no device
                devices += platform.get_devices()
    devices = [x for x in devices if x.available and x.compiler_available and x.endian_little and _version(x) >= (1, 2)]
    if not devices:
        raise DeviceError(_NO_DRIVER)
    devices.sort(key=lambda device: -device.max_compute_units * device.max_clock_frequency)
    return [Adapter(_describe(x), bool(x.type & cl.device_type.CPU), partial(OpenClDriver, x)) for x in devices]


def _version(device: Any) -> tuple[int, ...]:
    """The text is "OpenCL C major.minor", and then the vendor's own."""
    return tuple(map(int, device.opencl_c_version.split()[2].split(".")[:2]))


def _describe(device: Any) -> str:
    platform, version = device.platform.name.strip(), device.driver_version.strip()
    return f"{device.name.strip()}, {platform} {version.removeprefix(f'{platform} ')}"


def _tuning(device: Any) -> Tuning:
    if not device.type & cl.device_type.CPU:
        return DISCRETE_GPU_TUNING
    # A CPU runs a workgroup's threads one after another, so each is a vector program and shares nothing.
    lanes = min(max(device.native_vector_width_float, 4), 16)
    return Tuning(lanes, tile_m=6, tile_n=2 if lanes < 16 else 4, workgroup_size=32, pixels_per_thread=7, widens_a=True)


class OpenClDriver(Driver):
    vector_widths = (1, 4, 8, 16)
    _errors = (cl.Error,)

    def __init__(self, device: Any, name: str) -> None:
        max_workgroup_size = min(device.max_work_group_size, device.max_work_item_sizes[0])
        max_bytes = min(device.max_mem_alloc_size, MAX_BUFFER_BYTES)
        target = GpuTarget(
            device="opencl",
            description=_describe(device),
            tuning=_tuning(device).clamped(max_workgroup_size),
            host=host_target(),
            max_buffers=min(device.max_parameter_size // 32, 32),  # the rest of the parameter space is for sizes
            max_workgroup_size=max_workgroup_size,
            shared_bytes=min(device.local_mem_size, 1 << 15),
            max_buffer_bytes=max_bytes,
            max_weight_bytes=max_bytes // 2,
            has_float64="cl_khr_fp64" in device.extensions.split(),
            has_math_library=True,
            packs_float16=True,
        )
        super().__init__(name, target, device.global_mem_size * 7 // 8)  # the driver and the screen need some
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]
        with self:
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
        # A compiler declares the extensions' functions only for the newer languages.
        self._device, version = device, float(device.version.split()[1])
        self._newer_language = [f"-cl-std=CL{min(int(version), 3)}.0", "-cl-uniform-work-group-size"]
        if version >= 2.1:
            self.target = features.tested_target(self, device.extensions.split(), device.vendor_id)

    def render(self, kernel: Kernel) -> str:
        from chervil.devices.opencl.render import render

        return render(kernel, self.target.has_float64)

    def write(self, block: Block, data: Array) -> None:
        if data.size:
            cl.enqueue_copy(self._queue, block.handle, data, is_blocking=True)

    def read(self, parts: Sequence[tuple[Block, int]]) -> list[Array]:
        arrays = [np.empty(nbytes, np.uint8) for _, nbytes in parts]
        self.submissions += 1
        for (block, _), array in zip(parts, arrays):
            if array.size:
                cl.enqueue_copy(self._queue, array, block.handle, is_blocking=True)
        return arrays

    def copy(self, source: Block, destination: Block, offset: int, nbytes: int) -> None:
        cl.enqueue_copy(self._queue, destination.handle, source.handle, byte_count=nbytes, dst_offset=offset)

    def launch(self, program: Any, blocks: Sequence[Block], arguments: Sequence[int]) -> None:
        function, threads = program
        function(self._queue, (arguments[0] * threads,), (threads,), *[block.handle for block in blocks], *arguments)

    def submit(self) -> None:
        self._queue.flush()

    def finish(self) -> None:
        self._queue.finish()

    def _is_lost(self) -> bool:
        try:
            self._queue.finish()
        except (cl.Error, AttributeError):  # there is no queue if opening failed
            return True
        return False

    def _allocate(self, nbytes: int) -> Any:
        try:
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
            # Drivers defer the allocation, and would report its failure from some later call.
            cl.enqueue_migrate_mem_objects(self._queue, [buffer], flags=cl.mem_migration_flags.CONTENT_UNDEFINED)
        except cl.Error as error:
            if error.code in _OUT_OF_MEMORY:
                raise OutOfMemory from None
            raise
        return buffer

    def _free(self, handle: Any) -> None:
        handle.release()

    def _build(self, shaders: Sequence[Shader]) -> list[Any]:
        code = "\n".join(shader.code for shader in shaders)
        language = self._newer_language if features.uses_extensions(code) else ["-cl-std=CL1.2"]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            program = cl.Program(self._context, code).build([*language, *self._options])
        functions = [cl.Kernel(program, shader.name) for shader in shaders]
        for function, shader in zip(functions, shaders):
            function.set_scalar_arg_dtypes([None] * len(shader.writes) + [np.int32] * shader.argument_count)
            if features.shuffles(shader.code):
                self._check_subgroups(function, shader)
        return [(function, shader.workgroup_size) for function, shader in zip(functions, shaders)]

    def _check_subgroups(self, function: Any, shader: Shader) -> None:
        """OpenCL promises no size, but tells each kernel's."""
        query, needed = (
            cl.kernel_sub_group_info.MAX_SUB_GROUP_SIZE_FOR_NDRANGE,
            min_subgroup_size(self._device.vendor_id),
        )
        if (size := function.get_sub_group_info(self._device, query, (shader.workgroup_size,))) % needed:
            problem = f"subgroups of {size} threads, but it needs a multiple of {needed}"
            raise DeviceError(f"{self.target.description} gives the kernel {shader.name} {problem}")
