"""Checks all that a function reaches, for what is unsupported, recursive or past the limits."""

from collections.abc import Mapping
from functools import partial

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.validate import Validator
from chervil.formats.stablehlo.convert import OPERATORS, callees
from chervil.formats.stablehlo.program import HloFunction

_MAX_CALL_DEPTH = 4 * limits.MAX_NESTING  # JAX makes a function of nearly every one of NumPy's


class HloValidator(Validator):
    def __init__(self, functions: Mapping[str, HloFunction]) -> None:
        super().__init__()
        self._functions = functions

    def check(self, main: HloFunction) -> None:
        for position, argument in enumerate(main.body.arguments):
            if argument.foreign:
                self.note(f"type {argument.foreign}", f"argument {position}")
        self.finish(self.node_count(main, partial(self._visit, main, 0)) or 0)

    def _visit(self, function: HloFunction, depth: int) -> int:
        limits.check_nesting(depth, "calls", _MAX_CALL_DEPTH)
        total = 0
        for operation in function.body.walk():
            missing = [f"type {x.foreign}" for x in operation.results if x.foreign]
            if operation.op not in OPERATORS:
                missing.append(f"{'custom call' if operation.op[0] == '@' else 'operator'} {operation.op}")
            for what in dict.fromkeys(missing):
                self.note(what, operation.place)
            for name in callees(operation):
                if (callee := self._functions.get(name)) is None:
                    raise ModelError(f"{operation}: the function {name!r} has no body")
                if (count := self.node_count(callee, partial(self._visit, callee, depth + 1))) is None:
                    raise UnsupportedError(f"{operation}: the function {name!r} calls itself")
                total += count
            total += 1
        return total
