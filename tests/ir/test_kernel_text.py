"""The kernel IR's text form, and the view of `chervil inspect` that shows it."""

from importlib.util import find_spec
from textwrap import dedent
from typing import get_args

import onnx
import pytest

from chervil.cli import inspect
from chervil.cli.feeds import FeedOptions
from chervil.cli.placement import Placement
from chervil.errors import InputError
from chervil.ir import kernel as k
from chervil.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from chervil.ir.kernel import Access, AtomicOp, Kernel, Memory, Opcode, Register, Variable
from chervil.ir.kernel.text import format_kernel
from chervil.ir.target.matrix import MatrixInstruction


def test_every_kind_of_statement_is_printed():
    task, thread, size, i, old, vote = (Register(n, INT32, 1) for n in range(1, 7))
    x, y = (Register(n, FLOAT32, 4) for n in (7, 8))
    lanes, mask, failed = Register(9, INT32, 4), Register(10, BOOL, 4), Register(11, BOOL, 1)
    data, votes, own, total = Memory(12, FLOAT32), Memory(13, INT32, 2), Memory(14, INT32, 3), Variable(15, FLOAT32, 4)
    zero, tenth, wide = (
        Register(0, INT32, 1, 0),
        Register(0, FLOAT32, 4, 0.10000000149011612),
        Register(0, INT64, 1, -7),
    )
    loop = (
        k.Prefetch(Access(data, i)),
        k.Load(x, Access(data, i, mask, is_aligned=True)),
        k.Set(total, x),
    )
    meeting = (
        k.Atomic(old, AtomicOp.COMPARE_EXCHANGE, Access(votes, zero), (zero, thread)),
        k.Barrier(),
        k.UniformLoad(vote, Access(votes, zero)),
        k.HasFault(failed),
    )
    a, b, c, d, other = (
        Register(16, INT32, 2),
        Register(17, INT32, 1),
        x,
        Register(18, FLOAT32, 4),
        Register(19, INT32, 1),
    )
    pipeline = (
        k.AsyncCopy(Access(votes, zero), Access(data, i, failed)),
        k.CommitCopies(),
        k.WaitForCopies(2),
        k.LoadFragment(a, Access(votes, thread), is_transposed=True),
        k.Mma(d, MatrixInstruction("mma.m16n8k8"), a, b, c),
        k.Shuffle(other, b, 16),
        k.TileMatMul(MatrixInstruction("tdpbusd"), Access(votes, zero), Access(own, i), Access(data, i), size),
    )
    body = (
        k.Compute(lanes, Opcode.LANE, ()),
        k.Compute(mask, Opcode.LT, (lanes, Register(0, INT32, 4, 3))),
        k.For(i, zero, size, loop),
        k.DoWhile(failed, meeting),
        k.Barrier(covers_buffers=True),
        k.When(Register(0, BOOL, 1, 1), (k.Get(y, total), k.Fault(1, wide, wide))),
        k.Store(Access(data, lanes), tenth),
        *pipeline,
    )
    assert {type(x) for x in k.walk(body)} == set(get_args(k.Statement))
    source = Kernel("sample", task, thread, (data,), (size,), (total,), body, "gpu", 64, (votes,), (own,))
    assert format_kernel(source) == dedent("""\
        gpu kernel sample(task r1: int32, thread r2: int32), workgroup size 64
          buffer m12: float32[]
          shared m13: int32[2]
          private m14: int32[3]
          size r3: int32
          variable v15: float32x4
          r9: int32x4 = lane
          r10: boolx4 = lt r9, 3
          for r4: int32 in range(0, r3):
            prefetch m12[r4]
            r7: float32x4 = load m12[r4 aligned if r10]
            set v15, r7
          do, then again while r11:
            r5: int32 = atomic_compare_exchange m13[0], 0, r2
            barrier shared
            r6: int32 = uniform_load m13[0]
            r11: bool = has_fault
          barrier shared, buffers
          when True:
            r8: float32x4 = get v15
            fault 1, -7, -7
          store m12[r9], 0.1
          async_copy m13[0], m12[r4 if r11]
          commit_copies
          wait_for_copies 2
          r16: int32x2 = load_fragment m13[r2], transposed
          r18: float32x4 = mma.m16n8k8 r16, r17, r7
          r19: int32 = shuffle r17, 16
          tdpbusd m13[0], m14[r4], m12[r4], r3
        """)


@pytest.fixture
def inspected(tmp_path):
    text = '<ir_version: 10, opset_import: ["" : 18]> g (float[8] x) => (float[8] y) { y = Sqrt(x) }'
    onnx.save(onnx.parser.parse_model(text), path := str(tmp_path / "m.onnx"))
    return lambda device: inspect.report(path, FeedOptions(), "ir", None, Placement(device))


def test_inspect_shows_the_ir(inspected):
    report = inspected("cpu")
    assert report["text"].startswith(f"cpu kernel {report['kernels'][0]['name']}(") and " = sqrt r" in report["text"]


def test_inspect_says_that_xla_has_no_kernel_ir(inspected, lacking):
    if not find_spec("jax"):
        lacking("jax is not installed")
    with pytest.raises(InputError, match="use --show code"):
        inspected("xla")
