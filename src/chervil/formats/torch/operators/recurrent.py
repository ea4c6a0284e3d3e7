"""LSTM, GRU and RNN layers: one matmul over all the inputs, then a loop over time."""

from collections.abc import Sequence

from chervil.errors import UnsupportedError
from chervil.formats.building import flow
from chervil.formats.building.common import flipped, picked, split, unsqueezed
from chervil.formats.building.region import Region
from chervil.formats.torch.registry import AtenCall, operator
from chervil.ir import build
from chervil.ir.build import add, elementwise, mul, sub
from chervil.ir.graph import Value


def _linear(x: Value, weight: Value, bias: Value | None) -> Value:
    y = build.matmul(x, build.transpose(weight, (1, 0)))
    return add(y, bias) if bias else y


def _gates(x: Value, count: int) -> list[Value]:
    return split(x, 1, [x.shape[1] // count] * count)


def _step(kind: str, x: Value, states: Sequence[Value], weights: Sequence[Value | None]) -> list[Value]:
    """The next states. `x` is the projected input, and `weights` are the recurrence's, its bias and any projection."""
    (weight, bias, projection), h = weights, states[0]
    assert weight is not None
    own = _linear(h, weight, bias)
    if kind == "gru":
        (x_reset, x_update, x_new), (h_reset, h_update, h_new) = _gates(x, 3), _gates(own, 3)
        reset, update = elementwise("sigmoid", add(x_reset, h_reset)), elementwise("sigmoid", add(x_update, h_update))
        new = elementwise("tanh", add(x_new, mul(reset, h_new)))
        return [add(mul(sub(1, update), new), mul(update, h))]
    if kind != "lstm":
        return [elementwise("tanh", add(x, own)) if kind == "rnn_tanh" else build.maximum(add(x, own), 0)]
    functions = ("sigmoid", "sigmoid", "tanh", "sigmoid")
    input_gate, forget_gate, candidate, output_gate = map(elementwise, functions, _gates(add(x, own), 4))
    c = add(mul(forget_gate, states[1]), mul(input_gate, candidate))
    h = mul(output_gate, elementwise("tanh", c))
    return [_linear(h, projection, None) if projection else h, c]


def _direction(
    call: AtenCall, x: Value, initial: list[Value], weights: Sequence[Value], has_biases: bool
) -> list[Value]:
    """The last states, then the output of every step."""
    input_weight, weight, *rest = weights
    input_bias, bias = (rest.pop(0), rest.pop(0)) if has_biases else (None, None)
    projected, own = _linear(x, input_weight, input_bias), [weight, bias, rest[0] if rest else None]
    if x.shape[0] == 1:
        states = _step(call.op, picked(projected, 0, 0), initial, own)
        return [*states, unsqueezed(states[0], 0)]

    def body(inner: Region, carried: list[Value]) -> list[Value]:
        time, *old = carried
        new = _step(call.op, build.gather(inner.capture(projected), [time]), old, [w and inner.capture(w) for w in own])
        return [*new, new[0]]

    return flow.scan(call.region, x.shape[0], initial, body)


@operator("lstm", "gru", "rnn_tanh", "rnn_relu")
def layers(
    call: AtenCall,
    x: Value,
    hx: Value | list[Value],
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    if train and dropout and num_layers > 1:
        raise UnsupportedError("dropout in training mode is not supported; call the module's `eval()`")
    x, starts = build.move_axis(call.lift(x), int(batch_first), 0), hx if isinstance(hx, list) else [hx]
    directions, finals = 1 + bidirectional, list[list[Value]]()
    count = len(params) // (num_layers * directions)
    for layer in range(num_layers):
        histories = []
        for direction in range(directions):
            number = layer * directions + direction
            initial = [picked(call.lift(start), 0, number) for start in starts]
            weights = list(map(call.lift, params[number * count : (number + 1) * count]))
            *last, history = _direction(call, flipped(x, *[0] * direction), initial, weights, has_biases)
            histories.append(flipped(history, *[0] * direction))
            finals.append([unsqueezed(state, 0) for state in last])
        x = build.concat(histories, 2)
    return [build.move_axis(x, 0, int(batch_first)), *(build.concat(states, 0) for states in zip(*finals))]


@operator("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")
def cell(
    call: AtenCall,
    x: Value,
    hx: Value | list[Value],
    w_ih: Value,
    w_hh: Value,
    b_ih: Value | None = None,
    b_hh: Value | None = None,
) -> list[Value]:
    projected = _linear(call.lift(x), call.lift(w_ih), b_ih and call.lift(b_ih))
    states = list(map(call.lift, hx if isinstance(hx, list) else [hx]))
    return _step(call.op.removesuffix("_cell"), projected, states, [call.lift(w_hh), b_hh and call.lift(b_hh), None])
