"""Model files that TensorFlow makes, with its answers.

One other process makes a whole group of them, so that the tests themselves show that running needs no TensorFlow.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import gpus
import numpy as np
from filelock import FileLock

import chervil

ROOT = Path(__file__).resolve().parents[2]
TRAINED = ROOT.parent / "shared/data/tflite/tf2_mobilenet_v2_1.0_224_ptq.tflite"


def made(tmp_path_factory, group):
    """The folder that the module `group` of this package fills. The workers of one session share it."""
    if not all(map(find_spec, ("ai_edge_litert", "tensorboard", "tflite"))):
        gpus.lacking("LiteRT or the extras 'tensorflow' and 'tflite' are not installed")
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    return made_in(Path(os.environ.get("CHERVIL_TEST_TENSORFLOW_FILES", base)), group)


def made_in(base, group):
    folder = base / f"tensorflow_{group}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "done").exists():
            if not find_spec("tensorflow"):
                gpus.lacking("TensorFlow is not installed")
            paths = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
            command = [sys.executable, "-m", f"{__name__}.{group}", str(folder)]
            done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[-4000:]
            (folder / "done").touch()
    return folder


def save_answers(model, runs):
    """Beside the model: for each run, the inputs in the order of their names, and the outputs likewise."""

    def plain(x):
        x = np.asarray(x)
        return np.vectorize(os.fsdecode, [object])(x).astype(str) if x.dtype.kind in "OS" else x

    sides = ((f"{n} {side}", arrays) for n, run in enumerate(runs) for side, arrays in zip("xy", run))
    np.savez(f"{model}.npz", **{f"{key} {i:03}": plain(x) for key, arrays in sides for i, x in enumerate(arrays)})


def answers(model):
    with np.load(f"{model}.npz") as file:
        arrays = {key: file[key].astype(object) if file[key].dtype.kind == "U" else file[key] for key in sorted(file)}
    runs = sorted({key.split()[0] for key in arrays})
    return [[[x for key, x in arrays.items() if key.startswith(f"{n} {side}")] for side in "xy"] for n in runs]


def by_number(name):
    """Sorts "y2" before "y10", and "Identity" before "Identity_1"."""
    return len(name), name


def run(engine, inputs):
    outputs = engine.run(dict(zip(sorted((x.name for x in engine.inputs), key=by_number), inputs, strict=True)))
    return [outputs[name] for name in sorted(outputs, key=by_number)]


def assert_agrees(model, tolerance=2e-5, **options):
    """The tolerance is a share of an output's largest value, or for integers a number of steps."""
    engine = chervil.compile(model, **options)
    runs = answers(model)
    assert runs
    for inputs, expected in runs:
        for number, (got, wanted) in enumerate(zip(run(engine, inputs), expected, strict=True)):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"output {number}"
            if wanted.dtype.kind in "fiu":
                scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) if wanted.dtype.kind == "f" else 1
                np.testing.assert_allclose(got, wanted, 0, tolerance * scale, err_msg=f"output {number}")
            else:
                assert got.tolist() == wanted.tolist(), f"output {number}"
    return engine


def litert(model, inputs, reference=False):
    """LiteRT's outputs for inputs in the order of their names, from its default kernels or its reference ones."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
    source = {"model_content": model} if isinstance(model, bytes) else {"model_path": str(model)}
    interpreter = Interpreter(**source, experimental_op_resolver_type=kernels, num_threads=1)
    ends = interpreter.get_input_details(), interpreter.get_output_details()
    ends = [{x["name"]: x["index"] for x in side} for side in ends]
    for signature in interpreter._get_full_signature_list().values():
        ends = signature["inputs"], signature["outputs"]
    sources, results = ([side[name] for name in sorted(side, key=by_number)] for side in ends)
    for index, x in zip(sources, inputs, strict=True):
        interpreter.resize_tensor_input(index, x.shape)
    interpreter.allocate_tensors()
    for index, x in zip(sources, inputs):
        interpreter.set_tensor(index, np.char.encode(x.astype(str)) if x.dtype == object else x)
    interpreter.invoke()
    return [interpreter.get_tensor(index) for index in results]
