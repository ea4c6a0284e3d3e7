"""Names a kernel by its contents, so that equal kernels are compiled once, and found in the cache."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from chervil.ir import kernel
from chervil.ir.kernel import Kernel, Statement


def named(source: Kernel) -> Kernel:
    """With a hash after its name."""
    declared = [value for name, value in vars(source).items() if name not in ("name", "variables", "body")]
    text = "\n".join([repr(declared), *_lines(source.body)])
    return replace(source, name=f"{source.name}_{hashlib.blake2s(text.encode(), digest_size=12).hexdigest()}")


def _lines(statements: Sequence[Statement]) -> Iterator[str]:
    """Like `repr`, but quick for the common statements. A register's definition gives its type."""
    for x in statements:
        if type(x) is kernel.Compute:
            yield f"{x.result!r} {x.opcode!r} {[y.number or y for y in x.operands]}"
        elif type(x) is kernel.Get:
            yield f"{x.result!r} get {x.variable.number}"
        elif type(x) is kernel.Set:
            yield f"set {x.variable.number} {x.value.number or x.value!r}"
        elif type(x) is kernel.Load or type(x) is kernel.Store:
            at, register = x.access, x.result if isinstance(x, kernel.Load) else x.value
            place = at.memory.number, at.offset.number or at.offset, at.mask, at.is_aligned, at.stride
            yield f"{type(x).__name__} {register!r} {place}"
        elif isinstance(x, kernel.Nest):
            yield f"{type(x).__name__} {[value for name, value in vars(x).items() if name != 'body']}"
            yield from _lines(x.body)
            yield "end"
        else:
            yield repr(x)
