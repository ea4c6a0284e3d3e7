"""Prints a kernel as WGSL, with no optional feature.

A small integer lives in a 32-bit register, and shares a word of memory with its neighbours. A 64-bit one is two
words, and so is a float64, which is only moved. Binding 0 holds the launch's words, and the buffers follow.
"""

import math
import re
from collections.abc import Sequence
from functools import cache
from importlib import resources

import numpy as np

from chervil.devices.gpu.printer import Printer
from chervil.ir import kernel
from chervil.ir.dtypes import BOOL, FLOAT32, DType
from chervil.ir.kernel import Access, Kernel, Memory, Register

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "lt": "<", "le": "<="}
_ZEROS = ("tasks >> 31u", "first_site >> 31u")
_WIDE = {
    **{name: f"{name}64({{0}}, {{1}})" for name in ("add", "sub", "mul", "shl")},
    **{name: f"{name}_{{sign}}64({{0}}, {{1}})" for name in ("div", "shr", "lt")},
    **{name: f"{{0}} {_OPERATORS[name]} {{1}}" for name in ("and", "or", "xor")},
    "rem": "sub64({0}, mul64(div_{sign}64({0}, {1}), {1}))",
    "fma": "add64(mul64({0}, {1}), {2})",
    "neg": "neg64({0})",
    "abs": "abs64({0})",
    "not": "~{0}",
    "eq": "all({0} == {1})",
    "le": "!lt_{sign}64({1}, {0})",
    "min": "select({1}, {0}, lt_{sign}64({0}, {1}))",
    "max": "select({1}, {0}, lt_{sign}64({1}, {0}))",
}


def render(source: Kernel) -> str:
    return _Wgsl(source).text()


@cache
def _helpers() -> dict[str, str]:
    text = resources.files(__package__).joinpath("helpers.wgsl").read_text("utf-8")
    return {match[1]: match[0] for match in re.finditer(r"(?ms)^fn (\w+).*?^}\n", text)}


def _with_helpers(text: str) -> str:
    needed = [text]
    for part in needed:
        needed += [x for name, x in _helpers().items() if f"{name}(" in part and x not in needed]
    return "\n".join(reversed(needed))


def _type(dtype: DType, lanes: int = 1) -> str:
    scalar = "bool" if dtype == BOOL else "vec2u" if dtype.itemsize == 8 else f"{dtype.kind}32"
    return scalar if lanes == 1 else f"vec{lanes}<{scalar}>"


def _wrapped(expression: str, dtype: DType) -> str:
    """A 32-bit result, cut down to a small type's range."""
    if dtype == BOOL or (spare := 32 - 8 * dtype.itemsize) <= 0:
        return expression
    return f"((({expression}) << {spare}u) >> {spare}u)"


