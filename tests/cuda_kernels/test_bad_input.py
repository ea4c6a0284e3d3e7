"""What goes wrong gets one clear error, and touches nothing."""

import copy
import pickle
import sys
from functools import cache

import gpus
import numpy as np
import pytest
from cuda_kernels.cases import kernel_named
from kernel_harness import Compiled

import chervil
from chervil import InputError, ModelError, UnsupportedError
from chervil.ir import build
from chervil.ir.graph import Graph, Node
from chervil.lower.schedules.simt import thread

STRAY = """__global__ void stray(const float* x, float* y, int how, long long i) {
  __shared__ float tile[4];
  float own[3] = {};
  if (how == 0) y[0] = x[i];
  if (how == 1) y[i] = 1;
  if (how == 2) tile[i] = 1;
  if (how == 3) own[i] = 1;
  if (how == 4) atomicAdd(y + i, 1.0f);
  if (how == 5) y[0] = *(float*)((char*)x + i);
  if (how == 6) *(i ? y : nullptr) = 1;
  if (how == 7) assert(i > 0);
  while (how == 8) y[1] = 2;
  while (how == 9) __syncthreads();
  for (int n = 0; how == 10 && n < i; n++) own[n & 1]++;
  if (how == 10) y[threadIdx.x] = own[0] + own[1] + 0 * (tile[0] > 0);
  if (how == 11) y[0] = threadIdx.x < i ? __shfl_sync(15, 0, 3) : __shfl_sync(15, 0, 0);
}"""
FAULTS = [
    (0, 5, "kernel.cu:4: index 5 is out of range for 'x', which holds 5 float32"),
    (0, -1, "kernel.cu:4: index -1 is out of range for 'x'"),
    (1, 6, "kernel.cu:5: index 6 is out of range for 'y', which holds 6"),
    (1, 2**32, "kernel.cu:5: index 4294967296 is out"),
    (2, 4, "kernel.cu:6: index 4 is out of range for 'tile', which holds 4"),
    (3, 3, "kernel.cu:7: index 3 is out of range for 'own', which holds 3"),
    (4, -9, "kernel.cu:8: index -9 is out of range for 'y'"),
    (5, 2, "kernel.cu:9: a pointer into 'x' is not aligned to 4 bytes"),
    (6, 0, "kernel.cu:10: a null or unset pointer"),
    (7, 0, "kernel.cu:11: an assertion"),
    (8, 0, "kernel.cu:12: the loop has not ended after|more loop steps than"),
    (9, 0, "kernel.cu:13: the loop has not ended after|more loop steps than"),
    (11, 2, "kernel.cu:16: the threads of a warp meet in both branches"),
]


@cache
def stray():
    return chervil.cuda_kernel(STRAY, "stray")


def check_faults(device, monkeypatch):
    monkeypatch.setattr(thread, "MAX_STEPS", 1 << 18)
    x, y = (chervil.tensor(np.zeros(n, np.float32), device) for n in (5, 6))
    for how, i, message in FAULTS:
        with pytest.raises(InputError, match=f"^stray: .*({message})"):
            stray().launch(3, 4, x, y, how, i)
        assert not y.numpy().any()
    stray().launch(1, 4, x, y, 11, 4)
    for steps in (65_000, 65_533, 65_536, 70_000):
        try:
            stray().launch(1, 4, x, y, 10, steps)
            assert y.numpy().tolist() == [steps] * 4 + [0, 0]
        except InputError as error:
            assert gpus.driver_for(device).target.max_trip_count and steps > 65_000 and "more loop steps" in str(error)


def test_faults_on_the_cpu(monkeypatch):
    check_faults("cpu", monkeypatch)


def test_faults_on_a_gpu(gpu, monkeypatch):
    check_faults(gpu, monkeypatch)


def test_a_stray_access_never_happens():
    arrays = [np.zeros(5, np.float32), np.zeros(6, np.float32)]
    for how, i in ((0, 5), (1, -1)):
        node = Node(
            stray()._bound(1, 4, 0, [*arrays, how, i])[0], [build.parameter("", x.dtype, x.shape) for x in arrays]
        )
        with pytest.raises(InputError, match="out of range"):
            Compiled(Graph(node.inputs, node.outputs, effects=(node,))).run_fenced(arrays, side=int(i > 0), threads=1)


