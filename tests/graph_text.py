"""Short ways to write and compare graphs in tests."""

import re

from random_graphs import assert_close, random_inputs

from chervil.ir.evaluate import evaluate
from chervil.ir.target import CpuTarget
from chervil.ir.text import format_graph, parse_graph
from chervil.passes import optimize
from chervil.passes.engine import rewrite

TARGET = CpuTarget(
    isa="avx2", triple="", cpu="", features="", vector_bytes=32, vector_registers=16, cache_bytes=1 << 20
)


def graph_of(parameters, body, arrays=()):
    """The last line of `body` lists the outputs. `f[...]` is float32, `#2` a float32 scalar; n and m are symbols."""
    *lines, outputs = body.strip().split("\n")
    text = "\n".join(["symbol n symbol m", f"graph({parameters}) {{", *lines, f"return ({outputs})", "}"])
    text = re.sub(r"#([-\w.]+)", r"float32[]{\1}", re.sub(r"\bf\[", "float32[", text))
    return parse_graph(text, arrays)


def canonical(graph):
    """The text of a graph whose equal nodes are merged."""
    return format_graph(rewrite(graph, (), print))


def labels(graph):
    return [node.op.label for node in graph.nodes if node.op.label not in ("input", "constant")]


def optimized(graph, target=TARGET, sizes=({"n": 3, "m": 2}, {"n": 1, "m": 1}), **options):
    """The optimised graph and the rules that fired, after checking its results, with NaN and infinities too."""
    fired = []
    result = optimize(graph, target, observer=lambda name, origin: fired.append(name), **options)
    for each in sizes:
        for special in (False, True):
            inputs = random_inputs(graph, each, special=special)
            assert_close(evaluate(result, inputs), evaluate(graph, inputs), 1e-5)
    return result, fired
