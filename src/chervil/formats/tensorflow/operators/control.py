"""Calls, branches and loops."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import flow
from chervil.formats.building.branches import if_else
from chervil.formats.building.common import merged
from chervil.formats.building.dispatch import dispatch
from chervil.formats.building.region import Region
from chervil.formats.building.unranked import Unranked, elements_of
from chervil.formats.tensorflow import xla_call_module
from chervil.formats.tensorflow.operators.lists import Hint, TensorList, WasRead
from chervil.formats.tensorflow.program import CALLS, LOOPS, TfFunction
from chervil.formats.tensorflow.registry import Handle, Item, TfCall, operator
from chervil.ir import build
from chervil.ir.dtypes import BOOL, INT32
from chervil.ir.graph import Value


@operator(*CALLS, takes_handles=True)
def function_call(call: TfCall, *operands: Item) -> list[Item]:
    return call.inline(call["f"], call.region, operands)


@operator(xla_call_module.CALL)
def call_module(call: TfCall, *operands: Value) -> Sequence[Value]:
    module: xla_call_module.Embedded = call["module"]
    return module.parsed().call(call.region, operands)


def _truth(region: Region, x: Item | None) -> Value:
    """One number is true unless it is 0, and any other tensor unless it is empty."""
    assert isinstance(x, Value)
    if isinstance(x, Unranked):
        return dispatch(region, [x], lambda inner, own: [_truth(inner, own[0])])[0]
    if not x.rank or (x.dtype == BOOL and x.type.size == 1):
        return build.cast(build.reshape(x, ()), BOOL)
    return build.less(0, build.sizes([x.type.size], ()))


def _captured(inner: Region, item: Item) -> Item:
    return item.captured(inner) if isinstance(item, Handle) else inner.capture(item)


def _tensor(region: Region, item: Item, hint: Hint = None) -> Value:
    if not isinstance(item, Value | TensorList):
        raise UnsupportedError("a table or a complex tensor cannot be chosen or changed in a run")
    return item if isinstance(item, Value) else item.tensor(region, hint)


def _like(item: Item, x: Value) -> Item:
    return TensorList.of(x, item.grows) if isinstance(item, TensorList) else x


@operator("If", "StatelessIf", takes_handles=True)
def if_(call: TfCall, condition: Value, *operands: Item) -> list[Item]:
    index = build.cast(_truth(call.region, condition), INT32)
    return _choose(call, call.region, index, [call["else_branch"], call["then_branch"]], operands)


@operator("Case", "StatelessCase", takes_handles=True)
def case(call: TfCall, index: Value, *operands: Item) -> list[Item]:
    index = build.cast(build.reshape(elements_of(index), ()), INT32)
    return _choose(call, call.region, index, call["branches"], operands)


def _choose(
    call: TfCall, region: Region, index: Value, branches: Sequence[TfFunction], operands: Sequence[Item], first: int = 0
) -> list[Item]:
    """The last branch also serves every index that is out of range."""
    if first == len(branches) - 1:
        return call.inline(branches[first], region, operands)
    if len({len(branch.results) for branch in branches}) > 1:
        raise ModelError("its branches differ in their number of outputs")
    results: list[Item] = []

    def arm(is_first: bool, inner: Region) -> list[Value]:
        own, *given = (x if inner is region else _captured(inner, x) for x in (index, *operands))
        if is_first:
            results[:] = call.inline(branches[first], inner, given)
        else:
            results[:] = _choose(call, inner, _tensor(inner, own), branches, given, first + 1)
        return [_tensor(inner, x) for x in results]

    tensors = if_else(region, build.equal(index, first), arm)
    return list(map(_like, results, tensors))


@operator(*LOOPS, takes_handles=True)
def while_(call: TfCall, *operands: Item) -> list[Item]:
    if len(call["body"].results) != len(operands) or len(call["cond"].results) != 1:
        raise ModelError(f"its condition or its body does not fit {len(operands)} values")
    read: dict[int, Hint] = {}
    while True:
        loop = _WhileLoop(call, operands, read)
        try:
            return loop.results()
        except WasRead as error:
            if error.hidden not in loop.marks.values():
                raise
            read[next(i for i, mark in loop.marks.items() if mark is error.hidden)] = error.hint


class _WhileLoop:
    """Sorts the values of a While into three kinds.

    Those that the body only passes through are captured, so that weights stay constants. Lists that it only writes have
    their writes stacked, and done at once after the loop. The rest is carried, as are the lists in `read`.
    """

    def __init__(self, call: TfCall, operands: Sequence[Item], read: Mapping[int, Hint]) -> None:
        self._call, self._operands = call, operands
        changed = [i for i in range(len(operands)) if call["body"].passed_through.get(i) != i]
        self.marks = {i: object() for i in changed if isinstance(operands[i], TensorList) and i not in read}
        self._carried = {i: _tensor(call.region, operands[i], read.get(i)) for i in changed if i not in self.marks}
        self._last: Sequence[Item] = ()  # what the body gives

    def results(self) -> list[Item]:
        region, results = self._call.region, list(self._operands)
        outputs = iter(flow.loop(region, self._test(region, results), list(self._carried.values()), self._body))
        for i in self._carried:
            results[i] = _like(self._last[i], next(outputs))
        for i in self.marks:
            before, after = results[i], self._last[i]
            assert isinstance(before, TensorList) and isinstance(after, TensorList)
            if after.writes:
                items = merged(next(outputs), 0, 2)
                results[i] = replace(before, grows=after.grows).written(after.writes[0].places and next(outputs), items)
        return results

    def _test(self, region: Region, items: Sequence[Item]) -> Value:
        return _truth(region, self._call.inline(self._call["cond"], region, items)[0])

    def _body(self, inner: Region, carried: list[Value]) -> list[Value]:
        tensors = dict(zip(self._carried, carried))

        def parameter(i: int, item: Item) -> Item:
            if isinstance(item, TensorList) and i in self.marks:
                return replace(item, items=None, writes=(), hidden=self.marks[i])
            return _like(item, tensors[i]) if i in tensors else _captured(inner, item)

        given = [parameter(i, item) for i, item in enumerate(self._operands)]
        self._last = results = self._call.inline(self._call["body"], inner, given)
        stacked = [x for i, mark in self.marks.items() for x in _as_one(results[i], mark)]
        following = {i: _tensor(inner, results[i]) for i in self._carried}
        tested = [_like(x, following[i]) if i in following else x for i, x in enumerate(results)]
        return [self._test(inner, tested), *following.values(), *stacked]


def _as_one(result: Item, mark: object) -> list[Value]:
    """The items, and then any places, of all the writes of one iteration."""
    if not isinstance(result, TensorList) or result.hidden is not mark:
        raise WasRead(mark, None)
    places = [write.places for write in result.writes if write.places]
    if 0 < len(places) < len(result.writes):
        raise WasRead(mark, result.writes[0].items.shape[1:])
    return [build.concat(parts, 0) for parts in ([write.items for write in result.writes], places) if parts]
