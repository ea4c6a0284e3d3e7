"""The ATen converters against PyTorch's own samples. `operator_samples.py` runs all of them."""

import re

import pytest
from selection import exhaustive

torch = pytest.importorskip("torch")

from pytorch import operator_samples  # noqa: E402

from chervil.formats.torch.operators import OPERATORS  # noqa: E402
from chervil.formats.torch.registry import find  # noqa: E402

PARTS = 4
EXPECTED_REFUSALS = re.compile(r"module's `eval\(\)`|tensor_split\): the size|integers (are|is) not supported")
# Each operator gets a few samples in float32, and a turn at one of these.
VARIATIONS = [
    {"dtype": torch.float32, "compiled": True},
    {"dtype": torch.float32, "symbolic": True},
    {"dtype": torch.float32, "in_place": True},
    *({"dtype": dtype} for dtype in (torch.int64, torch.bool, torch.bfloat16, torch.uint8, torch.complex64)),
]


@pytest.mark.parametrize("seed", [0, *map(exhaustive, range(1, len(VARIATIONS)))])
@pytest.mark.parametrize("part", range(PARTS))
def test_no_sample_is_wrong(part, seed):
    found = []
    for turn, op in enumerate(operator_samples.operators()[part::PARTS], seed):
        found += operator_samples.outcomes(op, torch.float32, limit=2)
        found += operator_samples.outcomes(op, **VARIATIONS[turn % len(VARIATIONS)], limit=1)
    assert [x for x in found if x not in ("right", "untraced") and not EXPECTED_REFUSALS.search(x)] == []
    assert found.count("right") > 230


def _aten(name):
    packet = getattr(torch.ops.aten, name)
    return [getattr(packet, overload) for overload in packet.overloads()]


def test_core_aten_is_covered():
    names = {
        x.partition("::")[2].partition(".")[0] for x in torch._C._dispatch_get_all_op_names() if x.startswith("aten::")
    }
    core = {
        name for name in names if hasattr(torch.ops.aten, name) and any(torch.Tag.core in x.tags for x in _aten(name))
    }
    assert len(core) > 150
    # Arithmetic on sizes is in the formulas.
    assert {name for name in core if not find(name) and "backward" not in name and not name.startswith("sym_")} == set()


def test_every_converter_is_named_after_an_operator():
    assert [name for name in OPERATORS if "." not in name and not hasattr(torch.ops.aten, name)] == []