REFUSED = """#include <cuda_runtime.h>
#include <vector>
__global__ void child(int* y) { *y = 1; }
__global__ void ptx(int* y) { asm("mov.u32 %0, %%laneid;" : "=r"(*y)); }
__global__ void textures(float* y, cudaTextureObject_t t) { *y = tex2D<float>(t, 0.5f, 0.5f); }
__global__ void parent(int* y) { child<<<1, 1>>>(y); }
__device__ int factorial(int n) { return n ? n * factorial(n - 1) : 1; }
__global__ void recursive(int* y) { *y = factorial(*y); }
__global__ void jumps(int* y) { again: if (++*y < 3) goto again; }
__global__ void prints(int* y) { printf("%d", *y); }
__global__ void tables(int** y) { **y = 1; }
struct Guard { int* y; __device__ ~Guard() { *y = 1; } };
__global__ void destroys(int* y) { Guard guard{y}; }
typedef unknown_t real;
__global__ void guessed(int* y) { real x = 0.5; *y = 2 * x; }
__global__ void mistyped(int* y) { *y = z; }
template <int N> __global__ void general(int* y) { *y = N; }
__global__ void grid(int* y) { cooperative_groups::this_grid().sync(); }
int main() { std::vector<int> v; cudaMalloc(&v); }
"""


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("ptx", UnsupportedError, "bad.cu:4: inline PTX"),
        ("textures", UnsupportedError, "bad.cu:5: a texture"),
        ("parent", UnsupportedError, r"bad.cu:6: a launch from the device \(dynamic parallelism"),
        ("recursive", UnsupportedError, "bad.cu:7: recursion, in 'factorial'"),
        ("jumps", UnsupportedError, "bad.cu:9: .*goto"),
        ("prints", UnsupportedError, "bad.cu:10: printf"),
        ("tables", UnsupportedError, "bad.cu:11: a pointer that is kept in 'y'"),
        ("destroys", UnsupportedError, "bad.cu:13: a destructor"),
        ("guessed", ModelError, "bad.cu:14: unknown type name 'unknown_t'"),
        ("mistyped", ModelError, "bad.cu:16: use of undeclared identifier 'z'"),
        ("general", ModelError, "bad.cu:17: .*give a template's arguments"),
        ("grid", UnsupportedError, "bad.cu:18: a barrier between blocks"),
        ("factorial", ModelError, "no __global__ function 'factorial'; it has 'child', 'ptx'"),
        ("child; int x", InputError, "a kernel's name is like"),
    ],
)
def test_source_outside_the_subset_is_refused(tmp_path, name, error, message):
    (path := tmp_path / "bad.cu").write_text(REFUSED)
    with pytest.raises(error, match=message):
        chervil.cuda_kernel(path, name)


def test_the_prelude_has_no_error_of_its_own():
    """clang would drop the statement that has one. The message for an unknown name quotes the first."""
    with pytest.raises(ModelError, match=r"it has 'k'$"):
        chervil.cuda_kernel("__global__ void k() {}", "other")


def test_min_and_max_of_mixed_signedness_are_unsigned():
    source = "__global__ void k(size_t* y, long a, size_t b) { y[0] = min(a, b); y[1] = max(1ull * b, 1ll * a); }"
    chervil.cuda_kernel(source, "k").launch(1, 1, y := np.zeros(2, np.uint64), -1, 5)
    assert y.tolist() == [5, 2**64 - 1]


def test_files_as_people_save_them(tmp_path):
    (folder := tmp_path / "my headers").mkdir()
    (folder / "scale.h").write_text("#define SCALED(x) (FACTOR * (x))\n")
    text = (
        '// caf\xe9\r\n#include "scale.h"\r\n' + REFUSED.replace("*y = 1; }", "*y = SCALED(7); }", 1) + "// no newline"
    )
    for encoding in ("utf-8-sig", "latin-1", "utf-16"):
        (path := tmp_path / "k\xe9rnel.cu").write_bytes(text.encode(encoding))
        chervil.cuda_kernel(str(path), "child", include=[folder], defines={"FACTOR": 3}).launch(
            1, 1, y := np.zeros(1, np.int32)
        )
        assert y.tolist() == [21]
    with pytest.raises(ModelError, match=r"rnel.cu:2: 'scale.h' file not found; give its folder in `include`"):
        chervil.cuda_kernel(path, "child")
    with pytest.raises(ModelError, match=r"cannot read .*absent.cu"):
        chervil.cuda_kernel(tmp_path / "absent.cu", "child")
    with pytest.raises(ModelError, match=r"kernel.cu:1: give me N"):
        chervil.cuda_kernel("#error give me N\n" + STRAY, "stray")
    path.write_bytes(b"\x7fELF\0\0")
    with pytest.raises(ModelError, match="binary data"):
        chervil.cuda_kernel(path, "child")


