"""Prints a kernel as WGSL. It needs an optional feature only where the target has it.

A small integer shares a word of memory with its neighbours. Binding 0 holds the launch's arguments, then buffers.
"""

import math
from collections.abc import Sequence

import numpy as np

from chervil.devices.gpu.shader_printer import ShaderPrinter, literal_bits, scalar_type, with_helpers, wrapped
from chervil.devices.webgpu import features
from chervil.ir import kernel
from chervil.ir.dtypes import BOOL, FLOAT32, DType
from chervil.ir.kernel import Access, Kernel, Memory, Opcode, Register


def render(source: Kernel, has_float16: bool = False) -> str:
    return _WgslPrinter(source, has_float16).text()


class _WgslPrinter(ShaderPrinter):
    conjunction = " & "
    barrier = "workgroupBarrier()"
    buffer_barrier = "storageBarrier(); workgroupBarrier()"
    forever, counter_declaration, register_declaration = "loop", "var", "let"

    def __init__(self, source: Kernel, has_float16: bool) -> None:
        super().__init__(source)
        self._has_float16 = has_float16
        self._literals: dict[str, str] = {}
        statements = list(kernel.walk(self.kernel.body))
        loads = [(x.access.memory, x.result.lanes) for x in statements if isinstance(x, kernel.Load)]
        values = [(x.access.memory, x.value) for x in statements if isinstance(x, kernel.Store)]
        stores = [(memory, value.lanes) for memory, value in values]
        self._definitions = {x.result: x for x in statements if isinstance(x, kernel.Compute)}
        # Writing one lane of a vector in memory may write them all.
        self._vectorized = {x for x, lanes in loads + stores if lanes > 1 and (x, 1) not in stores}
        self._atomic = {x.access.memory for x in statements if isinstance(x, kernel.Atomic)}
        in_parts = {x for x, lanes in stores if lanes == 1 and self._is_packed(x)}
        # An array of f16 needs no atomics for that. It serves where floats are narrowed, as WGSL has no 16-bit bitcast.
        self._halves = in_parts - {x for x, _ in loads} - {x for x, value in values if not self._narrowed(value)}
        self._atomic |= in_parts - self._halves

    def text(self) -> str:
        source, body = self.kernel, self.body()
        buffers = [
            f"var<storage, {'read_write' if x in self.written else 'read'}> m{x.number}: array<{self._element(x)}>"
            for x in source.buffers
        ]
        bindings = [f"var<uniform> arguments: array<vec4i, {-(-len(self.arguments) // 4)}>", *buffers]
        bindings += ["var<storage, read_write> fault: array<atomic<i32>>"] * self.has_faults
        lines = [f"@group(0) @binding({number}) {binding};" for number, binding in enumerate(bindings)]
        for x in source.shared:
            length = x.length // (4 if x in self._vectorized else 1)
            lines.append(f"var<workgroup> m{x.number}: array<{self._element(x)}, {length}>;")
        builtins = {
            "workgroup_id": "group: vec3u",
            "num_workgroups": "grid: vec3u",
            "local_invocation_index": "thread: u32",
        }
        lines += [
            f"@compute @workgroup_size({source.workgroup_size})",
            f"fn main({', '.join(f'@builtin({name}) {parameter}' for name, parameter in builtins.items())}) {{",
            *(f"  let {name} = arguments[{n // 4}][{n % 4}];" for n, name in enumerate(self.arguments)),
            f"  let {self.name(source.task)} = i32(group.y * grid.x + group.x);",
            f"  let {self.name(source.thread)} = i32(thread);",
            f"  if ({self.name(source.task)} >= tasks) {{ return; }}",
            *(f"  let {name} = {value};" for value, name in self._literals.items()),
            *(f"  var v{x.number}: {self.type(x.dtype, x.lanes)};" for x in source.variables),
            *(f"  var m{x.number}: array<{self.type(x.dtype)}, {x.length}>;" for x in source.private),
        ]
        text = with_helpers("\n".join([f"// {source.name}", *lines, *body, "}", ""]), __package__, "helpers.wgsl")
        return "enable f16;\n" * ("vec2h(" in text) + text

    def type(self, dtype: DType, lanes: int = 1) -> str:
        return scalar_type(dtype) if lanes == 1 else f"vec{lanes}<{scalar_type(dtype)}>"

    def literal(self, number: float, dtype: DType, lanes: int) -> str:
        """Named by `let`, since WGSL refuses a constant expression that overflows, divides by 0 or is not finite."""
        bits = literal_bits(number, dtype)
        if dtype == BOOL:
            value = str(bool(number)).lower()
        elif dtype.itemsize == 8:
            value = f"vec2u({bits % 2**32}u, {bits >> 32}u)"
        elif dtype == FLOAT32:
            is_plain = 2.0**-126 <= abs(number) < math.inf or not bits
            # NVIDIA's compiler takes a known -0 for 0.
            value = f"{float(number).hex()}f" if is_plain else f"opaque(from_bits({bits:#x}u), tasks >> 31u)"
        else:
            value = f"{self.type(dtype)}({int(np.array(bits, np.uint64).astype(dtype))})"
        value = value if lanes == 1 else f"{self.type(dtype, lanes)}({value})"
        return self._literals.setdefault(value, f"c{len(self._literals)}")

    def communicate(self, statement: kernel.Communication) -> str:
        if isinstance(statement, kernel.HasFault):
            return "atomicLoad(&fault[0]) != 0"
        if isinstance(statement, kernel.Shuffle):
            return features.SHUFFLE.format(self.name(statement.value), statement.distance)
        address = f"&m{statement.access.memory.number}[{self.name(statement.access.offset)}]"
        if isinstance(statement, kernel.UniformLoad):
            return f"workgroupUniformLoad({address})"
        operands = list(map(self.name, statement.operands))
        if statement.opcode != kernel.AtomicOp.COMPARE_EXCHANGE:
            return f"atomic{statement.opcode.title()}({address}, {operands[0]})"
        old = f"old{statement.result.number}"
        self.line(f"var {old}: {self.type(statement.result.dtype)};")
        with self.block("loop"):  # the weak form may fail though the values are equal
            self.line(f"let tried = atomicCompareExchangeWeak({address}, {', '.join(operands)});")
            self.line(f"{old} = tried.old_value;")
            self.line(f"if (tried.exchanged || {old} != {operands[0]}) {{ break; }}")
        return old

    def fault(self, fault: kernel.Fault) -> None:
        index = self.name(fault.index)
        with self.block("if (atomicOr(&fault[0], 1) == 0)"):
            for word, value in enumerate((self.site(fault), f"{index}.x", f"{index}.y", f"{self.name(fault.size)}.x")):
                self.line(f"atomicStore(&fault[{word + 1}], i32({value}));")

    # Memory

    def _is_packed(self, memory: Memory) -> bool:
        return memory.dtype.itemsize < 4 and not memory.length

    def _has_pairs(self, memory: Memory) -> bool:
        """Whether an element is the two words of a vector of 16-bit numbers."""
        return memory in self._vectorized and self._is_packed(memory) and memory.dtype.itemsize == 2

    def _narrowed(self, value: Register) -> list[Register]:
        """The float32 scalars whose float16 bits these lanes are, or none."""
        match self._definitions.get(value):
            case kernel.Compute(_, Opcode.PACK, lanes) if all(parts := list(map(self._narrowed, lanes))):
                return [x for (x,) in parts]
            case kernel.Compute(_, Opcode.CAST, (word,)) if value.dtype == np.uint16:
                source = self._definitions.get(word)
                return [source.operands[0]] if source and source.opcode == Opcode.PACK_FLOAT16 else []
        return []

    def _element(self, memory: Memory) -> str:
        if memory in self._halves or self._has_pairs(memory):
            return "f16" if memory in self._halves else "vec2u"
        # NVIDIA's Vulkan driver loses bools in workgroup memory.
        word = "u32" if self._is_packed(memory) or memory.dtype == BOOL else self.type(memory.dtype)
        if memory in self._atomic:
            return f"atomic<{word}>"
        return f"vec4<{word}>" if memory in self._vectorized and not self._is_packed(memory) else word

    def _field(self, access: Access, lane: int, lanes: int) -> tuple[str, str]:
        """The word that holds a small element, and the element's first bit. A vector starts a word."""
        offset, size = self.name(access.offset), access.memory.dtype.itemsize
        word = f"m{access.memory.number}[({offset} >> {3 - size}u){f' + {lane * size // 4}' * (lanes > 1)}]"
        if self._has_pairs(access.memory):
            word = f"m{access.memory.number}[{offset} >> 2u][{lane // 2 if lanes > 1 else f'({offset} >> 1u) & 1'}]"
        return word, f"{lane * size % 4 * 8}u" if lanes > 1 else f"((u32({offset}) * {8 * size}u) & 31u)"

    def load(self, result: Register, access: Access) -> str:
        loaded = self._loaded(result, access)
        return f"{self.type(BOOL, result.lanes)}({loaded})" if result.dtype == BOOL else loaded

    def _loaded(self, result: Register, access: Access) -> str:
        memory, offset, dtype = access.memory, self.name(access.offset), result.dtype
        if self._is_packed(memory):
            lanes, fields = [], [self._field(access, lane, result.lanes) for lane in range(result.lanes)]
            if self._has_pairs(memory) and result.lanes > 1:
                self.line(f"let pair{result.number} = m{memory.number}[{offset} >> 2u];")
                fields = [(f"pair{result.number}[{lane // 2}]", bit) for lane, (_, bit) in enumerate(fields)]
            for word, bit in fields:
                moved = f"{f'atomicLoad(&{word})' if memory in self._atomic else word} >> {bit}"
                lanes.append(
                    f"(({moved}) & 255u) != 0u" if dtype == BOOL else wrapped(f"{self.type(dtype)}({moved})", dtype)
                )
        elif memory in self._atomic:
            return f"atomicLoad(&m{memory.number}[{offset}])"
        elif memory in self._vectorized:
            return f"m{memory.number}[{offset} >> 2u]{f'[{offset} & 3]' * (result.lanes == 1)}"
        else:
            lanes = [f"m{memory.number}[{offset}{f' + {lane}' * (lane > 0)}]" for lane in range(result.lanes)]
        return lanes[0] if result.lanes == 1 else f"vec{result.lanes}({', '.join(lanes)})"

    def store(self, access: Access, value: Register) -> None:
        memory, offset, name = access.memory, self.name(access.offset), self.name(value)
        if value.dtype == BOOL:
            name = f"{self.type(np.dtype(np.uint32), value.lanes)}({name})"
        lanes = [name] if value.lanes == 1 else [f"{name}[{lane}]" for lane in range(value.lanes)]
        if memory in self._halves:
            for lane, x in enumerate(self._narrowed(value)):
                self.line(f"m{memory.number}[{offset} + {lane}] = f16({self.opaque(x)});")
        elif self._is_packed(memory):
            self._store_packed(access, lanes)
        elif memory in self._atomic:
            self.line(f"atomicStore(&m{memory.number}[{offset}], {name});")
        elif memory in self._vectorized:
            self.line(f"m{memory.number}[{offset} >> 2u] = {name};")
        else:
            for lane, element in enumerate(lanes):
                self.line(f"m{memory.number}[{offset}{f' + {lane}' * (lane > 0)}] = {element};")

    def _store_packed(self, access: Access, lanes: Sequence[str]) -> None:
        memory, fields = access.memory, dict[str, list[str]]()
        mask = f"{256**memory.dtype.itemsize - 1}u"
        for lane, element in enumerate(lanes):
            word, bit = self._field(access, lane, len(lanes))
            fields.setdefault(word, []).append(f"((u32({element}) & {mask}) << {bit})")
        words = {word: " | ".join(parts) for word, parts in fields.items()}
        if len(lanes) == 1:  # other threads may be writing the word's other elements
            self.line(f"atomicAnd(&{word}, ~({mask} << {bit}));")
            self.line(f"atomicOr(&{word}, {words[word]});")
        elif self._has_pairs(memory):
            self.line(f"m{memory.number}[{self.name(access.offset)} >> 2u] = vec2u({', '.join(words.values())});")
        else:
            for word, bits in words.items():
                self.line(f"atomicStore(&{word}, {bits});" if memory in self._atomic else f"{word} = {bits};")

    # Arithmetic

    def compute(self, result: Register, opcode: Opcode, operands: Sequence[Register]) -> str:
        match opcode:
            case Opcode.WIDEN_FLOAT16 if self._has_float16:
                return features.WIDEN_FLOAT16.format(self.name(operands[0]))
            case Opcode.PACK_FLOAT16:  # opaque, so that no compiler takes narrowing and widening to cancel
                return f"{features.PACK_FLOAT16.format(*map(self.opaque, operands))} ^ (tasks >> 31u)"
            case Opcode.DOT_INT8:
                return features.DOT.format(*map(self.name, operands))
        return super().compute(result, opcode, operands)

    def bitcast(self, name: str, old: DType, new: DType) -> str:
        return f"bitcast<{self.type(new)}>({name})"
