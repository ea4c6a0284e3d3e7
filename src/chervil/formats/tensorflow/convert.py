"""Walks the nodes of functions, and calls their converters."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from chervil.errors import ModelError
from chervil.formats.building import limits
from chervil.formats.building.dispatch import dispatch, ranked
from chervil.formats.building.messages import blaming
from chervil.formats.building.region import Region
from chervil.formats.building.unranked import elements_of
from chervil.formats.tensorflow.operators import signals
from chervil.formats.tensorflow.program import CALLS, LOOPS, TfFunction, TfNode, TfPort
from chervil.formats.tensorflow.registry import OPERATORS, Converter, Handle, Item, TfCall
from chervil.ir.graph import TypeMismatch, Value, originating

# These only pass their operands through, so they take unranked ones.
_PASS_THROUGH = {*CALLS, *LOOPS, "If", "StatelessIf", "Case", "StatelessCase", "Identity", "IdentityN"}


class Conversion:
    """Builds into `root`. `seen` keeps the results of the nodes there, those of called functions too."""

    def __init__(self, root: Region) -> None:
        self._root = root
        self.seen: dict[TfNode, Sequence[Item]] = {}

    def inline(self, function: TfFunction, region: Region, arguments: Sequence[Item]) -> list[Item]:
        if len(arguments) != len(function.parameters):
            raise ModelError(f"its function has {len(function.parameters)} inputs, but is given {len(arguments)}")
        region.count_nodes(len(function.schedule))
        items = dict(zip(function.parameters, arguments))

        def item_at(port: TfPort) -> Item:
            if port not in items:
                raise ModelError(f"{function.nodes[port.node]} gives no output {port.number} at inference")
            return items[port]

        for node in function.schedule:
            with blaming(node), originating(node.name):
                results = self._dispatch(node, region, [x and item_at(x) for x in node.inputs])
            for number, result in enumerate(results):
                items.setdefault(TfPort(node.name, number), result)
            if region is self._root:
                self.seen[node] = results
        return list(map(item_at, function.results))

    def _dispatch(self, node: TfNode, region: Region, operands: Sequence[Item | None]) -> Sequence[Item]:
        convert: Any = partial(self._convert, node)
        if node.op in _PASS_THROUGH:
            return self._convert(node, region, operands)
        tensors = [x for x in operands if not isinstance(x, Handle)]
        is_list = node.op.startswith(("TensorList", "TensorArray"))
        if len(tensors) == len(operands) and not node.is_complex and not is_list:
            return dispatch(region, tensors, convert)
        # A handle cannot leave a branch.
        return self._convert(node, region, [ranked(region, x) if isinstance(x, Value) else x for x in operands])

    def _convert(self, node: TfNode, region: Region, operands: Sequence[Item | None]) -> Sequence[Item]:
        operator = OPERATORS.get(node.op)
        is_complex = node.is_complex or any(isinstance(x, signals.Complex) for x in operands)
        if not operator or (is_complex and not operator.takes_handles):
            convert: Converter = signals.convert
        elif not operator.takes_handles and any(isinstance(x, Handle) for x in operands):
            raise TypeMismatch("it takes tensors, but is given a list or a table")
        else:
            convert = operator.convert
        call = TfCall(node.op, node.attributes, region, self.inline)
        results = call.apply(convert, operands, is_cast=node.op in ("Cast", "CAST"))
        for result in results:
            if isinstance(result, Value):
                limits.check_shape(elements_of(result).shape)
        return results
