"""The commands and their flags. Every name here is public."""

import io
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Option
from typer.core import TyperCommand

from chervil.cli import batch, bench, compile, convert, devices, export, inspect, run, terminal, verify
from chervil.cli.calibration import calibration_feeds
from chervil.cli.feeds import FeedOptions
from chervil.cli.images import PictureOptions
from chervil.cli.placement import Placement, in_flags, parse_bytes
from chervil.cli.shapes import parse_sizes
from chervil.cli.terminal import Report
from chervil.errors import ChervilError, InputError
from chervil.version import __version__

FAILED, DISAGREED = 1, 3  # 2 is the parser's, for wrong usage
_MODEL = re.compile(r"hf:.*|.*\.(onnx|chv|tflite|pb|pbtxt|mlir)", re.IGNORECASE)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class View(StrEnum):
    GRAPH = "graph"
    OPTIMIZED = "optimized"
    CODE = "code"
    ASSEMBLY = "assembly"


class _ModelCommand(TyperCommand):
    """Lets --calibration take several files, as a shell's wildcard gives them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled: list[str] = []
        for word in args:
            if spelled[-2:-1] == ["--calibration"] and not word.startswith("-") and not _MODEL.fullmatch(word):
                spelled.append("--calibration")
            spelled.append(word)
        return super().parse_args(ctx, spelled)


def _input_option(*names: str, metavar: str, help: str) -> object:
    return Option(*names, metavar=metavar, help=help, rich_help_panel="Inputs")


def _device_option(*names: str, metavar: str = " ", help: str, **more: Any) -> object:
    return Option(*names, metavar=metavar, help=help, rich_help_panel="Device", **more)


def _batch_option(*names: str, metavar: str, help: str, **more: Any) -> object:
    return Option(*names, metavar=metavar, help=help, rich_help_panel="Many rows", **more)


def _bytes(text: str) -> int:
    if (count := parse_bytes(text)) is None:
        raise typer.BadParameter(f"expected a positive size such as 500000, 32MB or 1GiB, not {text!r}")
    return count


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A model's file or folder, a .chv file, hf:OWNER/REPO/FILE or hf:OWNER/REPO@REVISION/FILE.",
    ),
]
Device = Annotated[
    str | None, _device_option("--device", metavar="NAME", help="auto, or one of those that `chervil devices` lists.")
]
Threads = Annotated[
    int | None, _device_option("--threads", min=1, metavar="N", help="Default: every core that may be used.")
]
Strict = Annotated[
    bool | None, _device_option("--strict", help="Refuse a model of which a GPU would leave a part to the CPU.")
]
Budget = Annotated[
    int | None,
    _device_option(
        "--memory-budget", parser=_bytes, metavar="SIZE", help="The most GPU memory to use: bytes, 32MB or 1GiB."
    ),
]
Tune = Annotated[
    bool | None, _device_option("--tune", help="Choose tiles and algorithms by timing them. It is cached.")
]
Winograd = Annotated[
    bool | None,
    _device_option("--winograd/--no-winograd", help="Whether a CPU may use Winograd's 3x3 convolution. Default: yes."),
]
Precision = Annotated[
    str | None,
    _device_option(
        "--precision",
        metavar="NAME",
        help="exact (the default), int8, fp16 on a GPU, bf16 on a CPU, or q7.8 on OpenVX.",
    ),
]
Calibration = Annotated[
    list[str] | None,
    _device_option(
        "--calibration",
        metavar="FILE...",
        help="Typical inputs for int8 or q7.8: .npz or .npy files, pictures, or folders.",
    ),
]
Json = Annotated[bool, Option("--json", metavar=" ", help="Print the result as JSON.")]
Tensors = Annotated[
    list[str] | None, Option("--tensor", metavar="NAME", help="Compute this tensor, even an inner one. Repeatable.")
]
Inputs = Annotated[
    list[str] | None,
    _input_option(
        "--input",
        "-i",
        metavar="NAME=FILE",
        help="A .npy or .npz file, a picture, or numbers. Repeatable. Inputs that are left out get seeded values.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    _input_option(
        "--shape",
        metavar="NAME=SIZES",
        help="An input's shape (image=1x3x224x224) or a dimension's size (batch=8). Repeatable.",
    ),
]
ImageSize = Annotated[
    str | None,
    _input_option("--image-size", metavar="HxW", help="Resize pictures, if the model leaves their size free."),
]
Mean = Annotated[str, _input_option("--mean", metavar="R,G,B", help="Subtract this from pixels that go from 0 to 1.")]
Std = Annotated[str, _input_option("--std", metavar="R,G,B", help="Then divide them by this.")]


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


@app.command("run", cls=_ModelCommand)
def _run(
    model: Model,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="A .npz file, a .npy for one output, or Parquet with --batch."),
    ] = None,
    tensors: Tensors = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    image_size: ImageSize = None,
    mean: Mean = "0",
    std: Std = "1",
    device: Device = None,
    threads: Threads = None,
    strict: Strict = None,
    budget: Budget = None,
    tune: Tune = None,
    winograd: Winograd = None,
    precision: Precision = None,
    calibration: Calibration = None,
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
    feed = _feed_options(inputs, shapes, image_size, mean, std)
    flags = Placement(device, threads, strict, budget, tune, precision, winograd=winograd)
    placement = _placing(flags, model, calibration, feed)
    if table is None:
        if columns or batch_size or address is not None:
            raise typer.BadParameter("--column, --batch-size and --ray need --batch")
        _perform(lambda: run.report(model, feed, tensors or None, output, placement()), run.show, as_json)
    elif output is None or shapes:
        raise typer.BadParameter("--batch needs --output, and takes its shapes from the rows and not from --shape")
    else:
        request = batch.Request(model, table, output, columns or (), batch_size or 32, address, feed, tensors or None)
        _perform(lambda: batch.report(request, placement()), batch.show, as_json)


@app.command("inspect", cls=_ModelCommand)
def _inspect(
    model: Model,
    view: Annotated[
        View | None, Option("--show", help="Print the graph as read or optimised, or the kernels' code or assembly.")
    ] = None,
    kernel: Annotated[str | None, Option("--kernel", metavar="NAME", help="Only kernels whose names start so.")] = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    image_size: ImageSize = None,
    mean: Mean = "0",
    std: Std = "1",
    device: Device = None,
    budget: Budget = None,
    tune: Tune = None,
    winograd: Winograd = None,
    precision: Precision = None,
    calibration: Calibration = None,
    as_json: Json = False,
) -> None:
    """Show what the compiler makes of a model."""
    feed = _feed_options(inputs, shapes, image_size, mean, std)
    flags = Placement(device, None, None, budget, tune, precision, winograd=winograd)
    placement = _placing(flags, model, calibration, feed)
    _perform(lambda: inspect.report(model, feed, view and view.value, kernel, placement()), inspect.show, as_json)


@app.command("bench", cls=_ModelCommand)
def _bench(
    model: Model,
    against: Annotated[
        str, Option("--against", metavar="PEERS", help="Also time onnxruntime, openvino, litert or tensorflow.")
    ] = "",
    seconds: Annotated[float, Option("--seconds", metavar="S", help="How long to time each runtime.")] = 3,
    page: Annotated[
        Path | None, Option("--report", metavar="FILE", help="Also write the result as a web page.")
    ] = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    image_size: ImageSize = None,
    mean: Mean = "0",
    std: Std = "1",
    device: Device = None,
    threads: Threads = None,
    strict: Strict = None,
    budget: Budget = None,
    tune: Tune = None,
    winograd: Winograd = None,
    precision: Precision = None,
    calibration: Calibration = None,
    as_json: Json = False,
) -> None:
    """Time a model: its start, its runs and each kernel."""
    feed = _feed_options(inputs, shapes, image_size, mean, std)
    flags = Placement(device, threads, strict, budget, tune, precision, winograd=winograd)
    placement = _placing(flags, model, calibration, feed)
    peers = list(dict.fromkeys(against.replace(",", " ").split()))

    def measure() -> Report:
        report = bench.report(model, feed, peers, seconds, placement())
        if page:
            from chervil.cli.page import write

            write(report, page)
        return report

    _perform(measure, bench.show, as_json)


@app.command("verify", cls=_ModelCommand)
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
    inputs: Inputs = None,
    shapes: Shapes = None,
    image_size: ImageSize = None,
    mean: Mean = "0",
    std: Std = "1",
    device: Device = None,
    threads: Threads = None,
    strict: Strict = None,
    budget: Budget = None,
    tune: Tune = None,
    winograd: Winograd = None,
    precision: Precision = None,
    calibration: Calibration = None,
    as_json: Json = False,
) -> None:
    """Check the outputs against another runtime, and locate any difference."""
    feed = _feed_options(inputs, shapes, image_size, mean, std)
    flags = Placement(device, threads, strict, budget, tune, precision, winograd=winograd)
    placement = _placing(flags, model, calibration, feed)
    report = _perform(lambda: verify.report(model, feed, against, tolerance, placement()), verify.show, as_json)
    if not report["agrees"]:
        raise typer.Exit(DISAGREED)


@app.command("compile", cls=_ModelCommand)
def _compile(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .chv file to write.")],
    buckets: Annotated[
        list[str] | None,
        Option(
            "--bucket", metavar="NAME=SIZES", help="A dimension's buckets: length=32,128 or length=pow2. Repeatable."
        ),
    ] = None,
    shapes: Shapes = None,
    image_size: ImageSize = None,
    mean: Mean = "0",
    std: Std = "1",
    device: Device = None,
    strict: Strict = None,
    budget: Budget = None,
    tune: Tune = None,
    winograd: Winograd = None,
    precision: Precision = None,
    calibration: Calibration = None,
    as_json: Json = False,
) -> None:
    """Compile a model to a .chv file that starts without compiling."""
    feed = _feed_options(None, None, image_size, mean, std)
    flags = Placement(device, None, strict, budget, tune, precision, winograd=winograd)
    placement = _placing(flags, model, calibration, feed)
    _perform(lambda: compile.report(model, output, shapes or (), buckets or (), placement()), compile.show, as_json)


@app.command("export", cls=_ModelCommand)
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
    tensors: Tensors = None,
    shapes: Shapes = None,
    image_size: ImageSize = None,
    mean: Mean = "0",
    std: Std = "1",
    winograd: Winograd = None,
    precision: Precision = None,
    calibration: Calibration = None,
    as_json: Json = False,
) -> None:
    """Write a model as files that run without Python: in a browser, on OpenVX, or in a native program."""
    feed = _feed_options(None, None, image_size, mean, std)
    placement = _placing(Placement(precision=precision, winograd=winograd), model, calibration, feed)
    request = model, target, output, name, isa, tensors or (), shapes or ()
    _perform(lambda: export.report(*request, placement()), export.show, as_json)


@app.command("convert")
def _convert(
    model: Annotated[str, typer.Argument(metavar="IN", help="A model in any format that Chervil reads.")],
    output: Annotated[Path, typer.Argument(metavar="OUT", help="A name that ends in .onnx, .mlir or .nnef.")],
    shapes: Shapes = None,
    as_json: Json = False,
) -> None:
    """Optimise a model, and write it as ONNX, StableHLO or NNEF."""
    _perform(lambda: convert.report(model, output, shapes or ()), convert.show, as_json)


@app.command("devices")
def _devices(as_json: Json = False) -> None:
    """List the devices that can run a model, and how to get the others."""
    _perform(devices.report, devices.show, as_json)


def _placing(placement: Placement, model: str, files: list[str] | None, feed: FeedOptions) -> Callable[[], Placement]:
    """The files are read later, when errors are being caught."""
    return lambda: replace(placement, calibration=calibration_feeds(model, files, feed.picture) if files else None)


def _feed_options(
    inputs: list[str] | None, shapes: list[str] | None, size: str | None, mean: str, std: str
) -> FeedOptions:
    try:
        sides = parse_sizes(size or "", "--image-size")
    except InputError as error:
        raise typer.BadParameter(str(error)) from None
    if len(sides) > 2 or 0 in sides:
        raise typer.BadParameter("--image-size takes HEIGHTxWIDTH, or one size for both")
    picture = PictureOptions((sides[0], sides[-1]) if sides else None, _numbers(mean, "--mean"), _numbers(std, "--std"))
    if 0 in picture.std:
        raise typer.BadParameter("--std cannot be 0")
    return FeedOptions(inputs or (), shapes or (), picture)


def _numbers(text: str, flag: str) -> list[float]:
    try:
        return [float(Fraction(part)) for part in text.strip("[]() ").split(",")]
    except (ValueError, ArithmeticError):
        raise typer.BadParameter(f"{flag} takes numbers such as 0.485,0.456,0.406 or 1/255, not {text!r}") from None


def _perform(work: Callable[[], Report], show: Callable[[Report], None], as_json: bool) -> Report:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with terminal.working():
            report = work()
        (terminal.print_json if as_json else show)(report)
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
    return report


def _fail(message: str) -> NoReturn:
    terminal.say(f"error: {message}", "red", stderr=True)
    raise typer.Exit(FAILED)
