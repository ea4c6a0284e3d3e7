"""Winograd's convolution keeps each output to its own window: zeros, signs, outliers, infinities and NaN."""

import numpy as np
import onnx
import pytest
from kernel_harness import Compiled, graph_of, noise
from native_programs import Machine, exported

import chervil
from chervil.api.engine import compiled_model
from chervil.devices.cpu import host, search
from chervil.formats.chv import Archive
from chervil.formats.files import OpenFile
from chervil.ir import build, ops
from chervil.ir.dims import Symbol
from chervil.lower import lower
from chervil.lower.schedules.cpu.choices import Choice, Chosen
from chervil.runtime.compile.precision import Precision, Ranges

N, H, W = Symbol("n"), Symbol("h"), Symbol("w")
CHANNELS = 19
WEIGHTS = noise((21, CHANNELS, 3, 3))
SAME = ((1, 1), (1, 1))


def conv(x, w, patch=0, pads=SAME):
    return build.apply(Chosen(ops.Conv(ops.Window((1, 1), (1, 1), pads), 1, True), Choice(patch=patch)), x, w)


def layer(w=WEIGHTS, patch=0, pads=SAME, shape=(N, H, W)):
    return graph_of(lambda x: conv(x, build.constant(w), patch, pads), (*shape, w.shape[1]))


def exact(x, w, pads=SAME):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), *pads, (0, 0))), (3, 3), (1, 2))
    return np.einsum("nhwcij,ocij->nhwo", windows.astype(float), w.astype(float))


def assert_local(got, x, w=WEIGHTS, pads=SAME):
    """The error is small beside each output's own terms, and so is 0 where they all are."""
    wanted, terms = exact(x, w, pads), exact(np.abs(x), np.abs(w), pads)
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(got[~finite], wanted[~finite])
    np.testing.assert_array_less(np.abs(got[finite] - wanted[finite]), np.nextafter(3e-5 * terms[finite], np.inf))


def hard_images(height, width):
    """A batch in which every kind of trouble visits every place of a patch, the corners and the edges."""
    rng, plain = np.random.default_rng(0), noise((height, width, CHANNELS))
    images = [plain, plain * 0, plain * 1e-25, plain * 3e36]  # the last overflows only in the transforms
    places = [(i % height, j % width) for i in range(-1, 5) for j in range(-1, 5)]
    for number, (i, j) in enumerate(places):
        for value in (np.nan, np.inf, -np.inf, 1e3, -1e6, 3e37):
            images.append(plain.copy())
            images[-1][i, j, rng.integers(CHANNELS) if number % 3 or abs(value) > 1e6 else slice(None)] = value
        for scale in (1, 1e-30):
            images.append(plain * scale)
            images[-1][i : i + 3, j : j + 3] = 0
            images.append(plain * 0)
            images[-1][i, j] = plain[i, j] * scale
    return np.stack(images)


@pytest.mark.parametrize("patch", [2, 4])
@pytest.mark.parametrize(("isa", "pads"), [("avx2", SAME), ("avx512", ((0, 0), (2, 0))), ("sse2", ((0, 2), (0, 1)))])
def test_an_output_depends_only_on_its_window(isa, pads, patch):
    compiled = Compiled(layer(patch=patch, pads=pads), isa)
    assert compiled.labels == [f"conv_winograd{patch}"]
    for height, width in ((9, 11), (3, 6)):
        x = hard_images(height, width)
        (got,) = compiled.run_fenced([x], 1, 1)
        assert_local(got, x, pads=pads)
        np.testing.assert_array_equal(compiled.run_fenced([x], 0, 3)[0], got)
        for row in (0, 4, 7, 11):
            np.testing.assert_array_equal(compiled.run([x[row : row + 1]], 2)[0][0], got[row])


@pytest.mark.parametrize("on", ["host", "aarch64"])
def test_an_export_is_guarded(on, tmp_path, tool):
    machine, x = Machine(on, tool, tmp_path), hard_images(7, 6)
    for ((got,),) in machine.run([(exported(layer(patch=n), machine.triple, f"m{n}"), [[x]]) for n in (2, 4)]):
        assert_local(got, x)


@pytest.mark.parametrize("patch", [2, 4])
def test_an_empty_window_gives_the_bias_in_every_chunk_of_outputs(patch):
    w, bias = noise((150, 16, 3, 3)), noise((150,))
    graph = graph_of(lambda x: build.add(conv(x, build.constant(w), patch), build.constant(bias)), (1, 13, 14, 16))
    x = noise((1, 13, 14, 16))
    x[:, 3:8, 5:] = 0
    compiled = Compiled(graph)
    compiled.check([x])
    assert compiled.labels == [f"conv_winograd{patch} add"]
    assert (compiled.run([x])[0][:, 4:7, 6:] == bias).all()


