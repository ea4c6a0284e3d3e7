"""`chervil inspect`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from chervil.cli import terminal
from chervil.cli.engines import feed_for, fixed_shapes
from chervil.cli.feeds import FeedOptions
from chervil.cli.placement import Placement, describe_device
from chervil.cli.results import describe
from chervil.cli.terminal import Report
from chervil.devices.openvx.steps import pieces_of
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
    for launch in (step for step in _steps(plan) if isinstance(step, Launch)):
        launches.setdefault(launch.kernel, []).append(launch)
    on_driver = dict(pieces_of(plan))
    hosted = [x for x in _steps(plan) if isinstance(x, CallHost) and x not in on_driver]
    text = None
    if view in ("graph", "optimized"):
        text = format_graph(stages.source if view == "graph" else stages.optimized)
        text = re.sub(f' name="{INTERNAL_NAME.pattern}"', "", text)
    elif view == "ir":
        if any(x.kind == "xla" for x in kernels):
            raise InputError("XLA's kernels are StableHLO, with no kernel IR; use --show code")
        text = "\n".join(map(format_kernel, kernels))
    elif view:
        text = "\n".join(map(engine._device.render if view == "code" else engine._device.assembly, kernels))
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
                "device": engine.device if x.kind == engine._device.target.kind else "cpu",
                "launches": [{"operators": y.label, "nodes": y.origin} for y in launches.get(x.name, [])],
            }
            for x in kernels
        ],
        "openvx_graphs": [
            {"route": "nnef" if x.files else "vx_khr_nn", "rules": Counter(x.rules), "nodes": x.origin}
            for x, _ in on_driver.values()
        ],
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
        terminal.table([">Detour to the CPU", "Reasons", "Source nodes"], reasons)
    terminal.show_device(report["device"])
    launches, megabytes = sum(len(x["launches"]) for x in kernels), report["weight_bytes"] / 1e6
    totals = f"Kernels: {len(kernels)}. Launches: {launches}. Weights: {megabytes:.1f} MB."
    terminal.say(totals if report["device"]["name"] == "cpu" else f"{totals} Detours to the CPU: {len(fallbacks)}.")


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
