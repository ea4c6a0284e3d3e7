"""Matrix products and dense convolutions in the one form that `matmul.schedule` takes."""

from dataclasses import replace

from chervil.ir import build, dims, dtypes, ops
from chervil.ir.graph import Value
from chervil.ir.target import CpuTarget
from chervil.lower.codegen import loops
from chervil.lower.schedules.cpu import bfloat16, integers, packing, tiles
from chervil.lower.schedules.cpu.matmul import Product
from chervil.lower.select import im2col, views, weights


def from_matmul(a: Value, b: Value, target: CpuTarget) -> Value:
    a, b = im2col.matrices(a, b)
    if narrowed := integers.operands(a, b, target):
        left = integers.words(narrowed.left, 1, narrowed.zero)
        return _of_integers("matmul", left, 1, im2col.filled(b, -2, narrowed.per_word), narrowed, target)
    if bfloat16.takes(a, b, target) and b.shape[-2] != 1:  # an outer product, as of positions, needs every bit
        left = bfloat16.words(bfloat16.rounded(a), 1)
        return build.cast(_of_bfloat16("matmul", left, 1, im2col.filled(_folded(b), -2, 2), target), b.dtype)
    return build.cast(_of_numbers("matmul", views.with_even_steps(_widened(a)), 1, b, target), b.dtype)


def from_conv(conv: ops.Conv, x: Value, w: Value, target: CpuTarget) -> Value:
    """For channels last. The windows are a view, so nothing is copied but a padded input."""
    form = im2col.ConvAsProduct(conv, x.type, w.type)
    if narrowed := integers.operands(x, w, target):
        left = form.left(integers.words(build.pad(narrowed.left, form.pads, narrowed.zero), conv.groups, narrowed.zero))
        right = form.right(im2col.filled(w, 1, narrowed.per_word))
        return form.result(_of_integers("conv", left, form.depth_rank, right, narrowed, target))
    if bfloat16.takes(x, w, target):
        left = form.left(bfloat16.words(build.pad(bfloat16.rounded(x), form.pads), conv.groups))
        right = form.right(im2col.filled(_folded(w), 1, 2))
        return form.result(_of_bfloat16("conv", left, form.depth_rank, right, target))
    left = form.left(_padded(_widened(x), form.pads))
    return form.result(_of_numbers("conv", left, form.depth_rank, form.right(w), target))


def _widened(x: Value) -> Value:
    """The left operand is read one element at a time, which is too slow a way to widen 16-bit floats."""
    return build.cast(x, dtypes.compute_type(x.dtype))


def _padded(x: Value, pads: ops.Pads) -> Value:
    few_channels = dims.at_most(x.shape[-1], 4)
    if isinstance(x.op, ops.Transpose) and few_channels:  # a picture is read in the layout that it has
        perm = x.op.perm
        return build.transpose(build.pad(x.node.inputs[0], [pads[perm.index(i)] for i in range(x.rank)]), perm)
    if any(pair != (0, 0) for pair in pads):
        return build.pad(x, pads)
    return views.with_even_steps(x, contiguous=not few_channels)


def _of_numbers(kind: str, a: Value, depth_rank: int, b: Value, target: CpuTarget) -> Value:
    op = Product(kind, depth_rank, b.shape[-1], tiles.choose_tile(target, a.dtype, b.shape[-1]))
    blocks = weights.quantized(b)
    if blocks is None or (depth_rank > 1 and blocks.length != b.shape[-2]):
        return _product(op, a, weights.narrowest(b))
    codes = blocks.codes
    if depth_rank == 1:
        a = build.reshape(a, (*a.shape[:-1], a.shape[-1] // blocks.length, blocks.length))
        if blocks.length % loops.UNROLLED == 0 and codes.max() < 16:
            codes = codes[..., ::2, :] | codes[..., 1::2, :] << 4
    op = replace(op, kind=f"{kind}_dequantizing", depth_rank=max(depth_rank, 2))
    return _product(op, a, *map(build.constant, (codes, blocks.scales, blocks.offsets)))


def _of_integers(
    kind: str, a: Value, depth_rank: int, b: Value, narrowed: integers.Operands, target: CpuTarget
) -> Value:
    tile = tiles.choose_tile(target, a.dtype, b.shape[-1])
    if narrowed.step == "dot_uint8_small":  # its three instructions need more registers between them
        tile = replace(tile, rows=tile.rows - max(tile.vectors // 2, 1))
    op = Product(f"{kind}_int8", depth_rank, b.shape[-1], tile, narrowed.step)
    if (array := weights.constant_of(b)) is not None:  # worked out once, for the words and the correction
        b = build.constant(array)
    sums = _product(op, a, integers.right_words(b, narrowed.per_word))
    if (excess := integers.correction(narrowed, b)) is None:
        return sums
    return build.sub(sums, build.reshape(excess, (*b.shape[:-2], *[1] * (sums.rank - b.rank + 1), b.shape[-1])))


def _of_bfloat16(kind: str, a: Value, depth_rank: int, b: Value, target: CpuTarget) -> Value:
    tile = tiles.choose_tile(target, a.dtype, b.shape[-1])
    return _product(Product(f"{kind}_bf16", depth_rank, b.shape[-1], tile, "dot_bfloat16"), a, bfloat16.right_words(b))


def _folded(b: Value) -> Value:
    """So that it is still known for a constant under more views."""
    return build.constant(weights.constant_of(b))


def _product(op: Product, a: Value, *matrices: Value) -> Value:
    return build.apply(op, a, *(packing.packed(x, op.tile.columns) for x in matrices))
