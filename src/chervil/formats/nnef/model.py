"""An NNEF document and its files as a `Model`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from chervil.errors import InputError, ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.messages import blaming, printable, unknown_tensor
from chervil.formats.building.model_graph import parameters, top_region
from chervil.formats.building.region import Region
from chervil.formats.building.validate import Validator
from chervil.formats.detect import text_of
from chervil.formats.model import NeedsSizes, NeedsValues, Signature, TensorInfo
from chervil.formats.nnef import tensors
from chervil.formats.nnef.archive import TarArchive
from chervil.formats.nnef.evaluation import BUILT_IN, Evaluator, Scope, assigned
from chervil.formats.nnef.operations import tract_core  # importing the package registers all operations
from chervil.formats.nnef.registry import DTYPES, OPERATIONS, bound, describe, dtype_of, tensor
from chervil.formats.nnef.syntax import Assignment, Expression, parse_document, parse_quantization
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Expr, Symbol
from chervil.ir.dtypes import Array
from chervil.ir.graph import Graph, TensorType, TypeMismatch, Value, originating

_EXTERNALS = {"external": ["shape"], "tract_core_external": ["datum_type", "shape"]}


class NnefModel:
    """A variable that the graph updates is an optional input, so that a state can carry it from run to run."""

    def __init__(
        self, text: memoryview, open_file: Callable[[str], memoryview], label: str, quant: memoryview | None = None
    ) -> None:
        self._label, self._open_file = label, open_file
        self._files: dict[str, tuple[Array, bool]] = {}
        with self._blaming():
            self._document = document = parse_document(text_of(text))
            with blaming("graph.quant"):
                self._quantization = parse_quantization(text_of(quant)) if quant else {}
            has_extension = any(word.startswith("tract_") for words in document.extensions for word in words)
            self._is_tract = has_extension or "tract_core_properties" in document.fragments
            self._definitions = _definitions(document.body, may_repeat=self._is_tract)
            for name in (*document.inputs, *document.outputs):
                if name not in self._definitions:
                    raise ModelError(f"the graph never defines {name!r}")
            if len(set(document.inputs)) < len(document.inputs) or not document.outputs:
                raise ModelError("two inputs have the same name" if document.outputs else "the model has no outputs")
            self._declared = {name: self._external(name) for name in document.inputs}
            self.inputs = [_info(name, declared) for name, declared in self._declared.items()]
            self._open_variables()
            self.optional_inputs = [TensorInfo.of(name, x.type) for name, x in self._updated_variables()]
        self.outputs = self._inferred_outputs()

    def check(self, outputs: Sequence[str] | None = None) -> None:
        with self._blaming():
            self._schedule(outputs or self._document.outputs)

    def graph(self, signature: Signature) -> Graph:
        names = self._document.outputs if signature.outputs is None else signature.outputs
        with self._blaming():
            inputs = parameters(signature)
            region = top_region(signature, inputs, speculates=False)
            given = inputs | {name: build.constant(array) for name, array in signature.values.items()}
            scope: Scope = {}
            evaluator = self._evaluator(region, self._sizes(region, inputs))
            for statement in self._schedule(names):
                with blaming(statement), originating(*statement.target.names()[:1]):
                    if statement.target.head in given and statement is self._definitions[statement.target.head]:
                        made = {statement.target.head: given[statement.target.head]}
                    else:
                        made = assigned(statement.target, evaluator.value(statement.value, scope))
                    scope.update((name, self._finished(evaluator, statement, name, x)) for name, x in made.items())
            return region.graph(list(inputs.values()), [tensor(scope[name]) for name in names], names)

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        with blaming(self._label):
            try:
                yield
            except RecursionError:
                raise UnsupportedError("its fragments or expressions are nested too deeply") from None

    def _evaluator(self, region: Region, sizes: Mapping[str, dims.Dim] | None = None) -> Evaluator:
        return Evaluator(self._document.fragments, region, sizes or {}, self._variable, self._is_tract)

    def _external(self, name: str) -> TensorType:
        """A name in the shape is a symbol, as tract writes them."""
        statement = self._definitions[name]
        call, evaluator = statement.value, self._evaluator(Region())
        with blaming(statement):
            if call.form != "call" or call.head not in _EXTERNALS or statement.target.form != "name":
                raise ModelError("an input must be defined by `external`")
            values = [evaluator.value(x, {free: Symbol(free) for free in call.names()}) for x in call.parts]
            count, names = len(values) - len(call.keywords), _EXTERNALS[call.head]
            arguments = bound(names, names, values[:count], dict(zip(call.keywords, values[count:])))
            shape = arguments["shape"]
            if not isinstance(shape, list) or not all(
                isinstance(n, Expr) or (type(n) is int and n >= 0) for n in shape
            ):
                raise ModelError(f"{describe(shape)} is not a shape")
            limits.check_shape(shape)
            if "datum_type" in arguments:
                return TensorType(tract_core.dtype_named(str(arguments["datum_type"])), tuple(shape))
            return TensorType(dtype_of(call.generic), tuple(shape))

    def _sizes(self, region: Region, inputs: Mapping[str, Value]) -> dict[str, dims.Dim]:
        """What each symbol stands for."""
        pairs: list[tuple[dims.Dim, dims.Dim]] = []
        for name, declared in self._declared.items():
            if name not in inputs:
                raise InputError(f"input {name!r} is missing")
            ops.expect(inputs[name].rank == declared.rank, f"input {name!r} must be {declared}")
            pairs += zip(declared.shape, inputs[name].shape)
        known = {symbol: size for symbol, size in reversed(pairs) if isinstance(symbol, Symbol)}
        for expression, size in pairs:
            if dims.symbols_of(expression) <= known.keys():
                region.require(dims.substitute(expression, known), "equals", size, f"the size {expression}")
        return {symbol.name: size for symbol, size in known.items()}

    def _open_variables(self) -> None:
        """All files are opened now, since they are part of what the model is known by."""
        bodies = [self._document.body, *(fragment.body or () for fragment in self._document.fragments.values())]
        for statement in (statement for body in bodies for statement in body):
            for call in (x for x in statement.value.walk() if (x.form, x.head) == ("call", "variable")):
                for label in (x.head for x in call.parts if x.form == "literal" and isinstance(x.head, str)):
                    # An unsupported file is reported only if it is needed, and after the unsupported operations.
                    with blaming(statement), suppress(UnsupportedError):
                        self._file(label)

    def _file(self, label: str) -> tuple[Array, bool]:
        if label not in self._files:
            name = f"{label.lstrip('/')}.dat"
            data = self._open_file(name)
            with blaming(printable(name)):
                self._files[label] = tensors.decode(data)
        return self._files[label]

    def _variable(self, kind: str, shape: Any, label: Any) -> Value:
        """Quantised values stay integers until `_finished`."""
        array, is_quantized = self._file(str(label))
        if not isinstance(shape, list) or _trimmed(shape) != _trimmed(array.shape):
            raise ModelError(f"the shape is {describe(shape)}, but the file of {label!r} holds {list(array.shape)}")
        array = array.reshape(shape)
        if self._is_tract or (is_quantized and kind == "scalar"):  # tract calls every type a scalar
            return build.constant(array)
        if kind not in DTYPES or DTYPES[kind].kind != array.dtype.kind.replace("u", "i"):
            raise ModelError(f"the type is {kind}, but the file of {label!r} holds {array.dtype.name}")
        return build.constant(array.astype(DTYPES[kind], copy=False))

    def _finished(self, evaluator: Evaluator, statement: Assignment, name: str, x: Any) -> Any:
        """A named result, after what graph.quant says of it."""
        if not isinstance(x, Value):
            return x
        limits.check_shape(x.shape)
        call = statement.value
        if name in self._quantization:
            if not dtypes.is_float(x.dtype) and call.head not in ("variable", *_EXTERNALS):
                raise UnsupportedError("integer arithmetic on quantised tensors is not supported")
            with blaming("graph.quant"):
                return evaluator.called(self._quantization[name], {}, x)
        is_real = call.head == "variable" and call.generic in (None, "scalar") and not self._is_tract
        if is_real and not dtypes.is_float(x.dtype):
            raise ModelError("its file holds quantised values, and no graph.quant says what they mean")
        return x

    def _updated_variables(self) -> Iterator[tuple[str, Value]]:
        calls = (x for statement in self._document.body for x in statement.value.walk() if x.form == "call")
        for name in dict.fromkeys(name for x in calls if x.head == "update" for name in _first_argument(x)):
            if (statement := self._definitions.get(name)) and statement.value.head == "variable":
                evaluator = self._evaluator(Region())
                with blaming(statement):
                    yield name, self._finished(evaluator, statement, name, evaluator.value(statement.value, {}))

    def _inferred_outputs(self) -> list[TensorInfo]:
        """NNEF does not declare them. A model that cannot be built yet gets its error when it is."""
        names = self._document.outputs
        types = {x.name: TensorType(x.dtype, self._generic_shape(x)) for x in self.inputs}
        with suppress(NeedsSizes, NeedsValues, TypeMismatch, UnsupportedError):
            outputs = self.graph(Signature(types)).outputs
            known = {n for y in self.inputs for n in y.shape or ()}
            return [_info(name, x.type, known) for name, x in zip(names, outputs)]
        return [TensorInfo(name, dtypes.FLOAT32, None) for name in names]

    def _generic_shape(self, info: TensorInfo) -> dims.Shape:
        sizes = enumerate(self._declared[info.name].shape)
        return tuple(n if isinstance(n, int | Symbol) else Symbol(f"{info.name}[{axis}]") for axis, n in sizes)

    def _schedule(self, outputs: Sequence[str]) -> list[Assignment]:
        """The statements that these outputs need. One error lists all that is unsupported in them."""
        for name in outputs:
            if name not in self._definitions:
                raise unknown_tensor(name, self._definitions, self._document.outputs)
        wanted = set(outputs)
        needed: list[Assignment] = []
        for statement in reversed(self._document.body):
            if wanted.intersection(statement.target.names()):
                wanted = wanted.difference(statement.target.names()).union(statement.value.names())
                needed.insert(0, statement)
        validator, seen = Validator(), set[str]()
        externals = [self._definitions[name] for name in self._declared]
        for statement in needed:
            if statement not in externals:
                self._validate(statement.value, str(statement), validator, seen)
            for name in self._quantization.keys() & statement.target.names():
                self._validate(self._quantization[name], f"graph.quant ({name!r})", validator, seen)
        validator.finish()
        return needed

    def _validate(self, value: Expression, place: str, validator: Validator, seen: set[str]) -> None:
        fragments = self._document.fragments
        # A scan names its body in a string.
        called = (x.head for x in value.walk() if x.form == "call" or (x.form == "literal" and x.head in fragments))
        for name in (name for name in called if name not in seen):
            if (fragment := fragments.get(name)) and fragment.body is not None:
                seen.add(name)
                for statement in fragment.body:
                    self._validate(statement.value, str(statement), validator, seen)
            elif name in _EXTERNALS:
                raise ModelError(f"{place}: this `external` is not among the graph's inputs")
            elif name not in OPERATIONS and name not in BUILT_IN and name != "variable":
                validator.note(f"operation {printable(name)}", place)


def read_quantized(data: memoryview, open_external: Callable[[str], memoryview], label: str) -> NnefModel:
    """From the bytes of a graph.nnef that has a graph.quant beside it."""
    return NnefModel(data, open_external, label, open_external("graph.quant"))


def read_archive(data: memoryview, open_external: Callable[[str], memoryview], label: str) -> NnefModel:
    """From a tar archive of a model's folder, which may be compressed."""
    archive = TarArchive(data, label)
    quant = archive.read("graph.quant") if "graph.quant" in archive else None
    return NnefModel(archive.read("graph.nnef"), archive.read, label, quant)


