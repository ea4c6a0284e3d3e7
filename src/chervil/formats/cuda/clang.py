"""libclang: parsing, its errors, and the questions that its Python binding cannot ask."""

import ctypes
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib import resources
from typing import Any, TypeAlias

from chervil.errors import ChervilError, ModelError, UnsupportedError
from chervil.installing import missing_extra

try:
    from clang import cindex
except ImportError as error:
    raise UnsupportedError(missing_extra("reading CUDA C++", "cuda-kernels", error)) from None

Cursor: TypeAlias = Any
Type: TypeAlias = Any

_FOLDER = "/chervil (built in)/"  # it is only in memory
_HEADERS = ("prelude.h", "math.h", "collective.h", "narrow.h")
_ENTRY = "__chervil_entry"
_FLAGS = (
    *("-x", "cuda", "--cuda-device-only", "--cuda-gpu-arch=sm_80", f"--cuda-path={_FOLDER}", "-nocudainc"),
    *("-nocudalib", "-nostdinc", "-std=c++17", "-w", "-ferror-limit=0", "-fno-spell-checking"),
    *("-Wno-c++11-narrowing", "-Wno-register", "-include", f"{_FOLDER}prelude.h"),
)
_KEEP_GOING = 0x200
FUNCTIONS = ("FUNCTION_DECL", "FUNCTION_TEMPLATE", "CXX_METHOD", "CONSTRUCTOR", "CONVERSION_FUNCTION")
# The prelude stands in for these, and for any missing header in angle brackets.
_TOOLKIT_HEADER = re.compile(
    r"(cuda(_runtime(_api)?|_fp16|_bf16)?|cu(blas|dnn|fft|rand|solver|sparse)\w*|nccl|cooperative_groups(/\w+)?"
    r"|device_(launch_parameters|functions)|vector_(types|functions)|math(_constants|_functions)?"
    r"|std(io|lib|int|def|bool)|float|limits|assert|string|time)\.h"
)
# What clang rejects although NVRTC takes it, by clang's message.
_UNSUPPORTED = {
    r"reference to __global__ function|call to global function": "a launch from the device (dynamic parallelism)",
    r"\b(tex(ture|[123]D|Cubemap)|surf(ace|[123]D))\w*'": "a texture or surface",
    r"'(nvcuda|wmma)'": "the warp matrix library (wmma)",
    r"'(cub|thrust|cutlass|cute)'": "an outside C++ library",
}


@cache
def _native(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, cindex.conf.lib))


def kind(cursor: Cursor) -> str:
    try:
        return str(cursor.kind.name)
    except ValueError:  # the binding knows fewer kinds than the library
        return f"KIND_{cursor._kind_id}"


def identity(cursor: Cursor) -> int:
    """The same for every cursor of one declaration."""
    return int(cursor.canonical.data[0])


def operands(cursor: Cursor) -> list[Cursor]:
    """The children that are expressions."""
    return [x for x in cursor.get_children() if is_expression(x) or kind(x).endswith("_EXPR")]


def is_expression(cursor: Cursor) -> bool:
    return bool(100 <= cursor._kind_id < 200)


def has_attribute(cursor: Cursor, name: str) -> bool:
    return any(kind(x) == f"CUDA{name}_ATTR" for x in cursor.get_children())


def operator_of(cursor: Cursor) -> int:
    """A number of CXUnaryOperatorKind or CXBinaryOperatorKind. Tokens would be wrong inside macros."""
    family = "Unary" if kind(cursor) == "UNARY_OPERATOR" else "Binary"
    return int(_native(f"clang_getCursor{family}OperatorKind", ctypes.c_int, cindex.Cursor)(cursor))


def initializer(variable: Cursor) -> Cursor | None:
    found = _native("clang_Cursor_getVarDeclInitializer", cindex.Cursor, cindex.Cursor)(variable)
    return cindex.Cursor.from_cursor_result(found, None, [variable])


def is_static(variable: Cursor) -> bool:
    return bool(_native("clang_Cursor_hasVarDeclGlobalStorage", ctypes.c_int, cindex.Cursor)(variable) == 1)


def template_of(cursor: Cursor) -> Cursor | None:
    return cindex.conf.lib.clang_getSpecializedCursorTemplate(cursor)


def constant(cursor: Cursor) -> float | None:
    """The value of an expression that has no side effects, if clang knows it."""
    result = _native("clang_Cursor_Evaluate", ctypes.c_void_p, cindex.Cursor)(cursor)
    if not result:
        return None

    def ask(question: str, answer: Any) -> Any:
        return _native(f"clang_EvalResult_{question}", answer, ctypes.c_void_p)(result)

    getters = {1: ("getAsLongLong", ctypes.c_longlong), 2: ("getAsDouble", ctypes.c_double)}
    getter = getters.get(ask("getKind", ctypes.c_int))
    value: float | None = ask(*getter) if getter else None
    ask("dispose", None)
    return value


def printed(declaration: Cursor) -> str:
    """Its source, after macros."""
    print_ = _native("clang_getCursorPrettyPrinted", cindex._CXString, cindex.Cursor, ctypes.c_void_p)
    return str(cindex._CXString.from_result(print_(declaration, None)))


def location_of(cursor: Any) -> str | None:
    """The file and line of a cursor or a diagnostic, unless it is in the prelude."""
    location = cursor.location
    if location.file is None or location.file.name.startswith(_FOLDER):
        return None
    return f"{os.path.basename(location.file.name)}:{location.line}"


