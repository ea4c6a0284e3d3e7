"""The LSTM operators: one matmul over all the inputs, then a loop over time."""

import math
from collections.abc import Sequence

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.building.common import expect_rank
from chervil.formats.building.converters import optional, required
from chervil.formats.building.region import Region
from chervil.formats.tensorflow.registry import TfCall, operator
from chervil.formats.tflite import integer_norm, recurrence
from chervil.formats.tflite.fixed_point import ONE, requantize, rounding_shift, sigmoid_table, tanh_table
from chervil.formats.tflite.operators import activate
from chervil.formats.tflite.recurrence import dense, time_first
from chervil.formats.tflite.schema import Quantization
from chervil.ir import build
from chervil.ir.build import add, clamp, elementwise, mul, sub
from chervil.ir.composites import Normalize
from chervil.ir.dtypes import INT32, INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect

# The gates. Without weights for the first, it is 1 less the second.
_INPUT_GATE, _FORGET_GATE, _CELL_GATE, _OUTPUT_GATE = range(4)
# Where the operands start. Those of the gates come in the order above.
_WEIGHTS, _RECURRENT, _BIASES, _NORMS, _END = 1, 5, 12, 20, 24
_PROJECTION, _PROJECTION_BIAS, _OUTPUT, _STATE = range(16, 20)
_PEEPHOLES = {_INPUT_GATE: 9, _FORGET_GATE: 10, _OUTPUT_GATE: 11}
# Among the quantisations, five intermediate tensors come before the result: one for each gate, and the hidden state.
_INTERMEDIATES, _HIDDEN = -6, -2
_GATE_BITS = 12  # of fraction, before a gate's activation
# The operands of a bidirectional LSTM. Each range holds those of the forward layer, and then those of the backward one.
_BOTH_PARAMETERS, _BOTH_STATES, _SECOND_INPUT, _SECOND_WEIGHTS = range(1, 35), range(35, 39), 39, range(40, 48)


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM")
def lstm(call: TfCall, x: Value, *others: Value | None) -> list[Value]:
    if call.get("kernel_type"):
        return _basic(call, *required([x, *others], range(5)))
    if x.dtype == np.int8:
        if len(call["quantizations"]) != len(others) + 1 - _INTERMEDIATES:
            raise UnsupportedError("an integer LSTM must have 5 intermediate tensors, for gates of 16 bits")
        history, *states = _layer(call, _IntegerCell, optional([x, *others], _END))
    else:
        history, *states = _layer(call, _RealCell, recurrence.real_operands(call, [x, *others], _END))
    return [recurrence.like_input(call, build.cast(history, x.dtype)), *states]


