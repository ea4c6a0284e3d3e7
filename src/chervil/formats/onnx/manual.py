"""Prints docs/operators.md."""

import textwrap

import onnx

from chervil.formats.building import limits
from chervil.formats.onnx import registry
from chervil.formats.onnx.operators import OPERATORS
from chervil.ir import dtypes
from chervil.ir.partial import SMALL

_PAGE = """\
# ONNX operators

`python -m chervil.formats.onnx.manual > docs/operators.md` writes this page from the code.

Chervil reads the default domain from opset 1 to {registry.NEWEST_OPSET}, each version of an \
operator with its own meaning, and functions that are
local to a model. Only the nodes that the requested outputs depend on must be supported. One `UnsupportedError`
lists every operator and element type that is not, with the names of its nodes.

## Element types

{types}.

These are stored, moved and cast, one to a byte:
{narrow}.

Strings, sequences and optionals work too. An operator "on the host" runs in NumPy between kernels, and copies its
operands.

## Sizes and attributes from tensors

| An operand that gives | When it is computed from sizes | When it is computed from data |
|---|---|---|
| sizes: a shape, a slice's bounds, pads, repeats | It folds to an expression. | The run reads it; one compilation \
serves all values. |
| axes, steps, scales or a rank | Each set of input sizes is compiled. | Each content of those inputs is compiled. \
They may have up to {small} elements. |

## Limits

| What | At most |
|---|---|
| Axes of a tensor | {limits.MOST_AXES} |
| Elements of a tensor | {limits.MOST_ELEMENTS:,} |
| Subgraphs and functions inside one another | {limits.DEEPEST_NESTING} |
| Nodes, with functions expanded and a loop's body counted twice | {limits.MOST_NODES:,} |

## Supported

| Operator | Note |
|---|---|
{supported}

## ONNX Runtime's operators

An input or attribute that is not implemented raises `UnsupportedError`. Operators on quantised activations round once,
so a result may differ from ONNX Runtime's by one step.

| Operator | Domain | Note |
|---|---|---|
{extensions}

## Not supported

Complex numbers, maps, sparse tensors, other operators of other domains, and these operators:

{unsupported}
"""


def page() -> str:
    schemas = onnx.defs.get_all_schemas_with_history()
    standard = {
        schema.name for schema in schemas if not schema.domain and schema.since_version <= registry.NEWEST_OPSET
    }
    return _PAGE.format(
        limits=limits,
        registry=registry,
        small=SMALL,
        types=", ".join(dtypes.NAMES),
        narrow=textwrap.fill(", ".join(dtypes.NARROW_NAMES), 119),
        supported="\n".join(f"| {name} | {OPERATORS[name].note} |" for name in sorted(OPERATORS)),
        extensions="\n".join(
            f"| {name} | {domain or 'default'} | {version.operator.note} |"
            for (domain, name), version in sorted(registry.EXTENSIONS.items())
        ),
        unsupported=textwrap.fill(", ".join(sorted(standard - set(OPERATORS))) + ".", 120),
    )


if __name__ == "__main__":
    print(page(), end="")
