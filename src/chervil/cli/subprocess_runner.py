"""Runs one model in one runtime, on request, in a process of its own.

This file is started as a script and imports nothing of Chervil's until asked, so that a baseline's start-up time and
memory are its own.
"""

import os
import pickle
import signal
import sys
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from chervil import Engine

Arrays: TypeAlias = dict[str, Any]
Run: TypeAlias = Callable[[Arrays], Arrays]


def open_engine(model: str, **options: Any) -> "Engine":
    """A .chv file is loaded with the code in it, unless an option asks for other code."""
    import chervil
    from chervil.devices import accepts_budget
    from chervil.formats.chv import Archive, is_chv
    from chervil.formats.files import OpenFile
    from chervil.runtime.compile.precision import Ranges

    options = {name: value for name, value in options.items() if value is not None}
    if not is_chv(Path(model)):
        return chervil.compile(model, **options)
    saved = dict(Archive(OpenFile.open(Path(model))).index["options"])
    changed = {name: value for name, value in options.items() if saved.get(name) != value}
    if changed.keys() <= {"device", "threads", "cache_dir"}:
        return chervil.load(model, **changed)
    if options.keys() & {"shapes", "buckets"}:  # the old ones might contradict the new
        saved |= {"shapes": None, "buckets": None}
    if "device" in options and not accepts_budget(options["device"]):  # the budget was for a GPU
        saved["memory_budget"] = None
    if (ranges := saved.pop("ranges", None)) is not None and (saved | options)["precision"] == saved["precision"]:
        saved["calibration"] = Ranges(ranges)
    return chervil.compile(model, **saved | options)


def open_chervil(path: str, quiet: bool = False, **options: Any) -> Run:
    if quiet:  # the parent has opened the model too, and shows its warnings
        warnings.simplefilter("ignore", RuntimeWarning)
    return open_engine(path, **options).run


def open_onnxruntime(path: str, threads: int = 0, outputs: Sequence[str] = (), optimize: bool = True) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model: str | bytes = path
    if outputs:
        folder = str(Path(path).absolute().parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        model = _with_outputs(path, outputs, load_external_data=False).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed)))


def open_openvino(path: str, threads: int = 0) -> Run:
    # Without this module OpenVINO uses a stub, and does not report its use over the network.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    # Left alone, it computes in bfloat16 where the processor can, and pins its threads.
    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    model = openvino.Core().compile_model(path, "CPU", options)
    request = model.create_infer_request()
    places = [(name, index) for index, output in enumerate(model.outputs) for name in output.get_names()]

    def run(feed: Arrays) -> Arrays:
        results = request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()
        return {name: results[index] for name, index in places}

    return run


def open_reference(path: str, outputs: Sequence[str] = ()) -> Run:
    import numpy as np
    from onnx.reference import ReferenceEvaluator

    evaluator: Any = ReferenceEvaluator(_with_outputs(path, outputs, load_external_data=True))
    return np.errstate(all="ignore")(lambda feed: dict(zip(evaluator.output_names, evaluator.run(None, feed))))


def open_litert(path: str, threads: int = 0, signature: str = "") -> Run:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=threads or None)
    interpreter.allocate_tensors()
    signatures = interpreter.get_signature_list()
    inputs = {x["name"]: x["index"] for x in interpreter.get_input_details()}
    outputs = {x["name"]: x["index"] for x in interpreter.get_output_details()}

    def run(feed: Arrays) -> Arrays:
        feed = {name: x.astype(str) if x.dtype == object else x for name, x in feed.items()}
        interpreter.reset_all_variables()  # or a recurrent layer would keep its state; no runner may exist meanwhile
        if signatures:
            return _with_text(interpreter.get_signature_runner(signature or _default_of(signatures))(**feed))
        for name, array in feed.items():
            interpreter.resize_tensor_input(inputs[name], array.shape)
        interpreter.allocate_tensors()
        for name, array in feed.items():
            interpreter.set_tensor(inputs[name], array)
        interpreter.invoke()
        return _with_text({name: interpreter.get_tensor(index) for name, index in outputs.items()})

    return run


