"""`torch.compile(backend="chervil")` behaves as eager PyTorch does."""

import copy
import gc
import os
import subprocess
import sys
import warnings
import weakref

import pytest

import chervil

torch = pytest.importorskip("torch")
nn, functional, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="chervil", dynamic=dynamic, options={"strict": True, **options})


def layers(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.GELU(), nn.Linear(width, 3)).eval()


def sharing(tensors):
    addresses = [x.untyped_storage().data_ptr() for x in tensors]
    return [addresses.index(address) for address in addresses]


def expect_as_eager(function, *inputs, dynamic=None, **options):
    """In its results, what it does to its inputs, and which of those share memory."""
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    found, expected = compiled(function, dynamic, **options)(*ours), function(*theirs)
    assert_close((found, ours), (expected, theirs))
    found, expected = (
        [x for x in torch.utils._pytree.tree_leaves(y) if torch.is_tensor(x)]
        for y in ((ours, found), (theirs, expected))
    )
    assert sharing(found) == sharing(expected)
    return found, expected


@torch.library.custom_op("tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


@torch.library.custom_op("tests::increment", mutates_args=("x",))
def increment(x: torch.Tensor) -> None:
    x += 1


def test_it_is_found_without_an_import_or_a_c_compiler(tmp_path):
    script = """
import sys, torch
assert "chervil" not in sys.modules
with torch.no_grad():
    print(torch.compile(lambda x: x.relu() + 1, backend="chervil", options={"strict": True})(torch.tensor([-1.0, 2.0])))
"""
    environment = os.environ | {"PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == "tensor([1., 3.])", done.stderr


def test_on_a_gpu(gpu):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    fast = compiled(lambda x, n: model(x) * torch.ones(n, 1, 1) / n**0.5, dynamic=True, device=gpu)
    for batch, n in ((2, 5), (4, 6)):
        x = torch.randn(batch, 3, 9, 7)
        assert_close(fast(x, n), model(x).expand(n, -1, -1) / n**0.5, rtol=1e-3, atol=1e-4)


def _written_through_views(x):
    y = x.sin()
    y[:, 1] = 3
    y.t()[::2].mul_(2)
    y.diagonal().add_(x[0, :3])
    y.view(-1)[5:7] += 1
    y[1:].reshape(-1).neg_()  # a view
    y.t().reshape(-1).zero_()  # a copy
    y.t().contiguous().zero_()
    y.to(torch.float32).unsqueeze(0).relu_()
    return y


def _read_after_a_write(x):
    rows = x.unbind()
    before = rows[1] + 0
    x.mul_(2)
    torch.add(rows[0], 1, out=rows[2])
    return before, rows[1] + 0


def _views_of_one_result(x):
    y = x + 1
    return y, y.t(), *y.split(2, 1), y.relu_()


def _changed_after_a_break(x):
    view, y = x[1:].view(-1), x.t() + 1
    torch._dynamo.graph_break()
    view += 1
    return y.t().view(-1), view


def _masked(x):
    y = x.clone()
    y[y > 0] = 0.5
    y[torch.tensor([0, 2]), 1:] += 1
    return y.masked_fill_(x < -1, 7).index_fill_(1, torch.tensor([3]), 2)


def _branching(x):
    y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
    return y * 2 if y.max() > 0.5 else y - 1


def _rotary(x):
    pairs = torch.view_as_complex(x.reshape(3, 2, 2)) * torch.polar(torch.ones(2), x[0, :2])
    return torch.view_as_real(pairs).flatten(1), pairs, torch.fft.rfft(x).abs()


def _checkpointed(x):
    return torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False) + 1


def _resized(x):
    y = torch.empty(0)
    torch.add(x, 1, out=y)
    return y, x * 2, x * 2


def _mapped(x):
    return torch.vmap(lambda row: row @ row + row)(x)


@pytest.mark.parametrize(
    "function",
    [
        _written_through_views,
        _read_after_a_write,
        _views_of_one_result,
        _changed_after_a_break,
        _masked,
        _branching,
        _rotary,
        _checkpointed,
        _resized,
        _mapped,
    ],
)
def test_views_changes_and_breaks(function):
    expect_as_eager(function, torch.randn(3, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8, torch.bool])
def test_layouts_and_types_are_kept(dtype):
    images = (3 * torch.randn(2, 3, 4, 5)).to(dtype).contiguous(memory_format=torch.channels_last)
    inputs = images, images[:, :, ::2].clone()[..., ::2], torch.ones(5, dtype=dtype).expand(2, 5)
    found, expected = expect_as_eager(lambda a, b, c: (a.mul_(a) + a, b * b, c + c), *inputs)
    assert [x.stride() for x in found] == [x.stride() for x in expected]


def test_one_plan_serves_every_size_and_number(builds):
    def function(x, count, scale):
        return (x[:, 1:].reshape(-1, 1) * scale).expand(-1, count).sum(0) / x.shape[1] ** 0.5, x.shape[0] + count

    fast = compiled(function, dynamic=True)
    counts = []
    for rows, columns, count, scale in ((3, 4, 5, 0.5), (6, 9, 2, 0.5), (3, 4, 5, 0.25), (7, 3, 4, 3.0)):
        x = torch.randn(rows, columns)
        assert_close(fast(x, count, scale), function(x, count, scale))
        counts.append(builds())
    assert counts == [1, 0, 1, 0]  # a float is a constant until it changes


@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_sizes_from_data():
    def function(x):
        picked, shift = x[x > 0], x.argmax().item()
        picked = torch.cond((x[1] > 0).item(), torch.sin, torch.cos, (picked,))
        return picked * 2, torch.arange(picked.shape[0]) - (shift - 9) * x[0].item(), x.nonzero()

    fast = torch.compile(function, backend="chervil", fullgraph=True, options={"strict": True})
    for x in (torch.randn(9), torch.randn(9), -torch.ones(9)):
        assert_close(fast(x), function(x))


def test_autocast():
    model, x = layers(), torch.randn(4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(model)(x), model(x), rtol=0.05, atol=0.02)


CHANGES = {
    "in place": lambda layer: layer.weight[2].add_(1),
    "through data": lambda layer: layer.weight.data[5, 3].add_(1),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(8, 8)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(8, 8))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_weight_is_noticed(change, builds):
    model, x = layers(), torch.randn(4, 8)
    fast, counts = compiled(model), []
    for changes in (False, False, True, False, True, True):
        if changes:
            CHANGES[change](model[0])
        assert_close(fast(x), model(x))
        counts.append(builds())
    assert counts == [1, 0, 1, 0, 1, 0]  # in the end it is an input


def test_a_large_weight_that_is_merged_through_data_is_noticed():
    with torch.inference_mode():  # its tensors count no changes at all
        layer, x = nn.Linear(400, 400), torch.randn(1, 400)
        (fast := compiled(layer))(x)
        layer.weight.data += torch.randn(400, 1) @ torch.randn(1, 400) / 100
        assert_close(fast(x), layer(x))


def test_one_row_of_a_large_buffer_changes_in_inference_mode():
    with torch.inference_mode():
        norm, x = nn.BatchNorm1d(200_000, affine=False).eval(), torch.ones(1, 200_000)
        (fast := compiled(norm))(x)
        norm.running_mean[50_000] = 7
        assert_close(fast(x), norm(x))


def test_the_graphs_of_one_module_share_its_packed_weights(monkeypatch):
    from chervil.runtime.cache import blobs, building

    monkeypatch.setenv("CHERVIL_CACHE_LIMIT", "0")
    allocated, allocate = [], blobs.allocate_blobs
    for module in (blobs, building):
        monkeypatch.setattr(module, "allocate_blobs", lambda sizes: allocated.extend(sizes.values()) or allocate(sizes))
    fast = compiled(layer := nn.Linear(256, 256), dynamic=False)
    for x in (torch.randn(32, 256), torch.randn(48, 256)):
        assert_close(fast(x), layer(x), rtol=1e-4, atol=1e-4)
    assert [size for size in allocated if size >= layer.weight.nbytes] == [layer.weight.nbytes]


def test_modules_of_one_class_keep_their_own_weights_and_are_freed(builds):
    models, x = [layers(), layers()], torch.randn(4, 8)
    fast = [compiled(model) for model in models]
    for _ in range(2):
        assert_close([f(x) for f in fast], [model(x) for model in models])
    assert builds() == 2
    weight = weakref.ref(models[1][0].weight.untyped_storage())
    del models[1], fast[1]
    gc.collect()
    assert weight() is None


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 3))
        self.register_buffer("last", torch.zeros(3))

    def forward(self, x):
        self.total[0] += x
        y, self.last = self.total + self.last, x * 2
        return y


