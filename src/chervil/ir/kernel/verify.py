"""Checks that a kernel is well formed. Renderers assume that it is, and would print wrong code or none."""

import os
from collections.abc import Sequence

from chervil.ir import kernel
from chervil.ir.dtypes import BOOL, INT32, INT64, DType, name_of
from chervil.ir.kernel import Access, AtomicOp, Kernel, Opcode, Register, Statement
from chervil.ir.kernel.text import format_statement

SWITCH = "CHERVIL_VERIFY_KERNELS"  # the tests set it, and their subprocesses inherit it
_GPU_ONLY = kernel.Barrier | kernel.UniformLoad | kernel.Shuffle | kernel.TensorCoreStatement


class MalformedKernel(AssertionError):
    """A bug in the compiler."""


def verified(source: Kernel) -> Kernel:
    """The same kernel, which is checked if `SWITCH` is set in the environment."""
    if os.environ.get(SWITCH):
        _Verifier(source).run()
    return source


class _Verifier:
    def __init__(self, source: Kernel) -> None:
        self._kernel, self._index = source, INT64 if source.kind == "cpu" else INT32
        self._declared = {*source.buffers, *source.shared, *source.private, *source.variables}
        self._numbers: set[int] = set()
        self._statement: Statement | None = None

    def run(self) -> None:
        source, arrays = self._kernel, self._kernel.shared + self._kernel.private
        self._expect(source.kind == "gpu" or (source.workgroup_size == 1 and not arrays), "only a GPU has workgroups")
        self._expect(all(x.length > 0 for x in arrays), "an array needs a length")
        numbers = [x.number for x in source.buffers + arrays] + [x.number for x in source.variables]
        self._expect(len(set(numbers)) == len(numbers), "a memory or variable is declared twice")
        parameters = (source.task, source.thread, *source.sizes)
        self._scalars(self._index, *parameters)
        self._block(source.body, self._define(set(), *parameters))

    def _block(self, statements: Sequence[Statement], scope: set[Register]) -> set[Register]:
        for statement in statements:
            # A DoWhile's body may define its condition.
            visible = self._block(statement.body, set(scope)) if isinstance(statement, kernel.DoWhile) else scope
            self._statement = statement
            for x in kernel.reads(statement):
                self._expect(x in visible or x.literal is not None, "it reads a register that is not in scope")
            self._check(statement)
            if isinstance(statement, kernel.For):
                self._block(statement.body, self._define(set(scope), statement.counter))
            elif isinstance(statement, kernel.When):
                self._block(statement.body, set(scope))
            elif result := getattr(statement, "result", None):
                self._define(scope, result)
        return scope

    def _define(self, scope: set[Register], *registers: Register) -> set[Register]:
        for x in registers:
            self._expect(x.literal is None, "it writes to a constant")
            self._expect(x.number not in self._numbers, "a register is defined twice")
            self._numbers.add(x.number)
            scope.add(x)
        return scope

    def _check(self, statement: Statement) -> None:
        kind = self._kernel.kind
        self._expect(kind == "gpu" or not isinstance(statement, _GPU_ONLY), "it needs a GPU")
        self._expect(kind != "fragment" or not isinstance(statement, kernel.Communication), "fragments share nothing")
        match statement:
            case kernel.Compute(result, opcode, operands):
                self._compute(result, opcode, operands)
            case kernel.Load(value, access) | kernel.Store(access, value) | kernel.UniformLoad(value, access):
                self._access(access, value.lanes)
                is_raw = access.is_aligned and (value.dtype, value.lanes, kind) == (INT32, 4, "gpu")
                self._expect(is_raw or value.dtype == access.memory.dtype, "the value's type is not the memory's")
                if isinstance(statement, kernel.UniformLoad):
                    self._expect(value.lanes == 1 and access.memory in self._kernel.shared, "it needs a shared scalar")
            case kernel.Shuffle(result, value, distance):
                self._scalars(value.dtype, result, value)
                self._expect(value.dtype.itemsize == 4, "it needs 32 bits")
                self._expect(0 < distance < self._kernel.workgroup_size, "the distance is outside the workgroup")
            case kernel.Mma():
                self._mma(statement)
            case kernel.LoadFragment(result, access):
                self._access(access, 1)
                self._expect(access.memory in self._kernel.shared and not access.mask, "it needs shared memory")
                self._expect(result.dtype == INT32 and result.lanes in (1, 2, 4), "it loads 1, 2 or 4 words")
            case kernel.AsyncCopy(destination, source):
                self._access(destination, 1)
                self._access(source, 1)
                is_inward = destination.memory in self._kernel.shared and source.memory in self._kernel.buffers
                self._expect(is_inward and not destination.mask, "it copies from a buffer to shared memory")
            case kernel.TileMatMul(_, sums, a, b, steps):
                self._scalars(INT64, steps)
                for access in (sums, a, b):
                    self._access(access, 1)
                    self._expect(access.memory.dtype.itemsize == 4 and not access.mask, "it needs whole words")
            case kernel.Prefetch(access):
                self._access(access, 1)
            case kernel.Atomic(result, opcode, access, operands):
                self._expect(isinstance(opcode, AtomicOp), "the opcode is not an AtomicOp")
                self._expect(len(operands) == 1 + (opcode == AtomicOp.COMPARE_EXCHANGE), "wrong number of operands")
                self._access(access, 1)
                self._scalars(result.dtype, result, *operands)
                held, dtype = access.memory.dtype, result.dtype
                adds_floats = opcode == AtomicOp.ADD and dtype.kind == "f" and dtype.itemsize == held.itemsize
                self._expect(adds_floats or (dtype == held and dtype.kind in "iu"), "it needs the memory's integers")
            case kernel.Get(value, variable) | kernel.Set(variable, value):
                self._expect(variable in self._declared, "the variable is not declared")
                self._expect((value.dtype, value.lanes) == (variable.dtype, variable.lanes), "the types differ")
            case kernel.For(counter, start, stop):
                self._scalars(self._index, counter, start, stop)
            case kernel.When(condition) | kernel.DoWhile(condition):
                self._scalars(BOOL, condition)
            case kernel.Fault(site, index, size):
                self._scalars(INT64, index, size)
                self._scalars(INT32, *[site] if isinstance(site, Register) else [])
                self._expect(isinstance(site, Register) or site > 0, "sites start at 1")
            case kernel.HasFault(result):
                self._scalars(BOOL, result)
                self._expect(kernel.Fault in map(type, kernel.walk(self._kernel.body)), "the kernel has no Fault")

    def _mma(self, x: kernel.Mma) -> None:
        form = x.instruction
        self._expect(self._kernel.workgroup_size % form.threads == 0, "the workgroup has a partial subgroup")
        for fragment, layout in ((x.a, form.a_layout), (x.b, form.b_layout)):
            words = layout.length // form.per_word
            self._expect((fragment.dtype, fragment.lanes) == (INT32, words), f"a fragment needs {words} words")
        for fragment in (x.sums, x.result):
            found = name_of(fragment.dtype), fragment.lanes
            self._expect(found == (form.sum_type, form.sum_layout.length), "the sums have the wrong type")

    def _compute(self, result: Register, opcode: Opcode, operands: Sequence[Register]) -> None:
        self._expect(isinstance(opcode, Opcode), "the opcode is not an Opcode")
        signature = opcode.signature
        self._expect(self._kernel.kind in signature.targets, "this kind of target lacks the opcode")
        names = signature.operands * (result.lanes if opcode == Opcode.PACK else 1)
        self._expect(len(operands) == len(names), "wrong number of operands")
        types: dict[str, DType] = {"index": self._index, "literal": INT32}
        for x, name in zip((*operands, result), (*names, signature.result)):
            dtype = types.setdefault(name, x.dtype) if name in ("T", "U") else types.get(name, name)
            self._expect(x.dtype == dtype, "a type does not fit the signature")
            self._expect(name != "T" or x.dtype.kind in signature.t_kinds, "the opcode does not take this type")
            self._expect(name != "literal" or (x.lanes == 1 and x.literal is not None), "it needs a scalar constant")
        lanes = {x.lanes for x, name in zip(operands, names) if name != "literal"}
        wanted = {1} if signature.scalar == "operands" else {result.lanes}
        self._expect(result.lanes == 1 if signature.scalar == "result" else lanes <= wanted, "wrong number of lanes")
        self._expect(opcode != Opcode.BITCAST or result.dtype.itemsize == types["T"].itemsize, "the sizes differ")

    def _access(self, access: Access, lanes: int) -> None:
        offset, mask = access.offset, access.mask
        self._expect(access.memory in self._declared, "the memory is not declared")
        self._expect(offset.dtype == self._index and offset.lanes in (1, lanes), "the offset has the wrong type")
        self._expect(offset.lanes == 1 or not access.is_aligned, "a vector of offsets cannot be aligned")
        may_stride = self._kernel.kind == "cpu" and isinstance(self._statement, kernel.Load) and offset.lanes < lanes
        self._expect(access.stride == 1 or may_stride, "only a CPU's vector load has a stride")
        self._expect(mask is None or (mask.dtype == BOOL and mask.lanes == lanes), "the mask has the wrong type")

    def _scalars(self, dtype: DType, *registers: Register) -> None:
        self._expect(all(x.dtype == dtype and x.lanes == 1 for x in registers), f"it needs a scalar {name_of(dtype)}")

    def _expect(self, condition: bool, problem: str) -> None:
        if not condition:
            where = f"`{format_statement(self._statement)}`" if self._statement else "its declarations"
            raise MalformedKernel(f"kernel {self._kernel.name}, in {where}: {problem}")
