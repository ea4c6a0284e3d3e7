"""The recurrent operators without gates: the three forms of RNN, and SVDF."""

from collections.abc import Sequence

import numpy as np

from chervil.formats.building.common import expect_rank, merged, picked, reshape_axis
from chervil.formats.building.converters import required
from chervil.formats.building.region import Region
from chervil.formats.tensorflow.registry import TfCall, operator
from chervil.formats.tflite import recurrence
from chervil.formats.tflite.fixed_point import requantize
from chervil.formats.tflite.operators import activate, centred
from chervil.ir import build
from chervil.ir.build import add, clamp, mul
from chervil.ir.dtypes import INT32
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_RELU = 1


def _layer(
    call: TfCall, x: Value, parameters: Sequence[Value], extra: Value | None = None, is_backward: bool = False
) -> list[Value]:
    weights, recurrent, bias, state = parameters
    projected = add(recurrence.dense(recurrence.time_first(call, x), weights), bias)

    def step(region: Region, x_step: Value, states: Sequence[Value]) -> list[Value]:
        return [activate(call, add(x_step, recurrence.dense(states[0], region.reach(recurrent, call.region))))]

    projected = add(projected, extra) if extra else projected
    return recurrence.scanned(call, projected, [(state, weights.shape[0])], step, is_backward)


@operator("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(call: TfCall, *given: Value | None) -> list[Value]:
    x, *parameters = required(recurrence.real_operands(call, given, 5), range(5))
    history, state = _layer(call, x, parameters)
    return [recurrence.like_input(call, history), state]


@operator("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(call: TfCall, *given: Value | None) -> list[Value]:
    """A second input without weights of its own is the input of the backward layer."""
    operands = recurrence.real_operands(call, given, 12)
    x, *parameters = required(operands, range(9))
    second, weights = operands[9], operands[10:]
    extras = [second and w and recurrence.dense(recurrence.time_first(call, second), w) for w in weights]
    forward = _layer(call, x, parameters[:4], extras[0])
    backward = _layer(call, second if second and not weights[0] else x, parameters[4:], extras[1], is_backward=True)
    return [*recurrence.directions(call, forward[0], backward[0]), forward[1], backward[1]]


@operator("SVDF")
def svdf(call: TfCall, *given: Value | None) -> list[Value]:
    """Each filter keeps its last few responses, and weighs them over time. A unit sums `rank` filters."""
    is_integer = given[0] is not None and given[0].dtype == np.int8
    operands = given if is_integer else recurrence.real_operands(call, given, 5)
    (x, features, times, stored), bias = required(operands, (0, 1, 2, 4)), operands[3]
    expect_rank(x, 2, 2)
    expect_rank(times, 2, 2)
    (filters, memory), rank = call.region.fixed(times.shape, "the shape of the weights"), call["rank"]
    expect(rank > 0 and filters % rank == 0, f"the rank {rank} does not divide the {filters} filters")

    def factor(a: int, b: int, result: int) -> float:
        scales = [np.float32(call["quantizations"][i].scale.item()) for i in (a, b, result)]
        return float(scales[0] * scales[1] / scales[2])

    if is_integer:
        response = recurrence.dense(centred(x, call["quantizations"][0]), build.cast(features, INT32))
        limits = np.iinfo(stored.dtype)
        response = clamp(requantize(response, factor(0, 1, 4)), limits.min, limits.max)
    else:
        response = recurrence.dense(x, features)
    past = reshape_axis(recurrence.state_of(stored, x.shape[0], filters * memory, response.dtype), 1, filters, memory)
    state = build.concat([build.slice_axis(past, 2, 1, memory - 1), reshape_axis(response, 2, 1)], 2)
    terms = build.reshape(mul(state, build.cast(times, state.dtype)), (x.shape[0], filters // rank, rank * memory))
    y = picked(build.reduce("add", terms, [2]), 2, 0)
    y = add(y, bias) if bias else y
    if is_integer:
        # LiteRT insists on this activation, and leaves it to the range of the output.
        call.choice("fused_activation_function", [_RELU])
        y = add(requantize(y, factor(4, 2, -1)), int(call["quantizations"][-1].zero.item()))
        y = build.cast(clamp(y, -128, 127), x.dtype)
    return [y if is_integer else activate(call, y), recurrence.as_stored(merged(state, 1), stored)]
