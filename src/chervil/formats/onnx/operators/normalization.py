"""Batch, layer, group and other normalisations."""

from chervil.formats.building.common import along, axis_of, expect_rank, merged, onto, repeated, widen
from chervil.formats.building.reductions import moments
from chervil.formats.onnx.operators.reductions import norm
from chervil.formats.onnx.parse import supported_type
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dims
from chervil.ir.build import absolute
from chervil.ir.composites import Normalize
from chervil.ir.graph import Value


def _normalized(x: Value, axis: int, epsilon: float, centred: bool = True) -> Value:
    """Over the axis and all that follow it."""
    return build.reshape(build.apply(Normalize(axis, epsilon, centred), merged(x, axis)), x.shape)


@operator("BatchNormalization")
def batch_normalization(call: OnnxCall, x: Value, *parameters: Value) -> list[Value]:
    expect_rank(x, 1)
    wide = widen(x if x.rank > 1 else build.reshape(x, (*x.shape, 1)))
    kept = parameters[0].shape
    expect_rank(parameters[0], 1, 1 if call.get("spatial", 1) else None)
    wide = call.region.conform(wide, (x.shape[0], *kept, *wide.shape[1 + len(kept) :]), "the input")
    shape = (1, *kept, *[1] * (wide.rank - 1 - len(kept)))
    scale, shift, mean, variance = (build.reshape(build.cast(p, wide.dtype), shape) for p in parameters)
    running = []
    if call.get("training_mode", any(call.outputs[1:])):
        current = moments(wide, [0, *range(1 + len(kept), wide.rank)])
        for old, new, like in zip((mean, variance), current, parameters[2:]):
            mixed = build.add(build.mul(old, call["momentum"]), build.mul(new, 1 - call["momentum"]))
            running.append(build.reshape(build.cast(mixed, like.dtype), like.shape))
        mean, variance = current
    factor = build.div(scale, build.sqrt(build.add(variance, call["epsilon"])))
    y = build.add(build.mul(wide, factor), build.sub(shift, build.mul(mean, factor)))
    return [build.cast(y if x.rank > 1 else build.reshape(y, x.shape), x.dtype), *running]


@operator("LayerNormalization")
def layer_normalization(call: OnnxCall, x: Value, scale: Value, shift: Value | None = None) -> list[Value]:
    axis = axis_of(call["axis"], x.rank)
    y = build.mul(_normalized(x, axis, call["epsilon"]), onto(scale, x.shape))
    y = build.add(y, onto(shift, x.shape)) if shift else y
    if not any(call.outputs[1:]):
        return [y]
    mean, variance = moments(widen(x), list(range(axis, x.rank)))
    inverse = build.div(1, build.sqrt(build.add(variance, call["epsilon"])))
    return [y, *(build.cast(statistic, supported_type(call["stash_type"])) for statistic in (mean, inverse))]


@operator("RMSNormalization")
def rms_normalization(call: OnnxCall, x: Value, scale: Value) -> Value:
    normalized = _normalized(x, axis_of(call["axis"], x.rank), call["epsilon"], centred=False)
    return build.mul(build.cast(normalized, scale.dtype), onto(scale, x.shape))


@operator("InstanceNormalization")
def instance_normalization(call: OnnxCall, x: Value, scale: Value, shift: Value) -> Value:
    expect_rank(x, 3)
    return build.add(build.mul(_normalized(x, 2, call["epsilon"]), along(scale, 1, x)), along(shift, 1, x))


@operator("GroupNormalization")
def group_normalization(call: OnnxCall, x: Value, scale: Value, shift: Value) -> Value:
    expect_rank(x, 2)
    groups = call.positive("num_groups")
    members = x.shape[1] // groups
    grouped = build.reshape(x, (x.shape[0], groups, members * dims.product(x.shape[2:])))
    if call.version < 21:  # one scale and shift for each group
        scale, shift = repeated(scale, 0, members), repeated(shift, 0, members)
    y = build.reshape(_normalized(grouped, 2, call["epsilon"]), x.shape)
    return build.add(build.mul(y, along(scale, 1, x)), along(shift, 1, x))


@operator("MeanVarianceNormalization", widened=True)
def mean_variance_normalization(call: OnnxCall, x: Value) -> Value:
    mean, variance = moments(x, sorted({axis_of(axis, x.rank) for axis in call["axes"]} or range(x.rank)))
    return build.div(build.sub(x, mean), build.add(build.sqrt(variance), call.get("epsilon", 1e-9)))


@operator("LpNormalization", widened=True)
def lp_normalization(call: OnnxCall, x: Value) -> Value:
    axes = [axis_of(call["axis"], x.rank)]
    length = norm(x, axes) if call.choice("p", (1, 2)) == 2 else build.reduce("add", absolute(x), axes)
    return build.where(build.equal(length, 0), 0, build.div(x, length))
