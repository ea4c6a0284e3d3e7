import json

import onnx
import pytest
from typer.testing import CliRunner

from chervil.cli.app import app

LAYER = """(float[n, 4] x) => (float[n, 2] y) <float[4, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}, float[2] b = {-100, 0.5}> {
    [product] p = MatMul(x, w)
    [shift] s = Add(p, b)
    [relu] y = Relu(s)
}"""


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model():
    """Writes a graph in ONNX's text form as m.onnx, with any tensors renamed."""

    def write(text=LAYER, renamed=None, opset=18, **saving):
        proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> g {text}')
        renamed = renamed or {}
        for value in (*proto.graph.input, *proto.graph.output):
            value.name = renamed.get(value.name, value.name)
        for names in (names for node in proto.graph.node for names in (node.input, node.output)):
            names[:] = [renamed.get(name, name) for name in names]
        for tensor in proto.graph.initializer:
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name))
        onnx.save(proto, "m.onnx", **saving)

    return write


@pytest.fixture
def cli():
    def invoke(*arguments, status=0):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture
def report(cli):
    """What a command prints with --json, which must be strict JSON and nothing else."""

    def parse(*arguments, status=0):
        return json.loads(cli(*arguments, "--json", status=status).stdout, parse_constant=pytest.fail)

    return parse
