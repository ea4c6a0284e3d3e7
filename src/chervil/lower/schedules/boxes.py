"""What the CPU's and the GPU's non-maximum suppression share."""

from collections.abc import Sequence
from typing import TypeAlias

from chervil.ir.dims import Dim
from chervil.ir.graph import Value
from chervil.lower.codegen import functions
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Elements

Box: TypeAlias = Sequence[Reg]  # the low corner, then the high one


def corners(e: Elements, boxes: Value, image: Dim, number: Reg, is_centred: bool) -> Box:
    y, x, v, u = (e.at(boxes, [image, e.builder.bind(number, boxes.shape[1]), i]) for i in range(4))
    if is_centred:
        return y - v * 0.5, x - u * 0.5, y + v * 0.5, x + u * 0.5
    return [functions.elementwise(end, *pair) for end in ("min", "max") for pair in ((y, v), (x, u))]
