import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import onnx
import pytest
from runtime.models import agrees, assert_same, counts, dense, expected, python, random, save_external, written
from systems import not_on_windows

import chervil
from chervil.api.engine import compiled_model
from chervil.formats.files import write_atomically
from chervil.runtime.compile.progress import reporting

FEEDS = [{"x": random(rows, 128, seed=rows)} for rows in (1, 2, 3, 5, 8, 13, 21, 30)]
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module")
def answers():
    return [expected(dense(), feed) for feed in FEEDS]


def test_threads_get_their_own_answers_and_compile_each_plan_once(answers):
    engine = chervil.compile(dense(), buckets={"n": [1, 8]})

    def work(start):
        for position in range(start, start + 100):
            assert_same(engine.run(FEEDS[position % 8]), answers[position % 8])
            if position % 25 == 0:
                engine.release()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert counts(engine) == (3, 0)


@not_on_windows("fork")
def test_a_thread_that_compiles_holds_up_neither_runs_nor_a_forked_child(answers):
    engine = chervil.compile(dense(), threads=2)
    engine.run(FEEDS[-1])
    compiling, resume = threading.Event(), threading.Event()

    def compile_slowly():
        with reporting(lambda *_: (compiling.set(), resume.wait(60))):
            engine.warmup({"x": (99, 128)})

    def child():
        engine.warmup({"x": (30, 128)})
        for feed, answer in zip(FEEDS, answers):
            assert_same(engine.run(feed), answer)

    with ThreadPoolExecutor(1) as pool:
        warming = pool.submit(compile_slowly)
        try:
            assert compiling.wait(60)
            assert_same(engine.run(FEEDS[0]), answers[0])
            process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            process.start()
            process.join(50)
            assert (process.exitcode, warming.done()) == (0, False)
        finally:
            resume.set()


def test_an_engine_goes_to_a_process_pool(tmp_path, answers):
    from_file = chervil.compile(save_external(dense(), tmp_path / "model.onnx"))
    from_file.save(tmp_path / "model.chv")
    engines = [from_file, chervil.compile(dense()), chervil.load(tmp_path / "model.chv", compile=False)]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for engine in engines:
            for got, answer in zip(pool.map(engine.run, FEEDS), answers, strict=True):
                assert_same(got, answer)
        with pytest.raises(chervil.InputError, match="missing input"):
            pool.submit(from_file.run, {}).result()


def test_a_pickle_refers_to_the_file_while_that_is_the_same(tmp_path):
    engine = chervil.compile(written(dense(), tmp_path / "model.onnx"), buckets={"n": [4]})
    engine.warmup()
    assert len(pickle.dumps(engine)) < 4096
    assert counts(pickle.loads(pickle.dumps(engine))) == (0, 1)
    write_atomically(tmp_path / "model.onnx", [dense(seed=1).SerializeToString()])
    agrees(pickle.loads(pickle.dumps(engine)), dense(), **FEEDS[-1])


ENDLESS = """
    <ir_version: 9, opset_import: ["": 18]>
    test (float[4] x, bool go) => (float[4] y) {
        y = Loop("", go, x) <body = body (int64 i, bool c, float[4] a) => (bool d, float[4] b) {
            d = Identity(c)
            b = Neg(a)
        }>
    }
"""


def test_a_timeout_or_a_stop_ends_an_endless_loop():
    engine, x = chervil.compile(onnx.parser.parse_model(ENDLESS)), random(4)
    with pytest.raises(chervil.DeviceError, match="timeout"):
        engine.run({"x": x, "go": True}, timeout=0.05)
    answers = iter([False, False, True])
    with pytest.raises(chervil.DeviceError, match="told to stop"):
        compiled_model(engine).run({"x": x, "go": True}, stop=lambda: next(answers))
    assert_same(engine.run({"x": x, "go": False}, timeout=60), {"y": x})


def test_ctrl_c_ends_an_endless_loop(tmp_path):
    code = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        engine, x = chervil.compile(sys.argv[1]), np.ones(4, "f")
        try:
            threading.Timer(0.3, signal.raise_signal, (signal.SIGINT,)).start()
            engine.run({"x": x, "go": True})
        except KeyboardInterrupt:
            print(engine.run({"x": x, "go": False})["y"].sum())
    """
    assert python(code, written(onnx.parser.parse_model(ENDLESS), tmp_path / "model.onnx")) == "4.0"
