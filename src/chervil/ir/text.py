"""The text form of a graph, for people, for tests and for storage.

    symbol n low=1
    graph(%x: float32[n, 3]) {
      %0 = constant(array=float32[]{0.5}) : float32[]
      %1 = mul(%x, %0) : float32[n, 3] from ("scale")
      %2 = transpose(%1, perm=(1, 0)) : float32[3, n]
      return (%2) as ("y")
    }

An operator is the name of its class in lower case, and its attributes are its dataclass fields. A large array is
`float32[64, 3]@0`, a position in a list that travels beside the text. The parser also takes operators and arrays
nested as operands, and does not need the result types. An array of objects is always written out.
"""

import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import numpy as np

from chervil.errors import ModelError
from chervil.ir import build, composites, control, dims, dtypes, host, launch, ops
from chervil.ir.dims import Call, Dim, Expr, Symbol
from chervil.ir.dtypes import Array, DType
from chervil.ir.graph import Graph, Node, Op, TensorType, Value

T = TypeVar("T")

_MAX_INLINE = 16
_MAX_SIZE_LENGTH = 80
_KEYWORDS = {"true": True, "false": False, "none": None}
_DTYPES = frozenset((*dtypes.NAMES, *dtypes.NARROW_NAMES, "object"))
_RESERVED = {*_KEYWORDS, *_DTYPES, *dims.FUNCTIONS, "inf", "nan", "graph", "symbol", "size", "low", "high", "name"}
_PLAIN_NAME = re.compile(r"[A-Za-z_]\w{0,63}", re.ASCII)
_FLOAT = re.compile(r"\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+|inf\b|nan\b", re.ASCII)
_TOKEN = re.compile(rf'"(?:[^"\\\n]|\\.)*+"|{_FLOAT.pattern}|%?\w+|\S', re.ASCII)


def format_graph(graph: Graph, arrays: list[Array] | None = None) -> str:
    """The graph as ASCII text. The arrays that it refers to by position are appended to `arrays`."""
    printer = _GraphPrinter([] if arrays is None else arrays)
    body = printer.graph(graph, "")
    return "\n".join([*printer.declarations, body, ""])


