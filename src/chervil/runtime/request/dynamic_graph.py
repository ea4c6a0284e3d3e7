"""One graph for all the sizes that a model takes, for callers that cannot wait for a request."""

import warnings
from contextlib import suppress
from dataclasses import replace

from chervil.errors import InputError, ModelError, UnsupportedError, listed
from chervil.formats.model import Model, NeedsSizes, NeedsValues
from chervil.ir.graph import Graph, TypeMismatch
from chervil.runtime.options import Options
from chervil.runtime.request.inputs import Inputs, describe
from chervil.runtime.request.signatures import Signatures, show_sizes


def generic_graph(model: Model, label: str, options: Options, use: str, cautious: bool = False) -> Graph:
    """`use` is for messages: "read" or "exported".

    A variable that `shapes` names becomes an input, and its new value an output. The others keep their initial values.
    """
    inputs = Inputs(model.inputs, model.optional_inputs, options.shapes)
    exposed = {info.name: info.update for info in inputs.variables if info.name in (options.shapes or {})}
    if frozen := [describe(info) for info in inputs.variables if info.is_streaming and info.name not in exposed]:
        problem = f"{label} keeps state in {listed(frozen)}, so as it is {use}, each run is its first step"
        warnings.warn(f"{problem}. Give their shapes to make them inputs and outputs", RuntimeWarning, stacklevel=3)
    outputs = [*(options.outputs or (info.name for info in model.outputs)), *exposed.values()] if exposed else None
    inputs = inputs.requiring(exposed)
    signatures = Signatures(inputs, replace(options, outputs=outputs or options.outputs))
    for share_names in (True, False):  # names are hints, and may not suit any size at all
        try:
            if (variant := signatures.default(share_names)) is None:
                raise NeedsSizes
            return model.graph(replace(variant.signature, cautious=cautious))
        except NeedsSizes:
            needed = listed(describe(inputs.accepted[name]) for name in inputs.required)
            raise InputError(f"{label} has a graph only for known sizes; give shapes for {needed}") from None
        except NeedsValues as need:
            problem = f"its graph depends on the contents of {listed(map(repr, need.names))}"
            raise UnsupportedError(f"{label} can be compiled but not {use}: {problem}") from None
        except TypeMismatch as error:
            mismatch = str(error)
    if options.shapes:
        with suppress(InputError, UnsupportedError):  # the model may be at fault whatever the shapes
            generic_graph(model, label, replace(options, shapes=None), use)
        raise InputError(f"the shapes {show_sizes(options.shapes)} do not fit: {mismatch}")
    raise ModelError(mismatch)
