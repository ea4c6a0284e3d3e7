"""A model as an object file, a C header and a weights file. docs/reference/native.md is the manual."""

import re
from dataclasses import replace
from pathlib import Path
from string import Template

from chervil.deploy.export_model import ExportModel
from chervil.deploy.native import processor
from chervil.deploy.native.header import header
from chervil.deploy.native.platforms import Platform, platform_for
from chervil.deploy.native.status import Status, status_texts
from chervil.deploy.native.system import system_source
from chervil.deploy.native.tables import Tables, text_constant
from chervil.deploy.native.weights import Weights
from chervil.devices.cpu import Cpu, llvm, pool, program
from chervil.devices.cpu.render import render
from chervil.errors import UnsupportedError
from chervil.lower import Lowered
from chervil.runtime.compile.progress import report_progress

_RUNTIME_FILES = ("runtime.ll", "loading.ll", "threads.ll")
_FIXED_REGISTERS = ("MAILBOX", "THREADS", "STEPPING", "FAULT", "FAULT_ADDRESS")
_PRIVATE = re.compile(r"^define (?:internal )?([^{\n]*?)(?: #0)? \{$", re.MULTILINE)


def export(model: ExportModel, triple: str, isa: str | None = None) -> dict[str, bytes]:
    platform = platform_for(triple, isa)
    model.expect_precision(f"{triple} ({platform.target.isa})", *Cpu(platform.target).capabilities.precisions)
    lowered = model.lowered(platform.target)
    model.expect_standalone(lowered.plan, triple)
    return files_of(lowered, platform, model.name)


def files_of(lowered: Lowered, platform: Platform, name: str) -> dict[str, bytes]:
    weights = Weights.of(lowered.plan.constants)
    if len(weights.data) > platform.max_bytes:
        raise UnsupportedError(f"the weights take {len(weights.data)} bytes, more than a 32-bit process can hold")
    report_progress("generating code")
    # Only kernels use the instruction set, so that the rest can refuse a processor that lacks it.
    baseline = replace(platform.target, features=platform.baseline)
    return {
        f"{name}.h": header(name, lowered.plan, platform).encode("ascii"),
        platform.object_file(name): llvm.compile_object(_module(lowered, weights, platform, name), baseline),
        f"{name}.weights": weights.data,
    }


def _module(lowered: Lowered, weights: Weights, platform: Platform, name: str) -> str:
    target = platform.target
    tables = Tables(lowered.plan, weights.offsets, platform.max_bytes)
    template = "\n".join(Path(__file__).with_name(file).read_text("ascii") for file in _RUNTIME_FILES)
    runtime = Template(template).substitute(
        {member.name: member.value for member in (*Status, *program.MachineOp)},
        **{register: getattr(program, register) for register in _FIXED_REGISTERS},
        name=name,
        registers=tables.register_count,
        message_bytes=tables.message_bytes,
        max_bytes=platform.max_bytes,
        max_threads=pool.MAX_THREADS,
        max_spins=pool.MAX_SPINS,
        mailbox_slots=pool.MAILBOX_SLOTS,
        yield_slot=pool.YIELD_SLOT,
        sleep_slot=pool.SLEEP_SLOT,
        status_count=len(Status),
        weights_bytes=len(weights.data),
        checksum=", ".join(f"i64 {total}" for total in weights.checksum),
    )
    texts = [text_constant(f"status.{status.value}", text) for status, text in status_texts(name, platform).items()]
    pointers = ", ".join(f"ptr @status.{status.value}" for status in Status)
    texts.append(f"@status_texts = private constant [{len(Status)} x ptr] [{pointers}]")
    kernels = render(lowered.kernels, target).replace("#0 = {", f'#0 = {{ "target-features"="{target.features}"')
    # Unwind tables let a debugger or a profiler see the callers. On 32-bit Arm they would need the C++ runtime.
    unwinding = "nounwind" if platform.architecture == "armv7" else "nounwind uwtable"
    return "\n".join(
        [
            system_source(platform),
            runtime,
            tables.text,
            *texts,
            text_constant("weights_header", weights.header),
            processor.check_source(platform),
            # Nothing but the interface is visible, so any number of models link into one program.
            _PRIVATE.sub(r"define internal \1 #1 {", pool.machine_source(target)),
            _PRIVATE.sub(r"define internal \1 #0 #1 {", kernels),
            f"attributes #1 = {{ {unwinding} }}",
        ]
    )
