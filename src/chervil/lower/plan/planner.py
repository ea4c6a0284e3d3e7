"""Turns a prepared graph into kernels and the plan that launches them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from chervil.ir import control, dims, ops, plan
from chervil.ir.dims import Call, Dim, Symbol
from chervil.ir.dtypes import Array
from chervil.ir.graph import Check, Graph, Node, TensorType, Value, origin_of
from chervil.ir.host import Host
from chervil.ir.kernel import Kernel
from chervil.ir.launch import RunKernel
from chervil.ir.plan import ODD_TRIP, ROUND, THREADS, Buffer, Plan, Port, Step
from chervil.ir.target import Target
from chervil.lower.codegen.elements import Scratch
from chervil.lower.fusion import Fusion, fuse
from chervil.lower.plan.memory import Buffers
from chervil.lower.plan.scheduler import Scheduler, with_sizes
from chervil.lower.prepare import Define
from chervil.lower.schedules.context import KernelCall
from chervil.lower.schedules.kinds import schedules_for
from chervil.lower.select.bands import ForBands
from chervil.lower.select.cpu_fallback import OnCpu
from chervil.lower.select.draws import DrawKey
from chervil.lower.size_estimates import capacity

_MAX_UNROLLED_ROUNDS = 512  # launches outside a loop are queued as one batch


class Planner:
    """What the regions of one graph share."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        on_kernel: Callable[[Kernel], None],
        outer: Planner | None = None,
        separate_buffers: bool = False,
    ) -> None:
        self.graph, self.target, self.separate_buffers = graph, target, separate_buffers
        self.schedules, self.scheduler = schedules_for(target), Scheduler(target, on_kernel)
        self.buffers = Buffers(keeps_sizes=not self.schedules.has_one_arena, reuses=not separate_buffers)
        self.kernels: dict[str, Kernel] = outer.kernels if outer else {}
        self.group_numbers: Iterator[int] = outer.group_numbers if outer else itertools.count(1)
        self.setup: dict[Check, None] = {}
        self.given = set(dims.symbols_of(THREADS, *(size for value in graph.inputs for size in value.shape)))
        self.defined: dict[Node, plan.Assign] = {}  # in the setup
        for node in itertools.takewhile(lambda node: not node.speculates, graph.effects):
            if isinstance(node.op, Define) and self.is_given(node.op.size):
                self.defined[node] = plan.Assign((node.op.symbol,), (node.op.size,))
                self.given.add(node.op.symbol)
        self.constants: list[Array] = outer.constants if outer else []
        self._constant_buffers: dict[Node, int] = {}
        self._symbols = 0
        self.fusions: dict[Graph, Fusion] = {}

    def run(self) -> Plan:
        graph = self.graph
        self._fuse(graph)
        self.calls = self.scheduler.schedule(self.fusions)
        inputs = [self.buffers.fixed(Buffer("input", position)) for position in range(len(graph.inputs))]
        speculates = any(node.speculates for node in graph.effects)
        outputs = {
            value: self.buffers.fixed(Buffer("output", position))
            for position, value in enumerate(graph.outputs)
            if self.is_given(*value.shape) and not speculates
        }
        region = _Region(self, graph, inputs, outputs)
        buffers, offsets, arena_bytes = self.buffers.finish()
        names = graph.output_names or [f"output{position}" for position in range(len(graph.outputs))]
        return Plan(
            tuple(Port(x.op.name, x.type, n) for x, n in zip(graph.inputs, inputs) if isinstance(x.op, ops.Input)),
            tuple(Port(name, x.type, region.places[x]) for name, x in zip(names, graph.outputs)),
            buffers,
            tuple(self.constants),
            (*self.defined.values(), *self.setup, *offsets),
            arena_bytes,
            tuple(region.steps),
        )

    def _fuse(self, graph: Graph) -> None:
        # A kernel also binds its result, and may need scratch and the fault buffer.
        limit = self.schedules.max_buffers
        self.fusions[graph] = fuse(graph, None if limit is None else limit - 3)
        for node in graph.effects:
            for region in () if isinstance(node.op, OnCpu) else node.op.regions:
                self._fuse(region)

    def is_given(self, *sizes: Dim) -> bool:
        """Whether the inputs' sizes decide these."""
        return dims.symbols_of(*sizes) <= self.given

    def constant(self, node: Node) -> int:
        assert isinstance(node.op, ops.Constant)
        if node not in self._constant_buffers:
            self._constant_buffers[node] = self.buffers.fixed(Buffer("constant", len(self.constants)))
            self.constants.append(node.op.array)
        return self._constant_buffers[node]

    def symbol(self) -> Symbol:
        self._symbols += 1
        return Symbol(f"$$step{self._symbols}", low=None)


