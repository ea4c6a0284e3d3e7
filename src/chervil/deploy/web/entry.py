"""The files that people read: the module, its types, the demo page and its server."""

import base64
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from chervil.deploy.export_model import Variable
from chervil.deploy.web.demo import Ports
from chervil.formats.model import TensorInfo
from chervil.ir import dtypes, ops
from chervil.ir.graph import Graph


def static_file(name: str) -> str:
    return resources.files(__package__).joinpath("static", name).read_text("utf-8")


class Interface:
    """A graph's inputs and outputs. Those of a hidden variable come into play only through a state."""

    def __init__(self, graph: Graph, variables: Sequence[Variable]) -> None:
        names = graph.output_names or [f"output{position}" for position in range(len(graph.outputs))]
        self.inputs = [(TensorInfo.of(x.op.name, x.type), x) for x in graph.inputs if isinstance(x.op, ops.Input)]
        self.outputs = [(TensorInfo.of(name, x.type), x) for name, x in zip(names, graph.outputs)]
        self._variables = variables
        self._hidden = {x.info.name: x.info.update for x in variables if x.is_hidden}

    def visible(self) -> tuple[Ports, Ports]:
        inputs = [port for port in self.inputs if port[0].name not in self._hidden]
        return inputs, [port for port in self.outputs if port[0].name not in self._hidden.values()]

    def files(self, name: str, manifest: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, str]:
        """`name` is an identifier. The model's own names go in only as JSON strings of ASCII."""
        inputs, outputs = ([info for info, _ in ports] for ports in (self.inputs, self.outputs))
        input_types = [f"{_literal(x.name)}{'?' * (x.name in self._hidden)}: Input<{_array_type(x)}>;" for x in inputs]
        parts = {
            "name": name,
            "inputs": _lines(list(map(_described, inputs))),
            "outputs": _lines(list(map(_described, outputs))),
            "variables": _lines([_literal(_variable(x)) + "," for x in self._variables]),
            "input_types": _lines(input_types),
            "output_types": _lines([f"{_literal(x.name)}: Tensor<{_array_type(x)}>;" for x, _ in self.visible()[1]]),
            "manifest": _literal(manifest, indent=2),
            "settings": _literal(settings),
        }
        templates = {f"{name}.js": "model.js", f"{name}.d.ts": "model.d.ts"}
        templates |= {file: file for file in ("index.html", "chervil-serve.py")}
        return {file: Template(static_file(f"{template}.in")).substitute(parts) for file, template in templates.items()}


def _described(x: TensorInfo) -> str:
    return f"{{ name: {_literal(x.name)}, dtype: {_literal(x.dtype.name)}, shape: {_literal(x.shape)} }},"


def _variable(x: Variable) -> dict[str, Any]:
    data = np.asarray(x.initial, dtypes.compute_type(x.initial.dtype)).tobytes().rstrip(b"\0")
    facts = {"name": x.info.name, "update": x.info.update, "isHidden": x.is_hidden, "isStreaming": x.info.is_streaming}
    return facts | {"shape": x.initial.shape, "initial": base64.b64encode(data).decode()}


def _literal(data: object, indent: int | None = None) -> str:
    """It cannot end a script that is in a page."""
    return json.dumps(data, indent=indent).replace("<", "\\u003c")


def _lines(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines) + "\n" * bool(lines)


def _array_type(x: TensorInfo) -> str:
    name = "Uint8" if x.dtype == dtypes.BOOL else dtypes.compute_type(x.dtype).name.capitalize()
    return f"Big{name}Array" if name.endswith("nt64") else f"{name}Array"
