"""What the exported functions return."""

from enum import IntEnum

from chervil.deploy.native.platforms import Platform

STOPPED_TEXT = "the run was told to stop"


class Status(IntEnum):
    """The header's `chervil_status`. Its numbers are public."""

    OK = 0
    ERROR_ARGUMENT = 1
    ERROR_PROCESSOR = 2
    ERROR_FILE = 3
    ERROR_WEIGHTS = 4
    ERROR_MEMORY = 5
    ERROR_SHAPE = 6
    ERROR_INDEX = 7
    ERROR_UNSUPPORTED = 8
    ERROR_STOPPED = 9
    ERROR_THREADS = 10


def status_texts(name: str, platform: Platform) -> dict[Status, str]:
    isa = platform.target.isa
    linking = " (glibc before 2.34 needs -pthread, to compile and to link)" if platform.system == "linux" else ""
    return {
        Status.OK: "no error",
        Status.ERROR_ARGUMENT: "a pointer is null, or an argument is out of range",
        Status.ERROR_PROCESSOR: f"this processor lacks the instruction set {isa}, for which {name} was exported",
        Status.ERROR_FILE: "the weights file cannot be read",
        Status.ERROR_WEIGHTS: (
            f"the weights are damaged, or are not the {name}.weights that was exported with this code"
        ),
        Status.ERROR_MEMORY: "there is not enough memory",
        Status.ERROR_SHAPE: "the inputs' shapes do not fit the model",
        Status.ERROR_INDEX: "an index is out of range",
        Status.ERROR_UNSUPPORTED: "these sizes need an export of their own",
        Status.ERROR_STOPPED: STOPPED_TEXT,
        Status.ERROR_THREADS: f"a thread cannot be started{linking}",
    }
