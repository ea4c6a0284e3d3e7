"""SessionOptions and RunOptions."""

import operator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from chervil.compat.errors import InvalidCall, Unsupported


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class Config:
    """What the options' methods set."""

    entries: dict[str, str] = field(default_factory=dict)
    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True, eq=False)  # slots make a misspelt option an error
class SessionOptions:
    intra_op_num_threads: int = 0
    # A session refuses these two.
    enable_profiling: bool = False
    optimized_model_filepath: str = ""
    # The rest only tune ONNX Runtime.
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"

    _config: Config = field(default_factory=Config, init=False)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._config.sizes_by_name[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._config.sizes_by_denotation[denotation.lower()] = operator.index(size)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._config.entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._config.entries, key)

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        raise Unsupported(f"cannot load the custom operators of {path!r}: they are built against ONNX Runtime itself")

    def add_initializer(self, *_: Any) -> NoReturn:
        raise Unsupported("SessionOptions cannot supply weights: keep them in the model, or make them inputs")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer


@dataclass(slots=True, eq=False)
class RunOptions:
    terminate: bool = False
    # The rest only tune ONNX Runtime.
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _config: Config = field(default_factory=Config, init=False)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._config.entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._config.entries, key)

    def add_active_adapter(self, adapter: Any, /) -> NoReturn:
        raise Unsupported("LoRA adapters are not supported: give their weights as inputs")


def config_of(options: SessionOptions | RunOptions) -> Config:
    return options._config  # noqa: SLF001


def expect_supported(options: SessionOptions) -> None:
    if options.enable_profiling:
        raise Unsupported("enable_profiling is not supported; `chervil bench` times each kernel")
    if options.optimized_model_filepath:
        raise Unsupported("optimized_model_filepath is not supported; compiled models are cached without it")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InvalidCall(f"there is no configuration entry {key!r}")
    return entries[key]
