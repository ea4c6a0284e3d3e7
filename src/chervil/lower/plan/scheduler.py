"""Schedules groups into kernels. Equal groups, such as a model's repeated layers, are scheduled once."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from chervil.errors import UnsupportedError
from chervil.frozen import frozen
from chervil.ir import ops
from chervil.ir.graph import Node, Value, describe_origin
from chervil.ir.kernel import Kernel
from chervil.ir.plan import Launch
from chervil.ir.target import Target
from chervil.lower.codegen.elements import Scratch
from chervil.lower.fusion import Group
from chervil.lower.schedules.context import KernelCall, Scheduled
from chervil.lower.schedules.kinds import schedules_for
from chervil.lower.select.views import VIEWS, Stored, Windows


@frozen
class GroupCalls:
    values: list[Value]
    calls: tuple[KernelCall, ...]

    @property
    def touched(self) -> list[Value]:
        return [self.values[key] for call in self.calls for key in call.buffers if isinstance(key, int)]


class Scheduler:
    def __init__(self, target: Target, on_kernel: Callable[[Kernel], None]) -> None:
        self._target, self._schedules, self.on_kernel = target, schedules_for(target), on_kernel
        self._cache: dict[Hashable, tuple[KernelCall, ...]] = {}

    def calls(self, group: Group, in_memory: set[Value]) -> GroupCalls:
        numbers, key = _cache_key(group, in_memory)
        if key not in self._cache:
            launches = [] if 0 in group.root.shape else self._schedules.schedule(group, in_memory)
            self._cache[key] = tuple(self._call(group, launch, numbers) for launch in launches)
        return GroupCalls(list(numbers), self._cache[key])

    def _call(self, group: Group, body: Scheduled, numbers: dict[Value, int]) -> KernelCall:
        e, b, limit = body.elements, body.elements.builder, self._schedules.max_buffers
        if limit is not None and (count := len(b.buffers) + bool(e.faults)) > limit:
            problem = f"needs {count} buffers in one kernel, and {self._target.description} binds {limit}"
            raise UnsupportedError(f"{describe_origin(group.root.node.origin)} {problem}")
        nodes = [node for node in e.nodes if not isinstance(node.op, Stored)]
        labels = [node.op.label for node in [x for x in nodes if not isinstance(x.op, VIEWS)] or nodes] or ["copy"]
        # No index counts through a view of windows, and buffers have their own limit.
        counted = [x for x in nodes if not _shows_windows(x)] if self._schedules.has_32_bit_indices else []
        kernel, ranges = b.finish(labels[0]), tuple(dict.fromkeys(x.output.type.size for x in counted))
        self.on_kernel(kernel)
        launch = Launch(kernel.name, sizes=tuple(b.sizes), tasks=body.tasks, label=" ".join(labels), flops=body.flops)
        return KernelCall(
            kernel=kernel,
            launch=replace(launch, index_ranges=ranges, trip_count=b.trip_count),
            buffers=tuple(
                numbers[x] if isinstance(x, Value) else x for x in b.buffers if isinstance(x, Scratch | Value)
            ),
            computed=tuple(numbers[node.output] for node in e.nodes),
            faults=tuple(numbers[node.output] for node in e.faults),
            rounds=body.rounds,
        )


def _cache_key(group: Group, in_memory: set[Value]) -> tuple[dict[Value, int], Hashable]:
    """The group's values, numbered, and all that its kernels can depend on."""
    numbers, order = {group.root: 0}, [group.root]
    key: list[Hashable] = []
    for value in order:
        if isinstance(value.op, ops.Constant) and value.op.array.size == 1:
            key.append((value.type, value.op.array.tobytes()))
        elif value in in_memory and value != group.root:
            key.append(value.type)
        else:
            for operand in value.node.inputs:
                if operand not in numbers:
                    numbers[operand] = len(order)
                    order.append(operand)
            key.append((value.op, *(numbers[operand] for operand in value.node.inputs)))
    return numbers, tuple(key)


def _shows_windows(node: Node) -> bool:
    while isinstance(node.op, ops.Reshape | ops.Transpose):
        node = node.inputs[0].node
    return isinstance(node.op, Windows)