def test_without_libclang_it_says_what_to_install(monkeypatch):
    for name in [x for x in sys.modules if x.startswith("chervil.formats.cuda.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(sys.modules["chervil.formats.cuda"], "clang", raising=False)
    monkeypatch.setitem(sys.modules, "clang", None)
    with pytest.raises(UnsupportedError, match=r"chervil\[cuda-kernels\]"):
        chervil.cuda_kernel(STRAY, "stray")


X = chervil.tensor(np.ones(8, np.float32))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 8, 8, 2.0, X), r"takes 4 arguments, not 3: saxpy\(int32 n, float32 a, float32\* x, float32\* y\)"),
        ((1, 8, 8.5, 2.0, X, X), "'n' takes a number of the type int32, not 8.5"),
        ((1, 8, 2**31, 2.0, X, X), "'n' takes a number of the type int32, not 2147483648"),
        ((1, 8, 8, X, X, X), "'a' takes a number of the type float32, not a Tensor"),
        ((1, 8, 8, 2.0, 1.0, X), "'x' takes a Tensor, a NumPy array or None, not float"),
        ((1, 8, 8, 2.0, np.ones(8), X), "'x' points to float32, but its tensor holds float64"),
        ((1, 8, 4, 2.0, X, X[4:]), "writes to 'y', but that is a slice"),
        ((1, 8, 8, 2.0, X, np.broadcast_to(np.float32(1), 8)), "'y', whose array is read-only"),
        ((1, 8, 8, 2.0, None, X), "index 0 is out of range for 'x', which holds 0"),
        (((1, 1, 1, 1), 8, 8, 2.0, X, X), "a grid is one to three integers"),
        ((8 / 4, 8, 8, 2.0, X, X), "a grid is one to three integers"),
        ((1, (64, 32), 8, 2.0, X, X), "a block has 1 to 1024 threads"),
    ],
)
def test_a_bad_launch(arguments, message):
    with pytest.raises(InputError, match=message):
        kernel_named("saxpy").launch(*arguments)


def test_a_launch_changes_only_what_it_writes_to():
    saxpy, y = pickle.loads(pickle.dumps(kernel_named("saxpy"))), chervil.tensor([[1.0, 2.0], [3.0, 4.0]])
    others = [y.T.T, copy.deepcopy(y), chervil.tensor(y)]
    saxpy.launch(1, 32, 4, 10, y.T, y)
    assert y.numpy().tolist() == [[11, 32], [23, 44]] and all(x.numpy().tolist() == [[1, 2], [3, 4]] for x in others)
    saxpy.launch(1, 32, np.int64(3), -2.0, y, y)  # one tensor for both
    saxpy.launch(0, 32, 4, 1.0, y, y)
    array = np.zeros(8, ">f4")
    saxpy.launch(2, 32, 4, 1.0, y, array[::2])
    assert array.tolist() == [-11, 0, -32, 0, -23, 0, 44, 0]
    assert saxpy._compiled.cache_info().currsize == 2  # other sizes and numbers need no other plan


TOOLKIT = """#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <cooperative_groups.h>
namespace cg = cooperative_groups;
struct Options { const __nv_bfloat16* bias; float2 scale; bool negate; };
__constant__ float weights[2];
__device__ unsigned long long calls;
__global__ void mixed(const half2* x, half* y, Options options, double* total) {
  auto tile = cg::tiled_partition<4>(cg::this_thread_block());
  half2 pair = __hmul2(x[threadIdx.x], __float22half2_rn(options.scale));
  float sum = cg::reduce(tile, __low2float(pair) * weights[0] + (float)pair.y * weights[1], cg::plus<float>());
  if (options.bias != nullptr) sum += __bfloat162float(options.bias[tile.meta_group_rank()]);
  if (tile.thread_rank() == 0) y[tile.meta_group_rank()] = options.negate ? -half(sum) : half(sum);
  if (total) atomicAdd(total, sum / 3.0), atomicAdd(&calls, 1);
}"""


def check_toolkit(device):
    import ml_dtypes

    kernel, x = chervil.cuda_kernel(TOOLKIT, "mixed"), np.arange(16, dtype=np.float16)
    for bias in (None, np.array([1, -2], ml_dtypes.bfloat16)):
        y, total, calls = np.zeros(2, np.float16), np.zeros(1), np.array([2**32 - 1], np.uint64)
        symbols = {"weights": np.array([1, 0.25], np.float32), "calls": calls}
        kernel.launch(1, 8, x, y, (bias, (0.5, 2), True), total, symbols=symbols, device=device)
        sums = x.reshape(2, 8).sum(1) / 2 + (0 if bias is None else bias.astype(np.float32))
        assert (y.tolist(), calls.tolist()) == ((-sums).tolist(), [2**32 + 7])
        assert total[0] == pytest.approx(float(sums.sum()) * 4 / 3, rel=1e-14)
    with pytest.raises(InputError, match=r"`symbols` must give the variables \['calls', 'weights'\]"):
        kernel.launch(1, 8, x, y, (None, (1, 1), True), None)


def test_narrow_floats_groups_structs_and_symbols():
    check_toolkit("cpu")


def test_what_a_gpu_lacks_goes_to_the_cpu_with_a_warning(gpu, recwarn):
    check_toolkit(gpu)
    warned = [x for x in recwarn if "'mixed' does not run wholly" in str(x.message) and "float64" in str(x.message)]
    assert bool(warned) != gpus.driver_for(gpu).target.has_float64
