"""Prints a kernel as LLVM IR.

A kernel is `void name(i64* arguments, i64 task, i64 thread)`. The arguments are the address of the run's fault record
(three int64), then the buffers' addresses, then the sizes.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from chervil.ir import dtypes, kernel
from chervil.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from chervil.ir.kernel import Access, AtomicOp, Kernel, Opcode, Register, Statement
from chervil.ir.target import CpuTarget

_LOAD_FAULT_RECORD = "load ptr, ptr %arguments"
_FLOATS = {"float16": "half", "float32": "float", "float64": "double"}
_FLOAT, _SIGNED, _UNSIGNED = range(3)  # the type classes; a bool is unsigned
# The instruction for each type class.
_BINARY = {
    **{name: (f"f{name}", name, name) for name in (Opcode.ADD, Opcode.SUB, Opcode.MUL)},
    **{name: (f"f{name}", f"s{name}", f"u{name}") for name in (Opcode.DIV, Opcode.REM)},
    **{name: ("", name, name) for name in (Opcode.AND, Opcode.OR, Opcode.XOR, Opcode.SHL)},
    Opcode.SHR: ("", "ashr", "lshr"),
    Opcode.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    Opcode.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    Opcode.LE: ("fcmp ole", "icmp sle", "icmp ule"),
}
_INTRINSICS = {name: str(name) for name in (Opcode.FLOOR, Opcode.CEIL, Opcode.SQRT)}
_INTRINSICS |= {Opcode.ROUND: "rint", Opcode.FMA: "fmuladd", Opcode.ABS: "fabs"}
# The type of the numbers that a lane of the first operand packs.
_DOT_PARTS = dict.fromkeys((Opcode.DOT_UINT8, Opcode.DOT_UINT8_SMALL, Opcode.DOT_UINT8_PAIRS), "uint8")
_DOT_PARTS |= {Opcode.DOT_INT8: "int8", Opcode.DOT_INT16: "int16"}
# By opcode and lanes: the feature that is needed, and the intrinsics.
_DOTS: dict[tuple[Opcode, int], tuple[str, ...]] = {
    (Opcode.DOT_INT16, 4): ("sse2", "x86.sse2.pmadd.wd"),
    (Opcode.DOT_INT16, 8): ("avx2", "x86.avx2.pmadd.wd"),
    (Opcode.DOT_INT16, 16): ("avx512bw", "x86.avx512.pmaddw.d.512"),
    (Opcode.DOT_UINT8_SMALL, 8): ("avx2", "x86.avx2.pmadd.wd", "x86.avx2.pmadd.ub.sw"),
    (Opcode.DOT_UINT8_SMALL, 16): ("avx512bw", "x86.avx512.pmaddw.d.512", "x86.avx512.pmaddubs.w.512"),
    (Opcode.DOT_UINT8_PAIRS, 8): ("avx2", "x86.avx2.pmadd.ub.sw"),
    (Opcode.DOT_UINT8_PAIRS, 16): ("avx512bw", "x86.avx512.pmaddubs.w.512"),
    (Opcode.DOT_UINT8, 8): ("avxvnni", "x86.avx512.vpdpbusd.256"),
    (Opcode.DOT_UINT8, 16): ("avx512vnni", "x86.avx512.vpdpbusd.512"),
    (Opcode.DOT_INT8, 4): ("dotprod", "aarch64.neon.sdot.v4i32.v16i8"),
    (Opcode.DOT_BFLOAT16, 16): ("avx512bf16", "x86.avx512bf16.dpbf16ps.512"),
    (Opcode.DOT_BFLOAT16, 4): ("bf16", "aarch64.neon.bfdot.v4f32.v8bf16"),
}

# AMX's palette 1, with eight tile registers of 16 rows of 64 bytes.
_TILE_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[64] * 8, *[16] * 8)


def render(kernels: Sequence[Kernel], target: CpuTarget) -> str:
    declarations: dict[str, None] = {}
    functions = [Function(each, target, declarations).text for each in kernels]
    # The processor's name only tunes the code. Its width is asked for, as LLVM would halve it on some models.
    width = 8 * target.vector_bytes
    attributes = (
        f'nounwind "tune-cpu"="{target.cpu}" "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
    )
    return "\n".join([*functions, *declarations, f"attributes #0 = {{ {attributes} }}", ""])


@cache
def type_of(dtype: DType, lanes: int = 1) -> str:
    scalar = "i1" if dtype == BOOL else _FLOATS.get(dtypes.name_of(dtype)) or f"i{8 * dtype.itemsize}"
    return _vector(scalar, lanes)


def _vector(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@cache
def _stored_type(dtype: DType, lanes: int = 1) -> str:
    return _vector("i8", lanes) if dtype == BOOL else type_of(dtype, lanes)


def _literal(scalar: str, text: object, lanes: int) -> str:
    return str(text) if lanes == 1 else f"splat ({scalar} {text})"


def name_of(register: Register) -> str:
    if register.literal is None:
        return f"%r{register.number}"
    is_float = dtypes.is_float(register.dtype)
    text = "0x" + struct.pack(">d", register.literal).hex() if is_float else int(register.literal)
    return _literal(type_of(register.dtype), text, register.lanes)


def _typed(register: Register) -> str:
    return f"{type_of(register.dtype, register.lanes)} {name_of(register)}"


@cache
def _type_class(dtype: DType) -> int:
    return _FLOAT if dtypes.is_float(dtype) else _SIGNED if dtype.kind == "i" else _UNSIGNED


@cache
def _mangled(intrinsic: str, *overloads: str) -> str:
    name = ".".join(["llvm", intrinsic, *(x.replace("<", "v").replace(" x ", "").replace(">", "") for x in overloads)])
    for long, short in (("half", "f16"), ("float", "f32"), ("double", "f64"), ("ptr", "p0")):
        name = name.replace(long, short)
    return name


def _loop_invariants(statements: Sequence[Statement], depths: dict[Register, int], depth: int) -> set[Register]:
    """The sums that are added to an index in a loop further in. `depths` gains the depth of each sum.

    They are frozen, which costs no instruction. LLVM's strength reduction would try every regrouping of their terms.
    """
    found: set[Register] = set()
    for x in statements:
        if type(x) is kernel.Compute and x.opcode is Opcode.ADD and x.result.lanes == 1 and x.result.dtype == INT64:
            found.update(y for y in x.operands if depths.get(y, depth) < depth)
            depths[x.result] = depth
        elif isinstance(x, kernel.Nest):
            found |= _loop_invariants(x.body, depths, depth + isinstance(x, kernel.For))
    return found


class Function:
    def __init__(self, source: Kernel, target: CpuTarget, declarations: dict[str, None]) -> None:
        self._features = target.features.replace("+", "").split(",")
        self._declarations = declarations
        parameters = f"ptr %arguments, {_typed(source.task)}, {_typed(source.thread)}"
        self._lines = [f"define void @{source.name}({parameters}) #0 {{"]
        self._count = 0
        self._invariants = _loop_invariants(source.body, {}, 0)
        self._label("entry")
        for variable in source.variables:
            self._emit(f"%v{variable.number} = alloca {type_of(variable.dtype, variable.lanes)}")
        arguments = [(f"%m{x.number}", "ptr") for x in source.buffers] + [(name_of(x), "i64") for x in source.sizes]
        for position, (name, kind) in enumerate(arguments, 1):
            self._emit(f"{name} = load {kind}, ptr {self._slot('%arguments', position)}")
        has_tiles = "amx-tile" in self._features and kernel.TileMatMul in map(type, kernel.walk(source.body))
        if has_tiles:  # other code on this thread may have configured them otherwise
            place = self._value("alloca <64 x i8>")
            self._emit(
                f"store <64 x i8> {_constant_vector(dtypes.from_name('int8'), _TILE_CONFIGURATION)}, ptr {place}"
            )
            self._amx("ldtilecfg", place)
        self._statements(source.body)
        if has_tiles:
            self._amx("tilerelease")
        self.text = "\n".join([*self._lines, "  ret void", "}", ""])

    def _emit(self, line: str) -> None:
        self._lines.append("  " + line)

    def _fresh(self) -> str:
        self._count += 1
        return f"t{self._count}"

    def _value(self, instruction: str) -> str:
        name = "%" + self._fresh()
        self._emit(f"{name} = {instruction}")
        return name

    def _label(self, name: str) -> None:
        self._lines.append(f"{name}:")
        self._block = name

    def _call(self, result: str, callee: str, *arguments: tuple[str, str]) -> str:
        self._declarations[f"declare {result} @{callee}({', '.join(kind for kind, _ in arguments)}) nounwind"] = None
        return f"call {result} @{callee}({', '.join(' '.join(argument) for argument in arguments)})"

    def _intrinsic(self, result: str, name: str, overloads: Sequence[str], *arguments: tuple[str, str]) -> str:
        return self._call(result, _mangled(name, *overloads), *arguments)

    def _statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case kernel.Compute(result, opcode, operands) if result in self._invariants:
                    value = self._value(self._compute(result, opcode, operands))
                    self._emit(f"{name_of(result)} = freeze i64 {value}")
                case kernel.Compute(result, opcode, operands):
                    self._emit(f"{name_of(result)} = {self._compute(result, opcode, operands)}")
                case kernel.Get(result, kernel.Variable(number, dtype, lanes)):
                    self._emit(f"{name_of(result)} = load {type_of(dtype, lanes)}, ptr %v{number}")
                case kernel.Set(variable, value):
                    self._emit(f"store {_typed(value)}, ptr %v{variable.number}")
                case kernel.Load(result, access):
                    self._load(result, access)
                case kernel.Store(access, value):
                    self._store(access, value)
                case kernel.Prefetch(access):
                    hints = (("i32", flag) for flag in ("0", "2", "1"))  # to be read, into level 2, as data
                    self._emit(self._intrinsic("void", "prefetch", ["ptr"], ("ptr", self._address(access)), *hints))
                case kernel.TileMatMul():
                    self._tile_matmul(statement)
                case kernel.For():
                    self._loop(statement)
                case kernel.DoWhile(condition, body):
                    self._emit(f"br label %{(name := self._fresh())}.body")
                    self._label(f"{name}.body")
                    self._statements(body)
                    self._emit(f"br i1 {name_of(condition)}, label %{name}.body, label %{name}.end")
                    self._label(f"{name}.end")
                case kernel.Atomic():
                    self._emit(f"{name_of(statement.result)} = {self._atomic(statement)}")
                case kernel.HasFault(result):
                    site = self._value(f"load atomic i64, ptr {self._value(_LOAD_FAULT_RECORD)} monotonic, align 8")
                    self._emit(f"{name_of(result)} = icmp ne i64 {site}, 0")
                case kernel.When(condition, body):
                    with self._when(name_of(condition)):
                        self._statements(body)
                case kernel.Fault():
                    self._fault(statement)

    def _loop(self, loop: kernel.For) -> None:
        name, before, counter = self._fresh(), self._block, name_of(loop.counter)
        if loop.start.literal is not None and loop.stop.literal is not None and loop.start.literal < loop.stop.literal:
            self._emit(f"br label %{name}.body")
        else:
            enters = self._value(f"icmp slt {_typed(loop.start)}, {name_of(loop.stop)}")
            self._emit(f"br i1 {enters}, label %{name}.body, label %{name}.end")
        self._label(f"{name}.body")
        self._emit(f"{counter} = phi i64 [{name_of(loop.start)}, %{before}], [%{name}.next, %{name}.step]")
        self._statements(loop.body)
        self._emit(f"br label %{name}.step")
        self._label(f"{name}.step")
        self._emit(f"%{name}.next = add nuw nsw i64 {counter}, 1")
        again = self._value(f"icmp ne i64 %{name}.next, {name_of(loop.stop)}")
        self._emit(f"br i1 {again}, label %{name}.body, label %{name}.end")
        self._label(f"{name}.end")

    @contextmanager
    def _when(self, condition: str) -> Iterator[None]:
        name = self._fresh()
        self._emit(f"br i1 {condition}, label %{name}.then, label %{name}.end")
        self._label(f"{name}.then")
        yield
        self._emit(f"br label %{name}.end")
        self._label(f"{name}.end")

    def _fault(self, fault: kernel.Fault) -> None:
        record = self._value(_LOAD_FAULT_RECORD)
        site = self._value(f"zext {_typed(fault.site)} to i64") if isinstance(fault.site, Register) else fault.site
        swap = self._value(f"cmpxchg ptr {record}, i64 0, i64 {site} monotonic monotonic")
        with self._when(self._value(f"extractvalue {{i64, i1}} {swap}, 1")):
            for position, value in enumerate((fault.index, fault.size), 1):
                self._emit(f"store {_typed(value)}, ptr {self._slot(record, position)}")

    def _tile_matmul(self, x: kernel.TileMatMul) -> None:
        """Tile registers 0 to 3 hold the sums, 4 and 5 rows of A, and 6 and 7 columns of B."""

        def moved(base: str, offset: object) -> str:
            return self._value(f"getelementptr i8, ptr {base}, i64 {offset}")

        name, before, (sums, a, b) = self._fresh(), self._block, map(self._address, (x.sums, x.a, x.b))
        for tile in range(4):
            self._amx("tilezero", tile)
        self._emit(f"br label %{name}.body")
        self._label(f"{name}.body")
        step = self._value(f"phi i64 [0, %{before}], [%{name}.next, %{name}.body]")
        offset = self._value(f"mul i64 {step}, 2048")
        for tile in range(4):
            row, column = divmod(tile, 2)
            if column == 0:
                self._amx("tileloadd64", 4 + row, moved(moved(a, offset), 1024 * row), stride=64)
            if row == 0:
                self._amx("tileloadd64", 6 + column, moved(moved(b, offset), 64 * column), stride=128)
            self._amx(x.instruction.opcode, tile, 4 + row, 6 + column)
        self._emit(f"%{name}.next = add i64 {step}, 1")
        again = self._value(f"icmp slt i64 %{name}.next, {name_of(x.steps)}")
        self._emit(f"br i1 {again}, label %{name}.body, label %{name}.end")
        self._label(f"{name}.end")
        for tile in range(4):
            self._amx("tilestored64", tile, moved(sums, tile // 2 * 2048 + tile % 2 * 64), stride=128)

    def _amx(self, name: str, *operands: int | str, stride: int = 0) -> None:
        """An operand is a tile register's number, or an address."""
        arguments = [("i8" if isinstance(x, int) else "ptr", str(x)) for x in operands]
        self._emit(self._call("void", f"llvm.x86.{name}", *arguments, *[("i64", str(stride))] * bool(stride)))

    # Memory

    def _slot(self, array: str, position: int) -> str:
        return self._value(f"getelementptr i64, ptr {array}, i64 {position}")

    def _address(self, access: Access) -> str:
        element = _stored_type(access.memory.dtype)
        return self._value(f"getelementptr {element}, ptr %m{access.memory.number}, {_typed(access.offset)}")

    def _atomic(self, atomic: kernel.Atomic) -> str:
        dtype, opcode = atomic.result.dtype, atomic.opcode
        operands = ", ".join([f"ptr {self._address(atomic.access)}", *map(_typed, atomic.operands)])
        if opcode == AtomicOp.COMPARE_EXCHANGE:
            return f"extractvalue {{{type_of(dtype)}, i1}} {self._value(f'cmpxchg {operands} seq_cst seq_cst')}, 0"
        prefix = "f" if dtypes.is_float(dtype) else "u" * (dtype.kind == "u" and opcode in (AtomicOp.MIN, AtomicOp.MAX))
        return f"atomicrmw {prefix}{'xchg' if opcode == AtomicOp.EXCHANGE else opcode} {operands} seq_cst"

    def _masked(self, access: Access, lanes: int) -> tuple[tuple[str, str], tuple[str, str]] | None:
        """The address and the mask for an access that a plain load or store cannot do."""
        if access.mask is None and access.offset.lanes == 1:
            return None
        mask = _literal("i1", 1, lanes) if access.mask is None else name_of(access.mask)
        return (_vector("ptr", access.offset.lanes), self._address(access)), (type_of(BOOL, lanes), mask)

    def _load(self, result: Register, access: Access) -> None:
        dtype, lanes = access.memory.dtype, result.lanes
        kind = _stored_type(dtype, lanes)
        mask_name = name_of(access.mask) if access.mask else None
        if access.stride != 1:
            load = self._strided_load(access, lanes, mask_name)
        elif access.offset.lanes > 1 and (masked := self._masked(access, lanes)):
            load = self._intrinsic(kind, "masked.gather", [kind, masked[0][0]], *masked, (kind, "zeroinitializer"))
        else:
            load = self._contiguous_load(dtype, lanes, self._address(access), mask_name)
        if dtype == BOOL:
            load = f"icmp ne {kind} {self._value(load)}, zeroinitializer"
        self._emit(f"{name_of(result)} = {load}")

    def _strided_load(self, access: Access, lanes: int, mask: str | None) -> str:
        """Shuffles the vectors that cover the elements. The last overlaps, so as to end at the last element."""
        dtype, wanted = access.memory.dtype, [lane * access.stride for lane in range(lanes)]
        kind, base, merged = _stored_type(dtype, lanes), self._address(access), "poison"

        def shuffle(of: str, first: str, second: str, order: Iterable[int]) -> str:
            return self._value(
                f"shufflevector {of} {first}, {of} {second}, <{lanes} x i32> {_constant_vector(INT32, order)}"
            )

        for start in (min(n, max(wanted) - lanes + 1) for n in range(min(wanted), max(wanted) + 1, lanes)):
            address = self._value(f"getelementptr {_stored_type(dtype)}, ptr {base}, i64 {start}")
            owners = (wanted.index(n) if n in wanted else lanes for n in range(start, start + lanes))
            own = mask and shuffle(type_of(BOOL, lanes), mask, "zeroinitializer", owners)
            part = self._value(self._contiguous_load(dtype, lanes, address, own))
            places = (lanes + n - start if 0 <= n - start < lanes else lane for lane, n in enumerate(wanted))
            merged = shuffle(kind, merged, part, places)
        return f"bitcast {kind} {merged} to {kind}"

    def _contiguous_load(self, dtype: DType, lanes: int, address: str, mask: str | None) -> str:
        kind, nbytes = _stored_type(dtype, lanes), lanes * dtype.itemsize
        if mask is None:
            return f"load {kind}, ptr {address}, align {dtype.itemsize}"
        operands = ("ptr", address), (type_of(BOOL, lanes), mask), (kind, "zeroinitializer")
        load = self._intrinsic(kind, "masked.load", [kind, "ptr"], *operands)
        if "avx512f" not in self._features or nbytes % 4:
            return load
        # LLVM 22 folds a masked load into an operation with the same mask, and may then unfold it without one.
        floats = _vector("float", nbytes // 4)
        bits = self._value(f"bitcast {kind} {self._value(load)} to {floats}")
        fenced = self._value(self._intrinsic(floats, "arithmetic.fence", [floats], (floats, bits)))
        return f"bitcast {floats} {fenced} to {kind}"

    def _store(self, access: Access, value: Register) -> None:
        dtype, lanes, name = access.memory.dtype, value.lanes, name_of(value)
        kind = _stored_type(dtype, lanes)
        if dtype == BOOL:
            name = self._value(f"zext {_typed(value)} to {kind}")
        if masked := self._masked(access, lanes):
            intrinsic = "masked.store" if access.offset.lanes == 1 else "masked.scatter"
            self._emit(self._intrinsic("void", intrinsic, [kind, masked[0][0]], (kind, name), *masked))
        else:
            self._emit(f"store {kind} {name}, ptr {self._address(access)}, align {dtype.itemsize}")

    # Arithmetic. Each method returns an instruction, so a finished value goes through a bitcast to its own type.

    def _compute(self, result: Register, opcode: Opcode, operands: Sequence[Register]) -> str:
        kind, lanes = type_of(result.dtype, result.lanes), result.lanes
        if opcode == Opcode.LANE:
            return f"bitcast {kind} {_constant_vector(INT64, range(lanes))} to {kind}"
        first, last = operands[0], operands[-1]
        type_class = _type_class(last.dtype)
        if opcode in _BINARY:
            return f"{_BINARY[opcode][type_class]} {_typed(first)}, {name_of(last)}"
        if opcode in _INTRINSICS and type_class == _FLOAT:
            return self._intrinsic(kind, _INTRINSICS[opcode], [kind], *[(kind, name_of(x)) for x in operands])
        match opcode:
            case Opcode.WHERE:
                return f"select {', '.join(map(_typed, operands))}"
            case Opcode.MIN | Opcode.MAX:
                low, high = (first, last) if opcode == Opcode.MIN else (last, first)
                wins = self._value(f"{_BINARY[Opcode.LT][type_class]} {_typed(low)}, {name_of(high)}")
                return f"select {type_of(BOOL, lanes)} {wins}, {_typed(first)}, {_typed(last)}"
            case Opcode.NEG:
                return (
                    f"fneg {_typed(first)}" if type_class == _FLOAT else f"sub {kind} zeroinitializer, {name_of(first)}"
                )
            case Opcode.NOT:
                return f"xor {_typed(first)}, {_literal(type_of(first.dtype), -1, lanes)}"
            case Opcode.ABS if type_class == _SIGNED:
                return self._intrinsic(kind, "abs", [kind], (kind, name_of(first)), ("i1", "0"))
            case Opcode.ABS if type_class == _UNSIGNED:
                return f"bitcast {_typed(first)} to {kind}"
            case Opcode.FMA if type_class != _FLOAT:
                return f"add {kind} {self._value(f'mul {_typed(first)}, {name_of(operands[1])}')}, {name_of(last)}"
            case Opcode.CAST:
                return self._cast(name_of(first), first.dtype, result.dtype, lanes)
            case Opcode.TRUNCATE:
                return f"fptosi {_typed(first)} to {kind}"
            case _ if opcode in _DOT_PARTS:
                return self._dot(opcode, operands)
            case Opcode.DOT_BFLOAT16:
                return self._dot_bfloat16(operands)
            case Opcode.MMLA_INT8:
                a, b = (("<16 x i8>", self._value(f"bitcast {_typed(x)} to <16 x i8>")) for x in operands[:2])
                return self._call(kind, "llvm.aarch64.neon.smmla.v4i32.v16i8", (kind, name_of(last)), a, b)
            case Opcode.WIDEN_BYTES:
                parts = self._value(f"bitcast {_typed(first)} to <{2 * lanes} x i8>")
                wide = self._value(f"sext <{2 * lanes} x i8> {parts} to <{2 * lanes} x i16>")
                return f"bitcast <{2 * lanes} x i16> {wide} to {kind}"
            case Opcode.BITCAST:
                return f"bitcast {_typed(first)} to {kind}"
            case Opcode.SPLAT:
                one = self._value(f"insertelement {kind} poison, {_typed(first)}, i32 0")
                return f"shufflevector {kind} {one}, {kind} poison, <{lanes} x i32> zeroinitializer"
            case Opcode.ROTATE:
                order = _constant_vector(INT32, ((lane + int(last.literal or 0)) % lanes for lane in range(lanes)))
                return f"shufflevector {_typed(first)}, {kind} poison, <{lanes} x i32> {order}"
            case Opcode.INTERLEAVE:
                start = lanes // 2 * int(last.literal or 0)
                order = _constant_vector(INT32, (start + lane // 2 + lane % 2 * lanes for lane in range(lanes)))
                mixed = self._value(f"shufflevector {_typed(first)}, {_typed(operands[1])}, <{lanes} x i32> {order}")
                return f"freeze {kind} {mixed}"  # or a store becomes Arm's st2, whose register pairs make loops spill
            case Opcode.ADD_PAIRS:
                half = min(lanes // 2, 2)
                evens = [n - n % (2 * half) + n // half % 2 * lanes + n % half * 2 for n in range(lanes)]
                orders = (f"<{lanes} x i32> {_constant_vector(INT32, (n + odd for n in evens))}" for odd in (0, 1))
                left, right = (self._value(f"shufflevector {_typed(first)}, {_typed(last)}, {x}") for x in orders)
                return f"fadd {kind} {left}, {right}"
            case Opcode.FIRST:
                return f"extractelement {_typed(first)}, i32 0"
            case Opcode.ANY:
                mask = type_of(BOOL, first.lanes)
                return self._intrinsic("i1", "vector.reduce.or", [mask], (mask, name_of(first)))
        return self._call_libm(opcode, operands)

    def _dot(self, opcode: Opcode, operands: Sequence[Register]) -> str:
        part = dtypes.from_name(_DOT_PARTS[opcode])
        lanes, count, total = operands[0].lanes, 4 // part.itemsize, name_of(operands[2])
        kind, split = type_of(INT32, lanes), type_of(part, lanes * count)
        a, b = ((split, self._value(f"bitcast {_typed(x)} to {split}")) for x in operands[:2])
        feature, *names = _DOTS.get((opcode, lanes), ("none",))
        if feature in self._features and opcode in (Opcode.DOT_UINT8, Opcode.DOT_INT8):
            return self._call(kind, f"llvm.{names[0]}", (kind, total), a, b)
        pairs = f"<{2 * lanes} x i16>"
        sums, per_sum = (pairs, 2) if opcode == Opcode.DOT_UINT8_PAIRS else (kind, count)
        total = self._value(f"bitcast {kind} {total} to {sums}")
        if feature in self._features:
            if opcode == Opcode.DOT_UINT8_SMALL:
                a, b = (pairs, self._value(self._call(pairs, f"llvm.{names[1]}", a, b))), (pairs, "splat (i16 1)")
            total = self._value(f"add {sums} {total}, {self._value(self._call(sums, f'llvm.{names[0]}', a, b))}")
            # Empty assembly hides the sum from LLVM, which would regroup the unrolled additions and spill them.
            return f'call {kind} asm "", "=v,0"({kind} {self._value(f"bitcast {sums} {total} to {kind}")})'
        wide = _vector("i16" if sums == pairs else "i32", lanes * count)
        left = self._value(f"{'zext' if part.kind == 'u' else 'sext'} {' '.join(a)} to {wide}")
        products = self._value(f"mul {wide} {left}, {self._value(f'sext {split} {b[1]} to {wide}')}")
        for first in range(per_sum):
            indices = range(first, lanes * count, per_sum)
            order = f"{type_of(INT32, len(indices))} {_constant_vector(INT32, indices)}"
            picked = self._value(f"shufflevector {wide} {products}, {wide} poison, {order}")
            total = self._value(f"add {sums} {total}, {picked}")
        return f"bitcast {sums} {total} to {kind}"

    def _dot_bfloat16(self, operands: Sequence[Register]) -> str:
        lanes, total = operands[0].lanes, name_of(operands[2])
        kind, words, split = type_of(FLOAT32, lanes), type_of(INT32, lanes), _vector("bfloat", 2 * lanes)
        feature, *names = _DOTS.get((Opcode.DOT_BFLOAT16, lanes), ("none",))
        if feature in self._features:
            a, b = ((split, self._value(f"bitcast {_typed(x)} to {split}")) for x in operands[:2])
            return self._call(kind, f"llvm.{names[0]}", (kind, total), a, b)
        bits = [self._value(f"bitcast {_typed(x)} to {words}") for x in operands[:2]]
        for instruction, number in (("and", -1 << 16), ("shl", 16)):
            halves = [self._value(f"{instruction} {words} {x}, {_literal('i32', number, lanes)}") for x in bits]
            factors = [(kind, self._value(f"bitcast {words} {x} to {kind}")) for x in halves]
            total = self._value(self._intrinsic(kind, "fmuladd", [kind], *factors, (kind, total)))
        return f"bitcast {kind} {total} to {kind}"

    def _call_libm(self, opcode: Opcode, operands: Sequence[Register]) -> str:
        """A function of the C library, lane by lane."""
        dtype, lanes = operands[0].dtype, operands[0].lanes
        scalar, kind, name = type_of(dtype), type_of(dtype, lanes), opcode + "f" * (dtype == FLOAT32)
        if lanes == 1:
            return self._call(scalar, name, *((scalar, name_of(x)) for x in operands))
        vector = "poison"
        for lane in range(lanes):
            arguments = [(scalar, self._value(f"extractelement {_typed(x)}, i32 {lane}")) for x in operands]
            element = self._value(self._call(scalar, name, *arguments))
            vector = self._value(f"insertelement {kind} {vector}, {scalar} {element}, i32 {lane}")
        return f"bitcast {kind} {vector} to {kind}"

    def _cast(self, name: str, old: DType, new: DType, lanes: int) -> str:
        source, result = type_of(old, lanes), type_of(new, lanes)
        from_float, to_float = _type_class(old) == _FLOAT, _type_class(new) == _FLOAT
        if new == BOOL:
            return f"{'fcmp une' if from_float else 'icmp ne'} {source} {name}, zeroinitializer"
        if from_float and new == INT64 and lanes > 1:  # LLVM would saturate lane by lane
            whole, test = self._value(f"fptosi {source} {name} to {result}"), type_of(BOOL, lanes)
            for relation, bound, value in (("oge", 2**63, 2**63 - 1), ("olt", -(2**63), -(2**63)), ("uno", 0, 0)):
                holds = self._value(
                    f"fcmp {relation} {source} {name}, {name_of(Register(0, old, lanes, float(bound)))}"
                )
                whole = self._value(
                    f"select {test} {holds}, {result} {_literal('i64', value, lanes)}, {result} {whole}"
                )
            return f"bitcast {result} {whole} to {result}"
        if from_float and not to_float:
            return self._intrinsic(result, f"fpto{new.kind.replace('i', 's')}i.sat", [result, source], (source, name))
        if to_float and not from_float:
            instruction = "sitofp" if old.kind == "i" else "uitofp"
        elif old == BOOL or old.itemsize < new.itemsize:
            instruction = ("fpext", "sext", "zext")[_type_class(old)]
        else:
            instruction = "bitcast" if old.itemsize == new.itemsize else "fptrunc" if from_float else "trunc"
        return f"{instruction} {source} {name} to {result}"


def _constant_vector(dtype: DType, numbers: Iterable[int]) -> str:
    return f"<{', '.join(f'{type_of(dtype)} {number}' for number in numbers)}>"
