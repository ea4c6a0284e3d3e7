"""Rotary position embeddings (RoPE): their frequencies under each scaling, and their place in a graph."""

import math
from dataclasses import replace

import numpy as np

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building.common import flipped, merged, reshape_axis, split
from chervil.formats.llm.fields import MAX_CONTEXT, Fields
from chervil.frozen import frozen
from chervil.ir import build
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, Array
from chervil.ir.graph import Value


@frozen
class Rope:
    """Element i of a head is rotated with element i + len(frequencies), by position * frequencies[i].

    Two scalings depend on whether a run ends beyond the `original` context. LongRoPE then takes its `long` frequencies
    for all of the run's tokens, and dynamic NTK scaling raises the base, by its `dynamic` factor.
    """

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    original: int = 0
    long: tuple[float, ...] = ()
    dynamic: float = 0.0

    def divided_by(self, factors: Array | float) -> "Rope":
        if not np.all(np.isfinite(factors) & (np.asarray(factors) > 0)):
            raise ModelError("RoPE's frequency factors must be positive")
        return replace(self, frequencies=tuple(np.divide(self.frequencies, factors).tolist()))

    def with_long(self, short: Array, long: Array, original: int) -> "Rope":
        return replace(self.divided_by(short), original=original, long=self.divided_by(long).frequencies)

    def tables(self, past: Dim, tokens: Dim) -> tuple[Value, Value]:
        """The cosines and the signed sines for `rotate`."""
        count, frequencies = len(self.frequencies), build.constant(self.frequencies, FLOAT32)
        length = build.sizes([past + tokens], ())
        if self.long:
            frequencies = build.where(
                build.less(self.original, length), build.constant(self.long, FLOAT32), frequencies
            )
        if self.dynamic:
            excess = build.cast(build.maximum(build.sub(length, self.original), 0), FLOAT32)
            stretch = build.add(build.mul(excess, self.dynamic / self.original), 1)
            powers = build.constant(np.linspace(0, -1, count), FLOAT32)
            frequencies = build.mul(frequencies, build.elementwise("pow", stretch, powers))
        angles = build.mul(build.cast(build.add(build.iota(tokens, 0, 4), past), FLOAT32), frequencies)
        signs = build.constant([[-self.magnitude], [self.magnitude]], FLOAT32)
        cos, sin = build.elementwise("cos", angles), build.elementwise("sin", angles)
        return build.mul(cos, self.magnitude), build.mul(sin, signs)


def rotate(x: Value, cos: Value, sin: Value) -> Value:
    """x is [tokens, heads, head_dim]. Elements beyond the tables' pairs stay as they are."""
    count, head_dim = cos.shape[3], x.shape[2]
    rotary, rest = split(x, 2, [2 * count, head_dim - 2 * count])
    pairs = reshape_axis(rotary, 2, 2, count)
    rotated = merged(build.add(build.mul(pairs, cos), build.mul(flipped(pairs, 2), sin)), 2)
    return rotated if rest.shape[2] == 0 else build.concat([rotated, rest], 2)


def plain(base: float, width: int) -> Rope:
    if width < 2 or width % 2:
        raise ModelError(f"RoPE turns pairs, so it cannot apply to {width} elements of a head")
    return Rope(tuple((base ** -(np.arange(0, width, 2) / width)).tolist()))


def scaled(parameters: Fields, width: int, context: int) -> Rope:
    """From parameters with the names that transformers gives them."""
    kind, base = parameters.get("rope_type", "default"), parameters.number("rope_theta", above=1)
    rope, original = plain(base, width), parameters.count("original_max_position_embeddings", context, MAX_CONTEXT, 2)
    rotations = np.array(rope.frequencies) * original / (2 * math.pi)  # of each pair, within the original context
    if kind == "default":
        return rope
    if kind == "linear":
        return rope.divided_by(parameters.number("factor"))
    if kind == "dynamic":
        return replace(rope, original=context, dynamic=parameters.number("factor"))
    if kind == "llama3":
        low = parameters.number("low_freq_factor")
        high = parameters.number("high_freq_factor", above=low)
        return _interpolated(rope, parameters.number("factor"), (high - rotations) / (high - low))
    factor = parameters.number("factor", context / original)
    if kind == "yarn":
        return _yarn(rope, parameters, factor, base, rotations[0])
    if kind == "longrope":
        short, long = (np.array(parameters.items(f"{x}_factor", width // 2, float, int)) for x in ("short", "long"))
        magnitude = math.sqrt(1 + math.log(max(factor, 1), original))
        return replace(
            rope.with_long(short, long, original), magnitude=parameters.number("attention_factor", magnitude)
        )
    raise UnsupportedError(f"the RoPE scaling {kind!r:.60} is not supported")


def _interpolated(rope: Rope, factor: float, ramp: Array) -> Rope:
    """A frequency stays where the ramp is 0, and is divided by the factor where it is 1."""
    return rope.divided_by(1 / (1 + np.clip(ramp, 0, 1) * (1 / factor - 1)))


def _yarn(rope: Rope, parameters: Fields, factor: float, base: float, max_rotations: float) -> Rope:
    def correction_dim(key: str, default: float) -> float:
        """The fractional index of the pair that makes so many rotations."""
        return count * math.log(max_rotations / parameters.number(key, default), base)

    def mscale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    count = len(rope.frequencies)
    first, last = correction_dim("beta_fast", 32), correction_dim("beta_slow", 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last, magnitude = max(first, 0), min(last, 2 * count - 1), mscale(1)
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        magnitude = mscale(parameters.number("mscale")) / mscale(parameters.number("mscale_all_dim"))
    interpolated = _interpolated(rope, factor, (np.arange(count) - first) / (last - first or 0.001))
    return replace(interpolated, magnitude=parameters.number("attention_factor", magnitude))
