"""Counter-based random numbers: a function of a key and an index, which any kernel can compute on any threads."""

import hashlib
import math
from typing import ClassVar

from chervil.frozen import frozen
from chervil.ir import build, dims
from chervil.ir.build import elementwise
from chervil.ir.dims import Shape, Symbol
from chervil.ir.dtypes import INT32, DType
from chervil.ir.graph import Node, Op, TensorType, Value
from chervil.ir.plan import DRAWN_BITS


@frozen
class DrawKey(Op):
    """Binds a symbol to random bits, as `plan.Draw` does."""

    symbol: Symbol
    seed: int | None
    is_effect: ClassVar[bool] = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return ()

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.symbol,)


@frozen
class Uniform(Op):
    """Numbers from 0 to below 1, for the two int32 words of a key. Those of another `stream` are independent."""

    result: TensorType
    stream: int

    def infer(self, *inputs: TensorType) -> TensorType:
        return self.result


def drawn(shape: Shape, dtype: DType, distribution: str, seed: float | None, effects: list[Node]) -> Value:
    """Like `hosted.random`, with other numbers."""
    key = []
    for word in range(2):
        symbol = Symbol(f"$$key{len(effects)}", 0, 2**DRAWN_BITS - 1)
        digest = hashlib.blake2s(repr((seed, word)).encode(), digest_size=7).digest()
        effects.append(Node(DrawKey(symbol, None if seed is None else int.from_bytes(digest)), ()))
        key.append(build.cast(build.sizes([symbol], ()), INT32))
    flat = TensorType(dtype, (dims.product(shape),))
    x, angle = (build.apply(Uniform(flat, stream), *key) for stream in range(2))
    if distribution == "normal":  # by Box and Muller's method
        radius = elementwise("sqrt", build.mul(elementwise("log", build.sub(1, x)), -2))
        x = build.mul(radius, elementwise("cos", build.mul(angle, 2 * math.pi)))
    return build.reshape(x, shape)
