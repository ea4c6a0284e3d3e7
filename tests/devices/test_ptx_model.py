"""The stand-in's models of PTX instructions, in hand-written kernels. A real card must give the same answers."""

import base64
import hashlib
import re
from itertools import product

import gpus
import numpy as np
import pytest
from ml_dtypes import bfloat16

from chervil.devices.gpu.discovery import open_driver
from chervil.devices.gpu.driver import Shader
from chervil.errors import DeviceError

pytestmark = pytest.mark.gpu
gpus.need_cuda_stand_in()

import cuda_host  # noqa: E402
from cuda_ptx import UnknownPtx, translate  # noqa: E402
from cuda_stand_in import StandIn, open_on  # noqa: E402

from chervil.devices.cuda import compiler  # noqa: E402

HELPERS = """
__device__ __forceinline__ unsigned address(const void* p) { return __cvta_generic_to_shared(p); }
__device__ __forceinline__ void copy(void* to, const void* from, int n = 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(address(to)), "l"(from), "r"(n) : "memory");
}
__device__ __forceinline__ void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
__device__ __forceinline__ void wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }
template <int n>
__device__ __forceinline__ void wait() { asm volatile("cp.async.wait_group %0;" :: "n"(n) : "memory"); }
__device__ __forceinline__ unsigned load(const void* p) {
    unsigned d;
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(d) : "r"(address(p)) : "memory");
    return d;
}
"""
STATIC = "__shared__ __align__(128) unsigned s[1024];\n"
DYNAMIC = "extern __shared__ __align__(128) unsigned char shared_memory[];\nunsigned* s = (unsigned*)shared_memory;\n"
POISON = 0xFFFFFFFF
WORDS = np.arange(1, 1025, dtype=np.uint32) * 0x01030507


def run(driver, body, x, words, threads=32, blocks=1, shared_bytes=0):
    """Runs a kernel that reads the words `x` and writes `words` of `y`. `t` is the thread, and `i` that of the grid."""
    name = "probe_" + hashlib.sha256(f"{body} {threads} {shared_bytes}".encode()).hexdigest()[:16]
    source = f"""{HELPERS}
        extern "C" __global__ void __launch_bounds__({threads}) {name}(const unsigned* x, unsigned* y, int blocks) {{
        const int t = threadIdx.x, i = blockIdx.x * {threads} + t;
        {body}
        }}"""
    capability = int(re.search(r"sm_(\d+)", driver.target.description)[1])
    if capability < 80 and re.search(r"copy\(|cp\.async|bf16|tf32|f16x2|m16n8k(16|32)", body):
        pytest.skip("this GPU lacks the instruction")
    code = base64.b64encode(compiler.compile_source(source, capability).image).decode()
    x = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
    with driver:
        program = driver.programs([Shader(name, code, threads, [False, True], 1, shared_bytes=shared_bytes)])[name]
        buffers = driver.allocate(x.nbytes), driver.allocate(4 * words)
        driver.write(buffers[0], x)
        driver.launch(program, buffers, [blocks])
        return driver.read([(buffers[1], 4 * words)])[0].view(np.uint32).copy()


@pytest.fixture
def model():
    return open_on(StandIn())


@pytest.fixture
def card():
    if not gpus.has_cuda_gpu():
        pytest.skip("there is no CUDA GPU")
    return open_driver("cuda")


@pytest.fixture(params=["model", "card"])
def either(request):
    return request.getfixturevalue(request.param)


# mma

