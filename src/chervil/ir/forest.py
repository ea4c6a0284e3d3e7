"""Ensembles of decision trees."""

from chervil.frozen import frozen
from chervil.ir import build, ops
from chervil.ir.composites import Composite
from chervil.ir.dtypes import INT32
from chervil.ir.graph import TensorType, Value

COLUMN, THRESHOLD, LEFT, RIGHT = range(4)
TREES_AT_ONCE = 8


@frozen
class Forest(Composite):
    """For (keys, nodes, trees, leaves): the reduction of the leaves that each row reaches, as [groups, width, rows].

    `keys` is integer [columns, rows]. A row goes to the RIGHT of a node if its key in the node's COLUMN exceeds the
    THRESHOLD. `nodes` has those four fields: first of the branches, parents before children, and then of the
    `leaves` [count, width], which lead to themselves. `trees` is [groups, a multiple of TREES_AT_ONCE, 2]: the root,
    and the end of the branches from there that the tree may use.

    All operands but `keys` are constants, whose indices whoever builds it has checked.
    """

    function: ops.Reduction
    depth: int
    branches: int  # of all the trees' ranges

    def infer(self, *inputs: TensorType) -> TensorType:
        keys, _, trees, leaves = inputs
        return TensorType(leaves.dtype, (trees.shape[0], leaves.shape[1], keys.shape[1]))

    def decompose(self, *inputs: Value) -> Value:
        keys, nodes, trees, leaves = inputs
        (groups, width, rows), row = self.infer(*(x.type for x in inputs)).shape, build.iota(keys.shape[1], 2, 3)
        at = build.broadcast(build.slice_axis(trees, 2, 0, 1), (*trees.shape[:2], rows))
        for _ in range(self.depth):
            column, threshold = (build.gather(nodes, [at, build.constant(x)]) for x in (COLUMN, THRESHOLD))
            goes_right = build.less(threshold, build.gather(keys, [column, row]))
            at = build.gather(nodes, [at, build.add(build.cast(goes_right, INT32), LEFT)])
        reached = build.gather(leaves, [build.sub(at, nodes.shape[0] - leaves.shape[0])])
        return build.move_axis(build.reshape(build.reduce(self.function, reached, [1]), (groups, rows, width)), 1, 2)
