"""WebAssembly with SIMD as a CPU. One object file holds all kernels, and a browser runs it without a linker.

It exports `name(arguments, first task, end, thread)` for each kernel, and imports its memory, its stack pointer and
C's math functions. So each thread can have an instance of its own, over one memory.
"""

from collections.abc import Sequence
from itertools import count

from chervil.devices.cpu import llvm
from chervil.devices.cpu.render import Function, name_of, type_of
from chervil.frozen import frozen
from chervil.ir import kernel
from chervil.ir.kernel import Access, Compute, Kernel, Opcode, Register
from chervil.ir.target import CpuTarget

# The object's constants and the first thread's stack lie below this address, and all buffers above.
FIRST_BUFFER = 1 << 22
_VECTOR_BYTES = 16
# Of the binary format.
_IMPORT_SECTION, _MEMORY_IMPORT, _SHARED_WITH_MAXIMUM, _MAX_PAGES = 2, b"__linear_memory\x02", 3, 1 << 16

_ENTRY = """
define void @run.{name}(ptr %arguments, i32 %first, i32 %tasks, i32 %thread) "wasm-export-name"="{name}" {{
entry:
  %own = zext i32 %thread to i64
  br label %next
next:
  %task = phi i32 [%first, %entry], [%after, %next]
  %wide = zext i32 %task to i64
  call void @{name}(ptr %arguments, i64 %wide, i64 %own)
  %after = add i32 %task, 1
  %again = icmp ne i32 %after, %tasks
  br i1 %again, label %next, label %end
end:
  ret void
}}
"""


def wasm_target(relaxed: bool) -> CpuTarget:
    """Relaxed SIMD only adds the fused multiply-add, so both targets have the same kernels and plan."""
    return CpuTarget(
        isa="relaxed-simd" if relaxed else "simd128",
        triple="wasm32-unknown-unknown",
        cpu="generic",
        features="+simd128,+sign-ext,+nontrapping-fptoint,+atomics" + ",+relaxed-simd" * relaxed,
        vector_bytes=_VECTOR_BYTES,
        vector_registers=11,  # of x86-64's 16, a browser keeps some and needs others for its own order of loads
        cache_bytes=512 * 1024,
        converts_float16=False,
        allows_winograd=False,  # Winograd's weights would be a download of their own, up to four times as large
        allows_chains=False,  # the size of the visitor's cache is not known
    )


def render(kernels: Sequence[Kernel], target: CpuTarget) -> str:
    declarations: dict[str, None] = {}
    functions = [_WasmFunction(x, target, declarations).text + _ENTRY.format(name=x.name) for x in kernels]
    return "\n".join([*functions, *declarations, "attributes #0 = { nounwind noinline }", ""])


def compile_module(kernels: Sequence[Kernel], target: CpuTarget) -> bytes:
    return llvm.compile_object(render(kernels, target), target)


@frozen
class Patch:
    """These bytes replace those from `start` to `end`."""

    start: int
    end: int
    bytes: tuple[int, ...]


def sharing_patch(module: bytes) -> Patch:
    """Makes a module import shared memory. The code stays the same, so one file serves with and without threads."""
    end = len(b"\0asm") + 4
    while True:
        section, (size, body) = module[end], _read_number(module, start := end + 1)
        end = body + size
        if section == _IMPORT_SECTION:
            break
    flags = module.index(_MEMORY_IMPORT, body, end) + len(_MEMORY_IMPORT)
    _, after_minimum = _read_number(module, flags + 1)
    limits = bytes([_SHARED_WITH_MAXIMUM]) + module[flags + 1 : after_minimum] + _number(_MAX_PAGES)
    size += len(limits) - (after_minimum - flags)
    return Patch(start, after_minimum, tuple(_number(size) + module[body:flags] + limits))


def _read_number(module: bytes, start: int) -> tuple[int, int]:
    """An unsigned LEB128, and where it ends."""
    end = next(n for n in count(start) if module[n] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * n for n, byte in enumerate(module[start:end])), end


def _number(value: int) -> bytes:
    return bytes(value >> 7 * n & 0x7F | 0x80 * (n < 4) for n in range(5))