def find_kernel(text: str, path: str, name: str, include: Sequence[str], defines: Mapping[str, object]) -> Cursor:
    """The definition of a `__global__` function. Errors in code that it does not need, such as the host's, pass."""
    folder = resources.files(__package__)
    files = [(_FOLDER + x, folder.joinpath(x).read_text("utf-8")) for x in _HEADERS]
    files.append((path, f"{text}\n\nauto* {_ENTRY} = &{name};\n"))
    flags = [*_FLAGS, *(f"-I{x}" for x in include), *(f"-D{key}={value}" for key, value in defines.items())]
    try:
        unit = cindex.Index.create().parse(path, flags, files, _KEEP_GOING)
    except cindex.TranslationUnitLoadError:
        raise ModelError(f"libclang cannot parse {path!r} with these options") from None
    errors = [x for x in unit.diagnostics if x.severity >= x.Error and not _is_system_header(x, unit)]
    for error in errors:
        if "file not found" in error.spelling:
            raise ModelError(f"{location_of(error)}: {error.spelling}; give its folder in `include`")
        if error.category_name in ("Lexical or Preprocessor Issue", "User-Defined Issue"):
            raise ModelError(f"{location_of(error)}: {error.spelling}")
    declarations = list(_declarations(unit.cursor)) if errors else []
    entry = next((x for x in reversed(list(unit.cursor.get_children())) if x.spelling == _ENTRY), None)
    found = [x.referenced for x in entry.walk_preorder() if kind(x) == "DECL_REF_EXPR"] if entry else []
    kernel = next((x.get_definition() for x in found if x and kind(x) == "FUNCTION_DECL"), None)
    if kernel is None or not has_attribute(kernel, "GLOBAL"):
        kernel = _by_name(name, os.path.basename(path), list(_declarations(unit.cursor)), errors)
    if errors:
        _expect_no_errors([kernel], declarations, errors)
    return kernel


def _is_system_header(error: Any, unit: Any) -> bool:
    missing = re.fullmatch(r"'(.*)' file not found", error.spelling)
    if missing is None:
        return False
    spot = cindex.SourceRange.from_locations(error.location, error.location)
    tokens = [x.spelling for x in cindex.TokenGroup.get_tokens(unit, spot)]
    return bool(_TOOLKIT_HEADER.fullmatch(missing[1])) or not tokens[0].startswith('"')


def _declarations(scope: Cursor) -> Iterator[Cursor]:
    for cursor in scope.get_children():
        if location_of(cursor):
            is_scope = kind(cursor) in ("NAMESPACE", "LINKAGE_SPEC", "UNEXPOSED_DECL")
            yield from _declarations(cursor) if is_scope else [cursor]


def _by_name(name: str, file: str, declarations: Sequence[Cursor], errors: Sequence[Any]) -> Cursor:
    """For a name whose address cannot be taken, as when a host function has it too."""
    kernels = [x for x in declarations if kind(x) in FUNCTIONS and has_attribute(x, "GLOBAL")]
    named = [x for x in kernels if x.spelling == name.partition("<")[0].strip().rpartition("::")[2]]
    _expect_no_errors(named, declarations, errors)
    bodies = [x for x in named if x.is_definition() or kind(x) == "FUNCTION_TEMPLATE"]
    if len(bodies) == 1 and bodies[0].spelling == name and kind(bodies[0]) == "FUNCTION_DECL":
        return bodies[0]
    if named:
        cause = "it has no body" if not bodies else "it has overloads" if len(bodies) > 1 else "it is a template"
        hint = f"; give a template's arguments, as in '{named[0].spelling}<float, 256>'" * ("template" in cause)
        raise ModelError(f"{location_of(named[0])}: {name!r} does not name one kernel, since {cause}{hint}")
    known = ", ".join(dict.fromkeys(repr(x.spelling) for x in kernels)) or "none"
    first = f"; its first error is at {location_of(errors[0])}: {errors[0].spelling}" if len(errors) > 1 else ""
    raise ModelError(f"{file} has no __global__ function {name!r}; it has {known}{first}")


def _expect_no_errors(roots: Sequence[Cursor], declarations: Sequence[Cursor], errors: Sequence[Any]) -> None:
    """clang guesses after an error, so none may lie in what the roots use, or in an overload that they might have."""
    located = [(x, at.location) for x in errors for at in (x, *x.children) if at is x or not location_of(x)]
    spots = [(x, at.file.name, at.offset) for x, at in located if at.file]
    by_name: dict[str, list[Cursor]] = {}
    for declaration in declarations:
        by_name.setdefault(declaration.spelling, []).append(declaration)
    seen, waiting = set[int](), list(roots)
    while waiting:
        declaration = waiting.pop()
        if declaration.data[0] in seen or not (where := location_of(declaration)):
            continue
        seen.add(declaration.data[0])
        start, end = declaration.extent.start, declaration.extent.end
        for error, file, offset in spots:
            if start.file and file == start.file.name and start.offset <= offset <= end.offset:
                raise _as_error(error, where)
        for cursor in declaration.walk_preorder():
            if (used := cursor.referenced) and kind(used) != "NAMESPACE":
                waiting.append(used.get_definition() or used)
                if kind(used) in FUNCTIONS and not has_attribute(used, "GLOBAL"):
                    waiting += [x for x in by_name.get(used.spelling, ()) if has_attribute(x, "DEVICE")]


def _as_error(error: Any, fallback: str) -> ChervilError:
    where = location_of(error) or fallback
    for pattern, construct in _UNSUPPORTED.items():
        if re.search(pattern, error.spelling):
            return UnsupportedError(f"{where}: {construct} is not supported")
    return ModelError(f"{where}: {error.spelling}")
