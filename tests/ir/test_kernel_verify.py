"""The kernel verifier: each rule can fail, and the tests run it on every kernel."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from chervil.devices.gpu import lanes
from chervil.ir import kernel as k
from chervil.ir import ops
from chervil.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from chervil.ir.kernel import Access, AtomicOp, Compute, Kernel, Memory, Opcode, Register, Variable
from chervil.ir.kernel.verify import SWITCH, MalformedKernel, verified
from chervil.lower.codegen.builder import Builder


def constant(dtype, lanes=1):
    return Register(0, np.dtype(dtype), lanes, 1)


def new(dtype, lanes=1):
    return Register(50, np.dtype(dtype), lanes)


TASK, THREAD = Register(1, INT32, 1), Register(2, INT32, 1)
FLOATS, INTEGERS, SHARED, TOTAL = Memory(3, FLOAT32), Memory(4, INT32), Memory(5, INT32, 8), Variable(6, FLOAT32, 4)
F, F4, N, N4, B, B4 = (constant(dtype, n) for dtype in (FLOAT32, INT32, BOOL) for n in (1, 4))
LONG = constant(INT64)
AT_FLOAT, AT_INTEGER = Access(FLOATS, N), Access(INTEGERS, N)
X, FLAG = new(INT32), new(BOOL)
DEFINE_X, USE_X = Compute(X, Opcode.NEG, (N,)), k.Store(AT_INTEGER, X)


def on_gpu(*body, **fields):
    return replace(
        Kernel("sample", TASK, THREAD, (FLOATS, INTEGERS), (), (TOTAL,), body, "gpu", 8, (SHARED,)), **fields
    )


def on_cpu(*body):
    return Kernel("sample", Register(1, INT64, 1), Register(2, INT64, 1), (), (), (), body)


def in_fragment(*body):
    return on_gpu(*body, kind="fragment", workgroup_size=1, shared=())


def computing(result, opcode, *operands):
    return on_gpu(Compute(result, opcode, operands))


MALFORMED = {
    "only a GPU has workgroups": [on_gpu(kind="fragment", shared=()), on_gpu(kind="fragment", workgroup_size=1)],
    "an array needs a length": [on_gpu(private=(Memory(7, INT32),))],
    "declared twice": [on_gpu(private=(Memory(TOTAL.number, INT32, 1),))],
    "not in scope": [
        on_gpu(USE_X, DEFINE_X),
        on_gpu(Compute(X, Opcode.NEG, (X,))),
        on_gpu(k.When(B, (DEFINE_X,)), USE_X),
        on_gpu(k.For(X, N, N, ()), USE_X),
        on_gpu(k.For(X, N, X, ())),
        on_gpu(k.DoWhile(B, (DEFINE_X,)), USE_X),
        on_gpu(k.DoWhile(FLAG, ())),
        on_gpu(k.Store(Access(FLOATS, X), F)),
        on_gpu(k.Store(Access(FLOATS, N, FLAG), F)),
        on_gpu(k.Atomic(Register(51, INT32, 1), AtomicOp.ADD, AT_INTEGER, (X,))),
    ],
    "writes to a constant": [computing(N, Opcode.NEG, N)],
    "defined twice": [on_gpu(k.When(B, (DEFINE_X,)), DEFINE_X), on_gpu(DEFINE_X, k.For(new(INT32), N, N, ()))],
    "it needs a GPU": [on_cpu(k.Barrier()), in_fragment(k.UniformLoad(X, AT_INTEGER))],
    "fragments share nothing": [in_fragment(k.Atomic(X, AtomicOp.ADD, AT_INTEGER, (N,)))],
    "not an Opcode": [computing(X, "neg", N)],
    "lacks the opcode": [computing(X, Opcode.DOT_INT16, N, N, N), on_cpu(Compute(X, Opcode.EXTRACT, (N4, N)))],
    "wrong number of operands": [
        computing(X, Opcode.ADD, N),
        computing(new(INT32, 4), Opcode.PACK, N, N),
        on_gpu(k.Atomic(X, AtomicOp.COMPARE_EXCHANGE, AT_INTEGER, (N,))),
    ],
    "does not fit the signature": [
        computing(X, Opcode.ADD, N, F),
        computing(X, Opcode.ADD, F, F),
        computing(X, Opcode.LT, N, N),
        computing(X, Opcode.WHERE, N, N, N),
        computing(new(INT64, 4), Opcode.LANE),
    ],
    "does not take this type": [computing(X, Opcode.SQRT, N), computing(new(FLOAT32), Opcode.XOR, F, F)],
    "a scalar constant": [computing(new(INT32, 4), Opcode.ROTATE, N4, THREAD)],
    "wrong number of lanes": [
        computing(new(INT32, 4), Opcode.ADD, N4, N),
        computing(new(INT32, 4), Opcode.SPLAT, N4),
        computing(new(INT32, 4), Opcode.FIRST, N4),
    ],
    "the sizes differ": [computing(new(FLOAT64), Opcode.BITCAST, N)],
    "memory is not declared": [on_gpu(k.Prefetch(Access(Memory(9, INT32), N)))],
    "the offset has the wrong type": [on_gpu(k.Store(Access(FLOATS, x), F)) for x in (LONG, N4)],
    "cannot be aligned": [on_gpu(k.Store(Access(FLOATS, N4, is_aligned=True), F4))],
    "the mask has the wrong type": [on_gpu(k.Store(Access(FLOATS, N, x), F4)) for x in (B, N4)],
    "not the memory's": [on_gpu(k.Load(X, AT_FLOAT)), on_gpu(k.Store(AT_FLOAT, N))],
    "a shared scalar": [on_gpu(k.UniformLoad(X, AT_INTEGER)), on_gpu(k.UniformLoad(new(INT32, 4), Access(SHARED, N)))],
    "not an AtomicOp": [on_gpu(k.Atomic(X, Opcode.ADD, AT_INTEGER, (N,)))],
    "the memory's integers": [
        on_gpu(k.Atomic(X, AtomicOp.ADD, AT_FLOAT, (N,))),
        on_gpu(k.Atomic(new(FLOAT32), AtomicOp.MAX, AT_FLOAT, (F,))),
    ],
    "variable is not declared": [on_gpu(k.Set(TOTAL, F4), variables=())],
    "the types differ": [on_gpu(k.Set(TOTAL, F)), on_gpu(k.Get(new(INT32, 4), TOTAL))],
    "a scalar int32": [
        on_gpu(sizes=(new(INT64),)),
        on_gpu(k.For(X, N, LONG, ())),
        on_gpu(k.Fault(LONG, LONG, LONG)),
        on_gpu(k.Atomic(X, AtomicOp.ADD, AT_INTEGER, (F,))),
    ],
    "a scalar int64": [on_gpu(k.Fault(1, N, LONG)), on_cpu(k.For(X, N, N, ()))],
    "a scalar bool": [on_gpu(k.When(B4, ())), on_gpu(k.DoWhile(N, ())), on_gpu(k.HasFault(X))],
    "sites start at 1": [on_gpu(k.Fault(0, LONG, LONG))],
    "has no Fault": [on_gpu(k.HasFault(FLAG))],
}


@pytest.mark.parametrize("problem", MALFORMED)
def test_a_malformed_kernel_is_refused(problem):
    for source in MALFORMED[problem]:
        with pytest.raises(MalformedKernel, match=problem):
            verified(source)


def test_a_well_formed_kernel_passes():
    loop = k.DoWhile(FLAG, (k.HasFault(FLAG), k.Fault(1, LONG, LONG)))
    source = on_gpu(loop, k.Store(Access(FLOATS, N4, B4), F4), k.Set(TOTAL, F4), k.Barrier())
    assert verified(source) is source


def test_an_error_names_the_kernel_and_the_statement():
    with pytest.raises(MalformedKernel, match=r"^kernel sample, in `store m4\[1\], r50`: it reads"):
        verified(on_gpu(k.When(B, (USE_X,))))


def test_a_builder_verifies_only_when_switched_on(monkeypatch):
    b = Builder(1)
    b.store(b.buffer("x", FLOAT32), 0, b.constant(1, INT32))
    with pytest.raises(MalformedKernel):
        b.finish("sample")
    monkeypatch.delenv(SWITCH)
    b.finish("sample")


def test_split_lanes_verifies_its_result():
    with pytest.raises(MalformedKernel):
        lanes.split_lanes(on_gpu(k.Store(AT_FLOAT, N4)), has_vectors=False)


def test_subprocesses_inherit_the_switch():
    subprocess.run([sys.executable, "-c", f"import os; os.environ[{SWITCH!r}]"], check=True)


def test_opcodes_agree_with_the_graphs_functions():
    assert {x.name.lower() for x in Opcode} == set(Opcode)
    assert set(ops.SIGNATURES) - set(Opcode) == {"sigmoid", "gelu", "gelu_tanh"}  # lowering composes these
    for opcode in Opcode:
        if opcode in ops.SIGNATURES:
            assert len(opcode.signature.operands) == ops.SIGNATURES[opcode][0]
        else:
            assert opcode.meaning
