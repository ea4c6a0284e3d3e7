"""Batch, layer, group, instance and RMS normalisation."""

from collections.abc import Sequence

from chervil.errors import UnsupportedError
from chervil.formats.building.common import along, merged
from chervil.formats.building.reductions import moments
from chervil.formats.torch.registry import AtenCall, operator
from chervil.ir import build, dims, dtypes
from chervil.ir.composites import Normalize
from chervil.ir.dims import Dim
from chervil.ir.graph import Value


def _affine(call: AtenCall, x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = build.mul(x, call.lift(weight)) if weight else x
    return build.add(x, call.lift(bias)) if bias else x


def _statistics(call: AtenCall, x: Value, axes: Sequence[int], eps: float) -> list[Value]:
    """The mean and the inverse deviation, which the native operators also give."""
    if not call.wants(1) and not call.wants(2):
        return []
    mean, variance = moments(x, axes)
    return [build.reshape(y, call.shape_of(1)) for y in (mean, build.div(1, build.sqrt(build.add(variance, eps))))]


@operator("layer_norm", "native_layer_norm")
def layer_norm(
    call: AtenCall,
    x: Value,
    normalized_shape: Sequence[Dim],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> list[Value]:
    rows = merged(call.lift(x), axis := x.rank - len(normalized_shape))
    y = build.reshape(build.apply(Normalize(axis, eps), rows), x.shape)
    return [_affine(call, y, weight, bias), *_statistics(call, rows, [axis], eps)]


@operator("rms_norm", "_fused_rms_norm")
def rms_norm(
    call: AtenCall, x: Value, normalized_shape: Sequence[Dim], weight: Value | None = None, eps: float | None = None
) -> Value:
    rows = merged(call.lift(x), axis := x.rank - len(normalized_shape))
    eps = float(dtypes.float_info(rows.dtype).eps) if eps is None else eps
    return _affine(call, build.reshape(build.apply(Normalize(axis, eps, False), rows), x.shape), weight, None)


@operator("group_norm", "native_group_norm")
def group_norm(
    call: AtenCall,
    x: Value,
    num_groups: Dim = 1,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    group: Dim | None = None,
    **sizes: object,
) -> list[Value]:
    groups = group or num_groups
    rows = build.reshape(call.lift(x), (x.shape[0], groups, x.shape[1] // groups * dims.product(x.shape[2:])))
    y = build.reshape(build.apply(Normalize(2, eps), rows), x.shape)
    return [
        _affine(call, y, weight and along(weight, 1, x), bias and along(bias, 1, x)),
        *_statistics(call, rows, [2], eps),
    ]


@operator("batch_norm", "native_batch_norm", "_native_batch_norm_legit", "instance_norm")
@operator("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def batch_norm(
    call: AtenCall,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    momentum: float,
    eps: float,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    training: bool = False,
    use_input_stats: bool = False,
    cudnn_enabled: bool = True,
) -> list[Value]:
    x = call.lift(x)
    if x.rank < 2:  # only an empty tensor may lack channels
        return [x]
    scale, shift, mean, variance = (p and along(call.lift(p), 1, x) for p in (weight, bias, running_mean, running_var))
    if (training or use_input_stats) and (mean or variance):
        raise UnsupportedError(
            "a norm that updates its running statistics is not supported; call the module's `eval()`"
        )
    if use_input_stats:
        return group_norm(call, x, x.shape[1], weight, bias, eps)
    if not mean or not variance:
        mean, variance = moments(x, axes := [0, *range(2, x.rank)])
        centred = build.div(build.sub(x, mean), build.sqrt(build.add(variance, eps)))
        return [_affine(call, centred, scale, shift), *_statistics(call, x, axes, eps)]
    factor = build.div(scale or 1, build.sqrt(build.add(variance, eps)))
    y = build.add(build.mul(x, factor), build.sub(shift or 0, build.mul(mean, factor)))
    unused = (call.declared(position) == [0] for position in range(1, len(call.results)))
    return [y, *(build.broadcast(call.lift(0), [0]) for is_empty in unused if is_empty)]
