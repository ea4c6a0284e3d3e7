"""What the recurrent operators share: their operands, their states and the loop over time.

After its own outputs, each of them gives the new values of its states.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from chervil.errors import UnsupportedError
from chervil.formats.building import flow
from chervil.formats.building.common import expect_rank, flipped, merged, picked
from chervil.formats.building.converters import optional
from chervil.formats.building.region import Region
from chervil.formats.tensorflow.registry import TfCall
from chervil.formats.tflite.operators import dequantized
from chervil.ir import build, dtypes, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import DType
from chervil.ir.graph import Value

# Takes one step of the projected inputs, and the states. Of the new states, the first is the output.
Step = Callable[[Region, Value, Sequence[Value]], Sequence[Value]]

# The number of each operator's outputs, and the positions of its states among its inputs.
_STATES = {
    "LSTM": (1, (18, 19)),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (1, (18, 19)),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (2, (35, 36, 37, 38)),
    "RNN": (1, (4,)),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (1, (4,)),
    "BIDIRECTIONAL_SEQUENCE_RNN": (2, (4, 8)),
    "SVDF": (1, (4,)),
}
NAMES = tuple(_STATES)


def updates(builtin: str, options: Mapping[str, Any]) -> dict[int, int]:
    """From the position of each input that the operator overwrites, to the number of the result with its new value."""
    if builtin == "LSTM" and options.get("kernel_type"):
        return {1: 0, 4: 1}
    outputs, positions = _STATES.get(builtin, (0, ()))
    return {position: number for number, position in enumerate(positions, outputs)}


def is_sequence(op: str) -> bool:
    return "SEQUENCE" in op


def real_operands(call: TfCall, operands: Sequence[Value | None], count: int) -> list[Value | None]:
    """The first `count` operands of a layer on floats, whose weights may be quantised."""
    if not operands[0] or not dtypes.is_float(operands[0].dtype):
        raise UnsupportedError(f"it is not supported for an input of {operands[0] and operands[0].type}")
    return optional([x and dequantized(x, own) for x, own in zip(operands, call["quantizations"])], count)


def time_first(call: TfCall, x: Value) -> Value:
    """As [time, batch, features]."""
    if not is_sequence(call.op):
        expect_rank(x, 2, 2)
        return build.with_rank(x, 3)
    expect_rank(x, 3, 3)
    return build.move_axis(x, 0 if call.get("time_major") else 1, 0)


def like_input(call: TfCall, history: Value) -> Value:
    if not is_sequence(call.op):
        return picked(history, 0, 0)
    return build.move_axis(history, 0, 0 if call.get("time_major") else 1)


def directions(call: TfCall, forward: Value, backward: Value) -> list[Value]:
    """The two outputs of a bidirectional layer. When they are merged, the file has no tensor for the second."""
    forward = build.concat([forward, backward], 2) if call.get("merge_outputs") else forward
    return [like_input(call, forward), like_input(call, backward)]


def state_of(stored: Value, batch: Dim, width: Dim, dtype: DType) -> Value:
    """As [batch, width]. A state that is one number throughout serves any batch size, not only the file's."""
    if isinstance(stored.op, ops.Constant) and (array := stored.op.array).size and array.min() == array.max():
        return build.broadcast(build.cast(build.constant(array.flat[0], stored.dtype), dtype), (batch, width))
    return build.cast(build.reshape(stored, (batch, width)), dtype)


def as_stored(state: Value, stored: Value) -> Value:
    return build.cast(merged(state, 0) if stored.rank < 2 else build.with_rank(state, stored.rank), stored.dtype)


def scanned(
    call: TfCall, projected: Value, stored: Sequence[tuple[Value, Dim]], step: Step, is_backward: bool = False
) -> list[Value]:
    """The output of every step, and then the last states. `stored` has each state's tensor and its width."""
    steps, batch = projected.shape[:2]
    initial = [state_of(x, batch, width, projected.dtype) for x, width in stored]

    def body(inner: Region, carried: list[Value]) -> list[Value]:
        time = build.sub(steps - 1, carried[0]) if is_backward else carried[0]
        states = step(inner, build.gather(inner.capture(projected), [time]), carried[1:])
        return [*states, states[0]]

    if steps == 1:
        states = step(call.region, picked(projected, 0, 0), initial)
        history = build.with_rank(states[0], 3)
    else:
        *states, history = flow.scan(call.region, steps, initial, body)
    return [flipped(history, 0) if is_backward else history, *(as_stored(x, y) for x, (y, _) in zip(states, stored))]


def dense(x: Value, weights: Value) -> Value:
    expect_rank(weights, 2, 2)
    return build.matmul(x, build.move_axis(weights, 0, 1))
