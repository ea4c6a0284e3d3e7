"""ONNX Runtime's execution providers as Chervil's devices, and their options as Chervil's."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from chervil.devices import open_device
from chervil.errors import DeviceError
from chervil.runtime.options import Options

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
ROCM, DML, WEBGPU = "ROCMExecutionProvider", "DmlExecutionProvider", "WebGpuExecutionProvider"
Providers: TypeAlias = Sequence[str | tuple[str, dict[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[dict[Any, Any]] | None

_SOFTWARE_SWITCH = "CHERVIL_ORT_ALLOW_SOFTWARE"
# The first of these that is set, and that the device has, decides.
_PRECISIONS = {"trt_fp16_enable": "fp16", "trt_bf16_enable": "bf16", "use_tf32": "tf32"}
_FLAGS = {"1": True, "true": True, "0": False, "false": False, "": False}
_NO_MEMORY_LIMIT = 2**62  # ONNX Runtime's default is the largest size_t


class _Provider(NamedTuple):
    kinds: tuple[str, ...]  # of device; the first that has a card serves
    memory: str  # what ONNX Runtime calls its device
    platform: str = ""  # the only one on which it exists
    vendor: str = ""  # a pattern that a card's description must have


# In ONNX Runtime's order of priority.
_GPU_PROVIDERS = {
    TENSORRT: _Provider(("cuda",), "cuda"),
    CUDA: _Provider(("cuda",), "cuda"),
    ROCM: _Provider(("opencl", "webgpu"), "cuda", vendor=r"Radeon|Instinct|\bgfx\d|AMD Accelerated"),
    "CoreMLExecutionProvider": _Provider(("webgpu", "opencl"), "", platform="darwin"),
    DML: _Provider(("webgpu", "opencl"), "dml", platform="win32"),
    WEBGPU: _Provider(("webgpu", "opencl"), "webgpu"),
}


def cards(provider: str, may_load: bool = False) -> dict[int, str]:
    """The provider's devices, by `device_id`. Only with `may_load` does finding them load a driver."""
    if (known := _GPU_PROVIDERS.get(provider)) is None or known.platform not in ("", sys.platform):
        return {}
    from chervil.devices.survey import gpus

    # No build of ONNX Runtime has both, and clients that see ROCm take PyTorch's "cuda" to mean it.
    if provider == ROCM and cards(CUDA, may_load):
        return {}
    for kind in known.kinds:
        found = gpus(kind, os.environ.get(_SOFTWARE_SWITCH) == "1", may_load)
        own = [gpu for gpu in found if re.search(known.vendor, gpu.description)]
        if names := {number: gpu.name for number, gpu in enumerate(own) if gpu.is_usable}:
            return names
    return {}


def card_with_memory(device_type: str, device_id: int) -> str:
    """The device that ONNX Runtime's values and bindings mean by these."""
    providers = [name for name, known in _GPU_PROVIDERS.items() if device_type and device_type == known.memory]
    found: dict[int, str] = next(filter(None, (cards(name, may_load=True) for name in providers)), {})
    if device_id not in found:
        has = f"the ids of that type are {list(found)}" if providers else "Chervil has no such type"
        raise DeviceError(f"there is no memory on the device {device_type!r} with the id {device_id!r}: {has}")
    return found[device_id]


def memory_of(provider: str) -> str:
    """The `device_type` of its values."""
    return (provider in _GPU_PROVIDERS and _GPU_PROVIDERS[provider].memory) or "cpu"


def get_available_providers() -> list[str]:
    return [*filter(cards, _GPU_PROVIDERS), CPU]


def get_all_providers() -> list[str]:
    return [*_GPU_PROVIDERS, CPU]


def get_device() -> str:
    """As ONNX Runtime's builds answer. Clients take "GPU" to mean that they can put values on "cuda"."""
    names = {CUDA: "GPU", ROCM: "GPU", DML: "CPU-DML", WEBGPU: "CPU-WEBGPU"}
    return next((name for provider, name in names.items() if cards(provider)), "CPU")