def test_buffers_that_change(builds):
    ours, theirs = Counter(), Counter()
    fast = compiled(ours)
    for x in torch.randn(5, 3):
        assert_close((fast(x), ours.state_dict()), (theirs(x), theirs.state_dict()))
    assert builds() == 2


def test_weights_that_dynamo_leaves_in_the_graph():
    from torch._inductor import config

    model, x = layers(), torch.randn(4, 8)
    with config.patch(freezing=True):
        fast = compiled(model)
        for _ in range(2):
            assert_close(fast(x), model(x))
            model[0].weight.mul_(2)


def _with_custom_operators(x, weight):
    y = (x @ weight).relu()
    row = y[0]
    increment(y)
    return twice(row.exp()) + torch.linalg.inv(x @ x.t()).sum() + twice(y)


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_is_lacking_runs_in_pytorch_with_one_warning(dynamic, builds):
    with pytest.warns(
        RuntimeWarning, match="PyTorch runs operator tests.increment, .*tests.twice, .*linalg_inv"
    ) as seen:
        expect_as_eager(_with_custom_operators, torch.randn(3, 5), torch.randn(5, 4), dynamic=dynamic, strict=False)
    assert len([x for x in seen if "Chervil" in str(x.message)]) == 1
    assert builds() >= 3


