"""Exports compute a float16 model in float32, as engines do."""

import numpy as np
import pytest
from deploy.web.exported import BACKENDS, every_backend, run_onnx
from float16_models import CASES, FEED, WEIGHTS, assert_right, expected, model_of, pieces
from native_programs import Export, Machine

from chervil.deploy.export_model import ExportModel
from chervil.deploy.native import export

TEXT = pieces({name: CASES[name] for name in ("layer_norm", "scores", "loop")})


@every_backend
@pytest.mark.rotate(*BACKENDS)
def test_web(page, backend):
    wanted = expected(TEXT, WEIGHTS, FEED)
    assert_right(dict(zip(wanted, run_onnx(page, backend, model_of(TEXT, WEIGHTS), FEED))), wanted)


def test_native(tool, tmp_path):
    machine, subject = Machine("host", tool, tmp_path), ExportModel(model_of(TEXT, WEIGHTS), name="pieces")
    graph, wanted = subject.optimized(), expected(TEXT, WEIGHTS, FEED)
    ports = [(x.op.name, x.type) for x in graph.inputs], [(name, x.type) for name, x in zip(wanted, graph.outputs)]
    ((got,),) = machine.run([(Export("pieces", export(subject, machine.triple), *ports), [list(FEED.values())])])
    assert_right(dict(zip(wanted, map(np.asarray, got))), wanted)