class _Region:
    """The steps of one graph. Its outputs' buffers stay taken; all its other buffers are given back."""

    def __init__(
        self, planner: Planner, graph: Graph, inputs: Sequence[int], outputs: dict[Value, int], trips: Dim = 0
    ) -> None:
        self._trips = trips
        self.steps: list[Step] = []
        self.places = dict(zip(graph.inputs, inputs)) | outputs
        self._planner, self._buffers = planner, planner.buffers
        self._is_top = graph is planner.graph
        self._checked: set[Check] = set()
        self._fusion = planner.fusions[graph]
        work = {root.node: planner.calls[graph][root] for root in self._fusion.groups}
        last_reader: dict[Value, Node] = {}
        for node in graph.nodes:
            if node in work or node.op.is_effect:
                touched = work[node].touched if node in work else node.inputs
                last_reader.update((self._owner(value), node) for value in (*touched, *node.outputs))
        dying: dict[Node, list[Value]] = {}
        for value in last_reader.keys() - {*graph.inputs, *graph.outputs}:
            dying.setdefault(last_reader[value], []).append(value)

        for node in graph.nodes:
            if node.op.is_effect and node.speculates:  # what follows may never run, like a region
                self._is_top = False
            self._check(node.checks)
            if node.op.is_effect:
                self._effect(node)
            elif node in work:
                if isinstance(node.op, ops.Append):
                    self.places[node.output] = self.places[ops.under_views(node.inputs[0])[0]]
                elif node.output not in self.places:
                    self.places[node.output] = self._take(node.output.type.nbytes)
                self._launch(work[node].calls, work[node].values)
            for place in sorted(self.places[value] for value in dying.get(node, ()) if value in self.places):
                self._buffers.give_back(place)

    def _owner(self, value: Value) -> Value:
        while value in self._fusion.aliases:
            value = self._fusion.aliases[value]
        return value

    def _place(self, value: Value) -> int:
        value = self._owner(value)
        return self._planner.constant(value.node) if isinstance(value.op, ops.Constant) else self.places[value]

    def _fits_arena(self, size: Dim) -> bool:
        # A region may never run, and then its sizes need not make sense.
        return self._planner.is_given(size) if self._is_top else dims.symbols_of(size) <= {THREADS}

    def _take(self, size: Dim) -> int:
        if self._fits_arena(size) and not self._planner.separate_buffers:
            return self._buffers.take(capacity(size), in_arena=True)
        place = self._buffers.take(size, in_arena=False)
        self.steps.append(plan.Allocate(place, size))
        return place

    def _check(self, checks: Sequence[Check]) -> None:
        for check in checks:
            if self._is_top and not check.error and self._planner.is_given(check.left, check.right):
                self._planner.setup.setdefault(check)
            elif check not in self._checked:
                self._checked.add(check)
                self.steps.append(check)

    def _launch(self, calls: Sequence[KernelCall], values: Sequence[Value]) -> None:
        scratch: dict[Scratch, int] = {}
        group = next(self._planner.group_numbers)
        for number, call in enumerate(calls, 1):
            self._launch_one(call, values, scratch, group)
            for key in [key for key in scratch if not any(key in later.buffers for later in calls[number:])]:
                self._buffers.give_back(scratch.pop(key))

    def _launch_one(self, call: KernelCall, values: Sequence[Value], scratch: dict[Scratch, int], group: int) -> None:
        self._planner.kernels.setdefault(call.kernel.name, call.kernel)
        for key in call.buffers:
            if isinstance(key, Scratch) and key not in scratch:
                scratch[key] = self._take(key.size * key.dtype.itemsize)
        launch = replace(
            call.launch,
            buffers=tuple(self._place(values[key]) if isinstance(key, int) else scratch[key] for key in call.buffers),
            origin=origin_of(values[number].node for number in call.computed),
            traffic=dims.total(values[key].type.nbytes for key in call.buffers if isinstance(key, int)),
            faults=tuple(values[number].node.origin for number in call.faults),
            group=group,
            anchor_names=len(values[call.computed[0]].node.origin) if call.has_anchor else 0,
        )
        if ODD_TRIP in dims.symbols_of(*launch.sizes):
            launch = with_sizes(launch, {ODD_TRIP: self._trips % 2})
        if call.rounds == 1 and ROUND not in dims.symbols_of(*launch.sizes):
            self.steps.append(launch)
        elif self._planner.is_given(call.rounds) and (most := dims.bounds(call.rounds)[1]) <= _MAX_UNROLLED_ROUNDS:
            for number in range(int(most)):
                own = with_sizes(launch, {ROUND: number})
                self.steps.append(replace(own, tasks=own.tasks * _exceeds(call.rounds, number)))
        else:
            left = self._planner.symbol()
            again = plan.While(left, (launch, plan.Assign((ROUND, left), (ROUND + 1, left - 1))))
            self.steps += [plan.Assign((ROUND, left), (0, call.rounds)), again]

    # Control flow

    def _effect(self, node: Node) -> None:
        planner, operands = self._planner, [self._place(value) for value in node.inputs]
        match node.op:
            case ops.ReadSize(symbol):
                unchecked = planner.symbol()
                self.steps.append(plan.Read(unchecked, operands[0], 8))
                self._check([replace(check, origin=node.origin) for check in ops.bounds_checks(unchecked, symbol)])
                self.steps.append(plan.Assign((symbol,), (unchecked,)))
            case Define(symbol, size):
                checks = (x for x in ops.bounds_checks(size, symbol) if not x.decided())
                self._check([replace(check, origin=node.origin) for check in checks])
                if node not in planner.defined:
                    self.steps.append(plan.Assign((symbol,), (size,)))
            case DrawKey(symbol, seed):
                self.steps.append(plan.Draw(symbol, seed))
            case control.If() as op:
                self._branch(node, op, operands)
            case control.Loop() as op:
                self._loop(node, op, operands)
            case ForBands() as op:
                self._bands(node, op, operands)
            case RunKernel() as op:
                from chervil.lower.schedules import simt  # few models need it

                call = simt.schedule(op, control.types_of(node.inputs), planner.target)
                self._launch([call], [*node.inputs, node.output])
                for result, position in zip(node.outputs, op.written):  # `prepare` made each a copy for this node alone
                    self.places[result] = self.places.pop(node.inputs[position])
            case Host(function, attributes, _, free):
                self.steps.append(plan.CallHost(function, attributes, *self._ports(node, operands), free, node.origin))
            case OnCpu(graph, symbols):
                inner = Planner(
                    graph, planner.schedules.host, planner.scheduler.on_kernel, planner, planner.separate_buffers
                ).run()
                self.steps.append(plan.CallCpu(replace(inner, constants=()), symbols, *self._ports(node, operands)))

    def _ports(self, node: Node, operands: Sequence[int]) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
        inputs = tuple(Port("", value.type, place) for value, place in zip(node.inputs, operands))
        return inputs, tuple(Port("", result, place) for result, place in zip(node.types, self._results(node)))

    def _results(self, node: Node) -> list[int]:
        places = [self._buffers.take(result.nbytes, in_arena=False) for result in node.types]
        self.places.update(zip(node.outputs, places))
        return places

    def _branch(self, node: Node, op: control.If, operands: Sequence[int]) -> None:
        condition, results = self._planner.symbol(), self._results(node)
        branches = []
        for graph in op.regions:
            region = _Region(self._planner, graph, operands[1:], {})
            sources = [(region.places[value], value.type) for value in graph.outputs]
            branches.append((*region.steps, *_handed_over(sources, results, op.results, op.free)))
            region.close(graph)
        self.steps += [plan.Read(condition, operands[0], 1), plan.Branch(condition, *branches)]

    def _loop(self, node: Node, op: control.Loop, operands: Sequence[int]) -> None:
        condition, results, count = self._planner.symbol(), self._results(node), op.carried
        carried, declared = results[:count], node.types[:count]
        region = _Region(self._planner, op.body, [*carried, *operands[1 + count :]], {}, op.trips)
        going, *sources = [(region.places[value], value.type) for value in op.body.outputs]
        body = [*region.steps, plan.Read(condition, going[0], 1)]
        for (source, tensor), stack in zip(sources[count:], results[count:]):
            size = tensor.nbytes
            body += [plan.Allocate(stack, (op.trips + 1) * size), plan.Copy(source, stack, op.trips * size, size)]
        body += [*_handed_over(sources[:count], carried, declared, op.free), plan.Assign((op.trips,), (op.trips + 1,))]
        region.close(op.body)
        initial = list(zip(operands[1:], control.types_of(node.inputs[1:])))[:count]
        self.steps += [*_handed_over(initial, carried, declared, op.free), plan.Assign((op.trips,), (0,))]
        self.steps += [plan.Read(condition, operands[0], 1), plan.While(condition, tuple(body))]

    def _bands(self, node: Node, op: ForBands, operands: Sequence[int]) -> None:
        self.places[node.output] = self._take(op.result.nbytes)
        places, left = [*operands, self.places[node.output]], self._planner.symbol()
        steps: list[Step] = [plan.Assign((symbol,), (size,)) for symbol, size in op.sizes]
        for n, (value, start) in enumerate(zip((*node.inputs, node.output), op.starts)):
            if start is not None:
                view = self._buffers.fixed(Buffer("view"))
                steps.append(plan.Point(view, places[n], start * value.dtype.itemsize))
                places[n] = view
        body = _Region(self._planner, op.body, places[:-1], {op.body.outputs[0]: places[-1]}).steps
        steps += [replace(step, in_bands=True) if isinstance(step, plan.Launch) else step for step in body]
        steps.append(plan.Assign((op.counter, left), (op.counter + 1, left - 1)))
        self.steps += [plan.Assign((op.counter, left), (0, op.count)), plan.While(left, tuple(steps))]

    def close(self, graph: Graph) -> None:
        for value in graph.outputs:
            self._buffers.give_back(self.places[value])


def _exceeds(count: Dim, number: int) -> Dim:
    """Like `dims.less`, without its attempts at a proof, which take long on a sort's count of rounds."""
    return int(count > number) if isinstance(count, int) else Call("min", (1, Call("max", (0, count - number))))


def _handed_over(
    sources: Sequence[tuple[int, TensorType]],
    places: Sequence[int],
    types: Sequence[TensorType],
    free: Sequence[Symbol],
) -> list[Step]:
    """Copy values into a region's results, and give the free symbols of their types the sizes that they have."""
    steps: list[Step] = []
    for (source, tensor), place in zip(sources, places):
        steps += [plan.Allocate(place, tensor.nbytes), plan.Copy(source, place, 0, tensor.nbytes)]
    pairs = control.bindings(types, [tensor for _, tensor in sources])
    bound = {symbol: size for symbol, size in pairs if isinstance(symbol, Symbol) and symbol in free}
    return [*steps, plan.Assign(tuple(bound), tuple(bound.values()))]