def _definitions(body: Sequence[Assignment], may_repeat: bool) -> dict[str, Assignment]:
    """The first statement that defines each name. tract defines some again."""
    definitions: dict[str, Assignment] = {}
    for statement in body:
        for name in statement.target.names():
            if name in definitions and not may_repeat:
                raise ModelError(f"{statement}: {name!r} is already defined, on line {definitions[name].line}")
            definitions.setdefault(name, statement)
    return definitions


def _first_argument(call: Expression) -> list[str]:
    """The names in an update's `variable`."""
    named = dict(zip(reversed(call.keywords), reversed(call.parts)))
    return [name for x in ([named["variable"]] if "variable" in named else call.parts[:1]) for name in x.names()]


def _trimmed(shape: Sequence[Any]) -> list[Any]:
    """Sizes of 1 at the end are implied."""
    sizes = list(shape)
    while sizes[-1:] == [1]:
        sizes.pop()
    return sizes


def _info(name: str, x: TensorType, known: set[Any] | None = None) -> TensorInfo:
    """A size that is neither a number nor a symbol, or not one of the `known`, is left open."""
    named = (n.name if isinstance(n, Symbol) and (known is None or n.name in known) else None for n in x.shape)
    return TensorInfo(name, x.dtype, tuple(n if isinstance(n, int) else text for n, text in zip(x.shape, named)))
