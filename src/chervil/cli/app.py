"""The commands and their flags. Every name here is public."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Option

import chervil
from chervil.cli import batch, bench, compile, convert, devices, export, inspect, run, terminal, verify
from chervil.cli.flags import Device, Flags, Json, Model, Shapes, Tensors, Threads, model_command
from chervil.cli.placement import in_flags
from chervil.cli.profile.files import check_writable
from chervil.cli.terminal import Report
from chervil.errors import ChervilError
from chervil.version import __version__

FAILED, DISAGREED = 1, 3  # 2 is the parser's, for wrong usage
_DEFAULTS = Flags()

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class InspectView(StrEnum):
    GRAPH = "graph"
    OPTIMIZED = "optimized"
    IR = "ir"
    CODE = "code"
    ASSEMBLY = "assembly"


def _batch_option(*names: str, metavar: str, help: str, **more: Any) -> object:
    return Option(*names, metavar=metavar, help=help, rich_help_panel="Many rows", **more)


def _sampling_option(name: str, metavar: str, help: str, **more: Any) -> object:
    return Option(name, metavar=metavar, help=help, rich_help_panel="Sampling (default: the model's own)", **more)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"chervil {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, Option("--version", metavar=" ", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile models for a CPU or a GPU, and run them."""


@model_command(app, "run")
def _run(
    model: Model,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="A .npz file, a .npy for one output, or Parquet with --batch."),
    ] = None,
    tensors: Tensors = None,
    flags: Flags = _DEFAULTS,
    table: Annotated[
        Path | None, _batch_option("--batch", metavar="FILE", help="Run each row of a Parquet file, or of a folder's.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        _batch_option("--column", metavar="NAME=COLUMN", help="An input's or output's column. Repeatable."),
    ] = None,
    batch_size: Annotated[
        int | None, _batch_option("--batch-size", min=1, metavar="N", help="Rows that run together. Default: 32.")
    ] = None,
    address: Annotated[
        str | None, _batch_option("--ray", metavar="ADDRESS", help="Use this Ray cluster. --threads is each worker's.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a model once and summarise its outputs, or run it over a table."""
    if table is None:
        if columns or batch_size or address is not None:
            raise typer.BadParameter("--column, --batch-size and --ray need --batch")
        _perform(
            lambda: run.report(model, flags.feed, tensors or None, output, flags.placement(model)), run.show, as_json
        )
    elif output is None or flags.shapes:
        raise typer.BadParameter("--batch needs --output, and takes its shapes from the rows and not from --shape")
    else:
        request = batch.Request(
            model, table, output, columns or (), batch_size or 32, address, flags.feed, tensors or None
        )
        _perform(lambda: batch.report(request, flags.placement(model)), batch.show, as_json)


@model_command(app, "inspect", without=("threads", "strict"))
def _inspect(
    model: Model,
    view: Annotated[
        InspectView | None,
        Option("--show", help="Print the graph as read or optimised, or the kernels' IR, code or assembly."),
    ] = None,
    kernel: Annotated[str | None, Option("--kernel", metavar="NAME", help="Only kernels whose names start so.")] = None,
    flags: Flags = _DEFAULTS,
    as_json: Json = False,
) -> None:
    """Show what the compiler makes of a model."""
    _perform(
        lambda: inspect.report(model, flags.feed, view and view.value, kernel, flags.placement(model)),
        inspect.show,
        as_json,
    )


@model_command(app, "bench")
def _bench(
    model: Model,
    against: Annotated[
        str, Option("--against", metavar="RUNTIMES", help="Also time onnxruntime, openvino, litert or tensorflow.")
    ] = "",
    seconds: Annotated[float, Option("--seconds", metavar="S", help="How long to time each runtime.")] = 3,
    page: Annotated[
        Path | None, Option("--report", metavar="FILE", help="Also write the result as a web page.")
    ] = None,
    trace: Annotated[
        Path | None, Option("--trace", metavar="FILE", help="Also write a run's timeline, for ui.perfetto.dev.")
    ] = None,
    flags: Flags = _DEFAULTS,
    as_json: Json = False,
) -> None:
    """Time a model: its start, its runs and each kernel."""
    runtimes = list(dict.fromkeys(against.replace(",", " ").split()))

    def measure() -> Report:
        if page:
            check_writable(page)
        report = bench.report(model, flags.feed, runtimes, seconds, flags.placement(model), trace)
        if page:
            from chervil.cli.page import write

            write(report, page)
        return report

    _perform(measure, bench.show, as_json)


@model_command(app, "verify")
def _verify(
    model: Model,
    against: Annotated[
        str | None,
        Option("--against", metavar="ORACLE", help="onnxruntime, reference, litert, tensorflow or evaluator."),
    ] = None,
    tolerance: Annotated[
        float | None,
        Option("--tolerance", metavar="SHARE", help="Of an output's largest value. For float32: 1e-4, on a GPU 1e-3."),
    ] = None,
    flags: Flags = _DEFAULTS,
    as_json: Json = False,
) -> None:
    """Check the outputs against another runtime, and locate any difference."""
    report = _perform(
        lambda: verify.report(model, flags.feed, against, tolerance, flags.placement(model)), verify.show, as_json
    )
    if not report["agrees"]:
        raise typer.Exit(DISAGREED)


@model_command(app, "compile", without=("inputs", "threads"))
def _compile(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .chv file to write.")],
    buckets: Annotated[
        list[str] | None,
        Option(
            "--bucket", metavar="NAME=SIZES", help="A dimension's buckets: length=32,128 or length=pow2. Repeatable."
        ),
    ] = None,
    flags: Flags = _DEFAULTS,
    as_json: Json = False,
) -> None:
    """Compile a model to a .chv file that starts without compiling."""
    _perform(
        lambda: compile.report(model, output, flags.shapes or (), buckets or (), flags.placement(model)),
        compile.show,
        as_json,
    )


@model_command(app, "export", without=("inputs", "device", "threads", "strict", "budget", "tune"))
def _export(
    model: Model,
    target: Annotated[
        str, Option("--target", metavar="TARGET", help="web, openvx, or a triple such as aarch64-linux-gnu.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write the files to.")],
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Of the files and functions. Default: the model file's.")
    ] = None,
    isa: Annotated[
        str | None, Option("--isa", metavar="SET", help="For a triple: the instruction set, such as sse2 or neondot.")
    ] = None,
    labels: Annotated[
        Path | None, Option("--labels", metavar="FILE", help="For web: the classes' names, as lines or as JSON.")
    ] = None,
    backends: Annotated[
        str | None,
        Option("--backends", metavar="NAMES", help="For web: some of webgpu,wasm,webgl. Default: all that can run it."),
    ] = None,
    tensors: Tensors = None,
    flags: Flags = _DEFAULTS,
    as_json: Json = False,
) -> None:
    """Write a model as files that run without Python: in a browser, on OpenVX, or in a native program."""
    request = model, target, output, name, isa, tensors or (), flags.shapes or ()
    web = export.WebOptions(labels, backends, flags.feed.image)
    _perform(lambda: export.report(*request, flags.placement(model), web), export.show, as_json)


@app.command("convert")
def _convert(
    model: Annotated[str, typer.Argument(metavar="IN", help="A model in any format that Chervil reads.")],
    output: Annotated[Path, typer.Argument(metavar="OUT", help="A name that ends in .onnx, .mlir or .nnef.")],
    shapes: Shapes = None,
    as_json: Json = False,
) -> None:
    """Optimise a model, and write it as ONNX, StableHLO or NNEF."""
    _perform(lambda: convert.report(model, output, shapes or ()), convert.show, as_json)


@app.command("chat")
def _chat(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A .gguf file, a transformers or onnxruntime-genai folder, hf:OWNER/REPO or hf:OWNER/REPO/FILE.",
        ),
    ],
    prompt: Annotated[
        str | None, Option("--prompt", "-p", metavar="TEXT", help="Answer this and quit. With -, all of stdin.")
    ] = None,
    system: Annotated[str | None, Option("--system", metavar="TEXT", help="The system prompt.")] = None,
    raw: Annotated[bool, Option("--raw", metavar=" ", help="Continue each text, without a chat template.")] = False,
    max_tokens: Annotated[int | None, Option("--max-tokens", min=1, metavar="N", help="The longest reply.")] = None,
    stop: Annotated[list[str] | None, Option("--stop", metavar="TEXT", help="End a reply here. Repeatable.")] = None,
    context: Annotated[
        int | None, Option("--context", min=1, metavar="N", help="The most tokens to keep. Default: the model's limit.")
    ] = None,
    weights: Annotated[
        str | None, Option("--weights", metavar="TYPE", help="Quantise a float checkpoint to int8 or int4.")
    ] = None,
    temperature: Annotated[float | None, _sampling_option("--temperature", "T", "0 is greedy.", min=0)] = None,
    top_k: Annotated[int | None, _sampling_option("--top-k", "N", "Keep N tokens; 0 keeps all.", min=0)] = None,
    top_p: Annotated[
        float | None, _sampling_option("--top-p", "P", "Keep the tokens that hold this probability.", min=0, max=1)
    ] = None,
    min_p: Annotated[
        float | None, _sampling_option("--min-p", "P", "Drop tokens below this share of the likeliest.", min=0, max=1)
    ] = None,
    repetition_penalty: Annotated[
        float | None, _sampling_option("--repetition-penalty", "X", "Above 1, repeats are less likely.", min=0)
    ] = None,
    seed: Annotated[int | None, _sampling_option("--seed", "N", "Makes replies repeatable.", min=0)] = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Talk to a language model. Ctrl-C ends a reply, and Ctrl-D quits."""
    if raw and system is not None:
        raise typer.BadParameter("--system needs the chat template, which --raw leaves out")
    from chervil.cli import chat

    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "seed": seed}
    options = {**sampling, "repetition_penalty": repetition_penalty, "max_tokens": max_tokens, "stop": stop}
    with _reporting_errors():
        with terminal.working():
            loaded = chervil.language_model(model, device or "cpu", threads, weights, context)
            conversation = chat.Conversation(loaded, system, raw, options)
        chat.talk(conversation, prompt)


@app.command("devices")
def _devices(as_json: Json = False) -> None:
    """List the devices that can run a model, and how to get the others."""
    _perform(devices.report, devices.show, as_json)


def _perform(work: Callable[[], Report], show: Callable[[Report], None], as_json: bool) -> Report:
    with _reporting_errors():
        with terminal.working():
            report = work()
        (terminal.print_json if as_json else show)(report)
    return report


@contextmanager
def _reporting_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # the parser ends the process quietly
    except (ChervilError, OSError) as error:
        _fail(in_flags(str(error)))
    except MemoryError:
        _fail("there is not enough memory")
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        _fail(f"a fault in Chervil: {type(error).__name__}: {error}\nSet PYTHONDEVMODE=1 for a traceback to report.")


def _fail(message: str) -> NoReturn:
    terminal.say(f"error: {message}", "red", stderr=True)
    raise typer.Exit(FAILED)
