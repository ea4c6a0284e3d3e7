"""Opens a model at the sizes that --shape gives, where its format lets them override the declared ones."""

from collections.abc import Sequence
from typing import Any

from chervil.api.engine import Engine, compiled_model
from chervil.cli.placement import Placement
from chervil.cli.shapes import fits, with_shapes


def open_resized(placement: Placement, model: str, flags: Sequence[str], **options: Any) -> Engine:
    engine = placement.open(model, **options)
    inputs = list(compiled_model(engine).inputs.accepted.values())
    pairs = zip(inputs, with_shapes(inputs, flags))
    shapes = {old.name: new.shape for old, new in pairs if old.is_resizable and not fits(old, new.shape or ())}
    return (
        placement.open(model, shapes={**(compiled_model(engine).options.shapes or {}), **shapes}, **options)
        if shapes
        else engine
    )
