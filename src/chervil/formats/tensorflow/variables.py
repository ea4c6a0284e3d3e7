"""Turns the variables that a program assigns into values that flow through its functions.

Each becomes an optional input, whose default is its initial value, and a tensor that holds its value after a run. The
runtime feeds one to the other. Variables that nothing assigns stay constants.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from chervil.errors import UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.validate import Opaque
from chervil.formats.tensorflow.model import ProgramModel, declared
from chervil.formats.tensorflow.operators.assignments import ASSIGNMENTS, PREFIX
from chervil.formats.tensorflow.program import CALLS, LOOPS, TfFunction, TfNode, TfPort, TfVariable
from chervil.formats.tensorflow.validate import writes_back

_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")

# The variable that a port is a handle of.
Handles = Mapping[TfPort, TfVariable]


def with_state(model: ProgramModel) -> ProgramModel:
    parameters = [model.input_ports[info.name] for info in model.inputs]
    main = TfFunction(model.nodes, parameters, [model.named_ports[x.name] for x in model.outputs], model.controls)
    finder = _StateRewriter([])
    finder.body(main, {}, 0)
    # TensorFlow 1's frames lose control edges as they become functions, so there validation refuses an assignment.
    if not finder.assigned or finder.has_frames:
        return model

    nodes, variables = dict(model.nodes), list(finder.assigned)
    taken = {*nodes, *model.input_ports, *model.named_ports}
    starts = [TfPort(_unique_name(f"{x.name}/initial", taken)) for x in variables]
    for start, variable in zip(starts, variables):
        nodes[start.node] = TfNode(start.node, variable.initial.op, attributes=variable.initial.attributes)
    body = _StateRewriter(variables).body(replace(main, nodes=nodes), {}, 0, starts)

    infos, input_ports, named_ports = list(model.optional_inputs), dict(model.input_ports), dict(model.named_ports)
    names = {*input_ports, *(info.name for info in model.outputs)}
    for start, variable in zip(starts, variables):
        # Without an initial value it must be assigned before it is read, so it carries nothing between runs.
        if not isinstance(variable.initial.attributes.get("value"), Opaque):
            name = _unique_name(variable.name, names)
            update = _unique_name(f"{name}/updated", taken)
            info = declared(name, variable.dtype, variable.shape)
            infos.append(replace(info, update=update, is_streaming=variable.is_streaming, initial=start.node))
            input_ports[name], named_ports[update] = start, body.values[variable]
    return replace(model, nodes=body.nodes, optional_inputs=infos, input_ports=input_ports, named_ports=named_ports)


@dataclass
class _RewrittenBody:
    """A function's nodes after the rewrite, and the port that holds each variable's value at its start and its end."""

    function: TfFunction
    nodes: dict[str, TfNode]
    handles: dict[TfPort, TfVariable]
    starts: dict[TfVariable, TfPort]
    values: dict[TfVariable, TfPort]

    def returning(self, variables: Sequence[TfVariable]) -> TfFunction:
        parameters = [*self.function.parameters, *self.starts.values()]
        results = [*self.function.results, *(self.values[x] for x in variables)]
        return TfFunction(self.nodes, parameters, results, self.function.controls)


class _StateRewriter:
    """Every function takes the values of all `variables` after its own parameters. `assigned` has those written."""

    def __init__(self, variables: Sequence[TfVariable]) -> None:
        self._variables = variables
        self._bodies: dict[object, _RewrittenBody] = {}
        self.assigned: dict[TfVariable, None] = {}
        self.has_frames = False

    def body(self, function: TfFunction, handles: Handles, depth: int, starts: Sequence[TfPort] = ()) -> _RewrittenBody:
        limits.check_nesting(depth, "functions")
        if (key := (function, *handles.items())) not in self._bodies:
            limits.check_nodes(len(self._bodies))
            taken = {*function.nodes, *(port.node for port in function.parameters)}
            values = dict(
                zip(self._variables, starts or [TfPort(_unique_name(x.name, taken)) for x in self._variables])
            )
            body = _RewrittenBody(function, dict(function.nodes), dict(handles), values, dict(values))
            for node in function.executed():  # control edges put the reads and writes of a variable in order
                body.nodes[node.name] = self._node(body, node, depth)
            self._bodies[key] = body
        return self._bodies[key]

    def _node(self, body: _RewrittenBody, node: TfNode, depth: int) -> TfNode:
        handles = [x and body.handles.get(x) for x in node.inputs]
        if isinstance(variable := node.attributes.get("variable"), TfVariable):
            body.handles[TfPort(node.name)] = variable
        elif node.op in ("Identity", "IdentityN"):
            body.handles |= {TfPort(node.name, i): x for i, x in enumerate(handles) if x}
        elif any(f.nodes is body.function.nodes for f in node.functions):
            self.has_frames = True
        elif node.op in CALLS + LOOPS + _BRANCHES and node.functions:
            return self._call(body, node, handles[node.op in _BRANCHES :], depth)
        elif any(handles):
            node = self._access(body, node, handles)
        return node

    def _access(self, body: _RewrittenBody, node: TfNode, handles: Sequence[TfVariable | None]) -> TfNode:
        inputs = [body.values.get(variable, x) if variable else x for x, variable in zip(node.inputs, handles)]
        if node.op not in ASSIGNMENTS or not (target := handles[0]):
            return replace(node, inputs=inputs)
        if target not in body.values:
            if not writes_back(body.function, node):
                self.assigned[target] = None
            return node
        body.values[target] = TfPort(node.name)
        if node.op == "AssignVariableOp":  # it must not read the old value, which may not exist
            return TfNode(node.name, "Identity", inputs[1:], controls=node.controls)
        return replace(node, op=PREFIX + node.op, inputs=inputs)

    def _call(self, body: _RewrittenBody, node: TfNode, handles: Sequence[TfVariable | None], depth: int) -> TfNode:
        inner = {
            f: self.body(f, {port: x for port, x in zip(f.parameters, handles) if x}, depth + 1) for f in node.functions
        }
        changed = {x for own in inner.values() for x in self._variables if own.values[x] != own.starts[x]}
        returned = [x for x in self._variables if x in changed or node.op in LOOPS]  # a loop returns all that it takes
        tests = [f for f in inner if f is node.attributes.get("cond") and len(inner) > 1]
        condition = inner.pop(tests[0]) if tests else None
        if condition and condition.values != condition.starts:
            raise UnsupportedError(f"{node}: its condition assigns a variable")

        results = [[own.handles.get(x) for x in f.results] for f, own in inner.items()]
        for number, choices in enumerate(zip(*results, *([handles] if node.op in LOOPS else []))):
            if len(set(choices)) > 1 and any(x in self._variables for x in choices):
                raise UnsupportedError(f"{node}: a run decides which variable its output {number} is")
            if len(set(choices)) == 1 and choices[0]:
                body.handles[TfPort(node.name, number)] = choices[0]

        functions = {f: own.returning(returned) for f, own in inner.items()}
        functions |= {condition.function: condition.returning([])} if condition else {}

        def rewritten(value: object) -> object:
            if isinstance(value, list):
                return list(map(rewritten, value))
            return functions[value] if isinstance(value, TfFunction) else value

        attributes = {name: rewritten(value) for name, value in node.attributes.items()}
        inputs = [*node.inputs, *body.values.values()]
        body.values |= {x: TfPort(node.name, i) for i, x in enumerate(returned, len(results[0])) if x in changed}
        return replace(node, inputs=inputs, attributes=attributes)


def _unique_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name