def test_strict_refuses_what_is_lacking():
    with pytest.raises(chervil.UnsupportedError, match=r"as strict asks.*tests\.twice"):
        compiled(lambda x: twice(x) + 1)(torch.ones(2))


def test_training_layers_and_random_numbers_follow_the_seed():
    ours = nn.Sequential(layers(), nn.Dropout()).train()
    theirs, x, results = copy.deepcopy(ours), torch.randn(4, 8), []
    with pytest.warns(RuntimeWarning, match=r"batch_norm.*dropout.*aten\.rand"):
        for function in (
            compiled(lambda x: ours(x) + torch.rand(3), strict=False),
            lambda x: theirs(x) + torch.rand(3),
        ):
            torch.manual_seed(1)
            results.append([function(x), function(x)])
    assert_close((results[0], ours.state_dict()), (results[1], theirs.state_dict()))


def test_inputs_that_overlap():
    def function(a, b):
        a += 1
        return (a + b).view(a.shape[0] * 1, 1)

    fast = compiled(function, dynamic=True, strict=False)
    for start, expected in ((4, 0), (1, 1)):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            found = fast(ours[:4], ours[start : start + 4])
        assert_close((found, ours), (function(theirs[:4], theirs[start : start + 4]), theirs))
        assert sum("shares memory" in str(x.message) for x in seen) == expected


@pytest.mark.parametrize("in_place", [False, True])
def test_gradients_come_from_pytorch(in_place):
    def function(x):
        return (x.mul_(model[0].bias), None)[1] if in_place else model(x)

    model, gradients = layers(), []
    with torch.enable_grad():
        with pytest.warns(RuntimeWarning, match="needs gradients"):
            for run in (compiled(function, strict=False), function):
                y = run(x := torch.ones(4, 8))
                gradients.append(torch.autograd.grad((x if in_place else y).sum(), model[0].bias))
        assert_close(*gradients)
        with pytest.raises(chervil.UnsupportedError, match=r"torch\.no_grad"):
            compiled(function)(torch.ones(4, 8))


def test_a_view_of_a_parameter_needs_no_gradients_under_no_grad():
    def function(x):
        return layer.weight[1:], layer.bias.float(), layer(x)

    layer, x = nn.Linear(3, 2), torch.ones(3)
    assert_close(compiled(function)(x), function(x))


def test_no_grad_inside_the_function_is_enough():
    model, x = layers(), torch.randn(4, 8)
    with torch.enable_grad():
        assert_close(compiled(torch.no_grad()(lambda x: model(x)))(x), model(x))
        assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [({"devcie": "cpu"}, chervil.InputError, "no option 'devcie'"), ({"device": "tpu"}, chervil.ChervilError, "tpu")],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        compiled(lambda x: x + 1, **options)(torch.ones(2))


def test_an_index_out_of_range_is_an_error():
    fast = compiled(nn.Embedding(5, 2))
    for index in (5, -1):
        with pytest.raises(chervil.InputError, match="out of range"):
            fast(torch.tensor([index]))
