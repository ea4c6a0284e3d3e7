"""`chervil verify`."""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from chervil.api.engine import Engine, compiled_model
from chervil.cli import accuracy, baselines, terminal
from chervil.cli.agreement import Difference, compare
from chervil.cli.engines import first_run, model_path, open_resized, start_baseline
from chervil.cli.feeds import Feed, FeedOptions
from chervil.cli.placement import Placement, describe_device
from chervil.cli.terminal import Report
from chervil.errors import ChervilError, InputError
from chervil.ir import ops
from chervil.ir.dtypes import Array
from chervil.ir.evaluate import evaluate
from chervil.runtime.model import CompiledModel

_ONNX_ORACLES = ("onnxruntime", "reference")
_EVALUATOR = "evaluator"


def report(
    model: str, options: FeedOptions, oracle: str | None, tolerance: float | None, placement: Placement
) -> Report:
    if tolerance is not None and not tolerance >= 0:
        raise InputError(f"--tolerance must be 0 or more, not {tolerance}")
    engine = open_resized(placement, model, options.shapes)
    compiled = compiled_model(engine)
    is_onnx = compiled.source.format == "onnx"
    oracles = [*(_ONNX_ORACLES if is_onnx else baselines.READERS.get(compiled.source.format, ())), _EVALUATOR]
    if oracle:
        baselines.require(oracle, oracles)
    if compiled.options.precision != "exact":
        return _cost_report(engine, options, oracle, tolerance, placement)
    oracle, path = oracle or next(filter(baselines.is_installed, oracles)), model_path(engine)
    feed, outputs = first_run(engine, options)
    differ = partial(compare, tolerance=tolerance, on_gpu=not compiled.device.capabilities.is_host)
    ask = partial(_oracle_outputs, oracle, engine, feed)

    def differences_in(tensors: Sequence[str]) -> list[Difference]:
        # An inner tensor may need the CPU, though the whole model does not.
        got = replace(placement, strict=None).open(str(path), outputs=tensors).run(feed.arrays)
        return differ(got, ask(tensors))

    def agrees(variant: CompiledModel) -> bool:
        return all(x.agrees for x in differ(variant.run(feed.arrays), expected))

    expected = ask()
    differences = differ(outputs, expected)
    wrong = [x.name for x in differences if not x.agrees]
    found: Report = {"node": None, "rules": None, "notes": []}
    searches: dict[str, Callable[[], object]] = {
        "node": lambda: _first_wrong_node(path, wrong, differences_in),
        "rules": lambda: _faulty_rules(engine, feed.arrays, agrees),
    }
    if oracle not in _ONNX_ORACLES:  # the others do not give inner tensors
        del searches["node"]
    if oracle == _EVALUATOR:
        found["notes"].append("The evaluator reads the model as Chervil does, so it checks only rules and kernels.")
    for key, search in searches.items() if wrong else ():
        try:
            with _without_cache():
                found[key] = search()
        except ChervilError as error:
            found["notes"].append(f"The search for the {key} at fault stopped: {error}")
    described = [x.to_json() for x in differences]
    return {
        "device": describe_device(engine),
        "inputs": feed.describe(),
        "precision": "exact",
        "against": oracle,
        "agrees": not wrong,
        "outputs": described,
        **found,
    }


def _oracle_outputs(oracle: str, engine: Engine, feed: Feed, tensors: Sequence[str] = ()) -> dict[str, Array]:
    terminal.stage(f"running {oracle}")
    if oracle == _EVALUATOR:
        graph = compiled_model(engine).explain(feed.arrays).source
        inputs = [feed.arrays[x.op.name] for x in graph.inputs if isinstance(x.op, ops.Input)]
        return dict(zip(graph.output_names, evaluate(graph, inputs)))
    # An oracle's own rewrites could be what is wrong.
    options: dict[str, Any] = {"optimize": False} if oracle == "onnxruntime" else {}
    with start_baseline(oracle, engine, feed, **options | ({"outputs": tensors} if tensors else {})) as runner:
        return runner.outputs()


