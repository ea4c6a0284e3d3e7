"""A plan as JSON, for chervil-plan.js. Each size is a position in one table of expressions."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from chervil.ir import dims, plan
from chervil.ir.dims import Call, Dim, Symbol
from chervil.ir.graph import Check, describe_origin
from chervil.ir.plan import THREADS, Plan, Port, Step
from chervil.runtime.request.size_hints import SizeHints


def plan_table(source: Plan, hints: SizeHints) -> dict[str, Any]:
    table = _PlanEncoder()
    constants = [[n, x.place] for n, x in enumerate(source.buffers) if x.kind == "constant"]
    return {
        "inputs": table.ports(source.inputs),
        "outputs": table.ports(source.outputs),
        "constants": constants,
        "steps": table.steps([*source.setup, *_reservations(source), *source.steps]),
        "threads": table.size(THREADS),
        "hints": {"zeros": table.all(hints.zeros), "appended": table.all(hints.appended)},
        "sites": table.sites,
        "sizes": table.sizes,
    }


def _reservations(source: Plan) -> Iterator[plan.Allocate]:
    """Every back end gives the arena's buffers memory one by one. In a CPU's plan each ends where the next starts."""
    arena = [(number, buffer) for number, buffer in enumerate(source.buffers) if buffer.kind == "arena"]
    for (number, buffer), end in zip(arena, [*(x.place for _, x in arena[1:]), source.arena_bytes]):
        yield plan.Allocate(number, buffer.nbytes or end - buffer.place)
    for port in source.outputs:
        if source.buffers[port.buffer].kind == "output":
            yield plan.Allocate(port.buffer, port.type.nbytes)


class _PlanEncoder:
    def __init__(self) -> None:
        self.sizes: list[list[Any]] = []
        self.sites: list[str] = []
        self._positions: dict[Dim, int] = {}

    def ports(self, ports: Sequence[Port]) -> list[dict[str, Any]]:
        return [{"buffer": x.buffer, "dtype": x.type.dtype.name, "shape": self.all(x.type.shape)} for x in ports]

    def steps(self, steps: Sequence[Step]) -> list[dict[str, Any]]:
        return [self._step(step) for step in steps]

    def all(self, sizes: Sequence[Dim]) -> list[int]:
        return [self.size(size) for size in sizes]

    def size(self, dim: Dim) -> int:
        if dim not in self._positions:
            self.sizes.append(self._expression(dim))
            self._positions[dim] = len(self.sizes) - 1
        return self._positions[dim]

    def _expression(self, dim: Dim) -> list[Any]:
        if isinstance(dim, int):
            return ["number", str(dim)]  # as text, since JSON's numbers have 53 bits
        if isinstance(dim, Symbol):
            return ["symbol", dim.name]
        if isinstance(dim, Call):
            return [dim.function, *self.all(dim.args)]
        if len(dim.terms) > 1:
            return ["add", *self.all([dims.from_terms({atoms: factor}) for atoms, factor in dim.terms.items()])]
        ((atoms, factor),) = dim.terms.items()
        return ["multiply", *self.all([factor, *atoms])]

    def _step(self, step: Step) -> dict[str, Any]:
        size = self.size
        match step:
            case plan.Launch():
                first_site = len(self.sites)
                self.sites += map(describe_origin, step.faults)
                return {
                    "do": "launch",
                    "origin": describe_origin(step.origin[:1]),
                    "kernel": step.kernel,
                    "buffers": step.buffers,
                    "tasks": size(step.tasks),
                    "sizes": self.all(step.sizes),
                    "indexRanges": self.all(step.index_ranges),
                    "firstSite": first_site,
                }
            case Check(left, relation, right):
                sides = {"left": size(left), "relation": relation, "right": size(right)}
                text = step.what if step.error else f"{describe_origin(step.origin)}: {step}"
                return {"do": "check", **sides, "text": text, "isComplete": bool(step.error), "assumed": step.assumed}
            case plan.Assign(symbols, values):
                return {"do": "assign", "symbols": self.all(symbols), "values": self.all(values)}
            case plan.Read(symbol, buffer, itemsize):
                return {"do": "read", "symbol": size(symbol), "buffer": buffer, "bytes": itemsize}
            case plan.Draw(symbol):
                return {"do": "draw", "symbol": size(symbol), "end": 2**plan.DRAWN_BITS}
            case plan.Allocate(buffer, nbytes):
                return {"do": "allocate", "buffer": buffer, "bytes": size(nbytes)}
            case plan.Copy(source, destination, offset, nbytes):
                return {"do": "copy", "from": source, "to": destination, "offset": size(offset), "bytes": size(nbytes)}
            case plan.CallHost(function, attributes, inputs, outputs, free, origin):
                ports = {"inputs": self.ports(inputs), "outputs": self.ports(outputs), "free": self.all(free)}
                call = {"function": function, "attributes": json.loads(attributes), "origin": describe_origin(origin)}
                return {"do": "call", **call, **ports}
            case plan.Branch(condition, then, otherwise):
                return {"do": "branch", "if": size(condition), "yes": self.steps(then), "no": self.steps(otherwise)}
            case plan.While(condition, steps):
                return {"do": "repeat", "while": size(condition), "steps": self.steps(steps)}
        raise NotImplementedError(step)  # a CPU fallback, which an export never has
