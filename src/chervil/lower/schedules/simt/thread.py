"""Writes what one thread does between two barriers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from chervil.ir import dtypes, kernel, simt
from chervil.ir.dims import Dim
from chervil.ir.dtypes import BOOL, INT32, DType
from chervil.ir.graph import TensorType
from chervil.ir.kernel import Opcode
from chervil.ir.simt import UINT32, Choose, Compute, Fail, Local, Number, Operand, Statement, Touch, While
from chervil.ir.strides import unflatten
from chervil.ir.target import Target
from chervil.lower.codegen import functions, narrow_types
from chervil.lower.codegen.builder import Builder, Reg, Var
from chervil.lower.schedules.simt.memory import AccessWriter, FaultRecorder, Location, reinterpreted
from chervil.lower.schedules.simt.needs import Allocation, Needs, is_move, unsigned
from chervil.lower.schedules.simt.phases import RANK

# More loop steps than this are taken for an infinite loop. A step with a barrier counts once for each thread.
MAX_STEPS = 1 << 28
_STEPS_PER_POLL = 1 << 10  # of whether another thread has failed the run


class ThreadWriter(ABC):
    def __init__(self, needs: Needs, operands: Sequence[TensorType], b: Builder, target: Target) -> None:
        self.needs, self.b, self._target = needs, b, target
        self.faults = FaultRecorder(b)
        self.nbytes = [x.nbytes for x in operands]
        self.rank: Dim = 0
        self._accesses = AccessWriter(b, self.faults, target.has_float_atomics)
        self.steps = b.variable(b.constant(0, INT32))
        self.registers: dict[Local, Reg] = {}
        self._block = b.task(*needs.op.grid[::-1])[::-1]
        self._arguments = dict(zip((x.variable for x in needs.op.program.parameters), needs.op.arguments))
        self.variables: dict[Local, Var] = {
            x: b.variable(b.constant(0, narrow_types.stored_type(x.dtype))) for x in _mutable(needs)
        }

    @abstractmethod
    def locate(self, allocation: Allocation) -> Location:
        """Where a shared or private array is."""

    def _location(self, x: Allocation) -> Location:
        if x.operand is None:
            return self.locate(x)
        return Location(self.b.buffer(x.operand, x.unit), 0, self.nbytes[x.operand], True)

    def finish(self) -> None:
        self.faults.report()

    def get(self, x: Operand) -> Reg:
        if isinstance(x, Number):
            held = narrow_types.stored_type(x.dtype)
            bits = x if held == x.dtype else simt.fold("bitcast", [x], held)
            assert bits is not None
            return self.b.constant(bits.value, held)
        if x in self.variables:
            return self.variables[x].get()
        return self.registers[x] if x in self.registers else self._predefined(x)

    def _predefined(self, x: Local) -> Reg:
        b, op = self.b, self.needs.op
        if x in self._arguments:
            space = next(each.space for each in op.program.parameters if each.variable == x)
            if space is not None:
                return b.int64(self.nbytes[op.operand_of[space]])
            bits = b.int64(self._arguments[x]).cast(unsigned(x.dtype.itemsize))
            return reinterpreted(bits, narrow_types.stored_type(x.dtype))
        if x != RANK and not 0 <= x.number < simt.FIRST_FREE:  # nothing sets it
            return b.constant(0, narrow_types.stored_type(x.dtype))
        size = [*unflatten(self.rank, op.block[::-1])[::-1], *self._block, *op.block, *op.grid, self.rank][x.number]
        return b.constant(size, UINT32) if isinstance(size, int) else b.index(size).cast(UINT32)

    def _set(self, x: Local, value: Reg) -> None:
        if x in self.variables:
            self.variables[x].set(value)
        else:
            self.registers[x] = value

    def write(self, statements: Sequence[Statement]) -> None:
        for x in statements:
            match x:
                case Compute(result):
                    self._set(result, self._compute(x, [self.get(operand) for operand in x.operands]))
                case Touch(result, _, operands, space):
                    allocation, (offset, *values) = self.needs.allocations[space], map(self.get, operands)
                    spaces = self.needs.op.program.spaces
                    name = spaces[space].name if space < len(spaces) else None
                    found = self._accesses.emit(x, name, self._location(allocation), offset, values)
                    if result and found:
                        self._set(result, found)
                case Fail(message):
                    self.faults.record(self.faults.site(message))
                case Choose(condition, then, otherwise):
                    test = self.get(condition)
                    for holds, body in ((test, then), (~test, otherwise)):
                        if body:
                            with self.b.when(holds):
                                self.write(body)
                case While():
                    self.b.repeat(partial(self._step, x))

    def _step(self, loop: While) -> Reg:
        self.write(loop.head)
        continues = self.get(loop.condition) & self.faults.are_none()
        with self.b.when(continues):
            self.write(loop.body)
            self.count_steps(self.steps, 1, loop.place)
        return continues

    def count_steps(self, steps: Var, cost: int, place: str) -> None:
        b = self.b
        steps.set(taken := steps.get() + cost)
        with b.when((taken & (_STEPS_PER_POLL - 1)) < cost):
            b.emit(kernel.HasFault((has_fault := b.fresh(BOOL)).register))
            with b.when(taken >= MAX_STEPS):
                problem = f"{place}: the loop has not ended after {MAX_STEPS // cost:,} steps"
                self.faults.report(self.faults.site(problem))
            with b.when(has_fault | (taken >= MAX_STEPS)):
                self.faults.stop_quietly()

    def _compute(self, x: Compute, operands: Sequence[Reg]) -> Reg:
        dtype, function, first, last = x.result.dtype, x.function, operands[0], operands[-1]
        if is_move(x):
            return first
        if function == "bitcast":
            return reinterpreted(first, narrow_types.stored_type(dtype))
        if function == "cast":
            first = narrow_types.widen(first, x.operands[0].dtype, self._target)
            wide = dtypes.compute_type(dtype)
            cast = self._folded(function, [first], wide) or functions.cast(first, wide)
            return narrow_types.narrow(cast, dtype, self._target)
        if folded := self._folded(function, operands, dtype):
            return folded
        if dtypes.is_integer(dtype) and (number := int(last.register.literal or 0)) > 0:
            is_power_of_two = number & (number - 1) == 0
            if is_power_of_two and (function == "mul" or (function == "div" and dtype.kind == "u")):
                return first.apply(Opcode.SHL if function == "mul" else Opcode.SHR, number.bit_length() - 1)
            if function in ("div", "rem") or (function in ("shl", "shr") and number < 8 * dtype.itemsize):
                return first.apply(Opcode(function), last)
        return functions.elementwise(function, *operands)

    def _folded(self, function: str, operands: Sequence[Reg], dtype: DType) -> Reg | None:
        numbers = [Number(x.register.literal, x.dtype) for x in operands if x.register.literal is not None]
        result = simt.fold(function, numbers, dtype) if len(numbers) == len(operands) else None
        return self.b.constant(result.value, dtype) if result else None


def _mutable(needs: Needs) -> list[Local]:
    """The variables that cannot be registers: they are set twice, or read outside the block that sets them."""
    counts = Counter(x.result for x in needs.statements if isinstance(x, simt.Simple) and x.result)

    def escaping(body: Sequence[Statement], visible: set[Local]) -> Iterator[Local]:
        own = []
        for x in body:
            if isinstance(x, While):
                yield from escaping([*x.head, Choose(x.condition, x.body)], visible)
                continue
            yield from (y for y in simt.reads(x) if isinstance(y, Local) and y in counts and y not in visible)
            for inner in simt.bodies(x):
                yield from escaping(inner, visible)
            if isinstance(x, simt.Simple) and x.result and x.result not in visible:
                own.append(x.result)
                visible.add(x.result)
        visible.difference_update(own)

    found = [x for region in needs.regions for x in escaping(region.statements, set())]
    return list(dict.fromkeys([*(x for x, n in counts.items() if n > 1), *found, *(x.continues for x in needs.loops)]))
