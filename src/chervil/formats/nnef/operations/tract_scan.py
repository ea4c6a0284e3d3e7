"""Recurrent layers, as tract writes them."""

import re
from functools import partial
from typing import Any

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import flow
from chervil.formats.building.common import axis_of, flipped, merged
from chervil.formats.building.region import Region
from chervil.formats.nnef.registry import NnefCall, Tuples, operation, tensor
from chervil.ir import build
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_sigmoid, _tanh = (partial(build.elementwise, name) for name in ("sigmoid", "tanh"))


def _escaped(name: str) -> str:
    """The tuples hold names as they were before they became identifiers."""
    return "_" * (not re.match(r"[^\W\d]", name)) + re.sub(r"\W", "_", name)


def _expect_forms(*pairs: tuple[Tuples, tuple[type, ...]]) -> None:
    for entries, form in pairs:
        if not all(len(entry) == len(form) and all(map(isinstance, entry, form)) for entry in entries):
            raise ModelError("its tuples do not have the form that tract gives them")


@operation
def tract_core_scan(
    call: NnefCall,
    body: str,
    scan: Tuples,
    full: Tuples,
    state: Tuples,
    output: Tuples,
    skip: int = 0,
    reset_every_turn: Any = False,
    external_state: Any = False,
) -> Any:
    """Every run starts from the initial states."""
    stepped = (str, object, int, int)
    _expect_forms((scan, stepped), (output, stepped), (full, (str, object)), (state, (str, object, str)))
    if skip or not scan or any(abs(step) != 1 for *_, step in (*scan, *output)):
        raise UnsupportedError("a scan that skips passes, or takes several steps in one, is not supported")
    sequences = [(name, x := tensor(given), axis_of(axis, x.rank), step) for name, given, axis, step in scan]
    length = sequences[0][1].shape[sequences[0][2]]

    def iteration(inner: Region, carried: list[Value]) -> list[Value]:
        number = build.reshape(carried[0], [1])
        arguments = {name: inner.capture(tensor(x)) for name, x in full}
        arguments |= {name: x for (name, *_), x in zip(state, carried[1:])}
        for name, x, axis, step in sequences:
            arguments[name] = build.gather(inner.capture(x), [number if step > 0 else build.sub(-1, number)], axis)
        results = call.inline(inner, body, lambda name: _find(arguments, name))
        wanted = [*(name for *_, name in state), *(name for name, *_ in output)]
        return [tensor(results[name] if name in results else _find(results, _escaped(name))) for name in wanted]

    stacks = flow.scan(call.region, length, [tensor(x) for _, x, _ in state], iteration)[len(state) :]
    results = []
    for (_, kind, axis, step), stack in zip(output, stacks):
        if kind == "full":
            axis = axis_of(axis, stack.rank - 1)
            results.append(merged(build.move_axis(stack if step > 0 else flipped(stack, 0), 0, axis), axis, axis + 2))
        else:
            results.append(build.reshape(build.slice_axis(stack, 0, length - 1, 1), stack.shape[1:]))
    return results[0] if len(results) == 1 else results


def _find(values: dict[str, Any], identifier: str) -> Any:
    for name, value in values.items():
        if identifier in (name, _escaped(name)):
            return value
    raise ModelError(f"nothing stands for {identifier!r} of its body")


def _gates(x: Value, hidden: int, count: int) -> list[Value]:
    expect(x.shape[-1:] == (count * hidden,), f"{x.type} does not hold {count} gates of {hidden}")
    return [build.slice_axis(x, x.rank - 1, gate * hidden, hidden) for gate in range(count)]


@operation
def tract_core_lstm_epilogue(preact: Value, c_prev: Value, hidden: int) -> tuple[Value, Value]:
    input_gate, output_gate, forget_gate, candidate = _gates(preact, hidden, 4)
    previous = build.reshape(c_prev, forget_gate.shape)
    cell = build.add(build.mul(_sigmoid(forget_gate), previous), build.mul(_sigmoid(input_gate), _tanh(candidate)))
    return build.reshape(build.mul(_sigmoid(output_gate), _tanh(cell)), c_prev.shape), build.reshape(cell, c_prev.shape)


@operation
def tract_core_gru_epilogue(xh: Value, rh: Value, h_prev: Value, hidden: int) -> Value:
    (x_update, x_reset, x_new), (r_update, r_reset, r_new) = _gates(xh, hidden, 3), _gates(rh, hidden, 3)
    new = _tanh(build.add(x_new, build.mul(_sigmoid(build.add(x_reset, r_reset)), r_new)))
    change = build.sub(build.reshape(h_prev, new.shape), new)
    return build.reshape(build.add(new, build.mul(_sigmoid(build.add(x_update, r_update)), change)), h_prev.shape)