def parse_graph(text: str, arrays: Sequence[Array] = ()) -> Graph:
    """The graph that `format_graph` wrote. It shares memory with `arrays`. Raises ModelError on any other text."""
    parser = _GraphParser(text, arrays)
    try:
        return parser.document()
    except (ModelError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        # Operators check their operands, but trust their attributes to have the right Python types.
        raise ModelError(f"line {parser.line()} of the graph's text: {error}") from error


def _array_from(tokens: Sequence[str], dtype: DType) -> Array:
    if dtypes.is_float(dtypes.compute_type(dtype)):
        return np.array([float(token) for token in tokens], dtype)
    return np.array([int(_KEYWORDS.get(token, token) or 0) for token in tokens], dtype)


class _GraphPrinter:
    def __init__(self, arrays: list[Array]) -> None:
        self.arrays = arrays
        self.positions = {id(array): position for position, array in enumerate(arrays)}
        self.declarations: list[str] = []
        self.atoms: dict[Expr, str] = {}
        self.taken = set(_RESERVED)

    def graph(self, graph: Graph, indent: str) -> str:
        names: dict[Value, str] = {}
        parameters, taken = [], set[str]()
        for position, value in enumerate(graph.inputs):
            assert isinstance(value.op, ops.Input)
            name = _unique(value.op.name, f"in{position}", taken)
            names[value] = f"%{name}"
            given = "" if name == value.op.name else f" name={json.dumps(value.op.name)}"
            parameters.append(f"%{name}: {self.item(value.type)}{given}{self._origin(value.node)}")
        lines = [f"graph({', '.join(parameters)}) {{"]
        for node in graph.nodes:
            if not (node.types and node.output in names):
                names.update({value: f"%{len(names) - len(parameters) + value.index}" for value in node.outputs})
                lines.append(f"  {self._node(node, names, indent + '  ')}")
        named = f" as {self.item(graph.output_names)}" if graph.output_names else ""
        lines += [f"  return ({', '.join(names[value] for value in graph.outputs)}){named}", "}"]
        return f"\n{indent}".join(lines)

    def _node(self, node: Node, names: dict[Value, str], indent: str) -> str:
        operands = [names[value] for value in node.inputs]
        if isinstance(node.op, ops.Elementwise):
            call = f"{node.op.function}({', '.join(operands)})"
        else:
            call = self._record(node.op, operands, indent)
        if node.types:
            results = ", ".join(names[value] for value in node.outputs)
            call = f"{results} = {call} : {', '.join(map(self.item, node.types))}"
        return call + self._origin(node)

    def _origin(self, node: Node) -> str:
        return f" from {self.item(node.origin)}" if node.origin else ""

    def _record(self, record: Any, operands: Sequence[str], indent: str) -> str:
        parts = list(operands)
        for field in fields(record) if is_dataclass(record) else ():
            item = getattr(record, field.name)
            if type(item) is not type(field.default) or item != field.default:
                parts.append(f"{field.name}={self.item(item, indent)}")
        return f"{type(record).__name__.lower()}({', '.join(parts)})"

    def item(self, item: Any, indent: str = "") -> str:
        match item:
            case None | bool() | np.bool_() | int() | np.integer():
                return str(item).lower()
            case float() | np.floating():
                return repr(float(item))
            case str():
                return json.dumps(item)
            case tuple():
                return f"({', '.join(self.item(each, indent) for each in item)})"
            case Expr():
                return self._size(item)
            case np.dtype():
                return str(item.name)
            case TensorType(dtype, shape):
                return f"{dtype.name}[{', '.join(map(self.item, shape))}]"
            case np.ndarray():
                return self.item(TensorType(item.dtype, item.shape)) + self._content(item)
            case Graph():
                return self.graph(item, indent)
        # What has no text form is shown, but in a way that the parser refuses.
        return self._record(item, (), indent) if is_dataclass(item) else f"<{json.dumps(repr(item))}>"

    def _content(self, array: Array) -> str:
        if array.dtype == dtypes.OBJECT:  # it has no bytes that could travel beside the text
            return f"{{{', '.join(map(self.item, array.flat))}}}"
        if array.size <= _MAX_INLINE:
            tokens = [str(element).lower() for element in array.flat]
            if _array_from(tokens, array.dtype).tobytes() == array.tobytes():  # not so for an unusual NaN
                return f"{{{', '.join(tokens)}}}"
        if id(array) not in self.positions:
            self.positions[id(array)] = len(self.arrays)
            self.arrays.append(array)
        return f"@{self.positions[id(array)]}"

    def _size(self, size: Expr) -> str:
        terms = []
        for monomial, coefficient in size.terms.items():
            factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
            terms.append(("-" if coefficient < 0 else "+") + "*".join([*factors, *map(self._atom, monomial)]))
        return "".join(terms).removeprefix("+")

    def _atom(self, atom: Expr) -> str:
        if atom in self.atoms:
            return self.atoms[atom]
        if isinstance(atom, Symbol):
            text = _unique(atom.name, f"s{len(self.atoms)}", self.taken)
            given = (("name", atom.name, text), ("low", atom.low, 0), ("high", atom.high, None))
            options = [f" {key}={self.item(value)}" for key, value, default in given if value != default]
            self.declarations.append(f"symbol {text}{''.join(options)}")
        else:
            assert isinstance(atom, Call)
            text = f"{atom.function}{self.item(atom.args)}"
            if len(text) > _MAX_SIZE_LENGTH:  # Sizes share parts, so written out in full they can grow exponentially.
                definition, text = text, _unique("", f"d{len(self.atoms)}", self.taken)
                self.declarations.append(f"size {text} = {definition}")
        self.atoms[atom] = text
        return text


def _unique(name: str, fallback: str, taken: set[str]) -> str:
    if name in taken or not _PLAIN_NAME.fullmatch(name):
        name = fallback
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _subclasses(base: type) -> Iterator[type]:
    each: type
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)