# The row and column of element i in lane 4g + t, as the PTX ISA's "Matrix Fragments for mma..." give them.
C_16 = lambda g, t, i: (g + 8 * (i >= 2), t * 2 + (i & 1))  # noqa: E731
HALVES_16 = (
    lambda g, t, i: (g if 0 <= i < 2 or 4 <= i < 6 else g + 8, t * 2 + (i & 1) + 8 * (i >= 4)),
    lambda g, t, i: (t * 2 + (i & 1) + 8 * (i >= 2), g),
    C_16,
)
BYTES_8 = (lambda g, t, i: (g, t * 4 + i), lambda g, t, i: (t * 4 + i, g), lambda g, t, i: (g, t * 2 + i))
BYTES_16 = (
    lambda g, t, i: (g if 0 <= i < 4 or 8 <= i < 12 else g + 8, t * 4 + (i & 3) + 16 * (i >= 8)),
    lambda g, t, i: (t * 4 + (i & 3) + 16 * (i >= 4), g),
    C_16,
)
FLOAT_LAYOUTS = {
    "m16n8k8.f16.f16": (C_16, lambda g, t, i: (t * 2 + i, g), C_16),
    "m16n8k16.f16.f16": HALVES_16,
    "m16n8k16.bf16.bf16": HALVES_16,
    "m16n8k8.tf32.tf32": (
        lambda g, t, i: (g if i in (0, 2) else g + 8, t if i in (0, 1) else t + 4),
        lambda g, t, i: (t + 4 * i, g),
        C_16,
    ),
}
INTEGER_LAYOUTS = {
    f"{shape}.{a}.{b}": layouts
    for shape, layouts in (("m8n8k16", BYTES_8), ("m16n8k32", BYTES_16))
    for a, b in product(("s8", "u8"), repeat=2)
}
LAYOUTS = FLOAT_LAYOUTS | INTEGER_LAYOUTS
TYPES = {"f16": "f2", "bf16": bfloat16, "tf32": "f4", "f32": "f4", "s8": "i1", "u8": "u1", "s32": "i4"}
WARPS = 4  # in two blocks


