"""SessionOptions and RunOptions."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

import numpy as np

from chervil.compat.ep_devices import OrtEpDevice, OrtExecutionProviderDevicePolicy, devices_by_policy, get_ep_devices
from chervil.compat.errors import InvalidCall, Unsupported
from chervil.compat.values import OrtValue
from chervil.formats.files import Blob
from chervil.ir.dtypes import Array

_MAX_CHOSEN_DEVICES = 8  # what ONNX Runtime tells a policy's delegate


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
    initializers: dict[str, Array] = field(default_factory=dict)
    required_initializers: set[str] = field(default_factory=set)  # those that the model must have
    files: dict[str, Blob] = field(default_factory=dict)  # of external data, by location
    libraries: list[str] = field(default_factory=list)  # of custom operators
    providers: list[tuple[str, dict[str, str]]] = field(default_factory=list)
    choose_devices: Callable[[dict[str, str]], Sequence[OrtEpDevice]] | None = None  # given the model's metadata
    is_cancelled: bool = False


@dataclass(slots=True, eq=False)  # slots make a misspelt option an error
class SessionOptions:
    intra_op_num_threads: int = 0
    use_per_session_threads: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL  # only of that file
    # The rest only tune ONNX Runtime.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _config: Config = field(default_factory=Config, init=False)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._config.sizes_by_name[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._config.sizes_by_denotation[denotation.lower()] = operator.index(size)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._config.entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._config.entries, key)

    def register_custom_ops_library(self, path: str, /) -> None:
        """It is built against ONNX Runtime and is never loaded, so a model that needs it is refused."""
        self._config.libraries.append(os.fspath(path))

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        """Replaces the initializer of this name, if the model has one. A session copies the value when it is made."""
        if not isinstance(value, OrtValue):
            raise InvalidCall(f"initializer {name!r} must be an OrtValue, not a {type(value).__name__}")
        if name in self._config.initializers:
            raise InvalidCall(f"initializer {name!r} has been added already")
        self._config.initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue], /) -> None:
        if len(names) != len(values):
            raise InvalidCall(f"there are {len(names)} names of initializers, but {len(values)} values")
        for name, value in zip(names, values):
            self.add_initializer(name, value)
            self._config.required_initializers.add(name)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int], /
    ) -> None:
        if not len(names) == len(buffers) == len(lengths):
            raise InvalidCall(
                f"there are {len(names)} names of files, {len(buffers)} buffers and {len(lengths)} lengths"
            )
        for name, buffer, length in zip(names, buffers, lengths):
            if not 0 <= length <= (data := np.frombuffer(buffer, np.uint8)).size:
                raise InvalidCall(f"the file {name!r} is said to have {length} bytes, but its buffer has {data.size}")
            self._config.files[name] = Blob.of_bytes(data[:length].data)

    def add_provider(self, name: str, options: Mapping[str, str], /) -> None:
        self._config.providers.append((name, dict(options)))

    def add_provider_for_devices(self, devices: Sequence[OrtEpDevice], options: Mapping[str, str], /) -> None:
        if len({device.ep_name for device in devices}) != 1:
            raise InvalidCall("the devices must be one or more of the same provider")
        self.add_provider(devices[0].ep_name, {**devices[0].ep_options, **options})

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy, /) -> None:
        self._config.choose_devices = lambda _: devices_by_policy(policy)

    def set_provider_selection_policy_delegate(self, delegate: Callable[..., Sequence[OrtEpDevice]], /) -> None:
        self._config.choose_devices = lambda metadata: delegate(get_ep_devices(), metadata, {}, _MAX_CHOSEN_DEVICES)

    def has_providers(self) -> bool:
        return bool(self._config.providers or self._config.choose_devices)

    def set_load_cancellation_flag(self, value: bool, /) -> None:
        """It is read before a session compiles, and not while it does."""
        self._config.is_cancelled = value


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


def snapshot(options: SessionOptions) -> SessionOptions:
    """A copy that later calls do not reach. It shares the weights."""
    other = copy(options)
    other._config = Config(**{name: copy(x) for name, x in vars(config_of(options)).items()})  # noqa: SLF001
    return other


def providers_of(config: Config, metadata: dict[str, str]) -> list[tuple[str, dict[str, str]]]:
    """Those that the options ask for. A policy is applied once, and replaced by its choice."""
    if config.choose_devices:
        config.providers += [(device.ep_name, device.ep_options) for device in config.choose_devices(metadata)]
        config.choose_devices = None
    return config.providers


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InvalidCall(f"there is no configuration entry {key!r}")
    return entries[key]
