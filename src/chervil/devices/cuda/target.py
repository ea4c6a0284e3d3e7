"""What generated code may use on each generation of NVIDIA's GPUs."""

import re
from dataclasses import replace

from chervil.devices.cpu.host import host_target
from chervil.devices.gpu.driver import MAX_BUFFER_BYTES
from chervil.ir import dtypes
from chervil.ir.target.gpu import DISCRETE_GPU_TUNING, GpuTarget
from chervil.ir.target.matrix import DOT_INT8, DOT_UINT8, Layout, MatrixInstruction, TensorCores

MAX_STATIC_SHARED_BYTES = 48 << 10  # a kernel with more gets all of its shared memory from the launch
# The smallest Turing chips have no tensor cores, and no attribute tells so.
_EMULATES_TENSOR_CORES = re.compile(r"GTX 16|\bMX\d|\bT\d{3,4}\b")
_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32", "int8": "s8", "uint8": "u8"}


def _mma(m: int, k: int, a_type: str) -> MatrixInstruction:
    """`mma.sync` with N = 8, whose fragments the PTX ISA draws under "Warp Level Matrix Multiply-Accumulate".

    A register of each of four neighbouring threads makes 16 bytes along K, and the eight such groups take a row each.
    """
    per_word, is_float = 4 // dtypes.from_name(a_type).itemsize, "float" in a_type
    groups, lower_half = ((1, 0), (2, 0), (4, 0)), ((8, 0),) * (m == 16)
    threads, in_word = ((0, per_word), (0, 2 * per_word), *groups), tuple((0, n) for n in (1, 2) if n < per_word)
    later = ((0, 4 * per_word),) * (k == 8 * per_word)
    a_layout = Layout(threads, in_word + lower_half + later)
    b_layout = Layout(*(tuple(step[::-1] for step in steps) for steps in (threads, in_word + later)))
    sum_layout = Layout(((0, 2), (0, 4), *groups), ((0, 1), *lower_half))
    b_type, sum_type, sums = (a_type, "float32", "f32") if is_float else ("int8", "int32", "s32")
    opcode = f"mma.sync.aligned.m{m}n8k{k}.row.col.{sums}.{_PTX_TYPES[a_type]}.{_PTX_TYPES[b_type]}.{sums}"
    return MatrixInstruction(opcode, k, a_type, b_type, sum_type, m, 8, a_layout, b_layout, sum_layout)


_TURING = (_mma(16, 8, "float16"), _mma(8, 16, "int8"), _mma(8, 16, "uint8"))
_AMPERE = (
    *(_mma(16, 16, "float16"), _mma(16, 16, "bfloat16"), _mma(16, 8, "float32")),
    *(_mma(16, 32, "int8"), _mma(16, 32, "uint8")),
)
_THREE_TF32 = (replace(_mma(16, 8, "float32"), products=3),)
_FAST_TF32 = (80, 90, 100, 103)  # on the others, TF32's peak is at most twice float32's


def target_for(description: str, capability: int, multiprocessors: int, shared_bytes: int) -> GpuTarget:
    """`shared_bytes` is the most that a workgroup can ask for."""
    instructions = (_AMPERE if capability >= 80 else _TURING) + _THREE_TF32 * (capability in _FAST_TF32)
    cores = TensorCores(instructions, shared_bytes, multiprocessors, has_async_copies=capability >= 80)
    return GpuTarget(
        device="cuda",
        description=description,
        tuning=DISCRETE_GPU_TUNING,
        host=host_target(),
        max_buffers=32,
        max_workgroup_size=1024,
        shared_bytes=1 << 15,
        max_buffer_bytes=MAX_BUFFER_BYTES,
        max_weight_bytes=MAX_BUFFER_BYTES // 2,
        has_float64=True,
        has_math_library=True,
        has_float_atomics=True,
        packs_float16=True,
        subgroup_size=32,
        dot_instructions=(DOT_UINT8, DOT_INT8),
        tensor_cores=None if capability == 75 and _EMULATES_TENSOR_CORES.search(description) else cores,
    )
