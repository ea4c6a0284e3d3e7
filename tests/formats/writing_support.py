"""Runs what the writers give on the tools that it is written for."""

import itertools
import re

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper
from random_graphs import FOCUS, random_graph

from chervil.formats.onnx import writing as onnx_writing
from chervil.formats.stablehlo import writing as stablehlo_writing
from chervil.formats.stablehlo.writing.syntax import tensor_type
from chervil.ir import dtypes
from chervil.ir.graph import TensorType


def has_type(graph, *parts):
    return any(part in x.dtype.name for node in graph.nodes for x in node.types for part in parts)


def graph_without(types, seed, focus):
    """A seed's first random graph that has none of these element types."""
    cases = (random_graph(number, **FOCUS[focus]) for number in itertools.count(seed, 1000))
    return next(x for x in cases if not has_type(x.graph, *types))


def checked_onnx(graph):
    model = onnx.load_from_string(onnx_writing.write(graph)[""])
    onnx.checker.check_model(model, full_check=True)
    return model


def session_for(model, optimize=False):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options)


def on_onnx_runtime(graph):
    """A function from the inputs to the outputs, as lists. Types that its Python interface lacks pass as wider ones."""
    model = checked_onnx(graph)
    inputs, outputs = (
        [_widened(model.graph, x, x in model.graph.input) for x in ports]
        for ports in (model.graph.input, model.graph.output)
    )
    session = session_for(model.SerializeToString())

    def run(arrays):
        feed = {x.name: np.asarray(array, wide) for x, array, (_, wide) in zip(model.graph.input, arrays, inputs)}
        return [np.asarray(array, own) for array, (own, _) in zip(session.run(None, feed), outputs)]

    return run


def _widened(graph, port, is_input):
    kind = port.type.tensor_type
    own = helper.tensor_dtype_to_np_dtype(kind.elem_type)
    if own.name != "bfloat16" and not dtypes.is_narrow(own):
        return own, own
    wide, inner = dtypes.compute_type(own), port.name
    port.name = f"{inner} widened"
    if is_input:
        options = {"saturate": 0} if "float8" in own.name else {}
        graph.node.insert(0, helper.make_node("Cast", [port.name], [inner], to=kind.elem_type, **options))
    kind.elem_type = helper.np_dtype_to_tensor_dtype(wide)
    if not is_input:
        graph.node.append(helper.make_node("Cast", [inner], [port.name], to=kind.elem_type))
    return own, wide


def verified_stablehlo(graph):
    from chervil.formats.stablehlo.mlir import ir, new_context

    text = stablehlo_writing.write(graph)[""].decode()
    assert ir.Module.parse(text, new_context()).operation.verify()
    return text


def run_on_xla(text, arrays):
    """As a user of the file would: the arguments get fixed sizes, and JAX's own pass refines the rest."""
    import jax
    import jax.extend

    from chervil.formats.stablehlo.mlir import ir, new_context

    if "?" in text:
        head = re.search(r"func.func public @main\((.*)\) -> \((.*)\) \{", re.sub(r" \{jax.\w+ = .*?\"\}", "", text))
        wanted, results = re.findall("tensor<.*?>", head[1]), re.findall("tensor<.*?>", head[2])
        given = [tensor_type(TensorType(x.dtype, x.shape)) for x in arrays]
        lines = [f"func.func public @main({', '.join(f'%a{i}: {x}' for i, x in enumerate(given))}) -> ({head[2]}) {{"]
        for i, (old, new) in enumerate(zip(given, wanted)):
            lines.append(f"%b{i} = stablehlo.convert %a{i} : ({old}) -> {new}")
        names = ", ".join(f"%r{i}" for i in range(len(results)))
        operands = ", ".join(f"%b{i}" for i in range(len(arrays)))
        lines += [f"{names} = call @inner({operands}) : ({', '.join(wanted)}) -> ({head[2]})"]
        lines += [f"return {names} : {head[2]}", "}", "func.func private @inner("]
        module = ir.Module.parse(text.replace("func.func public @main(", "\n".join(lines)), new_context())
        text = jax.extend.mlir.refine_polymorphic_shapes(str(module).encode())
    client = jax.extend.backend.get_backend("cpu")
    options = jax.extend.backend.get_compile_options(1, 1, env_options_overrides={"xla_allow_excess_precision": False})
    program = client.compile_and_load(text, client.devices()[:1], options)
    with jax.enable_x64(True):
        return [np.asarray(x) for x in program.execute([jax.device_put(x, client.devices()[0]) for x in arrays])]


def refined_on_xla(graph):
    text = verified_stablehlo(graph)
    return lambda arrays: run_on_xla(text, arrays)
