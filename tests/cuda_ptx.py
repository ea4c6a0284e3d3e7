"""Turns the asm statements of CUDA C into calls of the models in cuda_ptx.h."""

import re
from itertools import product


def _vector(registers):
    return "{" + ",".join("r" * registers) + "}"


def _mma(shape, a, b, c, *registers):
    return f"mma.sync.aligned.{shape}.row.col.{c}.{a}.{b}.{c}", ",".join(map(_vector, (registers[-1], *registers)))


_BYTES = list(product(("s8", "u8"), repeat=2))
# The operands of each opcode: h, r and l have 16, 32 and 64 bits, and n is a constant.
FORMS = dict(
    [
        _mma("m16n8k8", "f16", "f16", "f32", 2, 1, 4),
        _mma("m16n8k16", "f16", "f16", "f32", 4, 2, 4),
        _mma("m16n8k16", "bf16", "bf16", "f32", 4, 2, 4),
        _mma("m16n8k8", "tf32", "tf32", "f32", 4, 2, 4),
        *(_mma("m8n8k16", a, b, "s32", 1, 1, 2) for a, b in _BYTES),
        *(_mma("m16n8k32", a, b, "s32", 4, 2, 4) for a, b in _BYTES),
        *(
            (f"ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16", f"{_vector(count)},[r]")
            for count, trans in product((1, 2, 4), ("", ".trans"))
        ),
        *((f"cp.async.{cache}.shared.global", "[r],[l],n,r") for cache in ("ca", "cg")),
        ("cp.async.commit_group", ""),
        ("cp.async.wait_group", "n"),
        ("cp.async.wait_all", ""),
        ("cvt.f32.f16", "r,h"),
        *((f"cvt.rn.{half}.f32", "h,r") for half in ("f16", "bf16")),
        *((f"cvt.rn.{half}x2.f32", "r,r,r") for half in ("f16", "bf16")),
        ("cvt.rna.tf32.f32", "r,r"),
        ("ex2.approx.ftz.f32", "r,r"),
        *((f"dp4a.{a}32.{b}32", "r,r,r,r") for a, b in product("su", repeat=2)),
    ]
)
OPCODES = list(FORMS)

_STATEMENT = re.compile(r'\b(?:asm|__asm__)\s*(volatile|__volatile__)?\s*\(\s*"([^"]*)"([^;\n]*)\)\s*;')
_BINDING = re.compile(r'"([=+]?)(\w)"\s*\(')
_OPERAND = re.compile(r"%(\d+)(\+\d+)?|\w+")
_NO_EFFECT = re.compile(r"::cta|\.L2::\d+B")


class UnknownPtx(AssertionError):
    pass


def _model(opcode):
    return "ptx_" + opcode.replace(".", "_")


DECLARATIONS = f'extern "C" PtxModel {", ".join(map(_model, OPCODES))};\n'


def translate(source):
    source = _STATEMENT.sub(_call, source)
    if left := re.search(r"(?m)^.*\b(asm|__asm__)\b.*", source):
        raise UnknownPtx(f"an asm statement must have one line and one string: {left[0].strip()}")
    return source


def _bindings(text):
    """The modifier, constraint and C expression of %0, %1 and so on."""
    for match in _BINDING.finditer(text):
        end, depth = match.end(), 1
        while depth:
            depth += {"(": 1, ")": -1}.get(text[end], 0)
            end += 1
        yield *match.groups(), text[match.end() - 1 : end]


def _call(statement):
    def require(condition, complaint):
        if not condition:
            raise UnknownPtx(f"{complaint}: {statement[0]}")

    is_volatile, text, rest = statement.groups()
    instruction = re.fullmatch(r"\s*([\w.:]+)([^;]*);\s*", re.sub(r"\\[nt]", " ", text))
    require(instruction and rest.strip()[:1] in ("", ":"), "an asm statement must have one instruction")
    opcode, operands = _NO_EFFECT.sub("", instruction[1]), instruction[2].replace(" ", "")
    require(opcode in FORMS, "the stand-in has no model of this instruction")
    require(is_volatile or not opcode.startswith("ldmatrix"), "the compiler may move a load that is not volatile")
    if opcode.endswith(".global") and operands.count(",") == 2:
        operands += operands[operands.rindex(",") :]  # src-size is cp-size unless given

    bindings, form = list(_bindings(rest)), FORMS[opcode]
    widths, found = re.findall(r"\w", form), list(_OPERAND.finditer(operands))
    require(_OPERAND.sub("x", operands) == re.sub(r"\w", "x", form), f"the operands must be {form}")
    results = 0 if opcode.startswith("cp.") else form.partition("}")[0].count("r") if "{" in form else 1
    before, after = [], []
    for n, (width, operand) in enumerate(zip(widths, found)):
        constant = "", "n", re.sub("^0[fF]", "0x", operand[0])
        modifier, constraint, value = bindings[int(operand[1])] if operand[1] else constant
        require(constraint in {"r": "rfn"}.get(width, width), f"the operands must be {form}")
        slot = f"ptx_operands[{n}].{constraint.replace('n', 'r')}"
        if n < results:
            require(modifier, f"{operand[0]} is written but is not an output")
            after.append(f"{value} = {slot};")
        else:
            require(modifier != "=", f"{operand[0]} is read but is not an input")
            cast = "(unsigned long long)" * (constraint == "l")  # of a pointer
            before.append(f"{slot} = {cast}{value}{operand[2] or ''};")
    written = [x[0] for x in found[:results]]
    outputs = [f"%{n}" for n, (modifier, *_) in enumerate(bindings) if modifier]
    require(sorted(written) == sorted(outputs), "each output must be written once")
    call = f"{_model(opcode)}(ptx_operands, {OPCODES.index(opcode)}, __builtin_return_address(0));"
    return f"do {{ PtxOperand ptx_operands[{len(found)}]; {' '.join([*before, call, *after])} }} while (0);"