@dataclass(frozen=True)
class Choice:
    """A session's providers, with their options. The first runs the model, on one of `cards` unless it is the CPU's."""

    providers: Mapping[str, Mapping[str, str]] = field(default_factory=lambda: {CPU: {}})
    cards: Mapping[int, str] = field(default_factory=dict)

    def applied_to(self, options: Options) -> Options:
        """Raises DeviceError for options that cannot be met."""
        given = next(iter(self.providers.values()))
        number, limit = (_count(given, key) for key in ("device_id", "gpu_mem_limit"))
        if number not in self.cards:
            raise DeviceError(f"device_id is {number}, but the provider's usable cards have the ids {list(self.cards)}")
        offered = open_device(device := self.cards[number]).capabilities.precisions
        precision = next((name for key, name in _PRECISIONS.items() if _flag(given, key) and name in offered), "exact")
        budget = limit if 0 < limit < _NO_MEMORY_LIMIT else None
        return replace(options, device=device, precision=precision, memory_budget=budget)

    def described(self, options: Options) -> dict[str, dict[str, str]]:
        """The options as they were given, but for those in effect, which say what the model was compiled with."""
        described = {name: dict(given) for name, given in self.providers.items()}
        for name, given in described.items():
            if name != CPU:
                keys = given.keys() | {CUDA: {"use_tf32"}, TENSORRT: {"trt_fp16_enable"}}.get(name, set())
                given |= {key: str(int(x == options.precision)) for key, x in _PRECISIONS.items() if key in keys}
                given["device_id"] = next(str(number) for number, x in self.cards.items() if x == options.device)
        return described


def choose(providers: Providers, provider_options: ProviderOptions) -> Choice:
    """The first provider that this machine has. It warns of those that it lacks.

    If it lacks all the GPU providers that come before the CPU's, another of its cards takes their place.
    """
    asked = _normalized(providers, provider_options)
    ahead = list(asked)[: [*asked, CPU].index(CPU)]
    wanted = [name for name in ahead if name in _GPU_PROVIDERS]
    choice = Choice()
    if first := next((name for name in wanted if cards(name, may_load=True)), None):
        same = {name: asked[name] for name in wanted if cards(name) == cards(first)}
        choice = Choice({**same, CPU: {}}, cards(first))
    elif wanted and (other := next((name for name in _GPU_PROVIDERS if name != TENSORRT and cards(name)), None)):
        choice = Choice({other: asked[wanted[0]], CPU: {}}, cards(other))
    for name in asked:
        if name != CPU and not cards(name):
            # Clients filter and match this warning by ONNX Runtime's opening words.
            problem = f"Specified provider {name!r} is not in available provider names"
            where = f"on {'a GPU' if choice.cards else 'the CPU'}, with {next(iter(choice.providers))!r}"
            advice = " `chervil devices` says what a GPU needs." * (name in _GPU_PROVIDERS)
            warnings.warn(f"{problem}. The model runs {where}.{advice}", stacklevel=3)
    return choice


def _normalized(providers: Providers, provider_options: ProviderOptions) -> dict[str, dict[str, str]]:
    """Options are text, as in ONNX Runtime. Of a provider that is named twice, the first mention counts."""
    if providers is None:
        return {}
    if isinstance(providers, str):
        providers = [providers]
    if not isinstance(providers, Sequence):
        raise ValueError(f"providers must be a list, not {providers!r}")
    if provider_options is not None and len(provider_options) != len(providers):
        raise ValueError("providers and provider_options must have the same length")
    asked: dict[str, dict[str, str]] = {}
    for provider, more in zip(providers, provider_options or [{}] * len(providers)):
        match (provider, {}) if isinstance(provider, str) else provider:
            case (str(name), dict(options)):
                given = {**options, **more} if isinstance(more, Mapping) else options
                asked.setdefault(name, {str(key): str(value) for key, value in given.items()})
            case _:
                raise ValueError(f"a provider must be a name or a (name, options) pair, not {provider!r}")
    return asked


def _count(options: Mapping[str, str], key: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}(\.0)?", text := options.get(key, "0")):
        raise DeviceError(f"the provider option {key} must be a whole number from 0 up, not {text!r}")
    return int(text.removesuffix(".0"))


def _flag(options: Mapping[str, str], key: str) -> bool:
    if (text := options.get(key, "").lower()) not in _FLAGS:
        raise DeviceError(f"the provider option {key} must be true or false, not {options[key]!r}")
    return _FLAGS[text]
