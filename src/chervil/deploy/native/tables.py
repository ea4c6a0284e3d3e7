"""What runtime.ll needs to know of one plan, as LLVM IR: the instructions, why each stops, and the ports."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from chervil.deploy.native.status import STOPPED_TEXT, Status
from chervil.devices.cpu import program
from chervil.devices.cpu.program import MachineProgram
from chervil.ir import dims
from chervil.ir.dims import Symbol
from chervil.ir.graph import Check, describe_origin
from chervil.ir.plan import Allocate, Assign, Buffer, Plan, Port

# In a message, these stand for the values of the event's two registers.
_A, _B = "\x01", "\x02"
_DIGITS = len(str(-(2**63)))
_MAX_TEXT_LENGTH = 600
# An event's kind is a status, which ends the run, or one of these.
_CONTINUE, _GROW, _GROW_EMPTY, _DRAW = -1, -2, -3, -4


def text_constant(name: str, text: str | bytes) -> str:
    """With a zero after it."""
    data = (text.encode() if isinstance(text, str) else text) + b"\0"
    escaped = "".join(chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\{x:02x}" for x in data)
    return f'@{name} = private constant [{len(data)} x i8] c"{escaped}"'


class Tables:
    def __init__(self, plan: Plan, offsets: Sequence[int], max_bytes: int) -> None:
        self._own_checks: dict[Check, tuple[Status, str]] = {}
        self._plan = plan = _with_owned_outputs(self._with_checked_inputs(plan, max_bytes))
        self._program = code = MachineProgram(plan, lambda kernel: 0)
        self._registers = code.registers.tolist()
        self._texts: dict[str, str] = {}
        self._arena_capacity = self._register()
        # Each output has a spare block, so that a run can read the outputs of the run before.
        outputs = dict.fromkeys(port.buffer for port in plan.outputs if port.buffer in code.capacities)
        self._spares = {buffer: (self._register(), self._register()) for buffer in outputs}

        links = [(register, f"@{kernel}", 0) for kernel, register in code.kernels.items()]
        links.append((program.CODE, "@code", 0))
        for buffer, register in zip(plan.buffers, code.addresses):
            if buffer.kind == "constant" and isinstance(buffer.place, int):
                links.append((register, "null", offsets[buffer.place]))
        for register, *_ in links:
            self._registers[register] = 0  # an address in this process
        blocks = [program.ARENA, *(code.addresses[x] for x in code.capacities), *(x for x, _ in self._spares.values())]
        lines = [
            *self._instructions(),
            _array("first_registers", "i64", self._registers),
            _array("links", "%Link", [f"{{ i32 {x}, ptr {y}, i64 {z} }}" for x, y, z in [*links, (-1, "null", 0)]]),
            _array("blocks", "i32", [*blocks, -1]),
            *self._take_inputs_source(),
            *self._give_outputs_source(),
        ]
        self.text = "\n".join([*lines, *(text_constant(name, text) for text, name in self._texts.items())])
        self.register_count = len(self._registers)
        self.message_bytes = max(len(text.encode()) for text in self._texts) + 2 * _DIGITS + 1

    def _register(self) -> int:
        self._registers.append(0)
        return len(self._registers) - 1

    def _with_checked_inputs(self, plan: Plan, max_bytes: int) -> Plan:
        """The plan takes any sizes at all, and checks them itself, since the kernels' memory safety depends on that."""
        steps: list[Check | Assign] = []
        ports, first_uses = [], dict[Symbol, str]()

        def expect(check: Check, status: Status, text: str) -> None:
            steps.append(check)
            self._own_checks[check] = status, text

        for number, port in enumerate(plan.inputs):
            given = tuple(Symbol(f"$$input{number}.{axis}", low=None) for axis in range(port.type.rank))
            ports.append(replace(port, type=replace(port.type, shape=(*given, _has_data(number)))))
            name = _printable(f"input {port.name!r}")
            for axis, (size, found) in enumerate(zip(port.type.shape, given)):
                wrong = f"{name} must be {_printable(port.type)}, but its axis {axis} is"
                if isinstance(size, Symbol) and size not in first_uses:
                    first_uses[size] = f" where axis {axis} of {name} is {_B}"
                    low, high = dims.bounds(size)
                    expect(Check(int(low), "at_most", found), Status.ERROR_SHAPE, f"{wrong} {_B}")
                    expect(Check(found, "at_most", int(min(high, max_bytes))), Status.ERROR_SHAPE, f"{wrong} {_A}")
                    steps.append(Assign((size,), (found,)))
                else:
                    other = first_uses[size] if isinstance(size, Symbol) else ""
                    expect(Check(found, "equals", size), Status.ERROR_SHAPE, f"{wrong} {_A}{other}")
            size = port.type.nbytes
            expect(Check(size, "at_most", max_bytes), Status.ERROR_SHAPE, f"{name} cannot have {_A} bytes")
            has_data = Check(dims.minimum(size, 1), "at_most", _has_data(number))
            expect(has_data, Status.ERROR_ARGUMENT, f"the data of {name} is null")
        return replace(plan, inputs=tuple(ports), setup=(*steps, *plan.setup))

    def _instructions(self) -> Iterator[str]:
        """An instruction that only stops has the number of its event as its target."""
        rows = self._program.code.tolist()
        # runtime.ll knows the first three by their numbers.
        events = [
            self._event(_CONTINUE),
            self._event(Status.ERROR_SHAPE, text="the inputs lead to a size that does not fit 64 bits"),
            self._event(Status.ERROR_STOPPED, text=STOPPED_TEXT),
        ]
        for position, event in self._program.events.items():
            if rows[position][0] == program.MachineOp.STOP:
                rows[position][1] = len(events)
                events += self._events(event, is_last=position == len(rows) - 1)
        yield _array("code", "i64", [field for row in rows for field in row])
        yield _array("events", "%Event", events)

    def _events(self, event: program.Event, is_last: bool) -> list[str]:
        code, lacks_memory = self._program, f"the run needs a block of {_A} bytes, and there is not enough memory"
        match event:
            case program.End() if is_last:
                return [self._event(Status.OK)]
            case program.End():  # of the setup
                return [self._event(_GROW_EMPTY, code.arena_bytes, program.ARENA, self._arena_capacity, lacks_memory)]
            case program.BufferGrowth(buffer, size):
                return [self._event(_GROW, size, code.addresses[buffer], code.capacities[buffer], lacks_memory)]
            case program.Drawn(register, seed):
                state = self._register()
                self._registers[state] = state << 32 if seed is None else seed
                return [self._event(_DRAW, register, state, seed is None)]
            case program.CheckFailure(check, left, right):
                status, text = self._own_checks.get(check) or _explained(check)
                return [self._event(status, left, right, text=text)]
            case program.IndexFault(launch):  # one for each site
                texts = (launch.describe_fault(site + 1, _A, _B) for site in range(len(launch.faults)))
                return [self._event(Status.ERROR_INDEX, program.FAULT + 1, program.FAULT + 2, text=x) for x in texts]
        assert isinstance(event, program.Poll)
        return [self._event(_CONTINUE)]

    def _event(self, kind: int, a: int = 0, b: int = 0, c: int = 0, text: str = "") -> str:
        name = self._texts.setdefault(text, f"text.{len(self._texts)}")
        return f"{{ i32 {kind:d}, i32 {a}, i32 {b}, i32 {c:d}, ptr @{name} }}"

    def _take_inputs_source(self) -> Iterator[str]:
        code, ports = self._program, self._plan.inputs
        yield f"%Inputs = type {_structure([port.type.rank - 1 for port in ports])}"
        yield "define internal void @take_inputs(ptr %registers, ptr %inputs) #1 {"
        for n, port in enumerate(ports):
            *sizes, has_data = (code.symbols[size] for size in port.type.shape if isinstance(size, Symbol))
            yield f"%data{n}.at = getelementptr %Inputs, ptr %inputs, i32 0, i32 {n}"
            arguments = f"ptr %data{n}.at, i32 {code.addresses[port.buffer]}, i32 {has_data}"
            yield f"call void @take_data(ptr %registers, {arguments})"
            for axis, register in enumerate(sizes):
                yield f"%size{n}.{axis}.at = getelementptr %Inputs, ptr %inputs, i32 0, i32 {n}, i32 1, i32 {axis}"
                yield f"%size{n}.{axis} = load i64, ptr %size{n}.{axis}.at"
                yield f"call void @set(ptr %registers, i32 {register}, i64 %size{n}.{axis})"
        yield "ret void\n}"

    def _give_outputs_source(self) -> Iterator[str]:
        code, ports = self._program, self._plan.outputs
        yield f"%Outputs = type {_structure([port.type.rank for port in ports])}"
        yield "define internal void @give_outputs(ptr %registers, ptr %outputs) #1 {"
        for n, (port, shape) in enumerate(zip(ports, code.output_shapes)):
            yield f"%data{n}.at = getelementptr %Outputs, ptr %outputs, i32 0, i32 {n}"
            yield f"%data{n} = call ptr @get_address(ptr %registers, i32 {code.addresses[port.buffer]})"
            yield f"store ptr %data{n}, ptr %data{n}.at"
            for axis, register in enumerate(shape):
                yield f"%size{n}.{axis}.at = getelementptr %Outputs, ptr %outputs, i32 0, i32 {n}, i32 1, i32 {axis}"
                yield f"%size{n}.{axis} = call i64 @get(ptr %registers, i32 {register})"
                yield f"store i64 %size{n}.{axis}, ptr %size{n}.{axis}.at"
        for buffer, spare in self._spares.items():
            for pair in zip((code.addresses[buffer], code.capacities[buffer]), spare):
                yield f"call void @swap(ptr %registers, i32 {pair[0]}, i32 {pair[1]})"
        yield "ret void\n}"


