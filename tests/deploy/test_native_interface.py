"""The C interface as a user meets it, and what the object files hold and need."""

import platform
import re
import sys
from pathlib import Path

import lief
import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from kernel_harness import graph_of
from manual.code_blocks import Reader, blocks_of
from native_programs import Machine, exported

from chervil import InputError
from chervil.deploy.export_model import ExportModel
from chervil.deploy.native import export
from chervil.deploy.native.platforms import platform_for
from chervil.deploy.native.status import Status
from chervil.ir import build, ops
from chervil.ir.dims import Symbol

N = Symbol("n")
DOCS = Path(__file__).parents[2] / "docs/reference"
# Each step reads all of the state, so it is wrong if it writes where it reads.
RECURRENT = """(float[n, 2] state, float[n, 2] bias, int64 steps) => (float[n, 2] y, float[n, 2] same, float[k] all)
    <float[2, 2] w = {0, 1, 2, 0}, bool yes = {1}, float one = {1}> {
    [product] p = MatMul(state, w)
    y = Add(p, bias)
    same = Identity(state)
    last, all = Loop(steps, yes, one) <body = b (int64 i, bool c, float a) => (bool d, float sum, float each) {
        d = Identity(c)
        sum = Add(a, one)
        each = Identity(a)
    }>
}"""
CHECKING = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "net.h"
#define EXPECT(x) if (!(x)) return printf("line %d: %s\n", __LINE__, #x), 1
"""


def model_of(text, renamed=None):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> g {text}')
    for value in (*model.graph.input, *model.graph.output):
        value.name = (renamed or {}).get(value.name, value.name)
    for names in (names for node in model.graph.node for names in (node.input, node.output)):
        names[:] = [(renamed or {}).get(name, name) for name in names]
    return model


@pytest.fixture
def host(tool, tmp_path):
    return Machine("host", tool, tmp_path)


def passes(machine, files, source, *flags, **options):
    sanitizers = ["-fsanitize=address", "-no-pie"] if sys.platform == "linux" else []
    machine.build(source, files, "-Wall", "-Wextra", "-pedantic", "-Werror", *sanitizers, *flags, **options)
    status, log = machine.start()
    assert status == 0, log
    return log


def test_runs_and_their_errors(host):
    source = r"""
    static int asked;
    static int stop_later(void *limit) { return ++asked > *(int *)limit; }
    static void in_turn(void *calls, int count, void (*job)(void *), void *context) {
        for (int i = 0; i < count && i < *(int *)calls; i++) job(context);
    }
    #define FAILS(status, text) EXPECT(net_run(e, &x, &y) == status); EXPECT(!strcmp(net_error(e), text)); x = good
    int main(void) {
        float state[2] = {1, 10}, bias[2] = {0, 0.5f};
        int64_t steps = 300, forever = INT64_MAX;
        int limit = 1000, calls = 3;
        net_inputs good = {{state, {1, 2}}, {bias, {1, 2}}, {&steps}}, x = good;
        net_outputs y;
        net_engine *e;
        EXPECT(net_load("net.weights", &e) == CHERVIL_OK && net_run(e, &x, &y) == CHERVIL_OK);
        EXPECT(y.y.data[0] == 20 && y.y.data[1] == 1.5f && y.all.shape[0] == 300 && y.all.data[299] == 300);

        x.state.shape[1] = 3;
        FAILS(CHERVIL_ERROR_SHAPE, "input 'state' must be float32[n, 2], but its axis 1 is 3");
        x.state.shape[0] = INT64_MIN;
        FAILS(CHERVIL_ERROR_SHAPE, "input 'state' must be float32[n, 2], but its axis 0 is -9223372036854775808");
        x.bias.shape[0] = 5;
        FAILS(CHERVIL_ERROR_SHAPE,
              "input 'bias' must be float32[n, 2], but its axis 0 is 5 where axis 0 of input 'state' is 1");
        x.bias.data = NULL;
        FAILS(CHERVIL_ERROR_ARGUMENT, "the data of input 'bias' is null");
        EXPECT(net_set_stop(e, stop_later, &limit) == CHERVIL_OK);
        x.steps.data = &forever;
        FAILS(CHERVIL_ERROR_STOPPED, "the run was told to stop");
        EXPECT(asked == limit + 1 && net_set_stop(e, NULL, NULL) == CHERVIL_OK);
        EXPECT(net_run(e, NULL, &y) == CHERVIL_ERROR_ARGUMENT && net_run(NULL, &x, &y) == CHERVIL_ERROR_ARGUMENT);
        EXPECT(net_set_threads(NULL, 2, NULL, NULL) == CHERVIL_ERROR_ARGUMENT);
        EXPECT(net_set_threads(e, 0, in_turn, NULL) && net_set_threads(e, 257, in_turn, NULL));
        EXPECT(net_set_threads(e, 256, in_turn, &calls) == CHERVIL_OK);

        /* The first run's outputs have outlasted the failures, and each run's are the next one's inputs. */
        for (int turn = 0; turn < 4; turn++) {
            float first = y.y.data[0], second = y.y.data[1];
            x.state.data = y.y.data;
            EXPECT(net_run(e, &x, &y) == CHERVIL_OK && !*net_error(e));
            EXPECT(y.same.data[0] == first && y.y.data[0] == 2 * second && y.y.data[1] == first + 0.5f);
            EXPECT(x.state.data[0] == first && y.same.data != x.state.data);
        }
        EXPECT(y.y.data[0] == 83);
        calls = 0;
        EXPECT(net_run(e, &x, &y) == CHERVIL_ERROR_ARGUMENT);
        EXPECT(!strcmp(net_status_text((chervil_status)15), "unknown status"));
        net_unload(e);
        net_unload(NULL);
        return 0;
    }
    """
    passes(host, export(ExportModel(model_of(RECURRENT), name="net"), host.triple), CHECKING + source, "-std=c99")


def test_only_its_own_weights_load(host):
    files = export(ExportModel(model_of(RECURRENT), name="net"), host.triple)
    good = files["net.weights"]
    retrained = export(ExportModel(model_of(RECURRENT.replace("0, 1, 2, 0", "0, 1, 3, 0"))), host.triple)[
        "model.weights"
    ]
    assert len(retrained) == len(good)
    swapped = good[:64] + good[-64:] + good[64:-64]
    bad = [retrained, good[:-1], good + b"\0", b"", good[:-1] + b"\1", swapped]
    assert good not in bad
    source = f"""
    int main(void) {{
        net_engine *e;
        char name[] = "bad0", *block = (char *)malloc({len(good)} + 128), *aligned = block + (-(size_t)block & 63);
        for (; name[3] < '0' + {len(bad)}; name[3]++) EXPECT(net_load(name, &e) == CHERVIL_ERROR_WEIGHTS && !e);
        EXPECT(net_load("absent", &e) == CHERVIL_ERROR_FILE && net_load(".", &e) == CHERVIL_ERROR_FILE);
        EXPECT(net_load(NULL, &e) == CHERVIL_ERROR_ARGUMENT && net_load("net.weights", NULL) == CHERVIL_ERROR_ARGUMENT);
        for (char *bytes = aligned; bytes < aligned + 2; bytes++) {{
            float state[2] = {{1, 10}};
            int64_t steps = 0;
            net_inputs x = {{{{state, {{1, 2}}}}, {{state, {{1, 2}}}}, {{&steps}}}};
            net_outputs y;
            FILE *file = fopen("net.weights", "rb");
            EXPECT(fread(bytes, {len(good)}, 1, file) == 1 && !fclose(file));
            EXPECT(net_load_memory(bytes, {len(good)} - 1, &e) == CHERVIL_ERROR_WEIGHTS);
            EXPECT(net_load_memory(bytes, {len(good)}, &e) == CHERVIL_OK);
            EXPECT(net_run(e, &x, &y) == CHERVIL_OK && y.y.data[0] == 21 && y.all.shape[0] == 0);
            net_unload(e);
            bytes[70] ^= 1;
            EXPECT(net_load_memory(bytes, {len(good)}, &e) == CHERVIL_ERROR_WEIGHTS);
        }}
        free(block);
        return 0;
    }}
    """
    passes(host, files | {f"bad{n}": data for n, data in enumerate(bad)}, CHECKING + source, "-std=c99")


@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++11")])
def test_names_from_the_model_stay_text(host, language, standard):
    evil = '*/ #error "\\\n??/ %s%n \x01 \0 $x 模型 /*'
    text = "(float[n] a, bool[n] b, float16 c) => (float[n] y, float16 z) { y = Where(b, a, a) z = Neg(c) }"
    model = model_of(text, {"a": evil, "b": "class", "c": "Class", "y": "net_outputs", "z": "1"})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = evil
    files = export(ExportModel(model, name="net"), host.triple)
    numbers = " && ".join(f"CHERVIL_{status.name} == {status.value}" for status in Status)
    source = f"""
    int main(void) {{
        net_engine *e;
        net_inputs x;
        net_outputs y;
        memset(&x, 0, sizeof x);
        x.error_s_n_x.shape[0] = -1;
        EXPECT({numbers} && sizeof *x.class_input.data == 1 && sizeof *x.class_input_2.data == 2);
        EXPECT(sizeof *y.net_outputs_2.data == 4 && sizeof *y.output_1.data == 2);
        EXPECT(!net_load("net.weights", &e) && net_run(e, &x, &y) == CHERVIL_ERROR_SHAPE);
        fputs(net_error(e), stdout);
        net_unload(e);
        return 0;
    }}
    """
    message = passes(host, files, CHECKING + source, f"-std={standard}", language=language)
    assert message.startswith(f"input {evil!r} must be float32[*/") and message.endswith("its axis 0 is -1")


@pytest.mark.skipif(sys.platform == "win32", reason="the page's commands are for a POSIX shell")
def test_the_manual_is_followed_from_an_empty_folder(tmp_path, tool, lacking):
    tool("cc")
    try:
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "config.json")
    except Exception as error:
        lacking(f"the page's model cannot be downloaded: {error}")
    _, program, building, shown, _ = blocks = blocks_of("docs/reference/native.md")
    reader = Reader(tmp_path, None)
    reader.follow(blocks)
    if sys.platform == "linux":  # Apple's compiler has no OpenMP
        call = re.search(r"`(minilm_set_threads.*with_openmp.*?)`", (DOCS / "native.md").read_text("utf-8"))[1]
        source = re.sub(r"minilm_set_threads\(.*\)", call, program.code)
        commands = building.code.replace("cc ", "cc -fopenmp -include with_openmp.h -Wall -Werror ")
        reader.follow([("c", source), ("sh", commands), shown])


def test_a_size_that_the_plan_assumed(host):
    text = """(float[n] x) => (float[k] y) <int64[1] start = {1}, int64[1] end = {9223372036854775807}> {
        [cut] y = Slice(x, start, end)
    }"""
    subject = ExportModel(model_of(text))
    graph = subject.optimized()
    ((rest,), (status, message)), *_ = host.run(
        [(exported(graph, host.triple, "cut"), [[np.arange(size, dtype=np.float32)] for size in (3, 0)])]
    )
    assert rest.tolist() == [1, 2]
    assert status == Status.ERROR_UNSUPPORTED and "'cut'" in message and "needs an export" in message


@pytest.mark.parametrize(
    ("on", "isa", "emulator", "older", "newer"),
    [
        ("host", "avx2", "qemu-x86_64", ["Nehalem", "SandyBridge", "max,-xsave"], "max"),
        ("host", "sse2", "qemu-x86_64", [], "qemu64"),
        ("host", "avx512", "qemu-x86_64", ["Haswell"], None),
        ("aarch64", "neondot", "qemu-aarch64", ["cortex-a53"], "neoverse-n1"),
        ("aarch64", "neonbf16", "qemu-aarch64", ["neoverse-n1"], "max"),
        ("armv7", "neon", "qemu-arm", ["cortex-r5f"], "cortex-a8"),
    ],
)
def test_a_processor_without_the_set_is_refused(on, isa, emulator, older, newer, tmp_path, tool):
    if on == "host" and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("qemu-user runs the host's programs as other x86 processors only on Linux for x86-64")
    machine = Machine(on, tool, tmp_path)
    source = """int main(void) {
        static float data[99];
        net_engine *e;
        net_inputs x = {{data, {99}}};
        net_outputs y;
        chervil_status status = net_load("net.weights", &e);
        return status ? status : net_run(e, &x, &y) || y.output0.data[98] != 1;
    }"""
    graph = graph_of(lambda x: build.elementwise("exp", x), (N,))
    machine.build(CHECKING + source, exported(graph, machine.triple, "net", isa).files)
    for cpu in filter(None, (*older, newer)):
        status, log = machine.start(emulator=[tool(emulator), "-cpu", cpu])
        assert status == (Status.OK if cpu == newer else Status.ERROR_PROCESSOR), (cpu, log)


C_LIBRARY = {"malloc", "calloc", "free", "memcmp", "memcpy", "memmove", "memset", "fopen", "fread", "ferror", "fclose"}
C_LIBRARY |= {"clock"}
POSIX = r"sched_yield|usleep|getpid|pthread_\w+"
WINDOWS = r"_fltused|\w+Thread|\w+SRWLockExclusive|\w+ConditionVariable(SRW)?|WaitForSingleObject|CloseHandle"
C_MATH = {*ops.FLOAT_FUNCTIONS, "pow", "fmod", "rint"} - {"gelu", "gelu_tanh", "sigmoid"}
INTERFACE = {"load", "load_memory", "unload", "run", "error", "status_text", "set_threads", "set_stop"}


def calling_libraries(x):
    """What some processors have no instruction for."""
    whole, wide = build.cast(x, np.int64), build.cast(x, np.float64)
    results = [build.elementwise(name, x) for name in ("round", "floor", "tan")]
    results += [build.elementwise("rem", y, build.add(y, 1)) for y in (x, whole, build.cast(whole, np.uint64))]
    results += [build.elementwise(name, wide) for name in ("round", "exp")]
    results += [build.cast(build.cast(y, kind), np.float32) for y in (wide, whole) for kind in (np.float16, np.uint64)]
    return tuple(results)


def described(data):
    """The format and the machine, the visible symbols, and those that are needed."""
    if data.startswith(b"\x7fELF"):
        file = lief.ELF.parse(list(data))
        assert file.header.file_type == lief.ELF.Header.FILE_TYPE.REL and file.has_section(".note.GNU-stack")
        symbols = [(x.name, x.shndx == 0) for x in file.symtab_symbols if x.binding != lief.ELF.Symbol.BINDING.LOCAL]
        kind = f"ELF {file.header.machine_type.name}"
    elif data.startswith(b"\xcf\xfa\xed\xfe"):
        file = (files := lief.MachO.parse(list(data))).at(0)
        assert files.size == 1 and file.header.file_type == lief.MachO.Header.FILE_TYPE.OBJECT
        symbols = [(x.name.removeprefix("_"), x.raw_type == 1) for x in file.symbols if x.raw_type & 1]
        kind = f"Mach-O {file.header.cpu_type.name}"
        if file.has_build_version:
            kind += f" {file.build_version.platform.name} {file.build_version.minos[0]}"
    else:
        file = lief.COFF.parse(data)
        symbols = [(x.name, x.is_undefined) for x in file.symbols if x.storage_class.name == "EXTERNAL"]
        # Equal constants of several objects are merged under such names.
        symbols = [x for x in symbols if not re.match("__(real|[xyz]mm)@", x[0])]
        kind = f"COFF {file.header.machine.name}"
    return kind, {name for name, needed in symbols if not needed}, {name for name, needed in symbols if needed}


@pytest.mark.parametrize(
    ("triple", "isa", "kind", "more"),
    [
        ("x86_64-unknown-linux-musl", "sse2", "ELF X86_64", POSIX),
        ("aarch64-linux-android", "neondot", "ELF AARCH64", f"{POSIX}|getauxval"),
        ("armv7-linux-android24", None, "ELF ARM", f"{POSIX}|getauxval|__aeabi_(mem.*|u?ldivmod|.2u?lz|u?l2.)"),
        ("x86_64-linux-android", None, "ELF X86_64", POSIX),
        ("aarch64-apple-darwin", None, "Mach-O ARM64 MACOS 11", POSIX),
        ("x86_64-apple-macosx12.3", None, "Mach-O X86_64 MACOS 12", POSIX),
        ("arm64-apple-ios", "neonbf16", "Mach-O ARM64 IOS 12", f"{POSIX}|sysctlbyname"),
        ("aarch64-apple-ios-sim", None, "Mach-O ARM64 IOS_SIMULATOR 14", POSIX),
        ("x86_64-pc-windows-msvc", None, "COFF AMD64", WINDOWS),
        ("aarch64-pc-windows-msvc", None, "COFF ARM64", WINDOWS),
    ],
)
def test_format_and_symbols(triple, isa, kind, more):
    files = exported(graph_of(calling_libraries, (4,)), triple, "net", isa).files
    found, visible, needed = described(files["net.obj" if "msvc" in triple else "net.o"])
    assert found == kind
    assert visible == {f"net_{function}" for function in INTERFACE}
    assert {"malloc", "tanf"} <= needed
    assert [x for x in needed - C_LIBRARY - C_MATH - {f"{x}f" for x in C_MATH} if not re.fullmatch(more, x)] == []


@pytest.mark.parametrize("triple", ["", "wasm32", "riscv64-linux-gnu", "arm-linux-gnueabi", "armv7-apple-ios", "i686"])
def test_an_unknown_triple(triple):
    with pytest.raises(InputError, match="there is no target"):
        platform_for(triple)


def test_the_manuals_targets():
    table = (DOCS / "native.md").read_text("utf-8").partition("## Targets")[2]
    rows = [[re.findall("`(.*?)`", cell) for cell in row] for row in re.findall(r"(?m)^\| (`\w.*) \| (`.*) \|$", table)]
    assert len(rows) == 5
    for triples, sets in rows:
        for triple in triples:
            assert [platform_for(triple, isa).target.isa for isa in (None, *sets)] == [sets[0], *sets]
