"""Steps that the commands share, between flags and an engine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chervil.api.engine import Engine, compiled_model
from chervil.cli.baselines import Runner
from chervil.cli.feeds import Feed, FeedOptions, make_feed
from chervil.cli.placement import Placement
from chervil.cli.shapes import fits, with_shapes
from chervil.errors import InputError, listed
from chervil.formats.chv import is_chv
from chervil.formats.source import open_source
from chervil.ir.dtypes import Array
from chervil.runtime.options import Shapes
from chervil.runtime.request.inputs import show


def fixed_shapes(model: str, flags: Sequence[str]) -> Shapes | None:
    """The `shapes` option that --shape flags stand for."""
    if not flags:
        return None
    parsed = open_source(model).model()
    declared = [*parsed.inputs, *parsed.optional_inputs]
    named = {flag.rpartition("=")[0] for flag in flags}  # naming a variable makes it an input of an export
    pairs = zip(declared, with_shapes(declared, flags))
    changed = [new for old, new in pairs if new != old or (old.update and old.name in named)]
    return {info.name: [size if isinstance(size, int) else None for size in info.shape or ()] for info in changed}


def open_resized(placement: Placement, model: str, flags: Sequence[str], **options: Any) -> Engine:
    """At the sizes that --shape gives, where the model's format lets them override the declared ones."""
    engine = placement.open(model, **options)
    inputs = list(compiled_model(engine).inputs.accepted.values())
    pairs = zip(inputs, with_shapes(inputs, flags))
    shapes = {old.name: new.shape for old, new in pairs if old.is_resizable and not fits(old, new.shape or ())}
    fixed = compiled_model(engine).options.shapes or {}
    return placement.open(model, shapes={**fixed, **shapes}, **options) if shapes else engine


def feed_for(engine: Engine, options: FeedOptions) -> Feed:
    inputs = compiled_model(engine).inputs
    optional = [info for name, info in inputs.accepted.items() if name not in inputs.required]
    return make_feed(engine.inputs, optional, options)


def first_run(engine: Engine, options: FeedOptions) -> tuple[Feed, dict[str, Array]]:
    feed = feed_for(engine, options)
    try:
        return feed, engine.run(feed.arrays)
    except InputError as error:
        if not feed.filled:
            raise
        made = listed(f"{name!r} {show(feed.infos[name].shape or ())}" for name in feed.filled)
        hint = f"These inputs were made up, and may not suit the model: {made}."
        raise InputError(f"{error}\n{hint} Set them with --input, or their sizes with --shape.") from None


def model_path(engine: Engine) -> Path:
    """What Chervil opens to get the same model again."""
    path, signature = compiled_model(engine).source.path, compiled_model(engine).source.signature
    assert path is not None
    return Path(f"{path}#{signature}") if signature and not is_chv(path) else path


def start_baseline(runtime: str, engine: Engine, feed: Feed, **options: Any) -> Runner:
    source = compiled_model(engine).source
    assert source.path is not None
    if is_chv(source.path):
        raise InputError(f"other runtimes cannot read {source.label}; give the file that it was made from")
    if source.signature:
        options["signature"] = source.signature
    if source.format == "tensorflow":
        options["outputs"] = [info.name for info in engine.outputs]
    return Runner(runtime, source.path, [feed.arrays], **options)