class _WasmFunction(Function):
    """A browser's compiler keeps the order of instructions and the form of addresses, so they must be right here."""

    def __init__(self, source: Kernel, target: CpuTarget, declarations: dict[str, None]) -> None:
        statements = list(kernel.walk(source.body))
        self._sums = {x.result: x.operands for x in statements if isinstance(x, Compute) and x.opcode is Opcode.ADD}
        self._kept = {x.value for x in statements if isinstance(x, kernel.Set)}
        self._bases: dict[tuple[str, int, Register], str] = {}
        self._numbers = count(1_000_000)  # for registers that the kernel lacks
        super().__init__(source, target, declarations)

    def _address(self, access: Access) -> str:
        """A register plus a constant, which costs no instruction. No buffer is so low that the register wraps."""
        if access.offset.lanes > 1:
            return super()._address(access)
        varying, last = self._sums.get(access.offset, (access.offset, None))
        offset = int((last and last.literal) or 0) * access.memory.dtype.itemsize
        if not 0 < offset < FIRST_BUFFER:
            varying, offset = access.offset, 0
        key = (self._block, access.memory.number, varying)
        if key not in self._bases:  # frozen, or strength reduction would take the constant back in
            self._bases[key] = self._value(f"freeze ptr {super()._address(Access(access.memory, varying))}")
        return self._value(f"getelementptr inbounds nuw i8, ptr {self._bases[key]}, i32 {offset}")

    def _compute(self, result: Register, opcode: Opcode, operands: Sequence[Register]) -> str:
        kind = type_of(result.dtype, result.lanes)
        is_whole = result.lanes * result.dtype.itemsize == _VECTOR_BYTES
        # LLVM makes a comparison and a select the relaxed minimum or maximum, which may lose a NaN.
        if opcode in (Opcode.MIN, Opcode.MAX, Opcode.WHERE) and result.dtype.kind == "f" and result.lanes > 1:
            return self._choose(result, opcode, operands) if is_whole else self._by_lane(result, opcode, operands)
        if opcode is Opcode.DOT_INT16 and is_whole:
            halves = [("<8 x i16>", self._value(f"bitcast {kind} {name_of(x)} to <8 x i16>")) for x in operands[:2]]
            products = self._value(self._call(kind, "llvm.wasm.dot", *halves))
            instruction = f"add {kind} {name_of(operands[2])}, {products}"
        else:
            instruction = super()._compute(result, opcode, operands)
        if opcode in (Opcode.FMA, Opcode.DOT_INT16) and is_whole and result in self._kept:
            # LLVM would move each step of a sum next to the following one, and so keep far more operands alive.
            return f'call {kind} asm sideeffect "", "=r,0"({kind} {self._value(instruction)})'
        return instruction

    def _choose(self, result: Register, opcode: Opcode, operands: Sequence[Register]) -> str:
        kind, names = type_of(result.dtype, result.lanes), [name_of(x) for x in operands]
        if opcode is not Opcode.WHERE:
            return self._intrinsic(kind, f"wasm.p{opcode}", [kind], (kind, names[1]), (kind, names[0]))
        bits = f"<{result.lanes} x i{8 * result.dtype.itemsize}>"
        mask = self._value(f"sext <{result.lanes} x i1> {names[0]} to {bits}")
        choices = [(bits, self._value(f"bitcast {kind} {name} to {bits}")) for name in names[1:]]
        chosen = self._value(self._intrinsic(bits, "wasm.bitselect", [bits], *choices, (bits, mask)))
        return f"bitcast {bits} {chosen} to {kind}"

    def _by_lane(self, result: Register, opcode: Opcode, operands: Sequence[Register]) -> str:
        kind, vector = type_of(result.dtype, result.lanes), "poison"
        for lane in range(result.lanes):
            scalars = [Register(next(self._numbers), x.dtype, 1) for x in operands]
            for scalar, x in zip(scalars, operands):
                self._emit(f"{name_of(scalar)} = extractelement {type_of(x.dtype, x.lanes)} {name_of(x)}, i32 {lane}")
            element = self._value(super()._compute(scalars[-1], opcode, scalars))
            vector = self._value(f"insertelement {kind} {vector}, {type_of(result.dtype)} {element}, i32 {lane}")
        return f"bitcast {kind} {vector} to {kind}"
