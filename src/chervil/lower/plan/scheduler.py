"""Schedules groups into kernels. Equal groups, such as a model's repeated layers, are scheduled once."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from chervil.errors import UnsupportedError
from chervil.frozen import frozen
from chervil.ir import dims, ops
from chervil.ir.dims import Dim, Symbol
from chervil.ir.graph import Graph, Node, Value, describe_origin
from chervil.ir.kernel import Kernel
from chervil.ir.plan import Launch
from chervil.ir.target import Target
from chervil.lower.codegen.elements import Scratch
from chervil.lower.fusion import Fusion, Group
from chervil.lower.plan.counting import work_of
from chervil.lower.plan.families import Member, family_key, generalise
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

    def schedule(self, fusions: Mapping[Graph, Fusion]) -> dict[Graph, dict[Value, GroupCalls]]:
        """The calls of every group, by its region and its root."""
        found: dict[Graph, dict[Value, tuple[list[Value], Hashable]]] = {graph: {} for graph in fusions}
        distinct: dict[Hashable, tuple[Member, set[Value]]] = {}
        for graph, fusion in fusions.items():
            for root, group in fusion.groups.items():
                member, key = _described(group, fusion.in_memory)
                found[graph][root] = member.values, key
                distinct.setdefault(key, (member, fusion.in_memory))
        scheduled: dict[Hashable, tuple[KernelCall, ...]] = {}
        for family in self._families({key: member for key, (member, _) in distinct.items()}):
            if len(family) > 1 and (generic := generalise(list(family.values()))):
                calls = self._calls(generic.group, generic.values, generic.in_memory)
                for key, sizes in zip(family, generic.sizes):
                    scheduled[key] = tuple(_with_sizes(call, sizes) for call in calls)
        for key, (member, in_memory) in distinct.items():
            if key not in scheduled:
                scheduled[key] = self._calls(member.group, member.values, in_memory)
        return {
            graph: {root: GroupCalls(values, scheduled[key]) for root, (values, key) in roots.items()}
            for graph, roots in found.items()
        }

    def _families(self, members: Mapping[Hashable, Member]) -> Iterable[dict[Hashable, Member]]:
        families: dict[Hashable, dict[Hashable, Member]] = {}
        for key, member in members.items():
            if (anchor := member.group.anchor) and (op := self._schedules.shareable(anchor)):
                member.parts[member.values.index(anchor.output)] = op
                families.setdefault(family_key(member), {})[key] = member
        return families.values()

    def _calls(self, group: Group, values: list[Value], in_memory: set[Value]) -> tuple[KernelCall, ...]:
        numbers = {value: number for number, value in enumerate(values)}
        launches = () if 0 in group.root.shape else self._schedules.schedule(group, in_memory)
        return tuple(self._call(group, launch, numbers) for launch in launches)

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
        call = KernelCall(
            kernel=kernel,
            launch=replace(launch, index_ranges=ranges, trip_count=b.trip_count, work=work_of(body, kernel)),
            buffers=tuple(
                numbers[x] if isinstance(x, Value) else x for x in b.buffers if isinstance(x, Scratch | Value)
            ),
            computed=tuple(numbers[node.output] for node in e.nodes),
            faults=tuple(numbers[node.output] for node in e.faults),
            rounds=body.rounds,
            has_anchor=group.anchor is not None,
        )
        b.close()
        return call


def _described(group: Group, in_memory: set[Value]) -> tuple[Member, Hashable]:
    """The key is all that its kernels can depend on."""
    numbers, member = {group.root: 0}, Member(group, [group.root], [])
    key: list[Hashable] = []
    for value in member.values:
        if isinstance(value.op, ops.Constant) and value.op.array.size == 1:
            key.append((value.type, value.op.array.tobytes()))
            member.parts.append(None)
        elif value in in_memory and value != group.root:
            key.append(value.type)
            member.parts.append(value.type)
        else:
            for operand in value.node.inputs:
                if operand not in numbers:
                    numbers[operand] = len(numbers)
                    member.values.append(operand)
            key.append((value.op, *(numbers[operand] for operand in value.node.inputs)))
            member.parts.append(value.op)
    return member, tuple(key)


def with_sizes(launch: Launch, sizes: Mapping[Symbol, Dim]) -> Launch:
    own = partial(dims.substitute, values=sizes)
    launch = replace(launch, sizes=tuple(map(own, launch.sizes)), tasks=own(launch.tasks), flops=own(launch.flops))
    return replace(launch, index_ranges=tuple(map(own, launch.index_ranges)), trip_count=own(launch.trip_count))


def _with_sizes(call: KernelCall, sizes: Mapping[Symbol, Dim]) -> KernelCall:
    launch, own = with_sizes(call.launch, sizes), partial(dims.substitute, values=sizes)
    buffers = tuple(replace(x, size=own(x.size)) if isinstance(x, Scratch) else x for x in call.buffers)
    return replace(
        call, launch=replace(launch, work=launch.work.with_sizes(own)), buffers=buffers, rounds=own(call.rounds)
    )


def _shows_windows(node: Node) -> bool:
    while isinstance(node.op, ops.Reshape | ops.Transpose):
        node = node.inputs[0].node
    return isinstance(node.op, Windows)