def _records() -> dict[str, type]:
    """What text may construct: every operator, and the dataclasses that the modules of operators use."""
    others = [sys.modules[op.__module__] for op in _subclasses(Op) if op.__module__.startswith("chervil.")]
    used = [each for module in (*others, composites, control, host, launch, ops) for each in vars(module).values()]
    classes = [each for each in (*_subclasses(Op), *used) if isinstance(each, type) and is_dataclass(each)]
    return {each.__name__.lower(): each for each in classes}


class _GraphParser:
    def __init__(self, text: str, arrays: Sequence[Array]) -> None:
        self.text, self.arrays = text, arrays
        self.tokens: list[str] = [*_TOKEN.findall(text), "", ""]
        self.position = 0
        self.sizes: dict[str, Dim] = {}
        self.records = _records()

    def line(self) -> int:
        starts = [match.start() for match in _TOKEN.finditer(self.text)][: max(self.position, 1)]
        return self.text.count("\n", 0, starts[-1] if starts else 0) + 1

    def _peek(self, ahead: int = 0) -> str:
        return self.tokens[self.position + ahead]

    def _next(self) -> str:
        ops.expect(self._peek(), "the text ends too early")
        self.position += 1
        return self.tokens[self.position - 1]

    def _accept(self, *tokens: str) -> bool:
        found = tuple(self.tokens[self.position : self.position + len(tokens)]) == tokens
        self.position += len(tokens) * found
        return found

    def _expect(self, token: str) -> None:
        found = self._next()
        ops.expect(found == token, f"expected {token!r} but found {found!r}")

    def _separated(self, element: Callable[[], T]) -> list[T]:
        elements = [element()]
        while self._accept(","):
            elements.append(element())
        return elements

    def _enclosed(self, brackets: str, element: Callable[[], T]) -> tuple[T, ...]:
        self._expect(brackets[0])
        elements = [] if self._peek() == brackets[1] else self._separated(element)
        self._expect(brackets[1])
        return tuple(elements)

    def _string(self) -> str:
        ops.expect(self._peek().startswith('"'), f"expected a quoted name but found {self._peek()!r}")
        return str(json.loads(self._next()))

    def _strings(self, keyword: str) -> tuple[str, ...]:
        return self._enclosed("()", self._string) if self._accept(keyword) else ()

    def document(self) -> Graph:
        while self._peek() in ("symbol", "size"):
            keyword, token = self._next(), self._next()
            if keyword == "size":
                self._expect("=")
                self.sizes[token] = self._size()
                continue
            name = self._string() if self._accept("name", "=") else token
            low = 0 if not self._accept("low", "=") else None if self._accept("none") else int(self._signed())
            self.sizes[token] = Symbol(name, low, self._size() if self._accept("high", "=") else None)
        graph = self._graph()
        ops.expect(not self._peek(), f"{self._peek()!r} follows the graph")
        return graph

    def _graph(self) -> Graph:
        scope: dict[str, Value] = {}
        self._expect("graph")
        inputs = self._enclosed("()", lambda: self._parameter(scope))
        self._expect("{")
        effects = []
        while not self._accept("return"):
            results = self._separated(self._next) if self._peek().startswith("%") else []
            if results:
                self._expect("=")
            op, operands = self._call(scope)
            types = tuple(self._separated(self._type)) if self._accept(":") else None
            node = Node(op, operands, self._strings("from"))
            ops.expect(types in (None, node.types), f"the results are {', '.join(map(str, node.types))}")
            ops.expect(len(results) == len(node.types), f"{op.label} has {len(node.types)} results")
            for name, value in zip(results, node.outputs):
                _define(scope, name, value)
            if op.is_effect:
                effects.append(node)
        outputs = self._enclosed("()", lambda: self._operand(scope))
        names = self._strings("as")
        ops.expect(len(names) in (0, len(outputs)), "each output needs one name")
        self._expect("}")
        return Graph(inputs, outputs, names, tuple(effects))

    def _parameter(self, scope: dict[str, Value]) -> Value:
        token = self._next()
        self._expect(":")
        tensor = self._type()
        name = self._string() if self._accept("name", "=") else token.removeprefix("%")
        return _define(scope, token, Node(ops.Input(name, tensor), (), self._strings("from")).output)

    def _operand(self, scope: dict[str, Value]) -> Value:
        if self._peek().startswith("%"):
            token = self._next()
            ops.expect(token in scope, f"{token} is not defined")
            return scope[token]
        if self._peek() in _DTYPES:
            return build.constant(self._array(self._type()))
        op, operands = self._call(scope)
        ops.expect(not op.is_effect, f"{op.label} needs a line of its own")
        return build.apply(op, *operands)

    def _call(self, scope: dict[str, Value]) -> tuple[Any, list[Value]]:
        token = self._next()
        ops.expect(token in ops.SIGNATURES or token in self.records, f"unknown operator {token!r}")
        operands: list[Value] = []
        attributes: dict[str, Any] = {}

        def argument() -> None:
            if self._peek(1) == "=":
                key, _ = self._next(), self._next()
                attributes[key] = self._item()
            else:
                operands.append(self._operand(scope))

        self._enclosed("()", argument)
        op = ops.Elementwise(token, **attributes) if token in ops.SIGNATURES else self.records[token](**attributes)
        return op, operands

    def _item(self) -> Any:
        token = self._peek()
        if token in _KEYWORDS:
            return _KEYWORDS[self._next()]
        if token.startswith('"'):
            return self._string()
        if token == "(":
            return self._enclosed("()", self._item)
        if token == "graph":
            return self._graph()
        if token in _DTYPES:
            if self._peek(1) != "[":
                return dtypes.from_name(self._next())
            tensor = self._type()
            return self._array(tensor) if self._peek() in ("{", "@") else tensor
        if _FLOAT.fullmatch(self._peek(token == "-")):
            return float(self._signed())
        if token in self.records and self._peek(1) == "(" and token not in dims.FUNCTIONS:
            return self._call({})[0]
        return self._size()

    def _signed(self) -> str:
        return "-" + self._next() if self._accept("-") else self._next()

    def _type(self) -> TensorType:
        return TensorType(dtypes.from_name(self._next()), self._enclosed("[]", self._size))

    def _array(self, tensor: TensorType) -> Array:
        shape: Any = tensor.shape
        if tensor.dtype == dtypes.OBJECT:
            array = np.fromiter(self._enclosed("{}", self._item), object).reshape(shape)
        elif self._accept("@"):
            position = int(self._next())
            ops.expect(position < len(self.arrays), f"array {position} is missing")
            array = self.arrays[position]
        else:
            array = _array_from(self._enclosed("{}", self._signed), tensor.dtype).reshape(shape)
        ops.expect(TensorType(array.dtype, array.shape) == tensor, f"the array is not {tensor}")
        return array

    def _size(self) -> Dim:
        terms: list[Dim] = []
        while (negative := self._accept("-")) or not terms or self._accept("+"):
            term = self._factor()
            while self._accept("*"):
                term *= self._factor()
            terms.append(-term if negative else term)
        return dims.total(terms)

    def _factor(self) -> Dim:
        token = self._next()
        if token in dims.FUNCTIONS:
            args = self._enclosed("()", self._size)
            simplified = dims.FUNCTIONS[token](*args)
            # A call that was printed must come back as it was, even if it could be simplified further.
            printable = (
                dims.symbols_of(*args) and len(args) > 1 and not (token == "floordiv" and dims.at_most(args[1], 0))
            )
            return Call(token, args) if printable else simplified
        ops.expect(token in self.sizes or token.isdecimal(), f"{token!r} is not a size")
        return self.sizes[token] if token in self.sizes else int(token)


def _define(scope: dict[str, Value], name: str, value: Value) -> Value:
    ops.expect(name.startswith("%") and name not in scope, f"{name!r} is not a new name for a value")
    scope[name] = value
    return value
