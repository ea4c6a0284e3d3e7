"""Prints docs/reference/operators.md."""

import textwrap

from chervil.formats.building import limits
from chervil.formats.onnx import ml, registry  # noqa: F401 (importing ml registers it)
from chervil.formats.onnx.operators import OPERATORS
from chervil.formats.onnx.schemas import NEWEST_ML_OPSET, NEWEST_OPSET
from chervil.ir import dtypes

_PAGE = """\
# ONNX operators

`python -m chervil.formats.onnx.manual > docs/reference/operators.md` writes this page from the code.

Chervil reads the default domain from opset 1 to {newest}, each version of an \
operator with its own meaning, and functions that are
local to a model. Only the nodes that the requested outputs depend on must be supported. One `UnsupportedError`
lists every operator and element type that is not, with the names of its nodes.

## Opsets 1 to 6

| Old form | Meaning |
|---|---|
| `broadcast` with `axis` | The second operand's axes start at that axis of the first. Otherwise operands \
broadcast as in NumPy. |
| `PRelu` with a vector | A slope for each channel |
| `is_test` of 0 | `Dropout` still copies its input, and `BatchNormalization` trains only if it lists more than one \
output. |
| `consumed_inputs`, `output_sequence` | No effect on the result |

## Pool windows

A window may be larger than its padded input. As in ONNX Runtime, the axis then has one position if the excess is less
than the stride, none if it is less than twice the stride, and is otherwise an error. Only the taps that reach the input
are computed.

## Element types

{types}.

These are stored, moved and cast, one to a byte:
{narrow}.

Strings, sequences and optionals work too. An operator "on the host" runs in NumPy between kernels, and copies its
operands.

## Sizes and attributes from tensors

A shape, a slice's bounds, pads or repeats that are computed from sizes fold to expressions. If they are computed from
data, the run reads them, and one compilation serves all values. Ranks and axes may
[depend on data](shapes.md#ranks-and-axes-from-data).

## Limits

| What | At most |
|---|---|
| Axes of a tensor | {limits.MAX_AXES} |
| Elements of a tensor | {limits.MAX_ELEMENTS:,} |
| Subgraphs and functions inside one another | {limits.MAX_NESTING} |
| Nodes, with functions expanded and a loop's body counted twice | {limits.MAX_NODES:,} |

## Supported

| Operator | Note |
|---|---|
{supported}

## ONNX Runtime's operators

Every input, output and attribute of these operators works, except where a note says otherwise; ONNX Runtime's CPU
provider lacks those too. They, and any that a later release adds, raise `UnsupportedError`. Operators on quantised
activations round once, so a result may differ from ONNX Runtime's by one step. The default domain's entries include the
standard's former experimental operators.

| Operator | Domain | Note |
|---|---|---|
{extensions}

## ai.onnx.ml

Opsets 1 to {newest_ml} work, as the converters of scikit-learn, LightGBM and XGBoost write them. A map is a `dict`, so
ZipMap's output is a list of them. Where the standard is silent, as on binary classifiers with one score, Chervil
follows those libraries and ONNX Runtime.

| Operator | Note |
|---|---|
{ml}

## Not supported

Complex numbers, sparse tensors, and other operators of other domains.
"""


def page() -> str:
    return _PAGE.format(
        limits=limits,
        newest=NEWEST_OPSET,
        newest_ml=NEWEST_ML_OPSET,
        ml="\n".join(f"| {name} | {x.note} |" for name, x in sorted(registry.ML_OPERATORS.items())),
        types=", ".join(dtypes.NAMES),
        narrow=textwrap.fill(", ".join(dtypes.NARROW_NAMES), 119),
        supported="\n".join(f"| {name} | {OPERATORS[name].note} |" for name in sorted(OPERATORS)),
        extensions="\n".join(
            f"| {name} | {domain or 'default'} | {version.operator.note} |"
            for (domain, name), version in sorted(registry.EXTENSIONS.items())
        ),
    )


if __name__ == "__main__":
    print(page(), end="")
