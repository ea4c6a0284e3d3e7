"""A real Ray cluster of two workers, on this machine's loopback address."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from chervil.api.engine import compiled_model
from chervil.cli import terminal
from chervil.cli.app import app

# The loop only takes time, so that a worker can be caught at work.
MODEL = """<ir_version: 10, opset_import: ["" : 18]>
g (int64[n, words] ids, int64 spins) => (float[n, words, 8] vectors, float[n] total)
<int64[2] axes = {1, 2}, float zero = {0}> {
    [look_up] rows = Gather(table, ids)
    nothing = Loop(spins, , zero) <body = spin (int64 i, bool going, float x) => (bool on, float y) {
        on = Identity(going)
        y = Sin(x)
    }>
    vectors = Add(rows, nothing)
    total = ReduceSum<keepdims = 0>(vectors, axes)
}"""
TABLE = np.random.default_rng(0).integers(-9, 9, (50, 8)).astype(np.float32)
IDS = [np.random.default_rng(row).integers(0, 50, 1 + row % 3).tolist() for row in range(400)]


@pytest.fixture(scope="module")
def cluster():
    """Nothing here leaves the machine. The folder's name is short, since it holds sockets."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="ray") as folder:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray to the loopback address
        # Even without statistics, the dashboard's process asks which cloud it is in, unless this file says.
        patch.setenv("HOME", folder)
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        import ray

        patch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)  # in case it was imported before
        patch.setattr(ray._private.node.Node, "start_api_server", lambda self, **_: setattr(self, "_webui_url", ""))
        options = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 100 << 20, "_temp_dir": folder}
        address = ray.init("local", include_dashboard=False, log_to_driver=False, **options).address_info["gcs_address"]
        try:
            assert address.startswith("127.0.0.1:")
            yield address
        finally:
            ray.shutdown()


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    model.doc_string = str(tmp_path)  # so that no test finds another's plan in the cache
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights")
    pq.write_table(pa.table({"key": range(len(IDS)), "ids": IDS}), "in.parquet", row_group_size=150)


def command(output, *flags, spins=1):
    return ["run", "m.onnx", "--batch", "in.parquet", "-o", output, "-i", f"spins={spins}", "--batch-size", "4", *flags]


