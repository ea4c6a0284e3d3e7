"""Fills in the C header."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from string import Template

from chervil.deploy.names import comment_text, identifiers
from chervil.deploy.native.platforms import Platform
from chervil.deploy.native.system import header_references
from chervil.devices.cpu.pool import MAX_THREADS
from chervil.ir import dtypes
from chervil.ir.dtypes import DType
from chervil.ir.plan import Plan, Port
from chervil.version import __version__


def header(name: str, plan: Plan, platform: Platform) -> str:
    return Template(Path(__file__).with_name("header.h").read_text("ascii")).substitute(
        name=name,
        guard=f"CHERVIL_MODEL_{name.upper()}_H",
        version=__version__,
        triple=platform.target.triple,
        isa=platform.target.isa,
        object=platform.object_file(name),
        max_threads=MAX_THREADS,
        thread_references=header_references(platform),
        inputs="\n".join(_members(plan.inputs, "input", name)),
        outputs="\n".join(_members(plan.outputs, "output", name)),
    )


def _members(ports: Sequence[Port], role: str, name: str) -> Iterator[str]:
    if not ports:
        yield "    char none;"
    # C++ allows no member the name of its class.
    for port, member in zip(ports, identifiers((x.name for x in ports), role, taken=[f"{name}_{role}s"])):
        shape = f" int64_t shape[{port.type.rank}];" if port.type.rank else ""
        yield f"    /* {comment_text(f'{port.name!r}: {port.type}')} */"
        yield f"    struct {{ const {_element(port.type.dtype)} *data;{shape} }} {member};"


def _element(dtype: DType) -> str:
    """What C lacks is given as its bits."""
    if dtypes.is_integer(dtype):
        return f"{dtype.name}_t"
    return {"float32": "float", "float64": "double"}.get(dtype.name, f"uint{8 * dtype.itemsize}_t")
