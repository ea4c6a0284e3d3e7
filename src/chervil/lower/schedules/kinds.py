"""All that lowering needs to know about each kind of target. The shared stages read only a `Schedules`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from chervil.frozen import frozen
from chervil.ir import ops
from chervil.ir.dtypes import FLOAT32, FLOAT64
from chervil.ir.graph import Graph, Node, Op, Value
from chervil.ir.host import Host
from chervil.ir.launch import RunKernel
from chervil.ir.target import CpuTarget, Target
from chervil.lower.fusion import Group
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.cpu import dispatch as cpu
from chervil.lower.select.host_steps import HostKernels
from chervil.lower.select.suppression import suppress, suppress_by_keys

if TYPE_CHECKING:
    from chervil.ir.target.gpu import GpuTarget


@frozen(kw_only=True)
class Schedules:
    select: Callable[[Node, Sequence[Value]], Value | None]  # see `Selector`
    schedule: Callable[[Group, set[Value]], Iterable[Scheduled]]  # for a group, and the values that are in memory
    # An anchor's operator with all that its sizes decide, if anchors that differ only in sizes may share a kernel.
    shareable: Callable[[Node], Op | None] = lambda node: None
    with_kernels: Callable[[Graph], Graph] = lambda graph: graph  # whole-graph rewrites; host calls get kernels
    unsupported: Callable[[Node], str | None] = lambda node: None  # why a node must fall back to `host`
    host: Target
    max_buffers: int | None = None  # that one kernel may bind
    has_32_bit_indices: bool = False  # then a launch lists its index ranges, for the executable to check
    has_one_arena: bool = True  # else each of the arena's buffers is allocated apart


def _cpu(target: CpuTarget) -> Schedules:
    select, schedule = partial(cpu.SELECTOR, target=target), partial(cpu.schedule, target=target)
    lanes, shareable = target.lanes(FLOAT32), partial(cpu.shareable, target=target)
    draws_seeded = not target.has_host_functions
    kernels = HostKernels(suppress_by_keys, signal_lanes=lanes, has_determinants=True, draws_seeded=draws_seeded)
    rewrite = partial(cpu.rewrite_graph, kernels=kernels, target=target)
    return Schedules(select=select, schedule=schedule, shareable=shareable, with_kernels=rewrite, host=target)


def _gpu(target: GpuTarget) -> Schedules:
    from chervil.lower.schedules.gpu import dispatch as gpu

    is_software = target.tuning.threads_per_row == 1  # for which a wait costs less than idle threads
    return Schedules(
        select=partial(gpu.SELECTOR, target=target),
        schedule=partial(gpu.schedule, target=target),
        shareable=gpu.shareable,
        with_kernels=HostKernels(partial(suppress, counts_first=is_software), target.has_float64),
        unsupported=partial(_unsupported_on_gpu, target=target),
        host=target.host,
        max_buffers=target.max_buffers,
        has_32_bit_indices=True,
        has_one_arena=False,
    )


def _unsupported_on_gpu(node: Node, target: GpuTarget) -> str | None:
    if isinstance(node.op, Host):
        return f"no kernel does {node.op.function!r}"
    if isinstance(node.op, RunKernel):
        from chervil.lower.schedules.simt.needs import Needs

        return Needs(node.op).obstacle(target)
    # Fusion can cut any other kernel down. This one also binds its result and the fault buffer.
    if isinstance(node.op, ops.Gather | ops.Scatter) and _stored_operands(node) + 2 > target.max_buffers:
        return f"the device binds only {target.max_buffers} buffers"
    moves = isinstance(node.op, (*ops.MOVES, *ops.GENERATORS, ops.Input, ops.Append, ops.Bitcast))
    if target.has_float64 or moves or node.op == ops.Elementwise("where") or node.op.is_effect:
        return None
    return "the device has no float64" if any(x.dtype == FLOAT64 for x in (*node.inputs, node.output)) else None


def _stored_operands(node: Node) -> int:
    sources = {ops.under_views(x)[0] for x in node.inputs}
    return sum(
        not isinstance(x.op, ops.Iota) and not (isinstance(x.op, ops.Constant) and x.type.size == 1) for x in sources
    )


def _fragment(target: GpuTarget) -> Schedules:
    from chervil.lower.schedules.gpu import dispatch as gpu

    select, schedule = partial(gpu.FRAGMENT_SELECTOR, target=target), partial(gpu.schedule_fragment, target=target)
    own = replace(_gpu(target), select=select, schedule=schedule)
    return replace(own, shareable=lambda node: None, with_kernels=lambda graph: graph)


KINDS: dict[str, Callable[[Any], Schedules]] = {"cpu": _cpu, "gpu": _gpu, "fragment": _fragment}


def schedules_for(target: Target) -> Schedules:
    return KINDS[target.kind](target)
