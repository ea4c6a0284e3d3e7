"""Cuts the large weights out of a serialised model, so that protobuf never copies them."""

from chervil.formats.protobuf import fields

# The external-data key that marks a cut. Its value is "FIELD START STOP".
CUT = "$cut"
RAW_DATA, FLOAT_DATA = 9, 4

_EXTERNAL_DATA = 13
_LARGE = 4096
_MAX_DEPTH = 100
# The fields through which a message of each kind leads to tensors.
_PATHS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}


def without_weights(data: memoryview) -> bytes:
    """Raises ValueError when the data is not a whole protobuf message."""
    return _stripped(data, 0, len(data), "model", 0)


def _stripped(data: memoryview, start: int, stop: int, kind: str, depth: int) -> bytes:
    parts: list[bytes | memoryview] = []
    kept = start
    for number, head, body, end in fields(data, start, stop):
        if end - body < _LARGE:
            continue
        if kind == "tensor" and number in (RAW_DATA, FLOAT_DATA):
            entry = _field(1, CUT.encode()) + _field(2, f"{number} {body} {end}".encode())
            replacement = _field(_EXTERNAL_DATA, entry)
        elif number in _PATHS[kind] and depth < _MAX_DEPTH:
            replacement = _field(number, _stripped(data, body, end, _PATHS[kind][number], depth + 1))
        else:
            continue
        parts += (data[kept:head], replacement)
        kept = end
    return b"".join((*parts, data[kept:stop]))


def _field(number: int, content: bytes) -> bytes:
    head = bytearray()
    for value in (number << 3 | 2, len(content)):
        while value > 127:
            head.append(value & 127 | 128)
            value >>= 7
        head.append(value)
    return bytes(head) + content