def _cost_report(
    engine: Engine, options: FeedOptions, oracle: str | None, tolerance: float | None, placement: Placement
) -> Report:
    """A difference is expected here, so nothing is searched for."""
    precision, path = compiled_model(engine).options.precision, model_path(engine)
    feed, outputs = first_run(engine, options)
    if oracle:
        exact = _oracle_outputs(oracle, engine, feed)
    else:
        on_cpu = Placement("cpu", placement.threads, precision="exact")
        exact = on_cpu.open(str(path), shapes=compiled_model(engine).options.shapes).run(feed.arrays)
    costs = accuracy.costs(outputs, exact, precision, tolerance)
    return {
        "device": describe_device(engine),
        "inputs": feed.describe(),
        "precision": precision,
        "against": oracle or "exact",
        "agrees": all(x["agrees"] for x in costs),
        "outputs": costs,
        "node": None,
        "rules": None,
        "notes": [],
    }


def show(report: Report) -> None:
    terminal.show_feed(report["inputs"])
    if report["precision"] != "exact":
        accuracy.show(report)
        return
    rows = [
        (x["name"], "yes" if x["agrees"] else "NO", f"{x['error']:.1e}", f"{x['tolerance']:g}", x["detail"])
        for x in report["outputs"]
    ]
    terminal.table(["Output", "Agrees", ">Difference", ">Allowed", "Largest"], rows)
    terminal.show_device(report["device"])
    if report["agrees"]:
        terminal.say(f"Chervil agrees with {report['against']}.", "green")
        for note in report["notes"]:
            terminal.say(note)
        return
    terminal.say(f"Chervil disagrees with {report['against']}.", "red")
    if node := report["node"]:
        terminal.say(f"The first node that differs is {node['name']!r} ({node['operator']}), number {node['index']}.")
        terminal.say(f"  Its output {node['output']['name']!r}, {node['output']['detail']}")
    if rules := report["rules"]:
        culprit = (
            f"The rule {rules[0]} changes" if len(rules) == 1 else f"Together, the rules {', '.join(rules)} change"
        )
        terminal.say(f"The unoptimised graph agrees. {culprit} the result.")
    elif rules is not None:
        terminal.say("The unoptimised graph differs too, so no rewrite rule is the cause.")
    for note in report["notes"]:
        terminal.say(note)


def _first_wrong_node(
    path: Path, wrong: Sequence[str], differences_in: Callable[[Sequence[str]], list[Difference]]
) -> Report | None:
    """Bisects over prefixes of the model, comparing just the tensors that the rest of it reads.

    To expose every inner tensor instead would stop the fusions and rewrites that may be at fault.
    """
    import onnx

    from chervil.compat.editing import names_read

    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    needed = set(wrong)
    cuts: list[tuple[int, list[str]]] = []  # each node that the wrong outputs depend on, and what is live after it
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    for index, node in reversed(list(enumerate(graph.node))):
        if needed.intersection(node.output):
            cuts.insert(0, (index, sorted(needed & producers.keys(), key=lambda name: (producers[name], name))))
            needed = needed.difference(node.output) | (producers.keys() & names_read(node))

    @cache
    def first_difference(cut: int) -> Difference | None:
        return next((x for x in differences_in(cuts[cut][1]) if not x.agrees), None)

    cut = bisect_left(range(len(cuts)), True, key=lambda cut: first_difference(cut) is not None)
    if cut == len(cuts) or (difference := first_difference(cut)) is None:
        return None
    node = graph.node[index := producers[difference.name]]
    return {
        "name": node.name or difference.name,
        "operator": node.op_type,
        "index": index,
        "output": difference.to_json(),
    }


def _faulty_rules(engine: Engine, feed: Mapping[str, Array], agrees: Callable[[CompiledModel], bool]) -> list[str]:
    """Rules that suffice to change the result, of which each is needed. Empty if it is wrong without any."""
    from chervil.passes import RULE_NAMES

    def breaks(allowed: Sequence[str]) -> bool:
        return not agrees(compiled_model(engine).without(set(RULE_NAMES).difference(allowed)))

    suspects = list(dict.fromkeys(name for name, _ in compiled_model(engine).explain(feed).rules))
    faulty: list[str] = []
    while suspects and not breaks(faulty):
        # The shortest run of suspects that breaks the result ends in one that is needed.
        last = bisect_left(range(len(suspects) - 1), True, key=lambda end: breaks(faulty + suspects[: end + 1]))
        faulty.insert(0, suspects[last])
        del suspects[last:]
    return faulty


@contextmanager
def _without_cache() -> Iterator[None]:
    """A search compiles dozens of variants, which would push the user's models out of the cache."""
    before = os.environ.get("CHERVIL_CACHE_LIMIT")
    os.environ["CHERVIL_CACHE_LIMIT"] = "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ["CHERVIL_CACHE_LIMIT"]
        else:
            os.environ["CHERVIL_CACHE_LIMIT"] = before
