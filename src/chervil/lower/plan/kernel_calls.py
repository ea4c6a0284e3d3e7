"""Schedules groups into kernels. Groups of the same form, such as a model's repeated layers, are scheduled once."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from chervil.errors import UnsupportedError
from chervil.ir import ops
from chervil.ir.dims import Dim, Shape
from chervil.ir.graph import Node, Value, describe_origin
from chervil.ir.kernel import Kernel
from chervil.ir.target import CpuTarget, GpuTarget, Target
from chervil.lower.codegen.elements import Scratch
from chervil.lower.fusion import Group
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.cpu import dispatch as cpu
from chervil.lower.schedules.gpu import dispatch as gpu
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.select.views import VIEWS, Stored, Windows


@dataclass(frozen=True)
class KernelCall:
    """A launch whose buffers have no places yet. Numbers refer to the `values` of the group's form."""

    kernel: Kernel
    label: str
    buffers: tuple[int | Scratch, ...]
    sizes: Shape
    tasks: Dim
    flops: Dim
    computed: tuple[int, ...]
    faults: tuple[int, ...]
    rounds: Dim
    index_ranges: Shape
    trip_count: Dim
    fault_messages: tuple[str, ...] = ()  # of a hand-written kernel, whose faults are all its node's


@dataclass(frozen=True)
class Calls:
    values: list[Value]
    calls: tuple[KernelCall, ...]

    @property
    def touched(self) -> list[Value]:
        return [self.values[key] for call in self.calls for key in call.buffers if isinstance(key, int)]


class Scheduler:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._scheduled: dict[Hashable, tuple[KernelCall, ...]] = {}

    def calls(self, group: Group, in_memory: set[Value]) -> Calls:
        numbers, form = _form(group, in_memory)
        if form not in self._scheduled:
            launches = () if 0 in group.root.shape else self._schedule(group, in_memory)
            self._scheduled[form] = tuple(_call(launch, numbers) for launch in launches)
        return Calls(list(numbers), self._scheduled[form])

    def _schedule(self, group: Group, in_memory: set[Value]) -> Iterable[Scheduled]:
        if isinstance(target := self._target, CpuTarget):
            return cpu.schedule(group, in_memory, target)
        assert isinstance(target, GpuTarget)
        launches = list((gpu.schedule if target.kind == "gpu" else gpu.schedule_fragment)(group, in_memory, target))
        for e in (launch.elements for launch in launches):
            if (count := len(e.builder.buffers) + bool(e.faults)) > target.max_buffers:
                problem = f"needs {count} buffers in one kernel, and {target.description} binds {target.max_buffers}"
                raise UnsupportedError(f"{describe_origin(group.root.node.origin)} {problem}")
        return launches


def _form(group: Group, in_memory: set[Value]) -> tuple[dict[Value, int], Hashable]:
    """The group's values, numbered, and all that its kernels can depend on."""
    numbers, order = {group.root: 0}, [group.root]
    form: list[Hashable] = []
    for value in order:
        if isinstance(value.op, ops.Constant) and value.op.array.size == 1:
            form.append((value.type, value.op.array.tobytes()))
        elif value in in_memory and value != group.root:
            form.append(value.type)
        else:
            for operand in value.node.inputs:
                if operand not in numbers:
                    numbers[operand] = len(order)
                    order.append(operand)
            form.append((value.op, *(numbers[operand] for operand in value.node.inputs)))
    return numbers, tuple(form)


def _call(launch: Scheduled, numbers: dict[Value, int]) -> KernelCall:
    e, b = launch.elements, launch.elements.builder
    nodes: list[Node] = [node for node in e.nodes if not isinstance(node.op, Stored)]
    labels = [node.op.label for node in [x for x in nodes if not isinstance(x.op, VIEWS)] or nodes] or ["copy"]
    index_ranges: Shape = ()
    if isinstance(b, GpuBuilder):  # windows are never counted through, and buffers have their own limit
        index_ranges = tuple(dict.fromkeys(x.output.type.size for x in nodes if not _shows_windows(x)))
    return KernelCall(
        b.finish(labels[0]),
        " ".join(labels),
        tuple(
            key if isinstance(key, Scratch) else numbers[key] for key in b.buffers if isinstance(key, Scratch | Value)
        ),
        tuple(b.sizes),
        launch.tasks,
        launch.flops,
        tuple(numbers[node.output] for node in e.nodes),
        tuple(numbers[node.output] for node in e.faults),
        launch.rounds,
        index_ranges,
        b.trip_count if isinstance(b, GpuBuilder) else 0,
    )


def _shows_windows(node: Node) -> bool:
    while isinstance(node.op, ops.Reshape | ops.Transpose):
        node = node.inputs[0].node
    return isinstance(node.op, Windows)
