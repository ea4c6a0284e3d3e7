"""Device functions that each wrap one PTX instruction. A name is also that of the function in generated source."""

from collections.abc import Sequence
from itertools import count

from chervil.ir.target.matrix import MatrixInstruction

_SHARED = '"r"((unsigned)__cvta_generic_to_shared(shared))'


def _function(result: str, head: str, instruction: str, operands: str, is_pure: bool = True) -> str:
    """The instruction writes `y`. One that threads execute together is not pure, or it might move into a branch."""
    statement = f'asm{" volatile" * (not is_pure)}("{instruction};" {operands});'
    lines = [statement] if result == "void" else [f"{result} y;", statement, "return y;"]
    return f"__device__ __forceinline__ {result} {head} {{\n" + "".join(f"  {x}\n" for x in lines) + "}\n"


def _binary(name: str, instruction: str) -> str:
    """The instruction puts its first operand in the high half."""
    return _function(
        "int", f"{name}(float low, float high)", f"{instruction} %0, %1, %2", ': "=r"(y) : "f"(high), "f"(low)'
    )


def _dot(name: str, a_type: str) -> str:
    operands = ': "=r"(y) : "r"(a), "r"(b), "r"(c)'
    return _function("int", f"{name}(int a, int b, int c)", f"dp4a.{a_type}.s32 %0, %1, %2, %3", operands)


# By their opcodes.
FUNCTIONS = {
    "widen_float16": _function("float", "widen_float16(unsigned short x)", "cvt.f32.f16 %0, %1", ': "=f"(y) : "h"(x)'),
    # Turing cannot convert a pair at once. The assembler joins the two where it can.
    "pack_float16": _function(
        "unsigned short", "narrow_float16(float x)", "cvt.rn.f16.f32 %0, %1", ': "=h"(y) : "f"(x)'
    )
    + "__device__ __forceinline__ int pack_float16(float low, float high) {\n"
    + "  return narrow_float16(low) | (unsigned)narrow_float16(high) << 16;\n}\n",
    "pack_bfloat16": _binary("pack_bfloat16", "cvt.rn.bf16x2.f32"),
    "round_tf32": _function("int", "round_tf32(float x)", "cvt.rna.tf32.f32 %0, %1", ': "=r"(y) : "f"(x)'),
    "exp2": _function("float", "fast_exp2(float x)", "ex2.approx.ftz.f32 %0, %1", ': "=f"(y) : "f"(x)'),
    "dot_int8": _dot("dot_int8", "s32"),
    "dot_uint8": _dot("dot_uint8", "u32"),
}
COPY_ASYNC = _function(
    "void",
    "copy_async(void* shared, const void* source, int bytes)",
    "cp.async.cg.shared.global [%0], [%1], 16, %2",
    f':: {_SHARED}, "l"(source), "r"(bytes) : "memory"',
    is_pure=False,
)
COMMIT = 'asm volatile("cp.async.commit_group;" ::: "memory");'
WAIT = 'asm volatile("cp.async.wait_group {pending};" ::: "memory");'


def _lanes(constraint: str, name: str, lanes: int) -> list[str]:
    return [f'"{constraint}"({name}{f".lane[{n}]" * (lanes > 1)})' for n in range(lanes)]


def _groups(*fragments: Sequence[str]) -> str:
    numbers = count()
    return ", ".join("{" + ", ".join(f"%{next(numbers)}" for _ in x) + "}" for x in fragments)


def mma(instruction: MatrixInstruction, types: Sequence[str], lanes: Sequence[int]) -> tuple[str, str]:
    """The name and the definition. `types` and `lanes` are those of A, B and the sums."""
    name, kind = instruction.opcode.replace(".", "_"), "f" if instruction.sum_type == "float32" else "r"
    results, operands = _lanes(f"={kind}", "y", lanes[2]), [*map(_lanes, ("r", "r", kind), "abc", lanes)]
    head = f"{name}({', '.join(f'{x} {parameter}' for x, parameter in zip(types, 'abc'))})"
    constraints = f": {', '.join(results)} : {', '.join(x for fragment in operands for x in fragment)}"
    return name, _function(types[2], head, f"{instruction.opcode} {_groups(results, *operands)}", constraints, False)


def load_matrices(result_type: str, lanes: int, is_transposed: bool) -> tuple[str, str]:
    """The name and the definition."""
    form, results = f"x{lanes}" + ".trans" * is_transposed, _lanes("=r", "y", lanes)
    name = f"ldmatrix_{form.replace('.', '_')}"
    instruction = f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {_groups(results)}, [%{lanes}]"
    constraints = f': {", ".join(results)} : {_SHARED} : "memory"'
    return name, _function(result_type, f"{name}(const void* shared)", instruction, constraints, False)
