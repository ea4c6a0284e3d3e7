"""Combines a value across a workgroup's threads, by a tree of a fixed shape, so the same inputs give the same bits."""

from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg
from chervil.lower.schedules.gpu.builder import GpuBuilder

_MAX_FAN_IN = 16  # of a step through shared memory


def all_reduce(b: GpuBuilder, function: str, own: Reg, count: int, stride: int = 1) -> Reg:
    """Gives each of `count` threads that are `stride` apart their reduction, lane by lane. `count` is a power of two.

    The whole workgroup must come here, and only once. Within a subgroup it shuffles, which needs no barrier.
    """
    distance, span = stride, stride * count
    if own.dtype.itemsize == 4 and stride & (stride - 1) == 0:
        while distance < min(span, b.subgroup_size):
            own, distance = functions.elementwise(function, own, b.shuffle(own, distance)), 2 * distance
    lane = b.along if own.lanes > 1 else 0
    while distance < span:
        # Each run of `distance` threads has one value for each position within the stride.
        fan_in, run, position = min(span // distance, _MAX_FAN_IN), b.thread // distance, b.thread % stride
        shared = b.shared(own.dtype, b.workgroup_size // distance * stride * own.lanes)
        with b.when(b.holds((b.thread % distance + 1, stride))):
            b.store(shared, (run * stride + position) * own.lanes + lane, own)
        b.barrier()
        places = (((run // fan_in * fan_in + n) * stride + position) * own.lanes + lane for n in range(fan_in))
        own, distance = loops.tree(function, [b.load(shared, place) for place in places]), distance * fan_in
    return own
