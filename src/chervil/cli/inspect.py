"""`chervil inspect`."""

from collections import Counter
from collections.abc import Iterator

from chervil.cli import terminal
from chervil.cli.engines import feed_for, fixed_shapes
from chervil.cli.feeds import FeedOptions
from chervil.cli.results import describe
from chervil.cli.terminal import Report
from chervil.cli.worker import open_engine
from chervil.errors import InputError, UnsupportedError
from chervil.ir import ops
from chervil.ir.graph import Graph
from chervil.ir.plan import CallHost, Launch, walk
from chervil.runtime.inputs import listed


def report(model: str, options: FeedOptions, view: str | None, only: str | None, device: str | None) -> Report:
    from chervil.ir.text import format_graph

    engine = open_engine(model, shapes=fixed_shapes(model, options.shapes), device=device)
    feed = feed_for(engine, options) if options.inputs else None
    try:
        stages = engine._explain(feed.arrays if feed else None)
    except (InputError, UnsupportedError):
        if feed:
            raise
        feed = feed_for(engine, options)  # this model compiles only once it has seen a request
        stages = engine._explain(feed.arrays)
    plan = stages.lowered.plan
    kernels = [kernel for kernel in stages.lowered.kernels if kernel.name.startswith(only or "")]
    if only is not None and not kernels:
        names = listed(terminal.short_name(kernel.name) for kernel in stages.lowered.kernels)
        raise InputError(f"there is no kernel {only!r}; there are {names}")
    launches: dict[str, list[Launch]] = {}
    for launch in plan.launches:
        launches.setdefault(launch.kernel, []).append(launch)
    text = None
    if view in ("graph", "optimized"):
        text = format_graph(stages.source if view == "graph" else stages.optimized)
    elif view:
        text = "\n".join(map(engine._device.render if view == "code" else engine._device.assembly, kernels))
    return {
        "inputs": list(map(describe, engine.inputs)),
        "outputs": list(map(describe, engine.outputs)),
        "request": feed and feed.describe(),
        "operators": {"before": Counter(_labels(stages.source)), "after": Counter(_labels(stages.optimized))},
        "rules": [{"name": name, "nodes": origin} for name, origin in stages.rules],
        "kernels": [
            {"name": x.name, "launches": [{"operators": y.label, "nodes": y.origin} for y in launches.get(x.name, [])]}
            for x in kernels
        ],
        "host_steps": [
            {"function": x.function, "nodes": x.origin} for x in walk(plan.steps) if isinstance(x, CallHost)
        ],
        "weight_bytes": sum(array.nbytes for array in plan.constants),
        "text": text,
    }


def show(report: Report) -> None:
    if report["text"] is not None:
        terminal.say(report["text"].expandtabs())
        return
    for title, key in (("Input", "inputs"), ("Output", "outputs")):
        terminal.table([title, "Type"], [(x["name"], terminal.type_text(x)) for x in report[key]])
    if report["request"]:
        terminal.say("Compiled for this request:")
        terminal.show_feed(report["request"])
    before, after = report["operators"]["before"], report["operators"]["after"]
    counts = [(name, before[name], after[name]) for name, _ in (before + after).most_common()]
    terminal.table(["Operator", ">As read", ">Optimised"], [*counts, ("all", before.total(), after.total())])
    terminal.table(["Rule", ">Fired"], Counter(rule["name"] for rule in report["rules"]).most_common())
    kernels = [(x["name"], x["launches"]) for x in report["kernels"] if x["launches"]]
    nodes = [list(dict.fromkeys(node for launch in own for node in launch["nodes"])) for _, own in kernels]
    rows = [
        (terminal.short_name(name), len(own), own[0]["operators"], listed(sources, 1))
        for (name, own), sources in zip(kernels, nodes)
    ]
    terminal.table(["Kernel", ">Launches", "Operators", "Source nodes"], rows)
    if len(kernels) == 1 and len(nodes[0]) > 1:
        terminal.table(["Source node"], [[node] for node in nodes[0]])
    if report["host_steps"]:
        steps = [(x["function"], listed(x["nodes"], 1)) for x in report["host_steps"]]
        terminal.table(["Host step (NumPy)", "Source nodes"], steps)
    launches, megabytes = sum(row[1] for row in rows), report["weight_bytes"] / 1e6
    terminal.say(f"Kernels: {len(rows)}. Launches: {launches}. Weights: {megabytes:.1f} MB.")


def _labels(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if not isinstance(node.op, ops.Input | ops.Constant):
            yield node.op.label
        for region in node.op.regions:
            yield from _labels(region)
