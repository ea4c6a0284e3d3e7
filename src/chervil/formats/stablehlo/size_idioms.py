"""JAX's `//`, `%` and `max` on sizes. Folded step by step, a few strided layers would make huge dims of them."""

from chervil.formats.building.arithmetic import sign_of
from chervil.formats.building.region import Region
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.build import Operand, both, elementwise, less, where
from chervil.ir.dims import Dim
from chervil.ir.graph import Value


def unequal(a: Value, b: Operand) -> Value:
    return build.logical_not(build.equal(a, b))


def floor_div_or_mod(region: Region, choice: Value) -> Value | None:
    """The size that a `where` gives, if it corrects a quotient or a remainder by a positive constant."""
    truncated = choice.node.inputs[2]
    if choice.rank or not dtypes.is_integer(choice.dtype) or truncated.op.label not in ("div", "rem"):
        return None
    a, b = truncated.node.inputs
    rest = elementwise("rem", a, b)
    if truncated.op == ops.Elementwise("div"):
        function, corrected, is_off = _quotient, build.sub(truncated, 1), unequal(sign_of(a), sign_of(b))
    else:
        function, corrected, is_off = _remainder, build.add(truncated, b), unequal(less(rest, 0), less(b, 0))
    if not _is_same(region, choice, where(both(is_off, unequal(rest, 0)), corrected, truncated)):
        return None
    size, divisor = region.folder.symbolic(a), region.folder.static(b)
    if size is None or divisor is None or divisor <= 0:
        return None
    return build.cast(build.sizes([function(size.item(), int(divisor))], ()), choice.dtype)


def known_maximum(region: Region, a: Value, b: Value) -> Value | None:
    """One of two sizes, if it is never the smaller, as with the padding that JAX works out for "SAME"."""
    if a.rank or b.rank or not dtypes.is_integer(a.dtype):
        return None
    left, right = region.folder.symbolic(a), region.folder.symbolic(b)
    if left is None or right is None:
        return None
    return (
        a
        if _is_non_negative(left.item() - right.item())
        else b
        if _is_non_negative(right.item() - left.item())
        else None
    )


def _is_non_negative(size: Dim) -> bool:
    """k * (n // k) lies from n - k + 1 to n, which `dims.at_most` does not know."""
    for (atom, *others), factor in (term for term in dims.terms_of(size).items() if term[0]):
        if not others and isinstance(atom, dims.Call) and atom.function == "floordiv":
            n, k = atom.args
            if not isinstance(k, int) or factor % k:
                continue
            if _is_non_negative(size + factor // k * (n - (k - 1) * (factor > 0) - k * atom)):
                return True
    return dims.bounds(size)[0] >= 0


def _quotient(size: Dim, divisor: int) -> Dim:
    """JAX rounds up by -(-n // k). In the usual form, such quotients of quotients merge."""
    return -dims.ceildiv(-size, divisor) if dims.at_most(size, 0) else size // divisor


def _remainder(size: Dim, divisor: int) -> Dim:
    return size - divisor * _quotient(size, divisor)


def _is_same(region: Region, a: Value, b: Value) -> bool:
    if a == b:
        return True
    if region.folder.is_static(a) and region.folder.is_static(b):
        return a.type == b.type and bool(region.folder.static(a) == region.folder.static(b))
    return a.op == b.op and all(_is_same(region, *pair) for pair in zip(a.node.inputs, b.node.inputs))
