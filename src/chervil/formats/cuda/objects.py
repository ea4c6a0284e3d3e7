"""C++ objects and calls: declarations, initialisers, constructors and functions, which are all inlined."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

from chervil.errors import UnsupportedError
from chervil.formats.cuda import clang, layout
from chervil.formats.cuda.clang import Cursor, Type
from chervil.formats.cuda.expressions import Expressions
from chervil.formats.cuda.layout import type_of
from chervil.formats.cuda.writer import FALSE, TRUE, LValue, Pointer, Value
from chervil.ir import simt
from chervil.ir.dtypes import BOOL, INT64
from chervil.ir.simt import UINT32, Fail, Local, Meet, Number, Parameter, Space

_PRIMITIVE = "__chervil_"
_BUILT_IN = {"threadIdx": simt.THREAD, "blockIdx": simt.BLOCK, "blockDim": simt.BLOCK_SHAPE, "gridDim": simt.GRID_SHAPE}
_MAX_CALL_DEPTH = 40


@dataclass
class CallFrame:
    """One call of a function."""

    function: Cursor
    this: LValue | None
    returned: Local
    result: LValue | None = None
    variables: dict[int, LValue] = field(default_factory=dict)


class ObjectTranslator(Expressions):
    def __init__(self) -> None:
        super().__init__()
        self.frames: list[CallFrame] = []
        self.prologue: list[simt.Statement] = []
        self._statics: dict[int, LValue] = {}
        self._closures: dict[int, tuple[dict[int, LValue], LValue | None]] = {}  # by type: captures and `this`
        self._dynamic: Pointer | None = None

    @abstractmethod
    def statement(self, cursor: Cursor) -> set[Local]: ...

    def this(self) -> LValue:
        this = self.frames[-1].this
        assert this is not None
        return this

    def variable(self, declaration: Cursor) -> LValue:
        key = clang.identity(declaration)
        if key in self.frames[-1].variables:
            return self.frames[-1].variables[key]
        if key not in self._statics:
            self.prologue += self.collected(lambda: self._statics.update({key: self._static(declaration)}))
        return self._statics[key]

    def buffer(self, name: str, element: Type, is_global: bool = False) -> Pointer:
        pointer = self.add_space(Space(name, "buffer"))
        dtype = layout.element_of(element)
        self.parameters.append(Parameter(name, self.local(INT64), len(self.spaces) - 1, dtype, is_global))
        return pointer

    def _static(self, declaration: Cursor) -> LValue:
        declaration = declaration.get_definition() or declaration
        name, type_ = declaration.spelling, type_of(declaration)
        if clang.has_attribute(declaration, "SHARED"):
            if type_.get_size() > 0:
                return LValue(self.add_space(Space(name, "shared", layout.size_of(type_))), type_)
            self._dynamic = self._dynamic or self.add_space(Space(name, "shared"))
            return LValue(self._dynamic, type_)
        if name in _BUILT_IN and not clang.location_of(declaration):
            place = self.allocate(type_, name)
            for axis, variable in enumerate(_BUILT_IN[name]):
                self.touch("store", self.part(place, type_, 4 * axis).pointer, UINT32, variable)
            return place
        initializer = clang.initializer(declaration)
        is_fixed = layout.is_const(type_) or clang.has_attribute(declaration, "CONSTANT")
        if is_fixed and initializer and (clang.kind(initializer) != "CALL_EXPR" or clang.operands(initializer)):
            self.initialize(place := self.allocate(type_, name), initializer)
            return place
        return LValue(self.buffer(name, type_, is_global=True), type_)

    def declare(self, declaration: Cursor) -> None:
        if clang.kind(declaration) == "UNEXPOSED_DECL":
            raise UnsupportedError("a structured binding")
        if clang.kind(declaration) != "VAR_DECL" or clang.is_static(declaration):
            return
        variables, key = self.frames[-1].variables, clang.identity(declaration)
        type_, initializer = type_of(declaration), clang.initializer(declaration)
        if layout.is_reference(type_):
            variables[key] = self.referent(type_, initializer)
            return
        if layout.is_array(type_) and initializer and _is_from_pointer(initializer):
            type_ = layout.Decayed(type_)
        variables[key] = self.allocate(type_, declaration.spelling)
        if initializer:
            self.initialize(variables[key], initializer)

    def referent(self, reference: Type, cursor: Cursor) -> LValue:
        type_ = layout.inner(reference)
        if reference.spelling.endswith("&&") or layout.is_const(type_):
            value = self.evaluate(cursor)
            return LValue(value.pointer, type_) if isinstance(value, LValue) else self.temporary(value, type_)
        return LValue(self.target(cursor).pointer, type_)

    # Initialisers

    def initialize(self, place: LValue, cursor: Cursor) -> None:
        while clang.kind(cursor) == "UNEXPOSED_EXPR" and layout.is_aggregate(place.type) and clang.operands(cursor):
            cursor, *others = clang.operands(cursor)
            if others:
                raise UnsupportedError("this kind of initialiser")
        if clang.kind(cursor) == "INIT_LIST_EXPR":
            self._from_list(place, clang.operands(cursor)[::-1])
        elif clang.kind(cursor) == "CALL_EXPR" and cursor.referenced and clang.kind(cursor.referenced) == "CONSTRUCTOR":
            self._construct(place, cursor.referenced, list(cursor.get_arguments()))
        else:
            self.store(place, self.convert(self.evaluate(cursor), place.type))

    def _from_list(self, place: LValue, waiting: list[Cursor]) -> None:
        """Takes what it needs from the end of `waiting`, since inner braces may be left out."""
        if not layout.is_aggregate(place.type):
            return self.initialize(place, waiting.pop()) if waiting else self.zero(place)
        if layout.is_record(place.type) and len(waiting) == 1 and _is_whole(waiting[0], place.type, braces=False):
            return self.initialize(place, waiting.pop())
        fields = layout.fields_of(place.type) if layout.is_record(place.type) else []
        for position, (_, type_, offset) in enumerate(layout.parts(place.type)):
            part = self.part(place, type_, offset)
            if position and layout.is_union(place.type):
                break
            if not waiting and not fields:
                return self.each(place, self._default, position)
            if not waiting:
                self._default(part, fields[position][0], place)
            elif layout.is_void(type_of(waiting[-1])) and clang.kind(waiting[-1]) != "INIT_LIST_EXPR":
                raise UnsupportedError("a designated initialiser")
            elif layout.is_aggregate(type_) and not _is_whole(waiting[-1], type_, braces=True):
                self._from_list(part, waiting)
            else:
                self.initialize(part, waiting.pop())
        return None

    def _default(self, place: LValue, member: Cursor | None = None, whole: LValue | None = None) -> None:
        """What no initialiser mentions: a member's own default, or its type's, or zeros."""
        if member is not None and re.search(rf"\b{member.spelling}(\[\d+\])* ?[={{]", clang.printed(member)):
            with self._inside(member, whole):
                self.initialize(place, clang.operands(member)[-1])
        elif layout.is_array(place.type):
            self.each(place, self._default)
        elif not layout.is_record(place.type):
            self.zero(place)
        elif constructor := _default_constructor(place.type):
            self._construct(place, constructor, [])
        else:
            self._members(place, {})

    def _members(self, place: LValue, given: dict[str, Cursor]) -> None:
        for member, offset in layout.fields_of(place.type):
            part = self.part(place, type_of(member), offset)
            if member.spelling in given:
                self.initialize(part, given.pop(member.spelling))
            elif not (layout.is_union(place.type) and given):
                self._default(part, member, place)
        if given:
            raise UnsupportedError("this kind of member initialiser")

    def _construct(self, place: LValue, constructor: Cursor, arguments: Sequence[Cursor]) -> None:
        if layout.is_array(place.type):
            self.each(place, lambda element: self._construct(element, constructor, arguments))
        elif not constructor.is_default_method():
            self._inline(constructor, place, arguments)
        elif arguments:
            self.store(place, self.value(arguments[0]))
        else:
            self._members(place, {})

    # Calls

    def call(self, cursor: Cursor) -> Value:
        callee, arguments = cursor.referenced, list(cursor.get_arguments())
        if callee is None or clang.kind(callee) not in clang.FUNCTIONS:
            return self._through_pointer(clang.operands(cursor)[0], arguments, type_of(cursor))
        if clang.kind(callee) == "CONSTRUCTOR":
            self._construct(place := self.allocate(type_of(cursor)), callee, arguments)
            return place
        if callee.spelling.startswith(_PRIMITIVE):
            return self._primitive(callee.spelling.removeprefix(_PRIMITIVE), arguments, type_of(cursor))
        if clang.has_attribute(callee, "GLOBAL"):
            raise UnsupportedError("a launch from the device (dynamic parallelism)")
        if clang.kind(callee) == "FUNCTION_DECL":
            return self._inline(callee, None, arguments)
        if len(arguments) <= len(list(callee.get_arguments())):
            member = (x for x in clang.operands(cursor)[0].walk_preorder() if clang.kind(x) == "MEMBER_REF_EXPR")
            owners = next(map(clang.operands, member), [])
            return self._inline(callee, self.object(owners[0]) if owners else self.frames[-1].this, arguments)
        if not callee.is_default_method():  # an operator, whose object is its first argument
            return self._inline(callee, self.object(arguments[0]), arguments[1:])
        value = self.value(arguments[1])
        self.store(target := self.object(arguments[0]), value)
        return target

    def closure(self, cursor: Cursor) -> LValue:
        """Its object is empty. What it captures is known by its type, so it must not leave the function."""
        text, frame = " ".join(x.spelling for x in cursor.get_tokens()), self.frames[-1]
        captures = [x.replace(" ", "") for x in text[1:].partition("]")[0].split(",")]
        is_plain = text.startswith("[") and all(re.fullmatch(r"&?\w*|=", x) for x in captures)
        if not is_plain or "mutable" in text.partition("{")[0] or layout.has_closure(frame.function.result_type):
            raise UnsupportedError("a lambda that is mutable, is returned, comes from a macro or initialises a capture")
        variables = dict(frame.variables)
        used = (x.referenced for x in cursor.walk_preorder() if clang.kind(x) == "DECL_REF_EXPR" and x.referenced)
        for key, name in {clang.identity(x): x.spelling for x in used}.items():
            if key in variables and (name in captures or ("=" in captures and f"&{name}" not in captures)):
                variables[key] = self.temporary(variables[key], variables[key].type)
        self._closures[clang.identity(type_of(cursor).get_declaration())] = variables, frame.this
        return self.allocate(type_of(cursor))

    def _through_pointer(self, cursor: Cursor, arguments: Sequence[Cursor], type_: Type) -> Value:
        """A choice among the functions that have been named as values. Usually `simplify` can make it."""
        pointer, result = self.value(cursor), None if layout.is_void(type_) else self.allocate(type_)
        form = layout.inner(type_of(cursor)) if layout.is_pointer(type_of(cursor)) else type_of(cursor)
        choices = [(tag, x) for tag, x in self.functions.values() if type_of(x).spelling == form.spelling]
        if not choices or not isinstance(pointer, Pointer) or layout.is_reference(form.get_result()):
            raise UnsupportedError("this call through a pointer")
        is_unmatched: simt.Operand = TRUE
        for tag, function in choices:
            with self.when(is_it := self.compute("eq", pointer.tag, Number(tag.value, INT64))):
                value = self._inline(function, None, arguments)
                if result:
                    self.store(result, value)
            is_unmatched = self.compute("and", is_unmatched, self.compute("not", is_it))
        with self.when(is_unmatched):
            self.emit(Fail(f"{self.location}: a pointer that is called holds no function that is known there"))
        return self.loaded(result)

    def _inline(self, callee: Cursor, this: LValue | None, arguments: Sequence[Cursor]) -> Value:
        if (function := callee.get_definition()) is None:
            note = re.search(r'annotate\("(.*?)"\)', clang.printed(callee))
            raise UnsupportedError(note[1] if note else f"a call of '{callee.spelling}', which has no body here,")
        if len(self.frames) > _MAX_CALL_DEPTH or any(frame.function == function for frame in self.frames):
            raise UnsupportedError(f"recursion, in '{callee.spelling}',")
        variables, this = self._closures.get(clang.identity(function.semantic_parent), ({}, this))
        variables = dict(variables)
        for position, (parameter, argument) in enumerate(zip(function.get_arguments(), arguments)):
            is_left_out = clang.kind(argument) == "UNEXPOSED_EXPR" and not clang.operands(argument)
            given = (is_left_out and clang.initializer(list(callee.get_arguments())[position])) or argument
            if layout.is_reference(type_ := layout.parameter_type(function, position)):
                place = self.referent(type_, given)
            else:
                self.initialize(place := self.allocate(type_, parameter.spelling), given)
            variables[clang.identity(parameter)] = place
        return self.run(function, this, variables)

    def run(self, function: Cursor, this: LValue | None, variables: dict[int, LValue]) -> Value:
        result, children = function.result_type.get_canonical(), list(function.get_children())
        with self._inside(function, this) as frame:
            frame.variables = variables
            if layout.is_reference(result):
                frame.result = LValue(Pointer(self.local(INT64), self.local(INT64)), layout.inner(result))
            elif not layout.is_void(result):
                frame.result = self.allocate(result)
            if clang.kind(function) == "CONSTRUCTOR":
                given = {a.spelling: b for a, b in pairwise(children) if clang.kind(a) == "MEMBER_REF"}
                if len(given) < sum(map(clang.is_expression, children)):
                    raise UnsupportedError("a constructor that calls another")
                self._members(self.this(), given)
            self.statement(next(x for x in children if clang.kind(x) == "COMPOUND_STMT"))
        return frame.result if layout.is_reference(result) else self.loaded(frame.result)

    @contextmanager
    def _inside(self, function: Cursor, this: LValue | None) -> Iterator[CallFrame]:
        location = self.location
        self.frames.append(CallFrame(function, this, self.local(BOOL, FALSE)))
        yield self.frames[-1]
        self.frames.pop()
        self.location = location

    def _primitive(self, name: str, arguments: Sequence[Cursor], type_: Type) -> Value:
        """The prelude's functions that have no body."""
        values = [self.value(x) for x in arguments]
        if name == "fail":
            self.emit(Fail(f"{self.location}: an assertion or a trap stopped the kernel"))
            return None
        if name.startswith("atomic_"):
            assert isinstance(values[0], Pointer)
            function, dtype = name.removeprefix("atomic_"), layout.dtype_of(type_)
            return self.touch(function, values[0], dtype, *map(self.number, values[1:]))
        operands = tuple(map(self.number, values))
        if name.startswith(("warp_", "block_", "lockstep")):
            self.emit(Meet(result := self.local(UINT32) if operands else None, name, operands, self.location))
            return result
        return self.compute(name, *operands, dtype=layout.dtype_of(type_))


def _is_from_pointer(initializer: Cursor) -> bool:
    """Only a list, a string or a constructor can fill a real array."""
    while clang.kind(initializer) == "UNEXPOSED_EXPR" and clang.operands(initializer):
        initializer = clang.operands(initializer)[0]
    return clang.kind(initializer) not in ("INIT_LIST_EXPR", "STRING_LITERAL", "CALL_EXPR")


def _is_whole(cursor: Cursor, type_: Type, braces: bool) -> bool:
    """Whether an item of a list stands for all of an aggregate."""
    if clang.kind(cursor) == "INIT_LIST_EXPR":
        return braces
    return layout.is_record(type_) and bool(type_of(cursor).get_declaration() == type_.get_declaration())


def _default_constructor(record: Type) -> Cursor | None:
    """One that was written by hand."""
    members = layout.members_of(record)
    found = (x for x in members if clang.kind(x) == "CONSTRUCTOR" and x.is_default_constructor())
    constructor = next((x for x in found if not x.is_default_method()), None)
    if constructor and (list(constructor.get_arguments()) or constructor.semantic_parent != record.get_declaration()):
        raise UnsupportedError(f"leaving a '{record.spelling}' to its default constructor here")
    return constructor
