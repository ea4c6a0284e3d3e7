"""Finds the length at which an exported decoder changes to LongRoPE's other frequencies."""

import numpy as np

from chervil.formats.building.messages import blaming
from chervil.formats.onnx import parse

# The graph compares the mask's length, or the last position, with a constant. This makes that the longest short run.
_OFFSETS = {
    ("Gather", "Greater"): 0,
    ("Gather", "GreaterOrEqual"): -1,
    ("ReduceMax", "Greater"): 1,
    ("ReduceMax", "GreaterOrEqual"): 0,
}


def rope_switch(data: memoryview, label: str) -> int | None:
    with blaming(label):
        graph = parse.parse_model(data).graph
        producers = {name: node for node in graph.node for name in node.output}
        tensors = {x.name: x for x in graph.initializer}
        tensors |= {name: x.t for name, node in producers.items() for x in node.attribute if x.name == "value"}
        for node in graph.node:
            left, right = (*node.input, "", "")[:2]
            offset = _OFFSETS.get((producers[left].op_type, node.op_type)) if left in producers else None
            if offset is not None and right in tensors:
                limit = parse.ProtoParser().tensor(tensors[right])
                if isinstance(limit, np.ndarray) and limit.size == 1 and limit.dtype.kind == "i":
                    return max(int(limit.item()) + offset, 0)
    return None
