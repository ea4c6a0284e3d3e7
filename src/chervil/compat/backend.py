"""The ONNX standard's own interface to a runtime."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

import chervil
from chervil.compat import elements, providers
from chervil.errors import listed

_OPTIONS = {p.name for p in inspect.signature(chervil.compile).parameters.values() if p.kind is p.KEYWORD_ONLY}


class BackendRep(base.BackendRep):
    def __init__(self, engine: chervil.Engine) -> None:
        self._engine = engine
        self._outputs = base.namedtupledict("Outputs", [info.name for info in engine.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a mapping, or one array. The result takes positions and names."""
        feed = _named([info.name for info in self._engine.inputs], inputs)
        results = self._engine.run(feed, timeout=kwargs.get("timeout"))
        return self._outputs(*(results[info.name] for info in self._engine.outputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _device(device, may_load=False) is not None

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Finding out compiles the model, and leaves it in the cache for `prepare`."""
        try:
            cls.prepare(model, device, **kwargs)
        except (chervil.UnsupportedError, chervil.DeviceError):
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """The keywords of `chervil.compile` apply. Others are ignored: the test runner passes its tolerances too."""
        if (name := _device(device, may_load=True)) is None:
            known = ["CPU", *(f"CUDA:{n}" for n in providers.cards(providers.CUDA))]
            raise chervil.DeviceError(f"there is no device {device!r}; this machine has {listed(map(repr, known))}")
        options = {key: value for key, value in kwargs.items() if key in _OPTIONS}
        return BackendRep(chervil.compile(model, name, **options))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """One operator on tensors, at `opset_version` or else the newest. Omitted inputs take no place in the list."""
        feed = {name: np.asarray(value) for name, value in _named(list(filter(None, node.input)), inputs).items()}
        ports = [onnx.helper.make_tensor_value_info(k, elements.number_of(x.dtype), x.shape) for k, x in feed.items()]
        results = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        versions = {"": onnx.defs.onnx_opset_version()}
        versions[node.domain] = kwargs.get("opset_version", versions.get(node.domain, 1))
        opsets = [onnx.helper.make_opsetid(*entry) for entry in versions.items()]
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", ports, results), opset_imports=opsets)
        return cls.run_model(model, feed, device, **kwargs)


def _device(device: str, may_load: bool) -> str | None:
    """Chervil's name for one of the standard's devices, if this machine has it."""
    if not (match := re.fullmatch(r"(CPU|CUDA)(?::([0-9]{1,9}))?", str(device))):
        return None
    found = {0: "cpu"} if match[1] == "CPU" else providers.cards(providers.CUDA, may_load)
    return found.get(int(match[2] or 0))


def _named(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise chervil.InputError(f"expected {len(names)} inputs ({listed(map(repr, names))}), but got {len(values)}")
    return dict(zip(names, values))
