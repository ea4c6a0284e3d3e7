"""Runs an ONNX graph with PyTorch's operators, one call per node, so that it has the same network and weights.

The first feed fixes the shapes. What depends only on them and on constants is computed once, and is not timed.
"""

from functools import partial

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch.nn import functional


def open_model(path, description):
    """`description` is that of the GPU, or None for the CPU."""
    device = _find(description)
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "ieee"  # not TF32
    torch.backends.cudnn.benchmark = True
    model = onnx.load(path)
    names = [output.name for output in model.graph.output]
    steps, held = [], {}

    @torch.inference_mode()
    def run(feed):
        fed = {name: torch.from_numpy(array).to(device) for name, array in feed.items()}
        if not steps:
            steps.extend(_translate(model, fed, held, device))
        values = held | fed
        for function, operands, result, dead in steps:
            values[result] = function(*[values[name] for name in operands])
            for name in dead:
                del values[name]
        return {name: values[name].cpu().numpy() for name in names}

    return run


def _find(description):
    if description is None:
        return torch.device("cpu")
    if "Apple" in description and torch.backends.mps.is_available():
        return torch.device("mps")
    gpus = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    for number, gpu in enumerate(gpus):
        if gpu in description:
            return torch.device("cuda", number)
    raise RuntimeError(f"PyTorch {torch.__version__} does not see this GPU; it sees {', '.join(gpus) or 'none'}")


def _translate(model, fed, held, device):
    """Each step is a function and the keys of its operands, its result and the dead values. Constants go in `held`."""
    opsets = {x.domain: x.version for x in model.opset_import}
    known = {x.name: numpy_helper.to_array(x) for x in model.graph.initializer} | {"": None}
    values, steps = dict(fed), []
    for node in model.graph.node:
        if node.op_type == "Shape" and node.input[0] in values:
            operands = {node.input[0]: np.broadcast_to(0, values[node.input[0]].shape)}
        else:
            operands = {name: known[name] for name in node.input if name in known}
        if operands.keys() == set(node.input):
            known.update(zip(node.output, _evaluate(node, operands, opsets)))
            continue
        if node.op_type not in _OPERATORS or len(node.output) > 1:
            raise NotImplementedError(f"the benchmark has no translation of {node.op_type} to PyTorch")
        keys = []
        for position, name in enumerate(node.input):
            as_numbers = name in known and position > 0 and node.op_type in _TAKE_NUMBERS
            keys.append(key := (name, "numbers") if as_numbers else name)
            if name in known and key not in held:
                array = known[name]
                constant = (
                    array if array is None else array.tolist() if as_numbers else torch.tensor(array, device=device)
                )
                values[key] = held[key] = constant
        attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
        if node.op_type == "Softmax" and opsets[""] < 13:
            rank = values[keys[0]].ndim
            if attributes.setdefault("axis", 1) % rank != rank - 1:
                raise NotImplementedError("the benchmark has no translation of Softmax over several axes")
        function = partial(_OPERATORS[node.op_type], **attributes)
        values[node.output[0]] = function(*[values[key] for key in keys])
        steps.append((function, keys, node.output[0], []))
    last_readers = {key: dead for _, keys, _, dead in steps for key in keys if key not in held}
    for key in last_readers.keys() - {output.name for output in model.graph.output}:
        last_readers[key].append(key)
    return steps


def _evaluate(node, operands, opsets):
    """The evaluator honours the opsets only for a whole graph."""
    ports = ([onnx.ValueInfoProto(name=name) for name in names if name] for names in (operands, node.output))
    return map(np.asarray, ReferenceEvaluator(helper.make_graph([node], "node", *ports), opsets).run(None, operands))


def _padded(x, pads, auto_pad, fill):
    """PyTorch's windows pad symmetrically, so its own models apply asymmetric padding as a separate step."""
    if auto_pad != b"NOTSET" or x.ndim != 4:
        raise NotImplementedError("the benchmark translates only two-dimensional windows with explicit padding")
    top, left, bottom, right = pads
    if (top, left) == (bottom, right):
        return x, (top, left)
    return functional.pad(x, (left, right, top, bottom), value=fill), 0


def _conv(x, w, b=None, strides=1, pads=(0,) * 4, dilations=1, group=1, auto_pad=b"NOTSET", kernel_shape=None):
    x, padding = _padded(x, pads, auto_pad, 0)
    return functional.conv2d(x, w, b, strides, padding, dilations, group)


def _max_pool(x, kernel_shape, strides=1, pads=(0,) * 4, dilations=1, ceil_mode=0, auto_pad=b"NOTSET", storage_order=0):
    x, padding = _padded(x, pads, auto_pad, -np.inf)
    return functional.max_pool2d(x, kernel_shape, strides, padding, dilations, bool(ceil_mode))


def _gemm(a, b, c=None, alpha=1.0, beta=1.0, transA=0, transB=0):
    a, b = a.T if transA else a, b.T if transB else b
    if c is None:
        return a @ b if alpha == 1 else alpha * (a @ b)
    return torch.addmm(c, a, b, alpha=alpha, beta=beta)


def _batch_norm(x, scale, bias, mean, variance, epsilon=1e-5, momentum=None):
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _layer_norm(x, scale, bias=None, axis=-1, epsilon=1e-5, stash_type=1):
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _reshape(x, shape, allowzero=0):
    return x.reshape(shape if allowzero or 0 not in shape else [n or x.shape[axis] for axis, n in enumerate(shape)])


def _unsqueeze(x, axes):
    rank = x.ndim + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _slice(x, starts, ends, axes=None, steps=None):
    index = [slice(None)] * x.ndim
    for axis, *span in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts)):
        index[axis] = slice(*span)
    return x[tuple(index)]


def _gather(x, indices, axis=0):
    return x.index_select(axis, indices.reshape(-1)).reshape(*x.shape[:axis], *indices.shape, *x.shape[axis:][1:])


_TYPES = {onnx.TensorProto.FLOAT: torch.float32, onnx.TensorProto.INT64: torch.int64, onnx.TensorProto.BOOL: torch.bool}
# Their constant operands after the first are Python's numbers, so that no call reads one back from the GPU.
_TAKE_NUMBERS = {"Clip", "Expand", "Pow", "ReduceMean", "Reshape", "Slice", "Unsqueeze"}
_OPERATORS = {
    "Add": torch.add,
    "BatchNormalization": _batch_norm,
    "Cast": lambda x, to: x.to(_TYPES[to]),
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "Div": torch.div,
    "Erf": torch.erf,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, shape)),
    "Flatten": lambda x, axis=1: x.reshape(x.shape[:axis].numel(), -1),
    "Gather": _gather,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "Identity": lambda x: x,
    "IsNaN": torch.isnan,
    "LayerNormalization": _layer_norm,
    "MatMul": torch.matmul,
    "MaxPool": _max_pool,
    "Mul": torch.mul,
    "Pow": torch.pow,
    "ReduceMean": lambda x, axes, keepdims=1, noop_with_empty_axes=0: x.mean(axes, bool(keepdims)),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
}
