"""The flags that several commands share. Their spellings are public."""

import inspect
import re
from collections.abc import Callable, Collection
from fractions import Fraction
from functools import wraps
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

from chervil.cli.calibration import calibration_feeds
from chervil.cli.feeds import FeedOptions
from chervil.cli.images import ImageOptions
from chervil.cli.placement import Placement, parse_bytes
from chervil.cli.shapes import parse_sizes
from chervil.errors import InputError
from chervil.frozen import frozen

_MODEL = re.compile(r"hf:.*|.*\.(onnx|chv|tflite|pb|pbtxt|mlir)", re.IGNORECASE)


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
Json = Annotated[bool, Option("--json", metavar=" ", help="Print the result as JSON.")]
Tensors = Annotated[
    list[str] | None, Option("--tensor", metavar="NAME", help="Compute this tensor, even an inner one. Repeatable.")
]
Shapes = Annotated[
    list[str] | None,
    _input_option(
        "--shape",
        metavar="NAME=SIZES",
        help="An input's shape (image=1x3x224x224) or a dimension's size (batch=8). Repeatable.",
    ),
]
Device = Annotated[
    str | None, _device_option("--device", metavar="NAME", help="auto, or one of those that `chervil devices` lists.")
]
Threads = Annotated[
    int | None, _device_option("--threads", min=1, metavar="N", help="Default: every core that may be used.")
]


@frozen
class Flags:
    inputs: Annotated[
        list[str] | None,
        _input_option(
            "--input",
            "-i",
            metavar="NAME=FILE",
            help="A .npy or .npz file, an image, or numbers. Repeatable. Inputs that are left out get seeded values.",
        ),
    ] = None
    shapes: Shapes = None
    image_size: Annotated[
        str | None,
        _input_option("--image-size", metavar="HxW", help="Resize images, if the model leaves their size free."),
    ] = None
    mean: Annotated[
        str, _input_option("--mean", metavar="R,G,B", help="Subtract this from pixels that go from 0 to 1.")
    ] = "0"
    std: Annotated[str, _input_option("--std", metavar="R,G,B", help="Then divide them by this.")] = "1"
    device: Device = None
    threads: Threads = None
    strict: Annotated[
        bool | None, _device_option("--strict", help="Refuse a model of which a GPU would leave a part to the CPU.")
    ] = None
    budget: Annotated[
        int | None,
        _device_option(
            "--memory-budget", parser=_bytes, metavar="SIZE", help="The most GPU memory to use: bytes, 32MB or 1GiB."
        ),
    ] = None
    tune: Annotated[
        bool | None, _device_option("--tune", help="Choose tiles and algorithms by timing them. It is cached.")
    ] = None
    winograd: Annotated[
        bool | None,
        _device_option(
            "--winograd/--no-winograd", help="Whether a CPU may use Winograd's 3x3 convolution. Default: yes."
        ),
    ] = None
    precision: Annotated[
        str | None,
        _device_option(
            "--precision",
            metavar="NAME",
            help="exact (the default), int8, fp16 on a GPU, tf32 on CUDA, bf16 on CUDA or a CPU, or q7.8 on OpenVX.",
        ),
    ] = None
    calibration: Annotated[
        list[str] | None,
        _device_option(
            "--calibration",
            metavar="FILE...",
            help="Typical inputs for int8 or q7.8: .npz or .npy files, images, or folders.",
        ),
    ] = None

    @property
    def feed(self) -> FeedOptions:
        try:
            sides = parse_sizes(self.image_size or "", "--image-size")
        except InputError as error:
            raise typer.BadParameter(str(error)) from None
        if len(sides) > 2 or 0 in sides:
            raise typer.BadParameter("--image-size takes HEIGHTxWIDTH, or one size for both")
        mean, std = _numbers(self.mean, "--mean"), _numbers(self.std, "--std")
        if 0 in std:
            raise typer.BadParameter("--std cannot be 0")
        image = ImageOptions((sides[0], sides[-1]) if sides else None, mean, std)
        return FeedOptions(self.inputs or (), self.shapes or (), image)

    def placement(self, model: str) -> Placement:
        """It reads the calibration files, so call it where errors are caught."""
        feeds = calibration_feeds(model, self.calibration, self.feed.image) if self.calibration else None
        chosen = self.device, self.threads, self.strict, self.budget, self.tune, self.precision
        return Placement(*chosen, calibration=feeds, winograd=self.winograd)


def model_command(
    app: typer.Typer, name: str, without: Collection[str] = ()
) -> Callable[[Callable[..., None]], object]:
    """Registers a command whose parameter `flags` stands for the fields of `Flags`."""
    shared = {key: x for key, x in inspect.signature(Flags).parameters.items() if key not in without}

    def register(function: Callable[..., None]) -> object:
        @wraps(function)
        def command(**given: Any) -> None:
            flags = Flags(**{key: given.pop(key) for key in shared})
            flags.feed  # noqa: B018 - wrong usage shows before any work
            function(flags=flags, **given)

        own = inspect.signature(function).parameters
        parameters = [y for key, x in own.items() for y in (shared.values() if key == "flags" else [x])]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return app.command(name, cls=_ModelCommand)(command)

    return register


def _numbers(text: str, flag: str) -> list[float]:
    try:
        return [float(Fraction(part)) for part in text.strip("[]() ").split(",")]
    except (ValueError, ArithmeticError):
        raise typer.BadParameter(f"{flag} takes numbers such as 0.485,0.456,0.406 or 1/255, not {text!r}") from None