def invoked(arguments, status=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_the_command_gives_the_rows_of_a_local_run(cluster):
    arguments = [sys.executable, "-m", "chervil", *command("ray.parquet", "--ray", cluster, "--json")]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["compilations"] == 1
    invoked(command("local.parquet"))
    assert pq.read_table("ray.parquet") == pq.read_table("local.parquet")
    assert pq.read_table("ray.parquet")["vectors"].to_pylist() == [TABLE[row].tolist() for row in IDS]


def kill_a_busy_worker():
    """One of this process's own cluster. Ray names a worker after the task that it is running."""
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        for process in psutil.Process().children(recursive=True):
            try:
                if "".join(process.cmdline()).startswith("ray::run_rows"):
                    return process.kill() or process.pid
            except psutil.Error:
                continue
        time.sleep(0.005)
    return None


def test_no_row_is_lost_or_doubled_when_a_worker_is_killed(cluster, monkeypatch):
    killed = []

    def stage(name, done=0, total=0):
        if name == "rows" and done and not any(killed):
            killed.append(kill_a_busy_worker())

    invoked(command("local.parquet"))
    monkeypatch.setattr(terminal, "stage", stage)
    report = json.loads(invoked(command("ray.parquet", "--ray", cluster, "--json", spins=100_000)).stdout)
    assert any(killed)
    assert report["compilations"] <= 1
    assert pq.read_table("ray.parquet") == pq.read_table("local.parquet")


def test_errors_read_as_they_do_locally(cluster):
    pq.write_table(pa.table({"ids": [*IDS[:333], [50], *IDS[:60]]}), "in.parquet")
    error = invoked(command("out.parquet", "--ray", cluster), status=1).stderr
    assert "in.parquet: row 333, column 'ids': node 'look_up': index 50" in error
    assert error == invoked(command("out.parquet"), status=1).stderr
    assert "more than 2 CPUs" in invoked(command("out.parquet", "--ray", cluster, "--threads", "3"), status=1).stderr
    assert sorted(os.listdir()) == ["in.parquet", "m.onnx", "weights"]


def test_an_address_where_nothing_listens(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert f"cannot connect to Ray at '{address}'" in invoked(command("out", "--ray", address), status=1).stderr
    assert "expected HOST:PORT" in invoked(command("out", "--ray", "local"), status=1).stderr


def test_map_batches_compiles_once_and_survives_a_death(cluster, tmp_path):
    import ray.data

    import chervil.ray

    class Watched(chervil.ray.predictor("m.onnx", columns={"total": "sum"}, inputs={"spins": 1})):
        def __init__(self):
            super().__init__()
            has_compiled = compiled_model(self.engine).archive is None  # and was not spared by this machine's cache
            (tmp_path / f"worker {os.getpid()}").write_text(f"{has_compiled} {compiled_model(self.engine).threads}")

        def __call__(self, batch):
            results = super().__call__(batch)
            if 222 in batch["key"] and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return results

    os.remove("weights")  # workers do not read the driver's files
    table = pq.read_table("in.parquet")
    dataset = ray.data.from_arrow([table.slice(start, 50) for start in range(0, len(table), 50)])
    rows = dataset.map_batches(
        Watched, batch_size=50, num_cpus=1, compute=ray.data.ActorPoolStrategy(size=2)
    ).take_all()
    rows.sort(key=lambda row: row["key"])
    assert [(row["key"], list(row["ids"])) for row in rows] == list(enumerate(IDS))
    assert [(row["vectors"].tolist(), row["sum"]) for row in rows] == [(TABLE[x].tolist(), TABLE[x].sum()) for x in IDS]
    workers = sorted(path.read_text() for path in tmp_path.glob("worker *"))
    assert (tmp_path / "died").exists()
    assert workers[-2:] == ["False 1", "True 1"]
    assert set(workers[:-1]) == {"False 1"}


def test_a_predictor_takes_an_engine_and_each_form_of_batch(cluster):
    import ray

    import chervil.ray

    predictor = chervil.ray.predictor(chervil.compile("m.onnx", outputs=["total"]), inputs={"spins": 1})

    @ray.remote(num_cpus=2)
    def work(table):
        run = predictor()
        arrays = {name: table[name].to_numpy() for name in table.column_names}
        return (
            compiled_model(run.engine).threads,
            run(table)["total"].to_pylist(),
            run(table.to_pandas())["total"],
            run(arrays)["total"],
        )

    threads, *totals = ray.get(work.remote(pq.read_table("in.parquet").slice(0, 9)))
    assert threads == 2
    assert [list(each) for each in totals] == [[TABLE[row].sum() for row in IDS[:9]]] * 3
    with pytest.raises(chervil.InputError, match="threads follow num_cpus"):
        chervil.ray.predictor("m.onnx", threads=4)


def test_another_worker_compiles_when_the_first_falls_silent(monkeypatch):
    from chervil.compat.batches import workers

    coordinator, now = workers.Coordinator(), [0.0]
    monkeypatch.setattr(workers, "time", type("Clock", (), {"monotonic": staticmethod(lambda: now[0])}))
    assert [coordinator.claim("avx2", b"a"), coordinator.claim("avx2", b"b"), coordinator.claim("neon", b"c")] == [
        True,
        False,
        True,
    ]
    now[0] = 8
    assert coordinator.claim("neon", b"c")
    now[0] = 16
    assert [coordinator.claim("avx2", b"b"), coordinator.claim("neon", b"d")] == [True, False]
    coordinator.finish("avx2", saved := np.zeros(1))
    assert coordinator.claim("avx2", b"a") is saved