def test_a_channel_counts_by_its_weights():
    """Large values with small weights must not hide an outlier in another channel."""
    w, x = WEIGHTS.copy(), noise((1, 12, 12, CHANNELS))
    w[:, 0] *= 1e-9
    x[..., 0] *= 1e9
    x[0, 4, 6, 1] = 1e7
    assert_local(Compiled(layer(w)).run([x])[0], x, w)


def test_large_weights_do_not_overflow_in_the_transforms():
    w, x = WEIGHTS * 1e18, noise((1, 12, 12, CHANNELS)) * 4e18
    assert_local(Compiled(layer(w)).run([x])[0], x, w)


@pytest.mark.parametrize("patch", [2, 4])
def test_activations_take_the_fast_path(patch):
    """With the plain weights zeroed, a patch that went the direct way would show."""
    compiled = Compiled(layer(patch=patch))
    (plain,) = (x for x in compiled.lowered.plan.constants if x.shape[1:3] == (9, CHANNELS))
    plain.setflags(write=True)
    plain[...] = 0
    x = np.maximum(noise((2, 13, 18, CHANNELS)), 0) * np.linspace(1, 10, 18, dtype=np.float32)[:, None]
    assert_local(compiled.run([x])[0], x)
    assert not compiled.run([x * np.float32(1e30)])[0].any()


def test_layers_of_one_shape_share_a_kernel():
    graph = graph_of(lambda x: tuple(conv(x, build.constant(WEIGHTS * n)) for n in (1, 7)), (1, 8, 8, CHANNELS))
    assert len(lower(graph, host.host_target()).kernels) == 1


def with_filter(taps):
    return np.concatenate([WEIGHTS[1:], np.broadcast_to(taps, (1, CHANNELS, 3, 3))], dtype=np.float32)


def labels_of(graph, target=None):
    return [launch.label for launch in lower(graph, target or host.host_target()).plan.launches]


ONE = WEIGHTS[0]
CENTRE = np.arange(9).reshape(3, 3) == 4
STRUCTURED = {
    "positive": np.abs(WEIGHTS),
    "negative": -np.abs(WEIGHTS),
    "one positive filter": with_filter(np.abs(ONE)),
    "one sign for each channel": with_filter(np.abs(ONE) * np.sign(ONE[:, :1, :1])),
    "pointwise": with_filter(ONE * CENTRE),
    "nearly pointwise": with_filter(ONE * (CENTRE + 1e-6)),
    "masked centre": with_filter(ONE * ~CENTRE),
    "half the channels": with_filter(ONE * (np.arange(CHANNELS) < 10)[:, None, None]),
    "pruned": WEIGHTS * (np.abs(WEIGHTS) > 0.5),
    "binary": np.sign(WEIGHTS),
    "zero": WEIGHTS * 0,
    "huge": WEIGHTS * 5e37,
    "infinite": with_filter(np.where(CENTRE, np.inf, ONE)),
    "NaN": with_filter(np.where(CENTRE, np.nan, ONE)),
}


@pytest.mark.parametrize("kind", STRUCTURED)
def test_structured_weights_are_convolved_directly_whatever_tuning_chose(kind):
    assert labels_of(layer(STRUCTURED[kind], 4, shape=(1, 8, 8)))[-1] == "conv"


def test_unused_filters_and_channels_and_a_few_zeros_do_not_count_as_structure():
    w = with_filter(0) * (np.arange(CHANNELS) > 3)[:, None, None]
    w[1, 5, 0] = 0
    compiled, x = Compiled(layer(w)), hard_images(6, 6)[:40]
    assert compiled.labels == ["conv_winograd4"]
    finite = np.isfinite(x).all(axis=(1, 2, 3))
    (got,) = compiled.run([x])
    assert not got[finite, ..., -1].any()
    np.testing.assert_array_equal(np.isnan(got), np.isnan(exact(x, w)))


def test_a_sum_of_nonnegative_terms_is_not_negative_and_counts_are_exact():
    """Each kind of filter sits among ordinary ones, whose patches are safe."""
    w = np.concatenate([WEIGHTS, np.ones((1, *ONE.shape)), [np.abs(ONE) * (ONE > 1)]], dtype=np.float32)
    x = (noise((1, 16, 16, CHANNELS)) > 1).astype(np.float32)
    (got,) = Compiled(layer(w)).run([x])
    np.testing.assert_array_equal(got[..., -2], exact(x, w)[..., -2])
    np.testing.assert_allclose(got[..., -1], exact(x, w)[..., -1], rtol=1e-5)


