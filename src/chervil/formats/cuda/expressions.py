"""C++ expressions. Inside the translator, an UnsupportedError holds only the name of the construct."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.cuda import clang, layout
from chervil.formats.cuda.clang import Cursor, Type
from chervil.formats.cuda.layout import type_of
from chervil.formats.cuda.writer import FALSE, NULL, TRUE, ZERO, LValue, Pointer, Tag, Value, Writer
from chervil.ir import dtypes, simt
from chervil.ir.dtypes import BOOL, INT32, INT64
from chervil.ir.simt import Local, Number, Operand, Parameter

# In the order of CXUnaryOperatorKind and CXBinaryOperatorKind, from 1.
_UNARY = ("x++", "x--", "++x", "--x", "&", "*", "+", "-", "~", "!", "__real", "__imag", "__extension__", "co_await")
_BINARY = (
    *(".*", "->*", "*", "/", "%", "+", "-", "<<", ">>", "<=>", "<", ">", "<=", ">=", "==", "!=", "&", "^", "|"),
    *("&&", "||", "=", "*=", "/=", "%=", "+=", "-=", "<<=", ">>=", "&=", "^=", "|=", ","),
)
_ARITHMETIC = {"*": "mul", "/": "div", "%": "rem", "+": "add", "-": "sub", "&": "and", "^": "xor", "|": "or"}
_ARITHMETIC |= {"<<": "shl", ">>": "shr"}
_COMPARISONS = {"<": "lt", ">": "lt", "<=": "le", ">=": "le", "==": "eq", "!=": "eq"}
_CASTS = (
    *("UNEXPOSED_EXPR", "PAREN_EXPR", "CSTYLE_CAST_EXPR", "CXX_STATIC_CAST_EXPR", "CXX_REINTERPRET_CAST_EXPR"),
    *("CXX_CONST_CAST_EXPR", "CXX_FUNCTIONAL_CAST_EXPR", "COMPOUND_LITERAL_EXPR"),
)
_LITERALS = (
    *("INTEGER_LITERAL", "FLOATING_LITERAL", "CHARACTER_LITERAL", "CXX_BOOL_LITERAL_EXPR", "CXX_UNARY_EXPR"),
    "SIZE_OF_PACK_EXPR",
)
_NAMES = {
    "ASM_STMT": "inline PTX (asm)",
    "GOTO_STMT": "goto",
    "LABEL_STMT": "a label for goto",
    "CXX_FOR_RANGE_STMT": "a range-based for loop",
    "CXX_NEW_EXPR": "new",
    "CXX_DELETE_EXPR": "delete",
    "STRING_LITERAL": "a string",
    "CASE_STMT": "a case label inside another statement",
}
_ADDRESS_BITS = 44  # a pointer as a number is its tag, and then this many bits of offset


def unknown(cursor: Cursor) -> UnsupportedError:
    kind = clang.kind(cursor)
    return UnsupportedError(_NAMES.get(kind, f"this kind of code ({kind.lower().replace('_', ' ')})"))


class Expressions(Writer, ABC):
    def __init__(self) -> None:
        super().__init__()
        self.parameters: list[Parameter] = []
        self.functions: dict[int, tuple[Tag, Cursor]] = {}  # those that have been named as values

    @abstractmethod
    def variable(self, declaration: Cursor) -> LValue: ...

    @abstractmethod
    def this(self) -> LValue: ...

    @abstractmethod
    def call(self, cursor: Cursor) -> Value: ...

    @abstractmethod
    def closure(self, cursor: Cursor) -> LValue: ...

    @abstractmethod
    def initialize(self, place: LValue, cursor: Cursor) -> None: ...

    def evaluate(self, cursor: Cursor) -> Value:
        """An lvalue, if the expression names one."""
        kind, type_ = clang.kind(cursor), type_of(cursor)
        if kind in _LITERALS:
            return self._constant(cursor)
        if kind in ("CXX_NULL_PTR_LITERAL_EXPR", "GNU_NULL_EXPR"):
            return NULL
        if kind == "CALL_EXPR":
            is_fixed = cursor.spelling.startswith("__builtin_") and clang.constant(cursor) is not None
            return self._constant(cursor) if is_fixed else self.call(cursor)
        if kind == "LAMBDA_EXPR":
            return self.closure(cursor)
        if kind == "INIT_LIST_EXPR":
            self.initialize(temporary := self.allocate(type_), cursor)
            return temporary
        inside = clang.operands(cursor)
        if not clang.is_expression(cursor):
            raise unknown(cursor)
        if kind in _CASTS:
            if kind == "UNEXPOSED_EXPR" and len(inside) != 1:
                return NULL if layout.is_pointer(type_) and not inside else self._constant(cursor)
            return self._converted(cursor, inside[-1], type_)
        match kind:
            case "DECL_REF_EXPR" if inside and layout.is_pointer(type_):
                return self.value(inside[-1])
            case "DECL_REF_EXPR":
                return self._named(cursor, cursor.referenced)
            case "MEMBER_REF_EXPR":
                return self._member(cursor, inside)
            case "CXX_THIS_EXPR":
                return self.this().pointer
            case "ARRAY_SUBSCRIPT_EXPR":
                pointer = self._arithmetic("+", self.value(inside[0]), self.value(inside[1]), type_)
                assert isinstance(pointer, Pointer)
                return LValue(pointer, type_)
            case "UNARY_OPERATOR":
                return self._unary(_UNARY[clang.operator_of(cursor) - 1], inside[0], type_)
            case "BINARY_OPERATOR" | "COMPOUND_ASSIGNMENT_OPERATOR":
                return self._binary(_BINARY[clang.operator_of(cursor) - 1], *inside)
            case "CONDITIONAL_OPERATOR":
                return self._conditional(type_, *inside)
        raise unknown(cursor)

    def value(self, cursor: Cursor) -> Value:
        return self.loaded(self.evaluate(cursor))

    def loaded(self, value: Value) -> Value:
        return self.load(value) if isinstance(value, LValue) and not layout.is_aggregate(value.type) else value

    def truth(self, cursor: Cursor) -> Operand:
        value = self.value(cursor)
        return self.compute("not", self._is_null(value)) if isinstance(value, Pointer) else self.number(value, BOOL)

    def number(self, value: Value, dtype: dtypes.DType | None = None) -> Operand:
        if isinstance(value, Pointer):
            base = self.compute("shl", value.tag, Number(_ADDRESS_BITS, INT64))
            value = self.compute("where", self._is_null(value), ZERO, self.compute("add", base, value.offset))
        if not isinstance(value, Local | Number):
            raise UnsupportedError("this use of an array or a struct as a number")
        return value if dtype is None else self.cast(value, dtype)

    def temporary(self, value: Value, type_: Type) -> LValue:
        self.store(place := self.allocate(type_), self.convert(value, type_))
        return place

    def convert(self, value: Value, type_: Type) -> Value:
        value = self.loaded(value)
        if layout.is_void(type_):
            return None
        if layout.is_aggregate(type_):
            if not isinstance(value, LValue | Pointer):  # see `layout.Decayed`
                raise UnsupportedError(f"this conversion to '{type_.spelling}'")
            return value
        if isinstance(value, LValue) and layout.is_array(value.type):
            value = value.pointer
        if layout.is_pointer(type_) or layout.is_function(type_):
            if not isinstance(value, Pointer) and not (isinstance(value, Number) and value.value == 0):
                raise UnsupportedError("making a pointer from a number")
            return value if isinstance(value, Pointer) else NULL
        return self.number(value, layout.dtype_of(type_))

    def _constant(self, cursor: Cursor) -> Number:
        dtype, value = layout.dtype_of(type_of(cursor)), clang.constant(cursor)
        if value is None:
            raise unknown(cursor)
        number = simt.fold("cast", [Number(value, np.asarray(value).dtype)], dtype)
        assert number is not None
        return number

    def _converted(self, cursor: Cursor, inside: Cursor, type_: Type) -> Value:
        value, kind = self.evaluate(inside), clang.kind(cursor)
        if not isinstance(value, LValue) or layout.is_void(type_):
            return self.convert(value, type_)
        if kind == "PAREN_EXPR" or (kind not in ("UNEXPOSED_EXPR", *_CASTS[-2:]) and _casts_to_reference(cursor)):
            return LValue(value.pointer, type_)
        # libclang does not tell a read from a binding, so the read waits until the value is needed.
        if kind == "UNEXPOSED_EXPR" and _is_same(value.type, type_):
            return value
        return self.convert(value, type_)

    def _named(self, cursor: Cursor, declaration: Cursor | None) -> Value:
        if declaration is None or clang.kind(declaration) in ("ENUM_CONSTANT_DECL", "TEMPLATE_NON_TYPE_PARAMETER"):
            return self._constant(cursor)
        if clang.kind(declaration) == "FUNCTION_DECL":
            tag = Tag(-2 - len(self.functions), INT64)  # that of no space
            return Pointer(self.functions.setdefault(clang.identity(declaration), (tag, declaration))[0], ZERO)
        if clang.kind(declaration) not in ("VAR_DECL", "PARM_DECL", "UNEXPOSED_DECL"):
            raise UnsupportedError(f"using '{declaration.spelling}' as a value")
        type_ = type_of(declaration)
        is_fixed = type_.is_const_qualified() and not (layout.is_aggregate(type_) or layout.is_pointer(type_))
        return self._constant(cursor) if is_fixed and clang.constant(cursor) is not None else self.variable(declaration)

    def _member(self, cursor: Cursor, inside: list[Cursor]) -> Value:
        field = cursor.referenced
        if clang.kind(field) != "FIELD_DECL":
            return self._named(cursor, field)
        whole = self.object(inside[0]) if inside else self.this()
        layout.fields_of(whole.type)
        # A member of a union without a name counts as one of the struct around it.
        offset = whole.type.get_offset(field.spelling) if field.spelling.isidentifier() else field.get_field_offsetof()
        return self.part(whole, type_of(cursor), offset // 8)

    def object(self, cursor: Cursor) -> LValue:
        """What stands before a dot or an arrow."""
        whole = self.value(cursor)
        if isinstance(whole, Pointer):
            return LValue(whole, layout.inner(type_of(cursor)))
        assert isinstance(whole, LValue)
        return whole

    def target(self, cursor: Cursor) -> LValue:
        if not isinstance(place := self.evaluate(cursor), LValue):
            raise UnsupportedError("changing or pointing to such an expression")
        return place

    def _unary(self, operator: str, inside: Cursor, type_: Type) -> Value:
        if operator in ("&", "*") and layout.is_function(type_ if operator == "*" else type_of(inside)):
            return self.value(inside)
        match operator:
            case "&":
                return self.target(inside).pointer
            case "*":
                pointer = self.value(inside)
                assert isinstance(pointer, Pointer)
                return LValue(pointer, type_)
            case "+" | "__extension__":
                return self.value(inside)
            case "!":
                return self.compute("not", self.truth(inside))
            case "-" | "~":
                return self.compute("neg" if operator == "-" else "not", self.number(self.value(inside)))
            case "x++" | "x--" | "++x" | "--x":
                place = self.target(inside)
                one = Number(1, INT32 if layout.is_pointer(place.type) else layout.dtype_of(type_))
                old = self._update(place, operator[1], one)
                return old if operator[0] == "x" else place
        raise UnsupportedError(f"the operator {operator}")

    def _binary(self, operator: str, left: Cursor, right: Cursor) -> Value:
        if operator == ",":
            self.evaluate(left)
            return self.evaluate(right)
        if operator in ("&&", "||"):
            first, result = self.truth(left), self.local(BOOL)
            branches: list[Callable[[], None]] = [
                lambda: self.assign(result, self.truth(right)),
                lambda: self.assign(result, FALSE if operator == "&&" else TRUE),
            ]
            self.choose(first, *branches[:: 1 if operator == "&&" else -1])
            return result
        if operator in _COMPARISONS:
            return self._compare(operator, self.value(left), self.value(right))
        if operator in _ARITHMETIC:
            pointers = [
                type_of(x) for x in (left, right) if layout.is_pointer(type_of(x)) or layout.is_array(type_of(x))
            ]
            element = layout.inner(pointers[0]) if pointers else None
            return self._arithmetic(operator, self.value(left), self.value(right), element)
        if operator != "=" and operator[:-1] not in _ARITHMETIC:
            raise UnsupportedError(f"the operator {operator}")
        value, place = self.value(right), self.target(left)
        if operator == "=":
            self.store(place, self.convert(value, place.type))
        else:
            self._update(place, operator[:-1], self.number(value))
        return place

    def _update(self, place: LValue, operator: str, operand: Operand) -> Value:
        """The old value. clang has converted the operand to the type in which the work is done, but for a shift."""
        old = self.load(place)
        if isinstance(old, Pointer):
            new = self._arithmetic(operator, old, operand, layout.inner(place.type))
            assert isinstance(new, Pointer)
            self.touch("store", place.pointer, INT64, new.offset)
            return old
        wide = operand.dtype if operator not in ("<<", ">>") else INT32 if old.dtype.itemsize < 4 else old.dtype
        self.store(place, self.convert(self._arithmetic(operator, self.cast(old, wide), operand, None), place.type))
        return old

    def _arithmetic(self, operator: str, a: Value, b: Value, element: Type | None) -> Value:
        a, b = (b, a) if isinstance(b, Pointer) and not isinstance(a, Pointer) else (a, b)
        if not isinstance(a, Pointer):
            first = self.number(a)
            return self.compute(_ARITHMETIC[operator], first, self.number(b, first.dtype))
        size = 1 if layout.is_void(element) else layout.size_of(element)
        if isinstance(b, Pointer):
            return self.compute("div", self.compute("sub", a.offset, b.offset), Number(size, INT64))
        return self.moved(a, self.number(b), size if operator == "+" else -size)

    def _compare(self, operator: str, a: Value, b: Value) -> Operand:
        first, second = map(self.number, (b, a) if operator[0] == ">" else (a, b))
        result = self.compute(_COMPARISONS[operator], first, second)
        return self.compute("not", result) if operator == "!=" else result

    def _is_null(self, pointer: Pointer) -> Operand:
        result = self.compute("eq", pointer.tag, ZERO)
        for parameter in self.parameters:
            if parameter.space is not None:
                is_it = self.compute("eq", pointer.tag, Number(parameter.space, INT64))
                result = self.compute("where", is_it, self.compute("eq", parameter.variable, ZERO), result)
        return result

    def _conditional(self, type_: Type, condition: Cursor, first: Cursor, second: Cursor) -> Value:
        test, known, values = self.truth(condition), len(self.spaces), list[Value]()
        branches = [self.collected(partial(lambda x: values.append(self.value(x)), x)) for x in (first, second)]
        result: Value = None
        if any(
            isinstance(x, LValue) and not self._is_newer(x, known) for x in values
        ):  # it may be changed through this
            result = LValue(Pointer(self.local(INT64), self.local(INT64)), type_)
            endings = [self.collected(partial(self.point, result, x)) for x in values]
        elif layout.is_void(type_):
            endings = [(), ()]
        else:
            result = self.allocate(
                layout.Decayed(type_) if layout.is_array(type_) and isinstance(values[0], Pointer) else type_
            )
            endings = [self.collected(partial(self.store, result, x)) for x in values]
        self.emit(simt.Choose(test, branches[0] + endings[0], branches[1] + endings[1]))
        return self.loaded(result)

    def _is_newer(self, place: LValue, known: int) -> bool:
        tag = place.pointer.tag
        return isinstance(tag, Number) and tag.value >= known and self.spaces[int(tag.value)].kind == "private"


def _is_same(a: Type, b: Type) -> bool:
    if layout.is_aggregate(a) or layout.is_aggregate(b):
        return layout.is_aggregate(a) and layout.is_aggregate(b)
    if layout.is_pointer(a) or layout.is_pointer(b):
        return layout.is_pointer(a) and layout.is_pointer(b)
    return layout.dtype_of(a) == layout.dtype_of(b)


def _casts_to_reference(cast: Cursor) -> bool:
    """libclang drops the & from a cast's type. But a cast to a value reads or copies its operand in a hidden step."""
    return clang.kind(clang.operands(cast)[-1]) != "UNEXPOSED_EXPR" and not layout.is_pointer(type_of(cast))
