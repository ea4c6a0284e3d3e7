"""PyTorch's own operator samples (`OpInfo`), through the ATen front end and against eager PyTorch.

`python tests/pytorch/operator_samples.py [--compiled] [--symbolic] [--dtype int64] [NAME ...]` counts the outcomes.
"""

import argparse
import collections
import gc
import itertools
import warnings
from functools import cache
from unittest import mock

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

from chervil.errors import InputError, UnsupportedError
from chervil.formats.files import Blob
from chervil.formats.source import Source
from chervil.formats.torch.capture import GraphWriter, array_of, as_real, document
from chervil.formats.torch.decompositions import trace
from chervil.formats.torch.registry import find
from chervil.ir.evaluate import evaluate
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Options, Settings
from chervil.runtime.request.dynamic_graph import generic_graph

# Their results are undefined or random, or among equal elements may be any.
UNDEFINED = ("empty", "new_empty", "rand", "resize")
ANY_ORDER = ("sort", "argsort", "topk")
# PyTorch rounds their coordinates, or overflows, so its float32 is the oracle.
INEXACT_IN_16_BITS = ("grid_sample", "soft_margin_loss")
TOLERANCES = {
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}


@cache
def operators():
    with mock.patch("torch.backends.disable_global_flags"):  # other tests of this process set such flags
        from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if not op.name.startswith("jiterator")]


def outcomes(op, dtype, limit=None, compiled=False, symbolic=False, in_place=False):
    """For some samples, spread over all: "right", or what else happened."""
    function = op.inplace_variant if in_place else op.op
    if function is None or dtype not in op.supported_dtypes("cpu"):
        return
    torch.manual_seed(0)
    # `sample_inputs` would walk the whole stack, to name the test.
    samples = list(itertools.islice(op.sample_inputs_func(op, "cpu", dtype, False), limit and 15 * limit))
    gc.collect(0)  # a generator that ends inside a trace disturbs it
    for sample in samples[:: -max(len(samples) // (limit or len(samples) or 1), 1)][:limit]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = _outcome(op, function, sample, compiled, symbolic)
        if found.startswith("lacks") and limit:
            return
        yield found if found in ("right", "untraced") else f"{found}: {op.full_name} {sample.summary()[:300]}"


def _outcome(op, function, sample, compiled, symbolic):
    leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]

    def call(*given):
        given = iter([x.clone() for x in given])
        x, args, kwargs = pytree.tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], tree)
        return [y for y in pytree.tree_leaves(function(x, *args, **kwargs)) if torch.is_tensor(y)]

    try:
        expected = call(*tensors)
        traced = trace(call, tensors, mode="symbolic" if symbolic else "fake")
    except Exception:  # a fault or a limit of PyTorch's own
        return "untraced"
    if any(name in op.name for name in INEXACT_IN_16_BITS) and tensors[0].itemsize == 2:
        expected = [y.to(tensors[0].dtype) for y in call(*(x.float() for x in tensors))]
    if not expected:
        return "untraced"
    if hidden := [x for x in traced.graph.nodes if _hides_a_view(x)]:
        return f"wrong ({hidden[0].target} shares its operand's memory)"
    try:
        found = _run(traced, tensors, compiled)
    except UnsupportedError as error:
        return f"{'lacks' if 'does not support' in str(error) else 'refused'} ({str(error)[-200:]})"
    except Exception as error:
        return f"failed ({type(error).__name__}: {str(error)[-200:]})"
    is_random = any(
        form.operator.is_random for x in traced.graph.nodes if (form := find(getattr(x.target, "_opname", "")))
    )
    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        tolerance, theirs = TOLERANCES.get(theirs.dtype, 0), array_of(as_real(theirs))
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"wrong ({ours.dtype}{ours.shape} for {theirs.dtype}{theirs.shape})"
        if (
            is_random
            or op.name.startswith(UNDEFINED)
            or (op.name in ANY_ORDER and _has_ties(sample) and ours.dtype == "int64")
        ):
            continue
        if tolerance:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1) if tolerance else 0
        if not (np.allclose(ours, theirs, 0, tolerance * scale, True) if tolerance else np.array_equal(ours, theirs)):
            return f"wrong (result {position} is {ours.ravel()[:6]}, not {theirs.ravel()[:6]})"
    return "right"


def _hides_a_view(node):
    def storages(nodes):
        values = pytree.tree_leaves([x.meta.get("val") for x in nodes])
        return {x.untyped_storage()._cdata for x in values if torch.is_tensor(x) and x.layout == torch.strided}

    form = find(getattr(node.target, "_opname", ""))
    is_fresh = form and (form.operator.shares == "never" or form.is_copy) and not node.target._schema.is_mutable
    return is_fresh and storages([node]) & storages(node.all_input_nodes)


def _has_ties(sample):
    return not sample.kwargs.get("stable") and sample.input.unique().numel() < sample.input.numel()


def _run(traced, tensors, compiled):
    writer, nodes = GraphWriter(traced), list(traced.graph.nodes)
    constants = {x: getattr(traced, x.target) for x in nodes if x.op == "get_attr"}
    for node, constant in constants.items():
        node.meta.setdefault("val", FakeTensorMode().from_tensor(constant))
    graph = writer.whole()
    graph["inputs"] += map(writer.argument, constants)
    weights = {x.name: Blob.of_arrays((array_of(as_real(constant)),)) for x, constant in constants.items()}
    source = Source("aten", "the sample", Blob.of_bytes(document(graph, {x: x for x in weights})), weights)
    (model := source.model()).check()
    feed = {info.name: array_of(as_real(x)) for info, x in zip(model.inputs, tensors)}
    if compiled:
        return list(CompiledModel(source, Options(), Settings(1)).run(feed).values())
    try:
        graph = generic_graph(model, source.label, Options(), "read")
    except InputError:  # an engine too compiles it for each size
        graph = generic_graph(model, source.label, Options(shapes={name: x.shape for name, x in feed.items()}), "read")
    with np.errstate(all="ignore"):
        return evaluate(graph, list(feed.values()))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--limit", type=int)
    for flag in ("--compiled", "--symbolic", "--in-place"):
        parser.add_argument(flag, action="store_true")
    options, counts, covered = vars(parser.parse_args()), collections.Counter(), set()
    names, options["dtype"] = options.pop("names"), getattr(torch, options["dtype"])
    for op in operators():
        shown = collections.Counter()
        for found in outcomes(op, **options) if not names or op.name in names else ():
            counts[kind := found.split()[0]] += 1
            shown[kind] += 1
            covered |= {op.full_name} if kind == "right" else set()
            if kind not in ("right", "untraced") and shown[kind] <= (1 if kind == "lacks" else 2):
                print(found.replace("\n", " "), flush=True)
    print(dict(counts), f"of {len(covered)} operators")


if __name__ == "__main__":
    main()
