"""Prints a kernel of a `FragmentShaderTarget` as GLSL ES 3.00.

The kernel is `void work(int task)`, which sets `result` to its texel and `fault` to the first bad index that it found.
webgl.js supplies `main`. A buffer is a texture of four unsigned words a texel, with its bytes in the usual order.
"""

from collections.abc import Sequence

from chervil.devices.gpu.shader_printer import ShaderPrinter, literal_bits, scalar_type, with_helpers, wrapped
from chervil.ir import kernel
from chervil.ir.dtypes import BOOL, FLOAT32, DType
from chervil.ir.kernel import Access, Kernel, Opcode, Register
from chervil.lower.schedules.gpu.texels import TEXEL_BYTES

# What is used most is a macro, as compilers are slow to inline thousands of calls. A ternary would be a branch,
# and SwiftShader's time to compile a loop doubles with each of those.
_PRELUDE = """\
#define i32 int
#define u32 uint
#define f32 float
#define vec2u uvec2
#define fma(a, b, c) ((a) * (b) + (c))
#define is_nan(x) (floatBitsToUint(x) << 1 > 0xff000000u)
#define opaque(x, zero) intBitsToFloat(floatBitsToInt(x) ^ (zero))
#define texel_at(memory, n) texelFetch(memory, ivec2((n) & (1 << ROW_BITS) - 1, (n) >> ROW_BITS), 0)
bool select(bool no, bool yes, bool which) { return (uint(which) & uint(yes) | uint(!which) & uint(no)) != 0u; }
float select(float no, float yes, bool which) { return mix(no, yes, which); }
int select(int no, int yes, bool which) { return no ^ (no ^ yes) & -int(which); }
uint select(uint no, uint yes, bool which) { return no ^ (no ^ yes) & uint(-int(which)); }
uvec2 select(uvec2 no, uvec2 yes, bool which) { return no ^ (no ^ yes) & uint(-int(which)); }
"""
_LOGIC = {Opcode.AND: "&&", Opcode.OR: "||"}


def render(source: Kernel) -> str:
    return _PRELUDE + with_helpers(_GlslPrinter(source).text(), __package__, "helpers.glsl")


class _GlslPrinter(ShaderPrinter):
    conjunction = " && "
    register_declaration = "{}"

    def text(self) -> str:
        source = self.kernel
        read = [x for x in source.buffers if x not in self.written]
        lines = [
            f"// {source.name}",
            f"uniform ivec4 arguments[{-(-len(self.arguments) // 4)}];",
            *([f"uniform usampler2D memories[{len(read)}];"] if read else []),
            *(f"#define m{x.number} memories[{position}]" for position, x in enumerate(read)),
            f"void work(int {self.name(source.task)}) {{",
            *(f"  int {name} = arguments[{n // 4}][{n % 4}];" for n, name in enumerate(self.arguments)),
            f"  if ({self.name(source.task)} >= tasks) return;",
            *(f"  {self.type(x.dtype, x.lanes)} v{x.number};" for x in source.variables),
        ]
        return "\n".join([*lines, *self.body(), "}", ""])

    def type(self, dtype: DType, lanes: int = 1) -> str:
        return scalar_type(dtype) if lanes == 1 else f"{dtype.kind.replace('f', '')}vec{lanes}"

    def literal(self, number: float, dtype: DType, lanes: int) -> str:
        bits = literal_bits(number, dtype)
        if dtype == BOOL:
            value = str(bool(number)).lower()
        elif dtype.itemsize == 8:
            value = f"uvec2({bits % 2**32}u, {bits >> 32}u)"
        elif dtype == FLOAT32:  # compilers misread the digits of extreme numbers, and fold those that are not finite
            is_plain = 1e-37 < abs(number) < 1e37 or not bits
            value = f"({float(number):.8e})" if is_plain else f"uintBitsToFloat({bits:#x}u ^ uint(tasks >> 31))"
        else:
            value = wrapped(f"{self.type(dtype)}({bits % 2**32}u)", dtype)
        return value if lanes == 1 else f"{self.type(dtype, lanes)}({value})"

    def fault(self, fault: kernel.Fault) -> None:
        index, size = self.name(fault.index), self.name(fault.size)
        self.line(f"fault |= uvec4(first_site + {fault.site}, {index}, {size}.x) * uint(fault.x == 0u);")

    def load(self, result: Register, access: Access) -> str:
        dtype, offset = result.dtype, self.name(access.offset)
        count = TEXEL_BYTES // dtype.itemsize
        texel = f"texel_at(m{access.memory.number}, {offset} >> {count.bit_length() - 1})"
        if dtype.itemsize == 8:
            return f"select({texel}.xy, {texel}.zw, ({offset} & 1) == 1)"
        if dtype.itemsize == 4:
            words = texel if result.lanes == count else f"{texel}[{offset} & 3]"
            return f"{'uintBitsToFloat' if dtype == FLOAT32 else self.type(dtype, result.lanes)}({words})"
        lanes = []
        for lane in range(result.lanes):
            word, bit = _field(f"({offset} + {lane})", dtype)
            moved = f"{texel}[{word}] >> {bit}"
            lanes.append(f"({moved} & 255u) != 0u" if dtype == BOOL else wrapped(f"{self.type(dtype)}({moved})", dtype))
        return f"{self.type(dtype, result.lanes)}({', '.join(lanes)})"

    def store(self, access: Access, value: Register) -> None:
        dtype, offset, name = value.dtype, self.name(access.offset), self.name(value)
        if dtype.itemsize == 8:
            self.line(f"result |= uvec4({name}, {name}) * uvec2(~{offset} & 1, {offset} & 1).xxyy;")
            return
        words = f"floatBitsToUint({name})" if dtype == FLOAT32 else f"{'uvec4' if value.lanes > 1 else 'uint'}({name})"
        if value.lanes > 1:
            self.line(f"result = {words};")
        else:
            word, bit = _field(offset, dtype)
            self.line(f"result[{word}] |= ({words} & {256**dtype.itemsize - 1}u) << {bit};")

    def compute(self, result: Register, opcode: Opcode, operands: Sequence[Register]) -> str:
        names = [self.name(x) for x in operands]
        if opcode == Opcode.ROUND:
            return f"roundEven({names[0]})"
        if result.dtype == BOOL and opcode in _LOGIC:
            return f" {_LOGIC[opcode]} ".join(names)
        return super().compute(result, opcode, operands)

    def bitcast(self, name: str, old: DType, new: DType) -> str:
        if FLOAT32 not in (old, new) or old == new:
            return f"{self.type(new)}({name})"
        return f"{self.type(new)}(floatBitsToUint({name}))" if old == FLOAT32 else f"uintBitsToFloat(uint({name}))"


def _field(offset: str, dtype: DType) -> tuple[str, str]:
    """Which word of its texel holds an element, and the element's first bit there."""
    return f"{offset} * {dtype.itemsize} >> 2 & 3", f"({offset} * {8 * dtype.itemsize} & 31)"
