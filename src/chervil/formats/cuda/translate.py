"""CUDA C++ to a `simt.Program`. Each `break`, `continue` and `return` sets a flag that later statements test."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial, reduce

from chervil.errors import UnsupportedError
from chervil.formats.cuda import clang, layout
from chervil.formats.cuda.clang import Cursor
from chervil.formats.cuda.expressions import unknown
from chervil.formats.cuda.objects import ObjectTranslator
from chervil.formats.cuda.simplify import simplified
from chervil.formats.cuda.writer import FALSE, TRUE, LValue
from chervil.ir.dtypes import BOOL
from chervil.ir.simt import Local, Operand, Parameter, Program, While

Flags = set[Local]  # those that a statement may set


def translate(text: str, path: str, name: str, include: Sequence[str], defines: Mapping[str, object]) -> Program:
    kernel, translator = clang.find_kernel(text, path, name, include, defines), _Translator()
    try:
        translator.kernel(kernel)
        body = (*translator.prologue, *translator.statements)
        return simplified(Program(name, tuple(translator.parameters), tuple(translator.spaces), body))
    except UnsupportedError as error:
        prefix = "" if re.match(r"\S+:\d+: ", str(error)) else f"{translator.location}: "
        raise UnsupportedError(f"{prefix}{error} is not supported") from None
    except RecursionError:
        raise UnsupportedError(f"{translator.location}: the code is nested too deeply") from None


class _Translator(ObjectTranslator):
    def __init__(self) -> None:
        super().__init__()
        self._breaks: list[Local] = []
        self._continues: list[Local] = []
        self._headers: dict[int, dict[int, str]] = {}

    def kernel(self, function: Cursor) -> None:
        self.location = clang.location_of(function) or ""
        variables = {}
        for position, declaration in enumerate(function.get_arguments()):
            name, type_ = declaration.spelling or f"argument{position}", layout.parameter_type(function, position)
            place = variables[clang.identity(declaration)] = self.allocate(type_, name)
            for path, leaf, offset in layout.leaves(type_, name):
                part = self.part(place, leaf, offset)
                if not layout.is_pointer(leaf):
                    self.parameters.append(Parameter(path, self.local(layout.dtype_of(leaf))))
                    self.store(part, self.parameters[-1].variable)
                else:
                    self.store(part, self.buffer(path, layout.inner(leaf)))
        self.run(function, None, variables)

    def statement(self, cursor: Cursor) -> Flags:
        self.location = clang.location_of(cursor) or self.location
        if clang.is_expression(cursor):
            self.evaluate(cursor)
            return set()
        children, frame = list(cursor.get_children()), self.frames[-1]
        match clang.kind(cursor):
            case "COMPOUND_STMT" | "NULL_STMT":
                return self._sequence(children)
            case "UNEXPOSED_STMT":  # it has attributes, such as #pragma unroll
                return self.statement(children[-1])
            case "DECL_STMT":
                for declaration in children:
                    self.declare(declaration)
                return set()
            case "IF_STMT":
                return self._if(cursor, *children)
            case "FOR_STMT":
                return self._for(cursor, children)
            case "WHILE_STMT":
                return self._loop(children[0], children[-1], None)
            case "DO_STMT":
                return self._loop(children[1], children[0], None, tests_last=True)
            case "SWITCH_STMT":
                return self._switch(cursor, children[0], children[-1])
            case "BREAK_STMT":
                flag = self._breaks[-1]
            case "CONTINUE_STMT":
                flag = self._continues[-1]
            case "RETURN_STMT":
                self._return(frame.result, children)
                flag = frame.returned
            case _:
                raise unknown(cursor)
        self.assign(flag, TRUE)
        return {flag}

    def _return(self, result: LValue | None, children: Sequence[Cursor]) -> None:
        declared = self.frames[-1].function.result_type.get_canonical()
        for cursor in children:
            if result is None:
                self.evaluate(cursor)
            elif layout.is_reference(declared):
                self.point(result, self.referent(declared, cursor))
            else:
                self.initialize(result, cursor)

    def _none_of(self, flags: Flags) -> Operand:
        ordered: list[Operand] = [*sorted(flags, key=lambda flag: flag.number)]
        return self.compute("not", reduce(partial(self.compute, "or"), ordered)) if flags else TRUE

    def _sequence(self, statements: Sequence[Cursor]) -> Flags:
        flags: Flags = set()
        last: Flags = set()
        with ExitStack() as guards:
            for cursor in statements:
                if last:
                    guards.enter_context(self.when(self._none_of(last)))
                flags |= (last := self.statement(cursor))
        return flags

    def _if(self, cursor: Cursor, condition: Cursor, *branches: Cursor) -> Flags:
        self._expect_plain(cursor)
        flags: Flags = set()
        then, otherwise = (partial(lambda x: flags.update(self._sequence(x)), x) for x in (branches[:1], branches[1:]))
        self.choose(self.truth(condition), then, otherwise)
        return flags

    def _for(self, cursor: Cursor, children: Sequence[Cursor]) -> Flags:
        """libclang leaves out the clauses that are empty, and only the printed function tells which."""
        *clauses, body = children
        header = self._header(cursor) if len(clauses) in (1, 2) else "for (;;)" if not clauses else ""
        if not header.startswith("for (;"):
            self.statement(clauses.pop(0))
        step = None if re.search(r"; ?\)( \{)?$", header) else clauses.pop()
        return self._loop(clauses[0] if clauses else None, body, step)

    def _expect_plain(self, cursor: Cursor) -> None:
        if ";" in self._header(cursor):
            raise UnsupportedError("an initialiser in an if or a switch")

    def _header(self, cursor: Cursor) -> str:
        """The first line of a for, an if or a switch, as clang prints it."""
        function = self.frames[-1].function
        if function.data[0] not in self._headers:
            kinds = ("FOR_STMT", "CXX_FOR_RANGE_STMT", "IF_STMT", "SWITCH_STMT")
            cursors = [x.data[1] for x in function.walk_preorder() if clang.kind(x) in kinds]
            text = re.sub(r"""'(\\.|[^'\\\n])+'|"(\\.|[^"\\\n])*\"""", "0", clang.printed(function))
            lines = re.findall(r"\b(?:for|if|if constexpr|switch) \(.*", text)
            if len(lines) != len(cursors):
                raise UnsupportedError(f"the way in which the statements of '{function.spelling}' are nested")
            self._headers[function.data[0]] = dict(zip(cursors, lines))
        return self._headers[function.data[0]][cursor.data[1]]

    def _loop(self, test: Cursor | None, statement: Cursor, step: Cursor | None, tests_last: bool = False) -> Flags:
        location, going, flags = self.location, self.local(BOOL), Flags()
        self._breaks.append(broke := self.local(BOOL, FALSE))
        self._continues.append(continued := self.local(BOOL))

        def write_body() -> None:
            self.assign(continued, FALSE)
            flags.update(self.statement(statement) - {continued})
            self.location = location
            if step is not None:
                with self.when(self._none_of(flags)):
                    self.evaluate(step)

        def write_head() -> None:
            self.assign(going, FALSE)
            with self.when(self._none_of(flags)):
                self.assign(going, TRUE if test is None else self.truth(test))

        body, head = self.collected(write_body), self.collected(write_head)
        self.emit(While(body + head, going, (), location) if tests_last else While(head, going, body, location))
        del self._breaks[-1], self._continues[-1]
        return flags - {broke}

    def _switch(self, cursor: Cursor, selector: Cursor, body: Cursor) -> Flags:
        self._expect_plain(cursor)
        value, flags = self.number(self.value(selector)), Flags()
        labelled: list[tuple[list[Operand | None], list[Cursor]]] = [([], [])]
        for statement in body.get_children() if clang.kind(body) == "COMPOUND_STMT" else [body]:
            while clang.kind(statement) in ("CASE_STMT", "DEFAULT_STMT"):
                *label, statement = statement.get_children()
                if len(label) > 1:
                    raise UnsupportedError("a range of cases")
                test = self.compute("eq", value, self.number(self.value(label[0]), value.dtype)) if label else None
                labelled += [([], [])] * bool(labelled[-1][1])
                labelled[-1][0].append(test)
            labelled[-1][1].append(statement)
        either = partial(self.compute, "or")
        entered: Operand = FALSE
        unmatched = self.compute("not", reduce(either, [x for tests, _ in labelled for x in tests if x], entered))
        self._breaks.append(broke := self.local(BOOL, FALSE))
        for tests, statements in labelled:
            entered = reduce(either, [test or unmatched for test in tests], entered)
            with self.when(self.compute("and", entered, self._none_of(flags))):
                flags |= self._sequence(statements)
        self._breaks.pop()
        return flags - {broke}
