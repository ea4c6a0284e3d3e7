"""Writes a program in which every C++ object is memory. `simplify` then makes variables of what it can."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple, TypeAlias

from chervil.errors import UnsupportedError
from chervil.formats.cuda import layout
from chervil.formats.cuda.clang import Type
from chervil.frozen import frozen
from chervil.ir import simt
from chervil.ir.dtypes import BOOL, INT64, DType
from chervil.ir.simt import Choose, Compute, Local, Number, Operand, Space, Statement, Touch, While

TRUE, FALSE, ZERO = Number(1, BOOL), Number(0, BOOL), Number(0, INT64)
# The space of a `Touch` whose last operand is a tag. Its function may also be load_tag, store_tag or store_volatile.
TAGGED = -1
_MAX_UNROLLED = 64
_MAX_STATEMENTS = 400_000


@frozen
class Tag(Number):
    """The number of a space, as a value."""


class Pointer(NamedTuple):
    tag: Operand
    offset: Operand


class LValue(NamedTuple):
    """An object in memory. Arrays and structs are always passed around as these."""

    pointer: Pointer
    type: Type


NULL = Pointer(Tag(0, INT64), ZERO)
Value: TypeAlias = Operand | Pointer | LValue | None


class Writer:
    def __init__(self) -> None:
        self.spaces = [Space("a null pointer", "null")]
        self.statements: list[Statement] = []
        self.location = ""
        self._numbers, self._emitted = count(simt.FIRST_FREE), 0

    def local(self, dtype: DType, initial: Operand | None = None) -> Local:
        variable = Local(next(self._numbers), dtype)
        if initial is not None:
            self.assign(variable, initial)
        return variable

    def emit(self, statement: Statement) -> None:
        self._emitted += 1
        if self._emitted > _MAX_STATEMENTS:
            raise UnsupportedError(f"a kernel of more than {_MAX_STATEMENTS:,} operations, with its calls written out,")
        self.statements.append(statement)

    def assign(self, variable: Local, value: Operand) -> None:
        self.emit(Compute(variable, "cast", (value,)))

    def compute(self, function: str, *operands: Operand, dtype: DType | None = None) -> Operand:
        result = self.local(simt.result_type(function, operands) if dtype is None else dtype)
        self.emit(Compute(result, function, operands))
        return result

    def cast(self, x: Operand, dtype: DType) -> Operand:
        return x if x.dtype == dtype else self.compute("cast", x, dtype=dtype)

    def collected(self, write: Callable[[], object]) -> simt.Body:
        outer, self.statements = self.statements, []
        write()
        inner, self.statements = self.statements, outer
        return tuple(inner)

    def choose(self, condition: Operand, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        self.emit(Choose(condition, self.collected(then), self.collected(otherwise)))

    @contextmanager
    def when(self, condition: Operand) -> Iterator[None]:
        outer, self.statements = self.statements, []
        yield
        inner, self.statements = self.statements, outer
        self.emit(Choose(condition, tuple(inner)))

    # Objects

    def allocate(self, type_: Type, name: str = "a temporary") -> LValue:
        return LValue(self.add_space(Space(name, "private", layout.size_of(type_))), type_)

    def add_space(self, space: Space) -> Pointer:
        self.spaces.append(space)
        return Pointer(Tag(len(self.spaces) - 1, INT64), ZERO)

    def moved(self, pointer: Pointer, steps: Operand, size: int) -> Pointer:
        distance = self.compute("mul", self.cast(steps, INT64), Number(size, INT64))
        return Pointer(pointer.tag, self.compute("add", pointer.offset, distance))

    def part(self, whole: LValue, type_: Type, offset: int) -> LValue:
        tag, start = whole.pointer
        if isinstance(start, Number):
            return LValue(Pointer(tag, Number(start.value + offset, INT64)), type_)
        return LValue(Pointer(tag, self.compute("add", start, Number(offset, INT64))), type_)

    def point(self, reference: LValue, target: Value) -> None:
        """Assign to a place whose pointer is two variables."""
        assert isinstance(target, LValue)
        for variable, part in zip(reference.pointer, target.pointer):
            assert isinstance(variable, Local)
            self.assign(variable, part)

    def touch(self, function: str, pointer: Pointer, dtype: DType, *values: Operand) -> Local:
        result = self.local(dtype)
        kept = None if function.startswith("store") else result
        self.emit(Touch(kept, function, (pointer.offset, *values, pointer.tag), TAGGED, self.location))
        return result

    def load(self, place: LValue) -> Operand | Pointer:
        if layout.is_pointer(place.type):
            return Pointer(self.touch("load_tag", place.pointer, INT64), self.touch("load", place.pointer, INT64))
        return self.touch("load", place.pointer, layout.dtype_of(place.type))

    def store(self, place: LValue, value: Value) -> None:
        """The value has the place's type."""
        if isinstance(value, LValue):
            pairs = [(x, self.load(self.part(value, x, at)), at) for _, x, at in layout.leaves(place.type)]
            for type_, leaf, offset in pairs:
                self.store(self.part(place, type_, offset), leaf)
        elif isinstance(value, Pointer):
            if not layout.is_pointer(place.type):
                raise UnsupportedError("this use of a parameter that is declared as an array")
            self.touch("store_tag", place.pointer, INT64, value.tag)
            self.touch("store", place.pointer, INT64, value.offset)
        else:
            assert value is not None
            function = "store_volatile" if place.type.is_volatile_qualified() else "store"
            self.touch(function, place.pointer, value.dtype, value)

    def zero(self, place: LValue) -> None:
        if layout.is_array(place.type):
            self.each(place, self.zero)
        elif layout.is_record(place.type):
            for _, type_, offset in layout.parts(place.type):
                self.zero(self.part(place, type_, offset))
        else:
            self.store(place, NULL if layout.is_pointer(place.type) else Number(0, layout.dtype_of(place.type)))

    def each(self, array: LValue, visit: Callable[[LValue], object], first: int = 0) -> None:
        element, length = layout.inner(array.type), array.type.element_count
        size = layout.size_of(element)
        if length - first <= _MAX_UNROLLED:
            for position in range(first, length):
                visit(self.part(array, element, position * size))
            return
        counter, going = self.local(INT64, Number(first, INT64)), self.local(BOOL)
        body = self.collected(lambda: visit(LValue(self.moved(array.pointer, counter, size), element)))
        test, step = Compute(going, "lt", (counter, Number(length, INT64))), (counter, Number(1, INT64))
        self.emit(While((test,), going, (*body, Compute(counter, "add", step)), self.location))
