"""A GPU as a target."""

from dataclasses import replace
from typing import Any, Self

from chervil.frozen import frozen
from chervil.ir.target.base import Numerics, Target
from chervil.ir.target.cpu import CpuTarget
from chervil.ir.target.matrix import MatrixInstruction, TensorCores


@frozen
class Tuning:
    """The choices of the GPU schedules. They change speed and the order of sums, and nothing else."""

    lanes: int  # of one thread's vectors
    tile_m: int = 1  # a matmul's register tile is tile_m rows by tile_n vectors
    tile_n: int = 1
    threads_m: int = 1  # a matmul's workgroup is threads_m x threads_n threads
    threads_n: int = 1
    block_k: int = 0  # the K of a matmul's shared tiles; 0 reads the operands straight from global memory
    threads_per_row: int = 1  # at most, in a reduction through shared memory
    workgroup_size: int = 1  # of other kernels
    pixels_per_thread: int = 1  # in a depthwise convolution
    min_workgroups: int = 0  # that keep the device occupied; a matmul with fewer uses split-K
    unfuses_attention: bool = False  # whether attention with small scores runs as two matmuls and a softmax
    widens_a: bool = False  # whether a matmul's 16-bit A is stored as float32, since converting scalars is slow

    @property
    def block_m(self) -> int:
        return self.threads_m * self.tile_m

    @property
    def block_n(self) -> int:
        return self.threads_n * self.tile_n * self.lanes

    def clamped(self, max_workgroup_size: int) -> Self:
        """With workgroups that a device allows."""
        limit = 1 << (max_workgroup_size.bit_length() - 1)
        n, per_row, size = (min(x, limit) for x in (self.threads_n, self.threads_per_row, self.workgroup_size))
        m = min(self.threads_m, limit // n)
        return replace(self, threads_m=m, threads_n=n, threads_per_row=per_row, workgroup_size=size)


# 128-bit loads, and 64 x 64 x 16 blocks in shared memory: the usual shapes.
DISCRETE_GPU_TUNING = Tuning(
    lanes=4, tile_m=8, tile_n=1, threads_m=8, threads_n=16, block_k=16,
    threads_per_row=128, workgroup_size=128, pixels_per_thread=4, min_workgroups=128, unfuses_attention=True,
)  # fmt: skip


@frozen(kw_only=True)
class GpuTarget(Target):
    kind = "gpu"
    narrows_activations: bool = True
    unpacks_float16: bool = True
    tuning: Tuning
    host: CpuTarget  # runs the CPU fallbacks
    max_buffers: int  # that one kernel may bind
    max_workgroup_size: int
    shared_bytes: int
    max_buffer_bytes: int
    max_weight_bytes: int  # larger ones are split
    has_float64: bool = False
    has_math_library: bool = False  # whether the language's own functions, such as sin, are accurate enough
    max_trip_count: int = 0  # if not 0, the driver ends a thread's loops after so many iterations in all
    subgroup_size: int = 0  # if not 0, so many threads with consecutive numbers can shuffle
    dot_instructions: tuple[MatrixInstruction, ...] = ()  # of four bytes by four, fastest first
    tensor_cores: TensorCores | None = None

    @property
    def tensor_core_types(self) -> tuple[str, ...]:
        return tuple(str(x.a_type) for x in self.tensor_cores.instructions) if self.tensor_cores else ()

    def with_numerics(self, numerics: Numerics) -> Self:
        return replace(self, numerics=numerics, host=self.host.with_numerics(numerics))

    def can_run(self, saved: dict[str, Any]) -> bool:
        free = {"tuning": None, "host": None}
        return saved | free == self.to_json() | free and self.host.can_run({"kind": "cpu", **saved["host"]})


@frozen(kw_only=True)
class FragmentShaderTarget(GpuTarget):
    """A GPU behind fragment shaders. A thread writes only its own texel, and shares nothing with the others."""

    kind = "fragment"
