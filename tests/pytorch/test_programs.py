"""Modules, exported programs and `.pt2` files as models."""

import io
import json
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from selection import seeds

import chervil
from chervil.api.engine import compiled_model
from chervil.deploy.export_model import ExportModel

torch = pytest.importorskip("torch")
nn, functional, Dim = torch.nn, torch.nn.functional, torch.export.Dim


class Function(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.function = forward

    def forward(self, x):
        return self.function(x)


class Network(nn.Module):
    """Its weights are tied, strided, cut from one storage, and not persistent."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.head.weight = self.embed.weight
        self.conv = nn.Conv2d(3, 4, 3, stride=2).to(memory_format=torch.channels_last)
        self.register_buffer("table", torch.randn(6, 8)[1:5, ::2].t(), persistent=False)
        self.scale = torch.tensor(1.5, dtype=torch.bfloat16)

    def forward(self, image, batch, flip=True, *, gain):
        h = self.conv(image).relu_().mean((2, 3)) @ self.table + self.embed(batch["ids"]).sum(1)
        with torch.no_grad():
            h[:, 0] *= gain
        return {"logits": self.head(h.flip(0) if flip else h) * self.scale, "more": (None, h.argmax(1), image.shape[2])}


def inputs_for(n, height):
    return (torch.randn(n, 3, height, 7), {"ids": torch.randint(9, (n, 2))}, True), {"gain": torch.tensor(2.0)}


def saved(program):
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def edited(archive, edit, compression=zipfile.ZIP_STORED):
    """`edit(name, data)` gives an entry's new contents, or None to drop it."""
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(file := io.BytesIO(), "w", compression) as new:
        for name in old.namelist():
            if (data := edit(name, old.read(name))) is not None:
                new.writestr(name, data)
    return file.getvalue()


def replacing(old, new, suffix=".json"):
    return lambda name, data: data.replace(old, new) if name.endswith(suffix) else data


@pytest.fixture(scope="module")
def network():
    module, n = Network().eval(), Dim("n", max=6)
    shapes = {"image": {0: n, 2: 2 * Dim("h", min=3, max=20) + 1}, "batch": {"ids": {0: n}}, "flip": None, "gain": None}
    program = torch.export.export(module, *inputs_for(3, 9), dynamic_shapes=shapes)
    return module, program, saved(program)


def expect_network(engine, module):
    for n, height in ((1, 7), (5, 13)):
        args, kwargs = inputs_for(n, height)
        found = engine.run({"image": args[0], "batch_ids": args[1]["ids"], **kwargs})
        expected = module(*args, **kwargs)
        assert list(found) == ["logits", "more.1", "more.2"]
        for ours, theirs in zip(found.values(), (expected["logits"], *expected["more"][1:])):
            np.testing.assert_allclose(ours, np.asarray(theirs), 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize("form", ["program", "file", "core", "zipped again"])
def test_each_form_gives_the_modules_answers_from_one_plan(network, form, builds):
    module, program, archive = network
    models = {
        "program": lambda: program,
        "file": lambda: archive,
        "core": lambda: saved(program.run_decompositions()),
        "zipped again": lambda: edited(archive, lambda name, data: data, zipfile.ZIP_DEFLATED),
    }
    expect_network(chervil.compile(models[form]()), module)
    assert builds() == 1


@pytest.mark.parametrize(
    ("n", "height", "message"), [(7, 9, "exported range of a size of input 'image'"), (2, 8, "a size of input 'image'")]
)
def test_sizes_that_it_was_not_exported_for_are_refused(network, n, height, message):
    args, kwargs = inputs_for(n, height)
    with pytest.raises(chervil.InputError, match=message):
        chervil.compile(network[2]).run({"image": args[0], "batch_ids": args[1]["ids"], **kwargs})


@pytest.mark.parametrize(("is_file", "strict"), [(False, False), (True, False), (True, True)])
def test_a_branch_on_a_size_is_guarded(is_file, strict):
    module = Function(lambda x: x + 1 if x.shape[0] % 3 == 0 else x - 1)
    program = torch.export.export(module, (torch.ones(6),), dynamic_shapes=({0: Dim.AUTO},), strict=strict)
    engine = chervil.compile(saved(program) if is_file else program)
    np.testing.assert_array_equal(engine.run({"x": np.ones(9, "f")})["output_0"], [2] * 9)
    with pytest.raises(chervil.InputError, match=r"exported for inputs where.*% 3"):
        engine.run({"x": np.ones(7, "f")})


def test_the_commands_need_neither_pytorch_nor_pickle(network, tmp_path):
    module, _, archive = network
    (tmp_path / "m.pt2").write_bytes(edited(archive, lambda name, data: None if name.endswith(".pt") else data))
    args, kwargs = inputs_for(2, 9)
    np.savez(tmp_path / "in.npz", image=args[0], batch_ids=args[1]["ids"], gain=kwargs["gain"])
    script = """
import pickle, sys
sys.modules["torch"] = sys.modules["sympy"] = pickle.load = pickle.loads = None
from chervil.cli import main
for line in ("run m.pt2 --input in.npz --output out.npz", "convert m.pt2 m.onnx", "compile m.pt2 --output m.chv",
             "export m.pt2 --target x86_64-linux-gnu -o native"):
    sys.argv[1:] = line.split()
    try:
        main()
    except SystemExit as exit:
        assert not exit.code, line
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["logits"], module(*args, **kwargs)["logits"], 1e-4, 1e-4)
    assert list((tmp_path / "native").glob("*.o"))
    expect_network(chervil.load(tmp_path / "m.chv"), module)
    expect_network(chervil.compile(tmp_path / "m.onnx"), module)


def _with_size(text):
    def edit(name, data):
        if not name.endswith("model.json"):
            return data
        document = json.loads(data)
        document["graph_module"]["graph"]["tensor_values"]["conv2d"]["sizes"][0]["as_expr"]["expr_str"] = text
        return json.dumps(document).encode()

    return edit


DAMAGE = {
    "pickled": (replacing(b'"use_pickle": false', b'"use_pickle": true'), "never unpickles"),
    "old weights": (lambda name, data: None if "weights_config" in name else data, "before PyTorch 2.9"),
    "new schema": (replacing(b'"major": 8', b'"major": 9'), "version 9"),
    "no weight": (lambda name, data: None if name.endswith("weight_0") else data, "lacks 'data/weights/weight_0'"),
    "short weight": (lambda name, data: data[:8] if name.endswith("weight_0") else data, "weight '.*damaged"),
    "cut JSON": (lambda name, data: data[:900] if name.endswith("model.json") else data, "model.json is damaged"),
    "no field": (replacing(b'"tensor_values"', b'"values"'), "damaged.*tensor_values"),
    "operators": (replacing(b"aten.mean", b"mylib.mean"), r"operator mylib.mean: node 'mean'"),
    "arguments": (replacing(b'"name": "stride"', b'"name": "leap"'), "aten.conv2d with the arguments.*leap"),
    "code": (_with_size("__import__('pathlib').Path('made').touch()"), "not supported in a size|cannot hold|not valid"),
    "power": (_with_size("Pow(" * 12 + "Integer(9)" + ", Integer(8))" * 12), "size .* is not valid"),
    "wrong size": (_with_size("Integer(-1)"), "conv2d"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_gets_one_clear_error(network, damage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edit, message = DAMAGE[damage]
    (tmp_path / "bad.pt2").write_bytes(edited(network[2], edit))
    with pytest.raises(chervil.ChervilError, match=f"(?s)bad.pt2.*({message})"):
        chervil.compile("bad.pt2")
    assert not (tmp_path / "made").exists()


def test_a_truncated_or_corrupt_file_is_refused(network):
    archive = network[2]
    with pytest.raises(chervil.ModelError, match="truncated"):
        chervil.compile(archive[: len(archive) // 2])
    weight = network[0].embed.weight.numpy().tobytes()
    with pytest.raises(chervil.ModelError, match="checksum"):
        chervil.compile(archive.replace(weight, weight[::-1]))


def test_a_checkpoint_is_told_from_a_program(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "model.pt")
    with pytest.raises(chervil.ModelError, match=r"checkpoint.*torch\.export\.save"):
        chervil.compile(tmp_path / "model.pt")


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2, 3))

    def forward(self, x):
        self.total[1] += x
        x[:2] = 0
        return self.total * 2


@pytest.mark.parametrize("is_functional", [False, True])
def test_changed_buffers_are_a_state_and_changed_inputs_are_outputs(is_functional):
    program, module = torch.export.export(Accumulator(), (torch.ones(3),)), Accumulator()
    engine = chervil.compile(saved(program.run_decompositions() if is_functional else program))
    state = engine.state()
    for x in torch.randn(3, 3):
        found = engine.run({"x": x}, state=state)
        np.testing.assert_allclose(found["output_0"], module(x), 1e-6)
        np.testing.assert_array_equal(found["x.updated"], x)
    np.testing.assert_allclose(state["total"], module.total, 1e-6)


@pytest.mark.parametrize("is_functional", [False, True])
def test_an_export_finds_a_changed_buffers_first_value(is_functional):
    program = torch.export.export(Accumulator(), (torch.ones(3),))
    (variable,) = ExportModel(saved(program.run_decompositions() if is_functional else program)).expose_variables()
    assert (variable.info.name, variable.initial.tolist()) == ("total", [[1] * 3] * 2)


def test_a_module_is_copied_when_it_is_compiled(tmp_path):
    module, x = nn.Sequential(nn.Linear(4, 3), nn.Softmin(1)), torch.randn(5, 4)  # Softmin is made of other operators
    engine = chervil.compile(module, example_inputs=(x[:2],), dynamic_shapes=({0: Dim("batch")},))
    expected = module(x)
    module[0].weight.zero_()
    engine.warmup({"input": (5, 4)})
    engine.save(tmp_path / "m.chv")
    for each in (engine, chervil.load(tmp_path / "m.chv")):
        np.testing.assert_allclose(each.run({"input": x})["output_0"], expected, 1e-5)
    assert engine.inputs[0].shape == ("batch", 4)


@pytest.mark.parametrize("is_core", [False, True])
def test_a_cast_to_16_bits_rounds(is_core):
    program = torch.export.export(Function(lambda x: (x + 1).bfloat16().float() * 2), (x := torch.randn(5),))
    engine = chervil.compile(program.run_decompositions() if is_core else program)
    np.testing.assert_array_equal(engine.run({"x": x})["output_0"], program.module()(x))


def test_a_write_that_cannot_be_followed_is_refused():
    def function(x):
        turned = torch.einsum("ij->ji", x)
        x += 1
        return turned * 2

    with pytest.raises(chervil.UnsupportedError, match=r"in place to memory that aten\.einsum may have shared"):
        chervil.compile(Function(function), example_inputs=torch.ones(2, 3))


def _mutated(item, draw):
    """A copy of some JSON with one part replaced."""
    if isinstance(item, dict | list) and item and draw.random() < 0.93:
        key = draw.choice(
            [x for x in item if x != "metadata"] or list(item) if isinstance(item, dict) else range(len(item))
        )
        (item := item.copy())[key] = _mutated(item[key], draw)
        return item
    return draw.choice([None, -1, 0, 3, 1 << 62, 0.5, "", "image", [], [1], {}, {"as_int": 2}, {"as_none": True}])


@pytest.mark.parametrize("seed", seeds(1))
def test_a_damaged_program_gives_a_graph_or_an_error(network, seed):
    draw, refused = random.Random(seed), 0

    def edit(name, data):
        if not name.endswith("model.json"):
            return data
        parent = root = {"": json.loads(data)}
        *path, last = ("", "graph_module", "graph", "nodes")[: draw.randint(1, 4)]
        for key in path:
            parent = parent[key]
        parent[last] = _mutated(parent[last], draw)
        return json.dumps(root[""])

    for _ in range(60):
        try:
            chervil.read(edited(network[2], edit))
        except chervil.ChervilError:
            refused += 1
    assert 10 < refused < 60


def test_an_onnx_program():
    module, x = nn.Linear(4, 3).eval(), torch.randn(2, 4)
    engine = chervil.compile(torch.onnx.export(module, (x,), verbose=False, optimize=False))
    np.testing.assert_allclose(*engine.run({"input": x}).values(), module(x), 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (lambda: nn.Linear(2, 2), {}, r"Linear needs inputs.*example_inputs"),
        (lambda: b"x", {"example_inputs": ()}, "for a torch.nn.Module, not for bytes"),
        (
            lambda: Function(lambda x: x if x.sum() > 0 else -x),
            {"example_inputs": np.ones(2)},
            "cannot trace the module",
        ),
        (lambda: nn.Dropout(), {"example_inputs": {"input": np.ones(2)}}, r"training mode.*eval\(\)"),
        (
            lambda: Function(lambda x: x.lgamma().mode()[0]),
            {"example_inputs": np.ones(2)},
            r"(?s)aten.lgamma.*aten.mode",
        ),
    ],
)
def test_a_module_that_cannot_be_compiled(model, arguments, message):
    with pytest.raises(chervil.ChervilError, match=message):
        chervil.compile(model(), **arguments)


def _loop(x):
    return torch.while_loop(lambda i, y: i < x.shape[0], lambda i, y: (i + 1, y * 0.5 + x), (torch.tensor(0), x + 1))[1]


def _from_data(x):
    count = (x > 0).sum().item()
    torch._check(count <= x.numel())
    x = torch.cond((x.sum() > 0).item(), torch.sin, torch.cos, (x,))
    return x.flatten()[:count], x[x[:, 0, 0] > 0] * x.max().item(), torch.where(x < 0)[1]


# Each gets [batch, length, 4].
DYNAMIC = {
    "lstm": lambda: nn.LSTM(4, 5, 2, bidirectional=True, batch_first=True),
    "projection": lambda: nn.LSTM(4, 5, bias=False, proj_size=3),
    "gru": lambda: nn.GRU(4, 5, 2, bidirectional=True),
    "loop": lambda: Function(_loop),
    "branch": lambda: Function(
        lambda x: torch.cond(x.mean() > 0, lambda x: x[:, :1] + 1, lambda x: x[:, -1:] * 2, (x,))
    ),
    "data": lambda: Function(_from_data),
    "resize": lambda: Function(lambda x: functional.interpolate(x.mT, scale_factor=1.5, mode="linear").roll(-2, 2)),
    "pool": lambda: Function(
        lambda x: (functional.adaptive_avg_pool1d(x.mT, 3), functional.avg_pool1d(x.mT, 3, 2, 1, True))
    ),
    "decomposed": lambda: Function(lambda x: (torch.hstack([x, x]).aminmax(dim=1)[1], torch.vmap(torch.trace)(x))),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_sizes_stay_symbolic(name, builds):
    module = DYNAMIC[name]().eval()
    engine = chervil.compile(module, example_inputs=torch.randn(3, 9, 4), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    for shape in ((5, 7, 4), (2, 12, 4)):
        x = torch.randn(shape)
        found, expected = engine.run({engine.inputs[0].name: x}), torch.utils._pytree.tree_leaves(module(x))
        for ours, theirs in zip(found.values(), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5, strict=True)
    assert builds() == 1


def test_layers_are_named_by_their_modules():
    module = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.ReLU()), Function(lambda x: x.exp().cumsum(1)))
    program = torch.export.export(module, (x := torch.ones(2, 4),))
    for source in (program, saved(program)):
        engine = chervil.compile(source)
        timings = compiled_model(engine).profile({engine.inputs[0].name: x.numpy()})
        assert {name for timing in timings for name in timing.launch.origin} == {"0.0", "0.1", "1/exp", "1/cumsum"}
