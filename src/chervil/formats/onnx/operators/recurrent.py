"""RNN, GRU, LSTM and DynamicQuantizeLSTM: one matmul over all the inputs, then a loop over time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from chervil.errors import ModelError
from chervil.formats.building import flow
from chervil.formats.building.arithmetic import ACTIVATIONS
from chervil.formats.building.common import expect_rank, flipped, full, picked, reshape_axis
from chervil.formats.building.converters import optional
from chervil.formats.building.indexing import reversed_sequences
from chervil.formats.building.region import Region
from chervil.formats.onnx.operators.contrib import FLOAT, FLOATS, INT, STRINGS, contrib
from chervil.formats.onnx.operators.contrib_quantized import dynamic_matmul
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.frozen import frozen
from chervil.ir import build
from chervil.ir.build import add, clamp, mul, sub
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value

Activation: TypeAlias = Callable[[Value], Value]

# Each with the defaults of the parameters that it takes from activation_alpha and activation_beta.
_ACTIVATIONS: Mapping[str, tuple[Callable[..., Value], Sequence[float]]] = {
    "relu": (lambda x: build.maximum(x, 0), ()),
    "tanh": (partial(build.elementwise, "tanh"), ()),
    "sigmoid": (partial(build.elementwise, "sigmoid"), ()),
    "affine": (lambda x, alpha, beta: add(mul(x, alpha), beta), (1, 0)),
    "leakyrelu": (ACTIVATIONS["LeakyRelu"], (0.01,)),
    "thresholdedrelu": (ACTIVATIONS["ThresholdedRelu"], (1,)),
    "scaledtanh": (lambda x, alpha, beta: mul(build.elementwise("tanh", mul(x, beta)), alpha), (1, 1)),
    "hardsigmoid": (ACTIVATIONS["HardSigmoid"], (0.2, 0.5)),
    "elu": (ACTIVATIONS["Elu"], (1,)),
    "softsign": (ACTIVATIONS["Softsign"], ()),
    "softplus": (ACTIVATIONS["Softplus"], ()),
}


def _matmul(call: OnnxCall, x: Value, weights: Value, quantization: Sequence[Value]) -> Value:
    return dynamic_matmul(call, x, weights, *quantization) if quantization else build.matmul(x, weights)


@frozen
class _RecurrentCell:
    """One direction. Each step maps the projected input and the states to the next states."""

    call: OnnxCall
    hidden: int
    activations: Sequence[Activation]
    weights: Value  # [hidden, gates * hidden]
    bias: Value  # of the recurrence, [gates * hidden]
    peepholes: Value | None
    quantization: Sequence[Value]  # the weights' scale and zero point, if they are integers

    def gate(self, x: Value, position: int, count: int = 1) -> Value:
        return build.slice_axis(x, x.rank - 1, position * self.hidden, count * self.hidden)

    def activate(self, position: int, x: Value) -> Value:
        limit = self.call.get("clip")
        return self.activations[position](x if limit is None else clamp(x, -limit, limit))

    def recurrence(self, h: Value, position: int, count: int) -> Value:
        y = _matmul(self.call, h, self.gate(self.weights, position, count), self.quantization)
        return add(y, self.gate(self.bias, position, count))

    def rnn(self, x: Value, h: Value) -> list[Value]:
        return [self.activate(0, add(x, self.recurrence(h, 0, 1)))]

    def gru(self, x: Value, h: Value) -> list[Value]:
        is_linear = self.call.get("linear_before_reset")
        recurrent = self.recurrence(h, 0, 3 if is_linear else 2)
        update, reset = (self.activate(0, add(self.gate(x, i), self.gate(recurrent, i))) for i in range(2))
        memory = mul(reset, self.gate(recurrent, 2)) if is_linear else self.recurrence(mul(reset, h), 2, 1)
        return [add(mul(sub(1, update), self.activate(1, add(self.gate(x, 2), memory))), mul(update, h))]

    def lstm(self, x: Value, h: Value, c: Value) -> list[Value]:
        gates = add(x, self.recurrence(h, 0, 4))

        def activated(position: int, cell: Value) -> Value:
            gate = self.gate(gates, position)
            gate = add(gate, mul(cell, self.gate(self.peepholes, position))) if self.peepholes else gate
            return self.activate(0, gate)

        input_gate = activated(0, c)
        forget_gate = sub(1, input_gate) if self.call["input_forget"] else activated(2, c)
        c = add(mul(forget_gate, c), mul(input_gate, self.activate(1, self.gate(gates, 3))))
        return [mul(activated(1, c), self.activations[2](c)), c]


# The step, the number of gates and of states, and the default activations.
_KINDS: Mapping[str, tuple[Callable[..., list[Value]], int, int, tuple[str, ...]]] = {
    "RNN": (_RecurrentCell.rnn, 1, 1, ("Tanh",)),
    "GRU": (_RecurrentCell.gru, 3, 1, ("Sigmoid", "Tanh")),
    "LSTM": (_RecurrentCell.lstm, 4, 2, ("Sigmoid", "Tanh", "Tanh")),
}


@operator(*_KINDS, widened=True)
def recurrent(call: OnnxCall, x: Value, w: Value, r: Value, *others: Value | None) -> list[Value]:
    return _layer(call, x, w, r, others, ())


@contrib(
    "DynamicQuantizeLSTM",
    outputs=3,
    note="The whole batch's state shares one scale, as in ONNX Runtime on one thread.",
    direction="forward",
    hidden_size=INT,
    input_forget=0,
    clip=FLOAT,
    activations=STRINGS,
    activation_alpha=FLOATS,
    activation_beta=FLOATS,
)
def dynamic_quantize_lstm(
    call: OnnxCall,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
) -> list[Value]:
    """The weights are transposed. The inputs are quantised once, and the state at every step."""
    w, r = (build.transpose(matrix, (0, 2, 1)) for matrix in (w, r))
    others = bias, sequence_lens, initial_h, initial_c, peepholes
    return _layer(replace(call, op="LSTM"), x, w, r, others, (w_scale, w_zero, r_scale, r_zero))


def _layer(
    call: OnnxCall, x: Value, w: Value, r: Value, others: Sequence[Value | None], quantization: Sequence[Value]
) -> list[Value]:
    bias, lengths, *starts, peepholes = optional(others, 5)
    _, gates, count, names = _KINDS[call.op]
    region, layout = call.region, call.choice("layout", (0, 1), 0)
    direction = call.choice("direction", ("forward", "reverse", "bidirectional"))
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    for operand in (x, w, r):
        expect_rank(operand, 3, 3)
    x = build.move_axis(x, layout, 0)
    (hidden,), directions, batch = region.fixed(r.shape[2:], "the hidden size"), len(backwards), x.shape[1]
    call.choice("hidden_size", [hidden], hidden)

    def given(value: Value | None, what: str, *shape: Dim) -> Value:
        return region.conform(value, (directions, *shape), what) if value else full((directions, *shape), 0, x.dtype)

    w, r = given(w, "W", gates * hidden, w.shape[2]), given(r, "R", gates * hidden, hidden)
    bias = reshape_axis(given(bias, "B", 2 * gates * hidden), 1, 2, gates * hidden)
    states = [given(s and build.move_axis(s, layout, 0), "an initial state", batch, hidden) for s in starts[:count]]
    lengths = lengths and build.cast(region.conform(lengths, [batch], "sequence_lens"), INT64)
    activations = _activations(call, names * directions)

    quantization = [given(p, "a scale or zero point", *[gates * hidden] * (p.rank - 1)) for p in quantization]
    if quantization and lengths:  # steps that no sequence reaches have no part in the inputs' scale
        max_length = build.reshape(build.reduce("max", lengths, [0]), ())
        x = build.where(build.less(build.iota(x.shape[0], 0, 3), max_length), x, 0)

    def in_direction(sequence: Value, is_backward: bool) -> Value:
        if not is_backward:
            return sequence
        return reversed_sequences(sequence, lengths) if lengths else flipped(sequence, 0)

    results = []
    for side, is_backward in enumerate(backwards):
        input_weights, weights = (build.move_axis(picked(matrix, 0, side), 0, 1) for matrix in (w, r))
        input_bias, own_bias = (picked(picked(bias, 0, side), 0, half) for half in range(2))
        own_peepholes = peepholes and picked(given(peepholes, "P", 3 * hidden), 0, side)
        own = [picked(parameter, 0, side) for parameter in quantization]
        cell = _RecurrentCell(call, hidden, activations[side * len(names) :], weights, own_bias, own_peepholes, own[2:])
        projected = add(_matmul(call, in_direction(x, is_backward), input_weights, own[:2]), input_bias)
        *last, history = _run(cell, projected, [picked(state, 0, side) for state in states], lengths)
        results.append(
            [reshape_axis(in_direction(history, is_backward), 1, 1, batch), *(build.with_rank(s, 3) for s in last)]
        )
    y, *finals = (build.concat(parts, 0 if position else 1) for position, parts in enumerate(zip(*results)))
    return [build.move_axis(y, 2, 0) if layout else y, *(build.move_axis(state, 0, layout) for state in finals)]


def _run(cell: _RecurrentCell, projected: Value, initial: list[Value], lengths: Value | None) -> list[Value]:
    """The last states, then the outputs of all steps. A sequence that has ended keeps its states and gives zeros."""
    step, region = _KINDS[cell.call.op][0], cell.call.region
    if projected.shape[0] == 1 and not lengths:
        states = step(cell, picked(projected, 0, 0), *initial)
        return [*states, build.with_rank(states[0], 3)]
    ends = lengths and build.reshape(lengths, (projected.shape[1], 1))

    def body(inner: Region, carried: list[Value]) -> list[Value]:
        time, *old = carried
        peepholes = cell.peepholes and inner.capture(cell.peepholes)
        local = replace(cell, weights=inner.capture(cell.weights), bias=inner.capture(cell.bias), peepholes=peepholes)
        local, seen = replace(local, quantization=[inner.capture(x) for x in cell.quantization]), old
        if cell.quantization and ends and cell.call.wants(0):
            # ONNX Runtime reads the state back from the output, so an ended sequence has no part in the scale.
            seen = [build.where(build.less(inner.capture(ends), time), 0, old[0]), *old[1:]]
        new = step(local, build.gather(inner.capture(projected), [time]), *seen)
        if not ends:
            return [*new, new[0]]
        running = build.less(time, inner.capture(ends))
        return [*(build.where(running, a, b) for a, b in zip(new, old)), build.where(running, new[0], 0)]

    *states, history = flow.scan(region, projected.shape[0], initial, body)
    return [*(build.where(build.equal(ends, 0), 0, state) if ends else state for state in states), history]


def _activations(call: OnnxCall, defaults: Sequence[str]) -> list[Activation]:
    names = call.get("activations", defaults)
    if len(names) < len(defaults) or any(name.lower() not in _ACTIVATIONS for name in names):
        raise ModelError(f"activations is {list(names)}, but needs {len(defaults)} of {', '.join(_ACTIVATIONS)}")
    supplies = [iter(call.get(f"activation_{name}", ())) for name in ("alpha", "beta")]

    def bound(name: str) -> Activation:
        function, fallbacks = _ACTIVATIONS[name.lower()]
        parameters = [next(supply, fallback) for supply, fallback in zip(supplies, fallbacks)]
        return lambda x: function(x, *parameters)

    return [bound(name) for name in names]