class Mma:
    """An instruction for each of WARPS warps. Matrices and fragments come as lists of A, B and C."""

    def __init__(self, name):
        shape, a, b = name.split(".")
        (m, n, k), c = map(int, re.findall(r"\d+", shape)), "f32" if name in FLOAT_LAYOUTS else "s32"
        self.opcode = f"mma.sync.aligned.{shape}.row.col.{c}.{a}.{b}.{c}"
        self.shapes, self.dtypes = [(WARPS, m, k), (WARPS, k, n), (WARPS, m, n)], [TYPES[x] for x in (a, b, c)]
        self.places = [
            (..., *np.moveaxis([[layout(*divmod(x, 4), i) for i in range(r * c // 32)] for x in range(32)], -1, 0))
            for layout, (_, r, c) in zip(LAYOUTS[name], self.shapes)
        ]

    def cast(self, matrices):
        return [np.broadcast_to(x, shape).astype(dtype) for x, shape, dtype in zip(matrices, self.shapes, self.dtypes)]

    def small_integers(self):
        """Their sums are exact in any order."""
        return self.cast(np.random.default_rng(1).integers(-11, 12, shape) for shape in self.shapes)

    def normals(self):
        return self.cast(np.random.default_rng(n).normal(size=shape) for n, shape in enumerate(self.shapes))

    def fragments(self, matrices):
        return [np.ascontiguousarray(x[places]) for x, places in zip(self.cast(matrices), self.places)]

    def on_fragments(self, driver, fragments):
        words = [x.view(np.uint32) for x in fragments]
        (a, b, c), kind = (x.shape[-1] for x in words), "f" if ".f32" in self.opcode else "r"
        numbers = iter(range(a + b + 2 * c))
        operands = ", ".join("{" + ", ".join(f"%{next(numbers)}" for _ in range(n)) + "}" for n in (c, a, b, c))
        outputs = ", ".join(f'"={kind}"(d[{n}])' for n in range(c))
        inputs = [f'"r"(x[{n}])' for n in range(a + b)] + [f'"{kind}"(c[{n}])' for n in range(c)]
        body = f"""using Sum = {"float" if kind == "f" else "int"};
            x += i * {a + b + c};
            Sum *c = (Sum*)x + {a + b}, *d = (Sum*)y + i * {c};
            asm("{self.opcode} {operands};" : {outputs} : {", ".join(inputs)});"""
        found = run(driver, body, np.concatenate(words, -1), words[2].size, threads=64, blocks=2)
        return found.view(self.dtypes[2]).reshape(words[2].shape)

    def __call__(self, driver, *matrices):
        d = np.empty(self.shapes[2], self.dtypes[2])
        d[self.places[2]] = self.on_fragments(driver, self.fragments(matrices))
        return d


def exact(a, b, c):
    if a.dtype == np.float32:
        a, b = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b))
    with np.errstate(invalid="ignore"):
        return (a.astype(float)[..., None] * b.astype(float)[:, None]).sum(2) + c


@pytest.mark.parametrize("name", FLOAT_LAYOUTS)
def test_a_float_mma_has_the_specified_fragments(either, name):
    matrices = Mma(name).small_integers()
    np.testing.assert_array_equal(Mma(name)(either, *matrices), exact(*matrices))


@pytest.mark.parametrize("name", INTEGER_LAYOUTS)
def test_an_integer_mma_has_the_specified_fragments_and_wraps(either, name):
    mma, random = Mma(name), np.random.default_rng(0)
    a, b, c = mma.cast(random.integers(0, 2**32, shape) for shape in mma.shapes)
    c[0] = 2**31 - 1
    wanted = exact(a, b, c).astype(np.int64)
    assert wanted.max() >= 2**31
    np.testing.assert_array_equal(mma(either, a, b, c), wanted.astype(np.int32))


@pytest.mark.parametrize("name", FLOAT_LAYOUTS)
def test_a_float_mma_passes_on_infinities_and_nan(either, name):
    a, b, c = Mma(name).small_integers()
    a[0, 3, 1], a[1, 9, 2], a[1, 9, 5], b[2, 4, 6], c[3, 8, 1] = np.nan, np.inf, -np.inf, np.inf, -np.inf
    np.testing.assert_array_equal(Mma(name)(either, a, b, c), exact(a, b, c))


def test_tf32_ignores_the_low_13_bits(either):
    mma = Mma("m16n8k8.tf32.tf32")
    a, b, c = mma.small_integers()
    noisy = [(x.view(np.uint32) | np.uint32(0x1FFF) * (x != 0)).view(np.float32) for x in (a, b)]
    np.testing.assert_array_equal(mma(either, *noisy, c), a @ b + c)


@pytest.mark.parametrize("name", FLOAT_LAYOUTS)
def test_the_model_rounds_a_sum_once_and_toward_zero(model, name):
    matrices = Mma(name).normals()
    found, wanted = Mma(name)(model, *matrices), exact(*matrices)
    assert (abs(found) <= abs(wanted)).all() and (abs(wanted) < np.nextafter(abs(found), np.inf)).all()
    assert (found != wanted.astype(np.float32)).any()


def test_a_sum_that_overflows_is_infinite(either):
    assert (Mma("m16n8k16.bf16.bf16")(either, 1e30, -1e30, 0) == -np.inf).all()


@pytest.mark.parametrize("name", FLOAT_LAYOUTS)
def test_a_cards_sums_are_close_to_the_models(card, model, name):
    """The specification leaves the order and rounding open: each of K + 1 terms may lose a float32's last bit."""
    matrices = Mma(name).normals()
    bound = (matrices[0].shape[-1] + 1) * 2.0**-23 * exact(*map(abs, matrices))
    assert (abs(Mma(name)(card, *matrices) - Mma(name)(model, *matrices)) <= bound).all()


def tinygrad_mma(fragments, k, is_half):
    """Runs one warp's fragments through tinygrad's emulator, which has its own layouts."""
    from tinygrad import dtypes
    from tinygrad.device import TinyELF
    from tinygrad.helpers import Target
    from tinygrad.runtime.ops_python import PythonProgram, PythonRenderer
    from tinygrad.uop.ops import UOp

    arrays = [x.astype(np.float32).reshape(-1) for x in (*fragments, fragments[2])]
    buffers = [UOp.param(n, dtypes.float, x.shape) for n, x in enumerate(arrays)]
    lane = UOp.special(32, "lidx0", dtypes.int)

    def places(n):
        count = arrays[n].size // 32
        return [buffers[n].index(lane * UOp.const(count, dtypes.int) + UOp.const(i, dtypes.int)) for i in range(count)]

    kinds = [dtypes.half if is_half else dtypes.float] * 2 + [dtypes.float]
    operands = [UOp.stack(*(x.load().cast(kind) for x in places(n))) for n, kind in enumerate(kinds)]
    sums = UOp.wmma(*operands, (8, 16, k), "CUDA", 32)
    stores = [place.store(sums.index(n)) for n, place in enumerate(places(3))]
    renderer = PythonRenderer(Target(arch="sm_89"))
    code = renderer.compiler.compile(renderer.render(list(UOp.sink(*buffers, *stores).toposort())))
    program = PythonProgram(None, TinyELF(code, "mma", renderer.target, ()))
    program(*(memoryview(x).cast("B") for x in arrays), local_size=(32, 1, 1))
    return arrays[3].reshape(32, -1)


@pytest.mark.parametrize("name", [*FLOAT_LAYOUTS, "m16n8k32.s8.s8"])
def test_tinygrads_emulator_agrees(model, name):
    mma = Mma(name)
    fragments = [x.reshape(WARPS, 32, -1) for x in mma.small_integers()]  # no layout of this file takes part
    wanted = tinygrad_mma([x[0] for x in fragments], mma.shapes[0][-1], ".f16" in name)
    np.testing.assert_array_equal(mma.on_fragments(model, fragments)[0], wanted)


# ldmatrix


def ldmatrix(driver, count, trans, row):
    """Each lane's registers, where `row` is the C expression of the lane's 16 bytes of WORDS."""
    registers, outputs = (", ".join(x.format(n) for n in range(count)) for x in ("%{}", '"=r"(d[{}])'))
    opcode = f"ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16"
    body = f"""{STATIC} for (int n = t; n < 1024; n += 32) s[n] = x[n];
        __syncthreads();
        unsigned* d = y + t * {count};
        asm volatile("{opcode} {{{registers}}}, [%{count}];" : {outputs} : "r"(address(s + 4 * ({row}))) : "memory");"""
    return run(driver, body, WORDS, 32 * count).view(np.uint16).reshape(32, count, 2)


@pytest.mark.parametrize("trans", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix_gives_four_lanes_each_row_or_column(either, count, trans):
    matrices = WORDS.view(np.uint16).reshape(-1, 8)[np.arange(8 * count) * 37 % 256].reshape(count, 8, 8)
    wanted = (matrices.swapaxes(1, 2) if trans else matrices).reshape(count, 32, 2).swapaxes(0, 1)
    np.testing.assert_array_equal(ldmatrix(either, count, trans, "t * 37 % 256"), wanted)


# cp.async


@pytest.mark.parametrize(("cache", "size"), [("cg", 16), ("ca", 16), ("ca", 8), ("ca", 4)])
def test_a_copy_is_filled_up_with_zeros(either, cache, size):
    operands = f'"r"(address(s + t * {size // 4})), "l"(x + t * {size // 4}), "r"(t % {size + 1})'
    body = f"""{STATIC} asm volatile("cp.async.{cache}.shared.global [%0], [%1], {size}, %2;" :: {operands} : "memory");
        wait_all();
        for (int n = 0; n < {size // 4}; n++) y[t * {size // 4} + n] = s[t * {size // 4} + n];"""
    wanted = WORDS.view(np.uint8)[: 32 * size].reshape(32, size) * (np.arange(size) < np.c_[:32] % (size + 1))
    np.testing.assert_array_equal(run(either, body, WORDS, 8 * size).view(np.uint8), wanted.reshape(-1))


def test_a_copy_of_no_bytes_reads_nothing(model):
    assert run(model, f"{STATIC} copy(s, x + 1024, 0); wait_all(); y[0] = s[0];", WORDS, 1, threads=1) == 0


def test_a_copy_lands_only_at_the_wait_that_covers_it(model):
    body = f"""{STATIC} auto look = [&] {{ for (int n = 0; n < 3; n++) *y++ = s[4 * n]; }};
        s[0] = s[4] = s[8] = 0;
        copy(s, x); commit();
        copy(s + 4, x + 4); commit();
        commit();
        copy(s + 8, x + 8);
        __syncthreads(); wait<3>(); look();
        wait<2>(); look();
        wait<0>(); look();
        wait_all(); look();"""
    wanted = np.where(np.tri(4, 3, -1), WORDS[:12:4], POISON)
    np.testing.assert_array_equal(run(model, body, WORDS, 12, threads=1).reshape(4, 3), wanted)


def pipeline(driver, before_read="wait<1>(); __syncthreads();", after_read="__syncthreads();"):
    """Two stages, of which each thread reads what the other warp copied. Says whether each block was right."""
    body = f"""{STATIC} copy(s + 4 * t, x + 4 * t); commit();
        for (int step = 0; step < 4; step++) {{
            if (step < 3) copy(s + (step + 1) % 2 * 256 + 4 * t, x + (step + 1) * 256 + 4 * t);
            commit(); {before_read}
            y[(blockIdx.x * 4 + step) * 64 + t] = s[step % 2 * 256 + 4 * (t ^ 32)];
            {after_read}
        }}
        wait_all();"""
    found = run(driver, body, WORDS, 512, threads=64, blocks=2).reshape(2, 4, 64)
    return (found == WORDS[::4].reshape(4, 64)[:, np.arange(64) ^ 32]).all((1, 2)).tolist()


def test_a_sound_pipeline_is_right(either):
    assert pipeline(either) == [True, True]


@pytest.mark.parametrize(
    "mistake",
    [{"before_read": "wait<1>();"}, {"before_read": "__syncthreads(); wait<1>();"}, {"after_read": ""}],
    ids=["no barrier after the wait", "a barrier before the wait", "no barrier before the next copy"],
)
def test_a_pipeline_that_lacks_a_barrier_is_wrong(model, mistake):
    assert pipeline(model, **mistake) == [False, False]


# Warps and shared memory


@pytest.mark.parametrize("kind", ["float", "int", "unsigned"])
def test_a_shuffle_exchanges_within_a_warp(either, kind):
    body = f"for (int d = 0; d < 32; d++) (({kind}*)y)[i * 32 + d] = __shfl_xor_sync(~0u, (({kind}*)x)[i], d);"
    found = run(either, body, WORDS, 128 * 32, threads=64, blocks=2)
    np.testing.assert_array_equal(found.reshape(128, 32), WORDS[np.c_[:128] ^ np.arange(32)])


@pytest.mark.parametrize("writer", [0, 1])
def test_a_warp_runs_ahead_of_the_others_in_one_block_or_the_next(model, writer):
    body = f"""{STATIC} if (t / 32 == {writer}) s[t % 32] = 7;
        for (int n = 0; n < 3; n++) __shfl_xor_sync(~0u, t, 1);
        if (t / 32 != {writer}) y[blockIdx.x] = s[0];"""
    assert run(model, body, WORDS, 2, threads=64, blocks=2).tolist() == [[7, POISON], [POISON, 7]][writer]


@pytest.mark.parametrize("declaration", [STATIC, DYNAMIC], ids=["static", "dynamic"])
def test_each_block_starts_with_poisoned_shared_memory(model, declaration):
    found = run(model, f"{declaration} y[i] = s[t]; s[t] = 0;", WORDS, 96, blocks=3, shared_bytes=50_000)
    assert (found == POISON).all()


def test_dynamic_shared_memory_is_whole_and_apart_from_static(either):
    body = f"""{DYNAMIC} __shared__ __align__(16) unsigned other[32];
        for (int n = t; n < 12500; n += 32) s[n] = n;
        other[t] = x[t];
        __syncthreads();
        y[t] = load(s + 12468 + t % 8 * 4);
        y[32 + t] = load(other + t % 8 * 4);"""
    found = run(either, body, WORDS, 64, shared_bytes=50_000)
    np.testing.assert_array_equal(found, [*range(12468, 12500), *WORDS[:32]])


WARP_FAULT = "only some threads of a warp came"
FAULTS = {
    "a lane skips": ("if (t) y[t] = load(s);", WARP_FAULT),
    "a lane is at a barrier": ("if (t == 5) __syncthreads(); else y[t] = __shfl_xor_sync(~0u, t, 1);", WARP_FAULT),
    "two calls of a helper": ("if (t % 2) y[t] = load(s); else y[t] = load(s + 4);", WARP_FAULT),
    "a partial mask": ("y[t] = __shfl_xor_sync(0xffffu, t, 1);", "a mask names only some"),
    "a warp skips a barrier": ("if (t < 32) __syncthreads();", "only some threads came to a barrier"),
    "a misaligned row": ("y[t] = load(s + 2 * (t == 3));", "misaligned"),
    "a row past the end": ("y[t] = load(s + 1024 * (t == 3));", "outside shared memory"),
    "an unused row past the end": ("y[t] = load(s + 1024 * (t == 31));", "outside shared memory"),
    "a row in global memory": ("y[t] = load(x);", "outside shared memory"),
    "a misaligned destination": ("copy(s + 4 * t + 2, x); wait_all();", "misaligned"),
    "a misaligned source": ("copy(s + 4 * t, x + 2, 0); wait_all();", "misaligned"),
    "a destination past the end": ("copy(s + 1024, x); wait_all();", "outside shared memory"),
    "a source past the end": ("copy(s + 4 * t, x + 1024, 1); wait_all();", "out of bounds"),
    "too large a source": ("copy(s + 4 * t, x, 17 * blocks); wait_all();", "src-size"),
    "no wait": ("copy(s + 4 * t, x); commit(); wait<1>();", "exited before"),
    "no commit": ("copy(s + 4 * t, x); wait<0>();", "exited before"),
    "two copies": ("copy(s + 4 * t, x); commit(); copy(s + 4 * t, x); wait_all();", "one destination"),
}


@pytest.mark.parametrize(("body", "message"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_kernel_is_stopped_and_the_next_one_runs(model, body, message):
    with pytest.raises(DeviceError, match=message):
        run(model, STATIC + body, WORDS, 64, threads=64)
    assert pipeline(open_on(StandIn())) == [True, True]


def test_a_warp_level_instruction_needs_a_whole_warp(model):
    with pytest.raises(DeviceError, match=WARP_FAULT):
        run(model, "y[t] = __shfl_xor_sync(~0u, t, 1);", WORDS, 48, threads=48)


@pytest.mark.parametrize(
    ("body", "nbytes", "message"),
    [
        ("y[0] = s[12800];", 51_200, "out of bounds"),
        ("s[12500] = 0;", 50_000, "out of bounds"),
        ("y[t] = load(s + 12500);", 50_000, "outside shared memory"),
        ("y[0] = s[0];", 0, "out of bounds"),
    ],
)
def test_dynamic_shared_memory_ends_at_its_size(model, body, nbytes, message):
    with pytest.raises(DeviceError, match=message):
        run(model, DYNAMIC + body, WORDS, 32, shared_bytes=nbytes)


# Instructions of one thread


def scalar(driver, opcode, constraints, *inputs):
    """`constraints` are those of the result and of each input."""
    kinds = {"f": "float", "r": "unsigned", "h": "unsigned short"}
    bound = ", ".join(f'"{x}"(*({kinds[x]}*)(x + i * {len(inputs)} + {n}))' for n, x in enumerate(constraints[1:]))
    operands, result = ", ".join(f"%{n}" for n in range(len(constraints))), constraints[0]
    body = f'y[i] = 0; asm("{opcode} {operands};" : "={result}"(*({kinds[result]}*)(y + i)) : {bound});'
    words = np.stack([x.view(np.uint32) for x in inputs], -1)
    return run(driver, body, words, len(words), blocks=len(words) // 32)


# Every exponent, with the ties of each narrower type, their neighbours, and both parities.
ENDINGS = [tie * odd + step for tie in (0x1000, 0x8000) for odd in (0, 1, 3) for step in (-1, 0, 1)]
FLOATS = (np.c_[0 : 2**32 : 2**22] + ENDINGS).astype(np.uint32).reshape(-1).view(np.float32)


def assert_same(found, wanted):
    """But for the payload and sign of NaN."""
    found, wanted = (np.where(np.isnan(x), np.float32("nan"), x.astype(np.float32)) for x in (found, wanted))
    np.testing.assert_array_equal(found.view(np.uint32), wanted.view(np.uint32))


@np.errstate(all="ignore")
def test_every_float16_is_widened(either):
    found = scalar(either, "cvt.f32.f16", "fh", np.arange(2**16, dtype=np.uint32))
    assert_same(found.view(np.float32), np.arange(2**16, dtype=np.uint16).view(np.float16))


@pytest.mark.parametrize("half", ["f16", "bf16"])
@np.errstate(all="ignore")
def test_narrowing_rounds_to_even_and_a_pair_has_its_first_operand_above(either, half):
    single = scalar(either, f"cvt.rn.{half}.f32", "hf", FLOATS).view(TYPES[half])
    assert_same(single[::2], FLOATS.astype(TYPES[half]))
    pair = scalar(either, f"cvt.rn.{half}x2.f32", "rff", FLOATS, FLOATS[::-1]).view(TYPES[half])
    assert_same(pair[1::2], FLOATS.astype(TYPES[half]))
    assert_same(pair[::2], FLOATS[::-1].astype(TYPES[half]))


@np.errstate(all="ignore")
def test_tf32_rounds_ties_away_from_zero(either):
    x = np.where(np.isnan(FLOATS), np.float32("nan"), FLOATS)  # a payload in the low bits may be lost
    unit = 2.0 ** (np.maximum(np.frexp(x)[1], -125) - 11)
    wanted = np.copysign(np.floor(abs(x) / unit + 0.5) * unit, x).astype(np.float32)
    assert_same((scalar(either, "cvt.rna.tf32.f32", "rf", x) & 0xFFFFE000).view(np.float32), wanted)


def test_ex2_is_within_2_ulp_and_flushes_subnormals(either):
    special = {-np.inf: 0, -126.5: 0, -0.0: 1, 129: np.inf, np.inf: np.inf, np.nan: np.nan}
    x = np.float32([*special, *np.linspace(-125, 127, 1024 - len(special))])
    found = scalar(either, "ex2.approx.ftz.f32", "ff", x).view(np.float32)
    np.testing.assert_array_equal(found[: len(special)], list(special.values()))
    np.testing.assert_array_max_ulp(found[len(special) :], np.exp2(x[len(special) :], dtype=float).astype("f4"), 2)


@pytest.mark.parametrize(("a", "b"), list(product("su", repeat=2)))
def test_dp4a_extends_each_operand_by_its_type(either, a, b):
    x, y, c = np.random.default_rng(0).integers(0, 2**32, (3, 64), np.uint32)
    products = x.view(TYPES[f"{a}8"]).astype(int) * y.view(TYPES[f"{b}8"])
    wanted = (products.reshape(-1, 4).sum(1) + c).astype(np.uint32)
    np.testing.assert_array_equal(scalar(either, f"dp4a.{a}32.{b}32", "rrrr", x, y, c), wanted)


# The translation, counters and planted faults


def test_operands_are_bound_by_their_numbers(either):
    body = """unsigned d = x[t];
        asm("dp4a.u32.u32 %0, %2, 0x0100, %0;" : "+r"(d) : "r"(x[0]), "r"((x[t] + (0)))); y[t] = (d);"""
    np.testing.assert_array_equal(run(either, body, WORDS, 32), WORDS[:32] + (WORDS[:32] >> 8 & 255))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ('asm("lg2.approx.f32 %0, %1;" : "=f"(y) : "f"(x));', "no model"),
        ('asm("cp.async.commit_group; cp.async.wait_all;");', "one instruction"),
        ('asm("cvt.f32.f16 %0, %1;"\n: "=f"(y) : "h"(x));', "one line"),
        ('asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "r"(x));', "operands must be r,h"),
        ('asm("cvt.rn.f16x2.f32 %0, %1;" : "=r"(y) : "f"(x));', "operands must be r,r,r"),
        ('asm("cvt.rna.tf32.f32 %1, %0;" : "=r"(y) : "f"(x));', "%1 is written but is not an output"),
        ('asm("cvt.rna.tf32.f32 %0, %0;" : "=r"(y) : "f"(x));', "%0 is read but is not an input"),
        ('asm("cvt.rna.tf32.f32 %0, %2;" : "=r"(y), "=r"(z) : "f"(x));', "each output must be written once"),
        ('asm("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(y) : "r"(x));', "not volatile"),
    ],
)
def test_a_doubtful_statement_is_refused(statement, message):
    with pytest.raises(UnknownPtx, match=message):
        translate(statement)


def test_a_warp_level_instruction_counts_once(model):
    mma, before = Mma("m16n8k16.f16.f16"), cuda_host.counters()
    mma(model, 0, 0, 0)
    assert cuda_host.counters() - before == {"mma": WARPS, mma.opcode: WARPS}


# A lane's 16 bytes, and the extra passes for each eight lanes.
ROWS = {"t": 0, "t * 2": 1, "t * 8": 7, "t * 8 ^ t % 8": 0, "t / 4 * 8": 1}


@pytest.mark.parametrize(("row", "extra"), ROWS.items())
def test_bank_conflicts_are_counted(model, row, extra):
    before = cuda_host.counters()
    ldmatrix(model, 4, "", row)
    run(model, f"{STATIC} if (t < 24) copy(s + 4 * ({row}), x); wait_all();", WORDS, 1)
    counts = cuda_host.counters() - before
    assert (counts["ldmatrix bank conflicts"], counts["cp.async bank conflicts"]) == (4 * extra, 3 * extra)


def test_a_planted_fault_changes_only_its_instruction_and_only_meanwhile(model):
    mma, other = Mma("m16n8k16.f16.f16"), Mma("m16n8k16.bf16.bf16")
    a, b, c = mma.small_integers()
    swapped = b.copy()
    swapped[:, :2, 0] = b[:, 1::-1, 0]
    assert (exact(a, swapped, c) != exact(a, b, c)).any()
    with cuda_host.faulty("m16n8k16.row.col.f32.f16"):
        np.testing.assert_array_equal(mma(model, a, b, c), exact(a, swapped, c))
        np.testing.assert_array_equal(other(model, a, b, c), exact(a, b, c))
    np.testing.assert_array_equal(mma(model, a, b, c), exact(a, b, c))


@pytest.mark.parametrize(
    ("text", "kernel"),
    [
        ("ldmatrix", lambda driver: ldmatrix(driver, 4, "", "t")),
        ("cp.async", pipeline),
        ("cvt.rna", lambda driver: scalar(driver, "cvt.rna.tf32.f32", "rf", WORDS)),
    ],
)
def test_a_fault_can_be_planted_in_other_instructions(model, text, kernel):
    right = kernel(model)
    with cuda_host.faulty(text):
        assert not np.array_equal(kernel(model), right)
