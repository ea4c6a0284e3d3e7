"""Turns TensorFlow 1's dataflow control into the While and Case nodes of TensorFlow 2, in place.

The new nodes' functions share the graph's nodes, and only say where their part of it starts and ends.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from chervil.formats.tensorflow.program import TfFunction, TfNode, TfPort, in_order

# The output of its switches that each predicate must choose for a node to run.
_Guards: TypeAlias = Mapping[TfPort, int]

_SWITCHES = ("Switch", "_SwitchN")


def make_functional(nodes: dict[str, TfNode]) -> None:
    """What does not have the usual form stays, and is reported as an unsupported operator."""
    frames = defaultdict(list)
    for node in nodes.values():
        if node.op in ("RefEnter", "RefExit", "RefMerge", "RefNextIteration", "RefSwitch"):
            node.op = node.op.removeprefix("Ref")
        if node.op == "Enter":
            frames[str(node.attributes.get("frame_name"))].append(node)
    if frames:
        readers = defaultdict(list)
        for node in nodes.values():
            for port in node.inputs:
                readers[port].append(node)
        for name, enters in frames.items():
            _make_loop(nodes, name, enters, readers)
    if any(node.op == "Merge" for node in nodes.values()):
        _make_branches(nodes)


def _make_loop(
    nodes: dict[str, TfNode], frame: str, enters: Sequence[TfNode], readers: Mapping[TfPort | None, list[TfNode]]
) -> None:
    """Each variable goes Enter, Merge, Switch, and from there to Exit, or through the body and NextIteration."""

    def reading(port: TfPort, op: str) -> list[TfNode]:
        return [node for node in readers[port] if node.op == op]

    def sources(node: TfNode, op: str) -> list[TfNode]:
        return [nodes[x.node] for x in node.inputs if x and x.node in nodes and nodes[x.node].op == op]

    starts: list[Sequence[TfPort | None]] = []
    name, parameters, results, conditions = _unique_name(nodes, frame), [], [], []
    for enter in enters:
        merges = [(x, back) for x in reading(TfPort(enter.name), "Merge") for back in sources(x, "NextIteration")]
        for merge, back in merges:
            for switch in reading(TfPort(merge.name), "Switch"):
                if not (found := sources(switch, "LoopCond")):
                    continue
                conditions += found
                for leaving in reading(TfPort(switch.name), "Exit"):
                    _forward(leaving, TfPort(name, len(starts)))
                _forward(switch, TfPort(merge.name), TfPort(merge.name))
            # In a function, it is a parameter. As a node, it must no longer close a cycle.
            merge.op, merge.inputs, merge.controls, back.op = "Enter", [], [], "Identity"
            starts.append(enter.inputs)
            parameters.append(TfPort(merge.name))
            results.append(TfPort(back.name))
        if not merges or enter.attributes.get("is_constant"):
            starts.append(enter.inputs)
            parameters.append(TfPort(enter.name))
            results.append(TfPort(enter.name))
    if conditions:
        conditions[0].op = "Identity"
        test, body = TfFunction(nodes, parameters, [TfPort(conditions[0].name)]), TfFunction(nodes, parameters, results)
        controls = [x for enter in enters for x in enter.controls]
        inputs = [x for start in starts for x in start]
        nodes[name] = TfNode(name, "While", inputs, {"cond": test, "body": body}, controls)
        for enter in enters:
            enter.inputs, enter.controls = [], []


def _make_branches(nodes: dict[str, TfNode]) -> None:
    """A Merge joins values whose guards differ in one predicate. Those that are independent share a Case."""
    guards: dict[str, _Guards] = {}
    depths: dict[str, int] = {}
    groups: defaultdict[tuple[TfPort, int, int, object], list[tuple[TfNode, list[TfPort]]]] = defaultdict(list)

    def guards_at(port: TfPort) -> _Guards:
        node = nodes[port.node]
        if node.op in _SWITCHES and len(node.inputs) == 2 and node.inputs[1]:
            return {**guards[node.name], _behind_identities(nodes, node.inputs[1]): port.number}
        return guards[node.name]

    for node in in_order(nodes, list(nodes), (), True):
        ports = [x for x in node.inputs if x]
        incoming = [*map(guards_at, ports), *(guards[name] for name in node.controls)]
        joined = {predicate: side for each in incoming for predicate, side in each.items()}
        depths[node.name] = max((depths[name] for name in (*(x.node for x in ports), *node.controls)), default=0)
        for predicate in list(joined) if node.op == "Merge" else ():
            arms = {each.get(predicate): port for each, port in zip(incoming, ports)}
            if len(ports) > 1 and arms.keys() == set(range(len(ports))):
                del joined[predicate]
                depths[node.name] += 1
                key = predicate, len(ports), depths[node.name], frozenset(joined.items())
                groups[key].append((node, [arms[side] for side in range(len(ports))]))
                break
        guards[node.name] = joined

    for node in nodes.values():
        if node.op in _SWITCHES and len(node.inputs) == 2 and (data := node.inputs[0]):
            # It counts as lying inside the arms, whose inputs are then the values that it reads.
            guards[node.name] = guards_at(TfPort(node.name))
            _forward(node, *[data] * int(node.attributes.get("num_outs", 2)))
    # Inner choices come first, so that an outer arm finds them made.
    for (predicate, *_), merges in sorted(groups.items(), key=lambda group: group[0][2]):
        first, results = merges[0][0], list(zip(*(ports for _, ports in merges)))
        outer = _read_from_outside(nodes, (x for arm in results for x in arm), predicate, guards)
        name, branches = _unique_name(nodes, first.name), [TfFunction(nodes, outer, arm) for arm in results]
        nodes[name] = TfNode(name, "Case", [predicate, *outer], {"branches": branches})
        guards[name] = guards[first.name]
        for number, (merge, _) in enumerate(merges):
            _forward(merge, TfPort(name, number))


def _read_from_outside(
    nodes: Mapping[str, TfNode], results: Iterable[TfPort], predicate: TfPort, guards: Mapping[str, _Guards]
) -> list[TfPort]:
    pending, seen = list(results), dict[TfPort, bool]()
    while pending:
        if (port := pending.pop()) not in seen:
            seen[port] = predicate in guards[port.node]
            pending += [x for x in nodes[port.node].inputs if x and seen[port]]
    return [port for port, is_inside in seen.items() if not is_inside]


def _behind_identities(nodes: Mapping[str, TfNode], port: TfPort) -> TfPort:
    while (node := nodes[port.node]).op == "Identity" and node.inputs and node.inputs[0]:
        port = node.inputs[0]
    return port


def _forward(node: TfNode, *sources: TfPort) -> None:
    node.op, node.inputs, node.attributes, node.controls = "IdentityN", sources, {}, []


def _unique_name(nodes: Mapping[str, TfNode], name: str) -> str:
    while name in nodes:
        name += "'"
    return name
