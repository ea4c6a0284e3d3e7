"""Programmatic dependent launch: a kernel starts, and prefetches its weights, while the one before it still runs.

Its inputs are then written during its life, so it may not read them through the read-only cache. That rules out
`__restrict__`, without which the assembler keeps each load behind every earlier store.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from chervil.devices.cuda import ptx
from chervil.ir import kernel
from chervil.ir.kernel import Kernel, Statement

_LINE_BYTES = 128
_MAX_LINES = 1024 // _LINE_BYTES  # that a thread prefetches of one buffer
PREFETCH = f"""__device__ __forceinline__ void prefetch(const void* buffer, unsigned lines, unsigned line, unsigned step) {{
  #pragma unroll 1
  for (int turn = 0; turn < {_MAX_LINES} && line < lines; turn++, line += step)
    {ptx.PREFETCH.format(f"(const char*)buffer + line * {_LINE_BYTES}")}
}}
"""


def prologue(source: Kernel) -> Iterator[str]:
    """The lines before a kernel's first access. L2 is coherent, so a prefetch is safe at any time."""
    size = source.workgroup_size
    for memory, nbytes in zip(source.buffers, source.prefetched_bytes):
        if nbytes:
            yield f"prefetch(m{memory.number}, {-(-nbytes // _LINE_BYTES)}, blockIdx.x * {size} + threadIdx.x, tasks * {size});"
    yield ptx.WAIT_FOR_PREDECESSOR
    yield ptx.LAUNCH_DEPENDENTS


def with_late_stores(source: Kernel) -> Kernel:
    """Moves stores to buffers past the loads that follow them, so that those loads are in flight together."""

    def reordered(statements: Sequence[Statement]) -> Iterator[Statement]:
        stores: list[kernel.Store] = []
        for x in statements:
            if isinstance(x, kernel.Store) and x.access.memory in source.buffers:
                stores.append(x)
                continue
            is_unrelated = isinstance(x, kernel.Load) and all(x.access.memory != y.access.memory for y in stores)
            if not (is_unrelated or isinstance(x, kernel.Compute | kernel.Get | kernel.Set)):
                yield from stores
                stores = []
            yield replace(x, body=tuple(reordered(x.body))) if isinstance(x, kernel.Nest) else x
        yield from stores

    return replace(source, body=tuple(reordered(source.body)))