def open_tensorflow(path: str, threads: int = 0, signature: str = "", outputs: Sequence[str] = ()) -> Run:
    """`outputs` are those of a frozen graph, which does not name its own."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import tensorflow as tf
    from google.protobuf import text_format

    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    if not outputs:
        model = tf.saved_model.load(str(Path(path).parent))
        chosen = signature or _default_of(model.signatures)
        return lambda feed: _with_text(model.signatures[chosen](**{k: tf.constant(v) for k, v in feed.items()}))

    from chervil.formats.detect import text_of

    data, graph = Path(path).read_bytes(), tf.compat.v1.GraphDef()
    graph = graph.FromString(data) if b"\x12" in data else text_format.Parse(text_of(data), graph)  # an operator's tag
    with tf.Graph().as_default():
        tf.import_graph_def(graph, name="")
        session = tf.compat.v1.Session()
    # A frozen graph keeps the nodes that fill its lookup tables, but nothing depends on them.
    session.run([x.name for x in graph.node if x.op.startswith(("InitializeTable", "LookupTableImport"))])
    wanted = {name: name if ":" in name else f"{name}:0" for name in outputs}
    return lambda feed: _with_text(session.run(wanted, {f"{name}:0": x for name, x in feed.items()}))


def _default_of(signatures: Collection[str]) -> str:
    return "serving_default" if "serving_default" in signatures else min(signatures)


def _with_text(results: Arrays) -> Arrays:
    """As NumPy arrays, with str in place of bytes."""
    import numpy as np

    decoded = np.vectorize(lambda data: data.decode(errors="surrogateescape"), [object])
    arrays = {name: np.asarray(x) for name, x in results.items()}
    return {name: decoded(x) if x.dtype.kind in "OS" else x for name, x in arrays.items()}


RUNTIMES: dict[str, Callable[..., Run]] = {
    "chervil": open_chervil,
    "litert": open_litert,
    "tensorflow": open_tensorflow,
    "onnxruntime": open_onnxruntime,
    "openvino": open_openvino,
    "reference": open_reference,
}


def _runtime_in(script: str) -> Any:
    from importlib.machinery import SourceFileLoader
    from types import ModuleType

    SourceFileLoader("runtime", script).exec_module(module := ModuleType("runtime"))
    return module.open_model


def _with_outputs(path: str, outputs: Sequence[str], load_external_data: bool) -> Any:
    import onnx

    model = onnx.load(path, format="protobuf", load_external_data=load_external_data)
    if outputs:
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return model


def time_runs(run: Callable[[], object], seconds: float) -> list[float]:
    """The time of each run, for about this long."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def wait_until_idle() -> None:
    """Runtimes leave threads spinning after a run, which would slow whoever is timed next."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return


class _Server:
    """The requests that the parent may make."""

    def open(self, runtime: str, script: str | None, path: str, options: dict[str, Any], feeds: list[Arrays]) -> None:
        open_model = _runtime_in(script) if script else RUNTIMES[runtime]
        self.run, self.feeds = open_model(path, **options), feeds
        self.run(feeds[0])

    def outputs(self, index: int) -> Arrays:
        return self.run(self.feeds[index])

    def times(self, seconds: float) -> list[float]:
        def run_all() -> None:
            for feed in self.feeds:
                self.run(feed)

        self.run(self.feeds[0])  # wakes the threads and fills the caches
        return time_runs(run_all, seconds)

    def rest(self) -> None:
        wait_until_idle()

    def memory(self) -> tuple[int, int]:
        """Resident bytes, now and at their peak. Only Linux tells."""
        fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return 1024 * int(fields["VmRSS"].split()[0]), 1024 * int(fields["VmHWM"].split()[0])


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a runtime prints stays out of the replies
    server = _Server()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = pickle.dumps((getattr(server, method)(*arguments), None))
        except Exception as error:
            reply = pickle.dumps((None, " ".join(str(error).split()) or type(error).__name__))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    serve()