class _Wgsl(Printer):
    barrier = "workgroupBarrier()"

    def __init__(self, source: Kernel) -> None:
        super().__init__(source)
        self._literals: dict[str, str] = {}
        statements = list(kernel.walk(self.kernel.body))
        loads = [(x.access.memory, x.result.lanes) for x in statements if isinstance(x, kernel.Load)]
        stores = [(x.access.memory, x.value.lanes) for x in statements if isinstance(x, kernel.Store)]
        # Writing one lane of a vector in memory may write them all.
        self._of_vectors = {x for x, lanes in loads + stores if lanes > 1 and (x, 1) not in stores}
        self._atomic = {x.access.memory for x in statements if isinstance(x, kernel.AtomicMax)}
        self._atomic |= {x for x in self.written if self._is_packed(x)}

    def text(self) -> str:
        source, body = self.kernel, self.body()
        words = ["tasks", "first_site", *map(self.name, source.sizes)]
        buffers = [
            f"var<storage, {'read_write' if x in self.written else 'read'}> m{x.number}: array<{self._element(x)}>"
            for x in source.buffers
        ]
        bindings = [f"var<uniform> words: array<vec4i, {-(-len(words) // 4)}>", *buffers]
        bindings += ["var<storage, read_write> fault: array<atomic<i32>>"] * self.has_faults
        lines = [f"@group(0) @binding({number}) {binding};" for number, binding in enumerate(bindings)]
        for x in source.shared:
            length = x.length // (4 if x in self._of_vectors else 1)
            lines.append(f"var<workgroup> m{x.number}: array<{self._element(x)}, {length}>;")
        builtins = {
            "workgroup_id": "group: vec3u",
            "num_workgroups": "grid: vec3u",
            "local_invocation_index": "worker: u32",
        }
        lines += [
            f"@compute @workgroup_size({source.workers})",
            f"fn main({', '.join(f'@builtin({name}) {parameter}' for name, parameter in builtins.items())}) {{",
            *(f"  let {word} = words[{n // 4}][{n % 4}];" for n, word in enumerate(words)),
            f"  let {self.name(source.task)} = i32(group.y * grid.x + group.x);",
            f"  let {self.name(source.worker)} = i32(worker);",
            f"  if ({self.name(source.task)} >= tasks) {{ return; }}",
            *(f"  let {name} = {value};" for value, name in self._literals.items()),
            *(f"  var v{x.number}: {_type(x.dtype, x.lanes)};" for x in source.variables),
        ]
        return _with_helpers("\n".join([f"// {source.name}", *lines, *body, "}", ""]))

    def literal(self, register: Register) -> str:
        """Named by `let`, since WGSL refuses a constant expression that overflows, divides by 0 or is not finite."""
        number, dtype = register.literal, register.dtype
        assert number is not None
        bits = (
            int(np.array(number, dtype).view(f"uint{8 * dtype.itemsize}")) if dtype.kind == "f" else int(number) % 2**64
        )
        if dtype == BOOL:
            value = str(bool(number)).lower()
        elif dtype.itemsize == 8:
            value = f"vec2u({bits % 2**32}u, {bits >> 32}u)"
        elif dtype == FLOAT32:
            is_plain = 2.0**-126 <= abs(number) < math.inf or not bits
            value = f"{float(number).hex()}f" if is_plain else f"from_bits({bits:#x}u)"
        else:
            value = f"{_type(dtype)}({int(np.array(bits, np.uint64).astype(dtype))})"
        value = value if register.lanes == 1 else f"{_type(dtype, register.lanes)}({value})"
        return self._literals.setdefault(value, f"c{len(self._literals)}")

    def define(self, register: Register, expression: str) -> None:
        self.line(f"let {self.name(register)} = {expression};")

    def counter(self, name: str) -> str:
        return f"var {name}"

    def atomic_max(self, address: str, value: Register) -> str:
        return f"atomicMax({address}, {self.name(value)})"

    def fault(self, fault: kernel.Fault) -> None:
        index = self.name(fault.index)
        with self.block("if (atomicOr(&fault[0], 1) == 0)"):
            for word, value in enumerate(
                (f"first_site + {fault.site}", f"{index}.x", f"{index}.y", f"{self.name(fault.size)}.x")
            ):
                self.line(f"atomicStore(&fault[{word + 1}], i32({value}));")

    # Memory

    def _is_packed(self, memory: Memory) -> bool:
        return memory.dtype.itemsize < 4 and not memory.length

    def _element(self, memory: Memory) -> str:
        word = "u32" if self._is_packed(memory) else _type(memory.dtype)
        if memory in self._atomic:
            return f"atomic<{word}>"
        return f"vec4<{word}>" if memory in self._of_vectors and not self._is_packed(memory) else word

    def _field(self, access: Access, lane: int, lanes: int) -> tuple[str, str]:
        """The word that holds a small element, and the element's first bit. A vector starts a word."""
        offset, size = self.name(access.offset), access.memory.dtype.itemsize
        word = f"m{access.memory.number}[({offset} >> {3 - size}u){f' + {lane * size // 4}' * (lanes > 1)}]"
        return word, f"{lane * size % 4 * 8}u" if lanes > 1 else f"((u32({offset}) * {8 * size}u) & 31u)"

    def load(self, result: Register, access: Access) -> str:
        memory, offset, dtype = access.memory, self.name(access.offset), result.dtype
        if self._is_packed(memory):
            lanes = []
            for word, bit in (self._field(access, lane, result.lanes) for lane in range(result.lanes)):
                moved = f"{f'atomicLoad(&{word})' if memory in self._atomic else word} >> {bit}"
                lanes.append(
                    f"(({moved}) & 255u) != 0u" if dtype == BOOL else _wrapped(f"{_type(dtype)}({moved})", dtype)
                )
        elif memory in self._of_vectors:
            return f"m{memory.number}[{offset} >> 2u]{f'[{offset} & 3]' * (result.lanes == 1)}"
        else:
            lanes = [f"m{memory.number}[{offset}{f' + {lane}' * (lane > 0)}]" for lane in range(result.lanes)]
        return lanes[0] if result.lanes == 1 else f"{_type(dtype, result.lanes)}({', '.join(lanes)})"

    def store(self, access: Access, value: Register) -> None:
        memory, offset, name = access.memory, self.name(access.offset), self.name(value)
        lanes = [name] if value.lanes == 1 else [f"{name}[{lane}]" for lane in range(value.lanes)]
        if self._is_packed(memory):
            mask, words = f"{256**memory.dtype.itemsize - 1}u", dict[str, list[str]]()
            for lane, element in enumerate(lanes):
                word, bit = self._field(access, lane, value.lanes)
                words.setdefault(word, []).append(f"((u32({element}) & {mask}) << {bit})")
            for word, fields in words.items():
                if value.lanes > 1:
                    self.line(f"atomicStore(&{word}, {' | '.join(fields)});")
                else:  # other workers may be writing the word's other elements
                    self.line(f"atomicAnd(&{word}, ~({mask} << {bit}));")
                    self.line(f"atomicOr(&{word}, {fields[0]});")
        elif memory in self._of_vectors:
            self.line(f"m{memory.number}[{offset} >> 2u] = {name};")
        else:
            for lane, element in enumerate(lanes):
                self.line(f"m{memory.number}[{offset}{f' + {lane}' * (lane > 0)}] = {element};")

    # Arithmetic

    def compute(self, result: Register, function: str, operands: Sequence[Register]) -> str:
        if function == "extract":
            return f"{self.name(operands[0])}[{operands[1].literal}]"
        names, dtype = [self.name(x) for x in operands], operands[-1].dtype
        match function:
            case "pack":
                return f"{_type(dtype, result.lanes)}({', '.join(names)})"
            case "where":
                return f"select({names[2]}, {names[1]}, {names[0]})"
            case "bitcast":
                return f"bitcast<{_type(result.dtype)}>({names[0]})"
            case "widen_float16":
                return f"widen_float16({names[0]})"
            case "truncate":
                return f"i32({names[0]})"
            case "cast":
                return self._cast(names[0], dtype, result.dtype)
            case "abs" if dtype.kind == "u":
                return names[0]
        if dtype.itemsize == 8:
            assert dtype.kind != "f"
            return _WIDE[function].format(*names, sign=dtype.kind)
        if dtype == FLOAT32:
            return self._of_floats(function, operands)
        return self._of_integers(function, names, dtype)

    def _of_floats(self, function: str, operands: Sequence[Register]) -> str:
        def compare(operator: str, left: Register, right: Register) -> str:
            """A compiler may assume that there is no NaN, but not that it knows the bits."""
            unknown = dict.fromkeys(self.name(x) for x in (left, right) if x.literal is None or math.isnan(x.literal))
            tests = [] if left is right and operator != "<" else [f"({self.name(left)} {operator} {self.name(right)})"]
            return " & ".join(tests + [f"!is_nan({name})" for name in unknown]) or "true"

        first, last = operands[0], operands[-1]
        if function in _COMPARISONS:
            return compare(_COMPARISONS[function], first, last)
        if function in ("min", "max"):
            wins = compare("<", first, last) if function == "min" else compare("<", last, first)
            return f"select({self.name(last)}, {self.name(first)}, {wins})"
        # WGSL lets a compiler regroup sums and take x * 0 or x - x for 0, which it cannot with unknown operands.
        veiled = [f"veiled({self.name(x)}, {_ZEROS[position % 2]})" for position, x in enumerate(operands)]
        if function in _OPERATORS:
            return f" {_OPERATORS[function]} ".join(veiled)
        if function == "fma" and any(x.literal is not None for x in operands[:2]):
            return f"fma({', '.join(veiled)})"
        assert function in ("neg", "abs", "floor", "ceil", "round", "sqrt", "fma"), function
        return f"{'-' if function == 'neg' else function}({', '.join(map(self.name, operands))})"

    def _of_integers(self, function: str, names: Sequence[str], dtype: DType) -> str:
        a, b = names[0], names[-1]
        if function in _COMPARISONS or (dtype == BOOL and function == "xor"):
            return f"{a} {_COMPARISONS.get(function, '!=')} {b}"
        forms = {
            **{name: f"{a} {operator} {b}" for name, operator in _OPERATORS.items()},
            **{name: f"{name}({', '.join(names)})" for name in ("min", "max", "abs")},
            "rem": f"{a} - {a} / {b} * {b}",  # some drivers get the sign of % wrong
            "shl": f"{a} << u32({b})",
            "shr": f"{a} >> u32({b})",
            "neg": f"{_type(dtype)}() - {a}",
            "not": f"{'!' if dtype == BOOL else '~'}{a}",
            "fma": f"{a} * {names[len(names) // 2]} + {b}",
        }
        return _wrapped(forms[function], dtype)

    def _cast(self, name: str, old: DType, new: DType) -> str:
        if new == BOOL:
            return (
                f"(bitcast<u32>({name}) << 1u) != 0u"
                if old == FLOAT32
                else f"any(vec2({name}) != vec2({_type(old)}()))"
            )
        if old == FLOAT32:
            return f"f32_to_{new.kind}{8 * new.itemsize}({name})"
        if old.itemsize == 8:
            low = _wrapped(f"{_type(new)}({name}.x)", new)
            return f"{old.kind}64_to_f32({name})" if new == FLOAT32 else name if new.itemsize == 8 else low
        if new.itemsize == 8:
            return f"vec2u(u32({name}), {f'u32({name} >> 31u)' if old.kind == 'i' else '0u'})"
        return _wrapped(f"{_type(new)}({name})", new)