def test_the_interpolation_points_keep_the_error_small():
    """With 0, +-1 and +-2 it is twice as large."""
    w, x = noise((16, 128, 3, 3)), noise((1, 16, 16, 128))
    wanted = exact(x, w)
    assert (Compiled(layer(w, 4)).run([x])[0] - wanted).std() < 1.2e-6 * wanted.std()


# The option

FEED = {"x": noise((1, CHANNELS, 20, 20))}


def model():
    proto = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 18]>
        g (float[1, {CHANNELS}, 20, 20] x) => (float[1, 21, 20, 20] y) {{ y = Conv<pads = [1, 1, 1, 1]>(x, w) }}""")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    return proto


def uses_winograd(engine):
    return any("winograd" in timing.launch.label for timing in compiled_model(engine).profile(FEED))


def test_the_option_is_in_the_cache_key_and_in_a_saved_file(tmp_path):
    for winograd in (True, False):
        engine = chervil.compile(model(), winograd=winograd, cache_dir=tmp_path)
        assert uses_winograd(engine) == winograd
        engine.save(path := tmp_path / f"{winograd}.chv")
        # A file with the default does not name it, like those from before the option.
        assert ("winograd" in Archive(OpenFile.open(path)).index["options"]) != winograd
        loaded = chervil.load(path, cache_dir=tmp_path / "empty")
        assert compiled_model(loaded).options.winograd == uses_winograd(loaded) == winograd


def test_tuning_obeys_the_option(tmp_path, monkeypatch):
    asked = []

    def ratio(timer, candidate, best):
        asked.append(candidate.patch)
        return 0.5 if candidate == Choice(patch=2) else 1.0

    monkeypatch.setattr(search._Timer, "ratio", ratio)
    assert uses_winograd(chervil.compile(model(), tune=True, cache_dir=tmp_path)) and 2 in asked
    asked.clear()
    assert not uses_winograd(chervil.compile(model(), tune=True, winograd=False, cache_dir=tmp_path))
    assert set(asked) == {0}


def test_the_option_reaches_what_a_gpu_leaves_to_the_cpu(gpu):
    target = compiled_model(chervil.compile(graph_of(build.exp, (1,)), gpu)).device.target
    for winograd in (True, False):
        cpu = target.with_numerics(Precision("exact", Ranges(), winograd=winograd).numerics).host
        assert ("conv_winograd4" in labels_of(layer(), cpu)) == winograd


def sequence_layer(w, dilation, pads, shape):
    op = ops.Conv(ops.Window((1,), (dilation,), (pads,)), 1, True)
    return lambda x: build.apply(op, x, build.constant(w)), (*shape, w.shape[1])


@pytest.mark.parametrize(
    ("isa", "taps", "dilation", "pads"),
    [
        ("avx512", 3, 1, (1, 1)),
        ("avx2", 4, 1, (3, 0)),
        ("avx2", 5, 2, (4, 4)),
        ("sse2", 7, 3, (0, 0)),
        (None, 11, 1, (5, 5)),
    ],
)
def test_one_dimension_keeps_each_output_to_its_window(isa, taps, dilation, pads):
    w, span = noise((50, CHANNELS, taps)), (taps - 1) * dilation + 1
    compiled = Compiled(graph_of(*sequence_layer(w, dilation, pads, (N, Symbol("length", 0, 4096)))), isa)
    assert compiled.labels == ["conv_winograd1d"]

    def exactly(x, w):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), pads, (0, 0))), span, 1)
        return np.einsum("nlct,oct->nlo", windows[..., ::dilation].astype(float), w.astype(float))

    for length in (span, span + 4 * dilation + 2):
        plain = noise((length, CHANNELS))
        troubles = [(place, value) for place in range(length) for value in (np.nan, np.inf, -1e6, 0)]
        x = np.stack([plain, plain * 0, plain * 3e35, *[plain] * len(troubles)])
        for sequence, (place, value) in zip(x[3:], troubles):
            sequence[place : place + (1 if value else span)] = value
        (got,), wanted, terms = compiled.run_fenced([x], length % 2, 2), exactly(x, w), exactly(abs(x), abs(w))
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(got[~finite], wanted[~finite])
        np.testing.assert_array_less(abs(got[finite] - wanted[finite]), np.nextafter(3e-5 * terms[finite], np.inf))


def test_sequence_layers_share_a_kernel():
    def layers(x):
        for taps, dilation in ((3, 1), (5, 2), (7, 5)):
            x = sequence_layer(noise((48, 48, taps)) / 16, dilation, (taps // 2 * dilation,) * 2, ())[0](x)
        return x

    compiled = Compiled(graph_of(layers, (2, 131, 48)))
    compiled.check([noise((2, 131, 48))])
    assert len(compiled.lowered.kernels) == 1
