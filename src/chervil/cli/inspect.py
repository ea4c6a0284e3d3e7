"""`chervil inspect`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from chervil.api.engine import compiled_model
from chervil.cli import terminal
from chervil.cli.engines import feed_for, fixed_shapes
from chervil.cli.feeds import FeedOptions
from chervil.cli.placement import Placement, describe_device
from chervil.cli.results import describe
from chervil.cli.terminal import Report
from chervil.devices import capabilities_of
from chervil.errors import InputError, UnsupportedError, listed
from chervil.ir import ops
from chervil.ir.dims import INTERNAL_NAME
from chervil.ir.graph import Graph
from chervil.ir.plan import CallCpu, CallHost, Launch, Plan, Step, walk

_MAX_NODES = 8


def report(model: str, options: FeedOptions, view: str | None, only: str | None, placement: Placement) -> Report:
    from chervil.ir.kernel.text import format_kernel
    from chervil.ir.text import format_graph

    engine = placement.open(model, shapes=fixed_shapes(model, options.shapes))
    compiled = compiled_model(engine)
    feed = feed_for(engine, options) if options.inputs else None
    try:
        stages = compiled.explain(feed.arrays if feed else None)
    except (InputError, UnsupportedError):
        if feed:
            raise
        feed = feed_for(engine, options)  # this model compiles only once it has seen a request
        stages = compiled.explain(feed.arrays)
    plan = stages.lowered.plan
    kernels = [kernel for kernel in stages.lowered.kernels if kernel.name.startswith(only or "")]
    if only is not None and not kernels:
        names = listed(terminal.short_name(kernel.name) for kernel in stages.lowered.kernels)
        raise InputError(f"there is no kernel {only!r}; there are {names}")
    launches: dict[str, list[Launch]] = {}
    for launch in (step for step in _steps(plan) if isinstance(step, Launch)):
        launches.setdefault(launch.kernel, []).append(launch)
    on_driver = compiled.device.subgraphs(plan)
    hosted = [x for x in _steps(plan) if isinstance(x, CallHost) and x not in on_driver]
    text = None
    if view in ("graph", "optimized"):
        text = format_graph(stages.source if view == "graph" else stages.optimized)
        text = re.sub(f' name="{INTERNAL_NAME.pattern}"', "", text)
    elif view == "ir":
        if compiled.device.capabilities.has_own_compiler:
            raise InputError(f"{compiled.device.title} compiles the graph itself, with no kernel IR; use --show code")
        text = "\n".join(map(format_kernel, kernels))
    elif view:
        text = "\n".join(map(compiled.device.render if view == "code" else compiled.device.assembly, kernels))
    return {
        "device": describe_device(engine),
        "inputs": list(map(describe, engine.inputs)),
        "outputs": list(map(describe, engine.outputs)),
        "request": feed and feed.describe(),
        "operators": {"before": Counter(_labels(stages.source)), "after": Counter(_labels(stages.optimized))},
        "rules": [{"name": name, "nodes": origin} for name, origin in stages.rules],
        "kernels": [
            {
                "name": x.name,
                "device": engine.device if x.kind == compiled.device.target.kind else "cpu",
                "launches": [{"operators": y.label, "nodes": y.origin} for y in launches.get(x.name, [])],
            }
            for x in kernels
        ],
        "openvx_graphs": list(on_driver.values()),
        "host_steps": [{"function": x.function, "nodes": x.origin} for x in hosted],
        "detours": [{"reasons": x.reasons, "nodes": x.origin} for x in plan.fallbacks],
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
    kernels = [x for x in report["kernels"] if x["launches"]]
    for device in dict.fromkeys([report["device"]["name"], *(x["device"] for x in kernels)]):
        title = "Kernel" if device == report["device"]["name"] else "Kernel on the CPU"
        rows = [
            (terminal.short_name(x["name"]), len(x["launches"]), x["launches"][0]["operators"], listed(_nodes(x), 1))
            for x in kernels
            if x["device"] == device
        ]
        if rows or not report["openvx_graphs"]:
            terminal.table([title, ">Launches", "Operators", "Source nodes"], rows)
    if len(kernels) == 1 and len(nodes := _nodes(kernels[0])) > 1:
        terminal.table(["Source node"], [[node] for node in nodes])
    if graphs := list(enumerate(report["openvx_graphs"], 1)):
        parts = [(n, x["route"], _counted(x["rules"]), listed(x["nodes"], _MAX_NODES)) for n, x in graphs]
        terminal.table([">OpenVX graph", "Route", "Operators", "Source nodes"], parts)
    if report["host_steps"]:
        steps = [(x["function"], listed(x["nodes"], 1)) for x in report["host_steps"]]
        terminal.table(["Host step (NumPy)", "Source nodes"], steps)
    if fallbacks := list(enumerate(report["detours"], 1)):
        reasons = [(number, "; ".join(x["reasons"]), listed(x["nodes"], _MAX_NODES)) for number, x in fallbacks]
        terminal.table([">CPU fallback", "Reasons", "Source nodes"], reasons)
    terminal.show_device(report["device"])
    launches, megabytes = sum(len(x["launches"]) for x in kernels), report["weight_bytes"] / 1e6
    totals = f"Kernels: {len(kernels)}. Launches: {launches}. Weights: {megabytes:.1f} MB."
    is_host = capabilities_of(report["device"]["name"]).is_host
    terminal.say(totals if is_host else f"{totals} CPU fallbacks: {len(fallbacks)}.")


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _nodes(kernel: Report) -> list[str]:
    return list(dict.fromkeys(node for launch in kernel["launches"] for node in launch["nodes"]))


def _steps(plan: Plan) -> Iterator[Step]:
    """With those of a GPU's CPU fallbacks."""
    for step in walk(plan.steps):
        yield from _steps(step.plan) if isinstance(step, CallCpu) else [step]


def _labels(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if not isinstance(node.op, ops.Input | ops.Constant):
            yield node.op.label
        for region in node.op.regions:
            yield from _labels(region)
