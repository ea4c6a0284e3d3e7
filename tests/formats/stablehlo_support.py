"""Runs JAX functions and hand-written StableHLO in Chervil and on XLA."""

import gpus
import numpy as np

import chervil
from chervil.ir import dtypes

try:
    import jax

    from chervil.formats.stablehlo.attributes import spelling_of
except ImportError:
    gpus.lacking("jax is not installed")

QUICKLY = {"xla_backend_optimization_level": 0}
TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 1e-5, "float64": 1e-12}


def noise(*shape, dtype="float32", seed=0):
    rng, dtype = np.random.default_rng([seed, *shape]), dtypes.from_name(dtype)
    if dtypes.is_float(dtypes.compute_type(dtype)):
        return np.asarray(rng.standard_normal(shape), dtype)
    return np.asarray(rng.integers(0, 2 if dtype.kind == "b" else 2**64, shape, np.uint64)).astype(dtype)


def assert_agree(got, wanted):
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in wanted]
    for position, (ours, theirs) in enumerate(zip(got, map(np.asarray, wanted))):
        if tolerance := TOLERANCES.get(ours.dtype.name):
            ours, theirs = ours.astype(float), theirs.astype(float)
            floor = tolerance * min(np.abs(theirs[np.isfinite(theirs)]).max(initial=0), 10) / 4
            np.testing.assert_allclose(ours, theirs, tolerance, floor, err_msg=f"result {position}")
        else:
            np.testing.assert_array_equal(ours, theirs, f"result {position}")


def results_of(engine, *arguments):
    feed = dict(zip((info.name for info in engine.inputs), jax.tree.leaves(arguments), strict=True))
    return list(engine.run(feed).values())


def exported(function, *arguments, shapes=None, constraints=(), **options):
    """`shapes` has a specification such as "b, _" for each argument."""
    if shapes:
        arguments = jax.export.symbolic_args_specs(arguments, tuple(shapes), constraints)
    return jax.export.export(jax.jit(function), **options)(*arguments)


def check(function, *arguments, shapes=None, constraints=(), others=(), device="cpu"):
    """Against `jax.jit`, on these arguments and on each tuple of the others."""
    with jax.enable_x64(any(x.dtype.itemsize == 8 for x in jax.tree.leaves(arguments))):
        model = exported(function, *arguments, shapes=shapes, constraints=constraints).serialize()
        engine = chervil.compile(model, device=device)
        for each in (arguments, *others):
            assert_agree(results_of(engine, *each), jax.tree.leaves(jax.jit(function, compiler_options=QUICKLY)(*each)))
    return model


def type_of(x):
    return f"tensor<{''.join(f'{size}x' for size in x.shape)}{spelling_of(x.dtype)}>"


def module(body, results, *arguments):
    """The arguments are %a, %b, ... and their types $a, $b, ... The results are %r0, %r1, ..."""
    types = dict(zip("abcdef", map(type_of, arguments)))
    returned, kinds = ", ".join(f"%r{i}" for i in range(len(results))), ", ".join(results)
    parameters = ", ".join(f"%{name}: {kind}" for name, kind in types.items())
    text = f"func.func @main({parameters}) -> ({kinds}) {{\n{body}\nreturn {returned} : {kinds}\n}}"
    for name, kind in types.items():
        text = text.replace(f"${name}", kind)
    return text


def on_xla(text, *arguments):
    from jax.extend import backend

    cpu = backend.get_backend("cpu")
    with jax.enable_x64(True):
        program = cpu.compile_and_load(text, cpu.devices()[:1], backend.get_compile_options(1, 1))
        return list(map(np.asarray, program.execute([jax.device_put(x, cpu.devices()[0]) for x in arguments])))


def check_text(body, results, *arguments):
    text = module(body, results, *arguments)
    assert_agree(results_of(chervil.compile(text.encode()), *arguments), on_xla(text, *arguments))