def _has_data(number: int) -> Symbol:
    """1 unless the input's pointer is null. It is passed as one more size of the input."""
    return Symbol(f"$$input{number}.data")


def _with_owned_outputs(plan: Plan) -> Plan:
    """The engine allocates its outputs, since a caller cannot know the sizes of all."""
    placed: dict[int, Port] = {x.buffer: x for x in plan.outputs if plan.buffers[x.buffer].kind == "output"}
    buffers = tuple(Buffer("heap") if number in placed else buffer for number, buffer in enumerate(plan.buffers))
    allocations = [Allocate(number, port.type.nbytes) for number, port in placed.items()]
    return replace(plan, buffers=buffers, steps=(*allocations, *plan.steps))


def _explained(check: Check) -> tuple[Status, str]:
    if check.error:
        return Status.ERROR_SHAPE if check.error == "input" else Status.ERROR_UNSUPPORTED, _printable(check)
    text = f"{_printable(f'{describe_origin(check.origin)}: {check}')}, but they are {_A} and {_B}"
    if check.assumed:
        return Status.ERROR_UNSUPPORTED, f"{text}. The model allows that, but needs an export with these sizes fixed"
    return Status.ERROR_SHAPE, text


def _printable(item: object) -> str:
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(item))
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}..."


def _structure(ranks: Sequence[int]) -> str:
    """Laid out as the header's."""
    return f"{{ {', '.join(f'{{ ptr, [{rank} x i64] }}' if rank else '{ ptr }' for rank in ranks)} }}"


def _array(name: str, kind: str, items: Sequence[object]) -> str:
    return f"@{name} = private constant [{len(items)} x {kind}] [{', '.join(f'{kind} {x}' for x in items)}], align 8"