@operator("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(call: TfCall, *given: Value | None) -> list[Value]:
    """A second input without weights of its own is the input of the backward layer."""
    operands = recurrence.real_operands(call, given, _SECOND_WEIGHTS.stop)

    def layer(is_backward: bool) -> list[Value]:
        def own(both: range) -> list[Value | None]:
            return [operands[i] for i in both][is_backward * len(both) // 2 :][: len(both) // 2]

        second, weights = operands[_SECOND_INPUT], [w for w in own(_SECOND_WEIGHTS) if w]
        extra = dense(time_first(call, second), build.concat(weights, 0)) if second and weights else None
        x = second if second and is_backward and not weights else operands[0]
        inputs = optional([x, *own(_BOTH_PARAMETERS), *own(_BOTH_STATES)], _END)
        return _layer(call, _RealCell, inputs, extra, is_backward)

    forward, backward = layer(False), layer(True)
    return [*recurrence.directions(call, forward[0], backward[0]), *forward[1:], *backward[1:]]


def _layer(
    call: TfCall,
    kind: "type[_RealCell | _IntegerCell]",
    operands: Sequence[Value | None],
    extra: Value | None = None,
    is_backward: bool = False,
) -> list[Value]:
    """`extra` is added to the projected input."""
    positions = 0, _WEIGHTS + _OUTPUT_GATE, _RECURRENT + _OUTPUT_GATE, _OUTPUT, _STATE
    x, weights, recurrent, output, state = required(operands, positions)
    projected = kind(call, [time_first(call, x), *operands[1:]]).projected()

    def step(region: Region, x_step: Value, states: Sequence[Value]) -> Sequence[Value]:
        is_used = [i >= _RECURRENT and i not in (_OUTPUT, _STATE) for i in range(_END)]
        own = [region.reach(y, call.region) if y and used else None for y, used in zip(operands, is_used)]
        return kind(call, own).step(x_step, *states)

    stored = [(output, recurrent.shape[-1]), (state, weights.shape[0])]
    return recurrence.scanned(call, add(projected, extra) if extra else projected, stored, step, is_backward)


def _basic(call: TfCall, x: Value, output: Value, weights: Value, bias: Value, state: Value) -> list[Value]:
    """One step with one matrix. It gives the output, the state, and the matmul's input and result."""
    expect_rank(x, 2, 2)
    width = weights.shape[0] // 4
    output, state = (recurrence.state_of(y, x.shape[0], width, y.dtype) for y in (output, state))
    joined = build.concat([x, output], 1)

    def gates(sums: Value) -> list[Value]:
        """Input, cell, forget and output."""
        return [build.slice_axis(sums, 1, i * width, width) for i in range(4)]

    if x.dtype != np.uint8:
        sums = add(dense(joined, weights), bias)
        i, g, f, o = (elementwise("tanh" if n == 1 else "sigmoid", y) for n, y in enumerate(gates(sums)))
        state = add(mul(i, g), mul(f, state))
        return [mul(o, elementwise("tanh", state)), state, joined, sums]

    def times(a: Value, b: Value) -> Value:
        return elementwise("shr", add(mul(a, b), 2**14), 15)

    # The input and the output stand for [-1, 1), and the state has 4 integer bits.
    quantizations: Sequence[Quantization] = call["quantizations"]
    expect(quantizations[-3].scale.item() == 2**-11, f"the state cannot have the scale {quantizations[-3].scale[0]}")
    centred = sub(build.cast(weights, INT32), int(quantizations[2].zero.item()))
    sums = add(dense(sub(build.cast(joined, INT32), 128), centred), bias)
    fraction, exponent = math.frexp(quantizations[3].scale.item() * 2**_GATE_BITS)
    shift = min(max(31 - exponent, 1), 62)
    half = (1 << shift - 1) + 2**30 * (shift > 31)  # as in `requantize`, but ties go up in both roundings
    sums = elementwise("shr", add(mul(build.cast(sums, INT64), round(fraction * 2**31)), half), shift)
    sums = build.cast(_clamp_int16(sums), INT32)
    i, g, f, o = (_activated(y, is_tanh=n == 1) for n, y in enumerate(gates(sums)))
    new = _clamp_int16(add(rounding_shift(times(i, g), 4), times(f, build.cast(state, INT32))))
    output = add(_clamp_int8(rounding_shift(times(o, _activated(_clamp_int16(mul(new, 2)), is_tanh=True)), 8)), 128)
    return [build.cast(output, x.dtype), build.cast(new, state.dtype), joined, build.cast(sums, np.int16)]


class _LstmCell:
    """`operands` are values of the region that is being built."""

    def __init__(self, call: TfCall, operands: Sequence[Value | None]) -> None:
        self.call, self.operands = call, operands
        self.gates = range(_INPUT_GATE if operands[_RECURRENT + _INPUT_GATE] else _FORGET_GATE, _OUTPUT_GATE + 1)

    def __getitem__(self, position: int) -> Value:
        return required(self.operands, [position])[0]

    def matrix(self, start: int) -> Value:
        """The gates' weights side by side."""
        return build.move_axis(build.concat([self[start + gate] for gate in self.gates], 0), 0, 1)

    def part(self, x: Value, gate: int) -> Value:
        width = x.shape[-1] // len(self.gates)
        return build.slice_axis(x, x.rank - 1, self.gates.index(gate) * width, width)

    def peephole(self, gate: int) -> Value | None:
        return self.operands[_PEEPHOLES[gate]] if gate in _PEEPHOLES else None


class _RealCell(_LstmCell):
    def projected(self) -> Value:
        return build.matmul(self[0], self.matrix(_WEIGHTS))

    def step(self, projected: Value, output: Value, state: Value) -> tuple[Value, Value]:
        weights = [self[_RECURRENT + gate] for gate in self.gates]
        if all(w.rank == 2 for w in weights):
            sums = add(projected, build.matmul(output, self.matrix(_RECURRENT)))
        else:  # a vector is the diagonal of a matrix
            sums = add(projected, build.concat([(mul if w.rank == 1 else dense)(output, w) for w in weights], 1))

        def gate(number: int, seen: Value) -> Value:
            y = self.part(sums, number)
            if peephole := self.peephole(number):
                y = add(y, mul(seen, peephole))
            if norm := self.operands[_NORMS + number]:
                y = mul(build.apply(Normalize(1, 1e-8), y), norm)
            y = add(y, self[_BIASES + number])
            return activate(self.call, y) if number == _CELL_GATE else elementwise("sigmoid", y)

        forget_gate = gate(_FORGET_GATE, state)
        input_gate = gate(_INPUT_GATE, state) if _INPUT_GATE in self.gates else sub(1, forget_gate)
        state = _clipped(
            add(mul(forget_gate, state), mul(input_gate, gate(_CELL_GATE, state))), self.call.get("cell_clip", 0)
        )
        output = mul(gate(_OUTPUT_GATE, state), activate(self.call, state))
        if not (projection := self.operands[_PROJECTION]):
            return output, state
        output, bias = build.matmul(output, build.move_axis(projection, 0, 1)), self.operands[_PROJECTION_BIAS]
        return _clipped(add(output, bias) if bias else output, self.call.get("proj_clip", 0)), state


class _IntegerCell(_LstmCell):
    """int8 inputs, weights and outputs, with gates and a state of 16 bits. All are held as int32."""

    def __init__(self, call: TfCall, operands: Sequence[Value | None]) -> None:
        super().__init__(call, [x and build.cast(x, INT32) for x in operands])
        self._quantizations: Sequence[Quantization] = call["quantizations"]
        self._is_normalized = operands[_NORMS + _FORGET_GATE] is not None

    def _scale(self, position: int) -> np.float32:
        return np.float32(self._quantizations[position].scale.item())

    def _zero(self, position: int) -> int:
        return int(self._quantizations[position].zero.item())

    def _gate_scale(self, gate: int) -> np.float32:
        return self._scale(_INTERMEDIATES + gate) if self._is_normalized else np.float32(2**-_GATE_BITS)

    def _gate_sums(self, x: Value, position: int, start: int) -> list[Value]:
        sums = build.matmul(sub(x, self._zero(position)), self.matrix(start))
        parts = [self.part(sums, gate) for gate in self.gates]
        if start == _WEIGHTS and not self._is_normalized:
            parts = [add(part, self[_BIASES + gate]) for part, gate in zip(parts, self.gates)]
        factors = [self._scale(start + gate) * self._scale(position) / self._gate_scale(gate) for gate in self.gates]
        return [requantize(part, float(factor)) for part, factor in zip(parts, factors)]

    def projected(self) -> Value:
        return _clamp_int16(build.concat(self._gate_sums(self[0], 0, _WEIGHTS), 2))

    def step(self, projected: Value, output: Value, state: Value) -> tuple[Value, Value]:
        recurrent = dict(zip(self.gates, self._gate_sums(output, _OUTPUT, _RECURRENT)))
        state_scale = self._scale(_STATE)
        state_bits = -round(math.log2(state_scale))
        is_valid = 2.0**-state_bits == state_scale and 9 <= state_bits <= 15
        expect(is_valid, f"the state cannot have the scale {state_scale}")

        def gate(number: int, seen: Value) -> Value:
            y = _clamp_int16(add(self.part(projected, number), recurrent[number]))
            if peephole := self.peephole(number):
                factor = state_scale * self._scale(_PEEPHOLES[number]) / self._gate_scale(number)
                y = _clamp_int16(add(y, requantize(mul(seen, peephole), float(factor))))
            if self._is_normalized:
                norm = _NORMS + number
                y = integer_norm.normalized(y, self[norm], self[_BIASES + number], self._scale(norm))
            return _activated(y, is_tanh=number == _CELL_GATE)

        forget_gate = gate(_FORGET_GATE, state)
        input_gate = gate(_INPUT_GATE, state) if _INPUT_GATE in self.gates else sub(ONE, forget_gate)
        added = rounding_shift(mul(input_gate, gate(_CELL_GATE, state)), 30 - state_bits)
        state = _clamp_int16(add(rounding_shift(mul(forget_gate, state), 15), added))
        state = _clipped(state, min(int(self.call.get("cell_clip", 0) / state_scale), ONE))
        gated = mul(gate(_OUTPUT_GATE, state), build.gather(build.constant(tanh_table(15 - state_bits)), [state]))
        hidden, zero = requantize(gated, float(np.float32(2**-30) / self._scale(_HIDDEN))), self._zero(_HIDDEN)
        if not (projection := self.operands[_PROJECTION]):
            return _clamp_int8(add(hidden, zero)), state
        sums = dense(add(_clamp_int8(sub(hidden, zero)), zero), projection)  # here LiteRT negates the zero point
        bias = self.operands[_PROJECTION_BIAS]
        factor = self._scale(_PROJECTION) * self._scale(_HIDDEN) / self._scale(_OUTPUT)
        output = _clamp_int8(add(requantize(add(sums, bias) if bias else sums, float(factor)), self._zero(_OUTPUT)))
        return _clipped(output, min(int(self.call.get("proj_clip", 0) / self._scale(_OUTPUT)), 127)), state


def _activated(gate: Value, is_tanh: bool) -> Value:
    return build.gather(build.constant(tanh_table(15 - _GATE_BITS) if is_tanh else sigmoid_table()), [gate])


def _clipped(x: Value, limit: float) -> Value:
    return clamp(x, -limit, limit) if limit > 0 else x


def _clamp_int16(x: Value) -> Value:
    return clamp(x, -ONE - 1, ONE)


def _clamp_int8(x: Value) -> Value:
    return clamp(x, -128, 127)
