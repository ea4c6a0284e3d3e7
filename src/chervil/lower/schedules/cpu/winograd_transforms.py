"""The transforms of Winograd's minimal filtering with three taps, along one axis."""

from collections.abc import Sequence

import numpy as np

from chervil.ir.dtypes import FLOAT32, Array, DType
from chervil.lower.codegen.builder import Reg

_MAX_CHUNK_N = 64  # output channels that go through the output transform together
_COLUMNS = 768  # of weights that are transformed at a time: few enough that NumPy's BLAS starts no threads

# F(2x2) interpolates at 0, 1, -1 and infinity, and F(4x4) at 0, +-_NEAR, +-_FAR and infinity. These have less than
# half the error of +-1 and +-2, and their powers are exact in float32.
_NEAR, _FAR = 5 / 8, 3 / 2
_GAP = _FAR**2 - _NEAR**2

# A row evaluates the filter at a point. Its divisor is Lagrange's, with the factor that the output transform omits.
FILTER: dict[int, list[list[float]]] = {
    2: [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    4: [
        [1 / (_NEAR * _FAR) ** 2, 0, 0],
        *([point**n / (-2 * _NEAR * _GAP) for n in range(3)] for point in (_NEAR, -_NEAR)),
        *([point**n / (2 * _GAP) for n in range(3)] for point in (_FAR, -_FAR)),
        [0, 0, 1],
    ],
}


def input_transform(d: Sequence[Reg]) -> list[Reg]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    outer = [d[n].fma((_NEAR * _FAR) ** 2, d[n + 2].fma(-(_NEAR**2) - _FAR**2, d[n + 4])) for n in (0, 1)]
    inner = []
    for point, other in ((_NEAR, _FAR), (_FAR, _NEAR)):
        even, odd = d[2].fma(-(other**2), d[4]), d[1].fma(-(other**2), d[3])
        inner += [odd.fma(point, even), odd.fma(-point, even)]
    return [outer[0], *inner, outer[1]]


def output_transform(m: Sequence[Reg]) -> list[Reg]:
    plus, minus = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + plus, minus - m[3]]
    # The near pair comes multiplied by _NEAR and the far pair by _FAR**2, which saves two multiplications.
    far_plus, far_minus = m[3] + m[4], m[3] - m[4]
    return [
        far_plus.fma(_FAR**-2, plus.fma(1 / _NEAR, m[0])),
        far_minus.fma(1 / _FAR, minus),
        plus.fma(_NEAR, far_plus),
        far_minus.fma(_FAR, minus.fma(_NEAR**2, m[5])),
    ]


def panels_of(w: Array, nr: int) -> Array:
    """[outputs, channels, *taps] as [panels, taps, channels, NR]."""
    filled = np.pad(w, [(0, -len(w) % nr)] + [(0, 0)] * (w.ndim - 1)) if len(w) % nr else w
    return np.ascontiguousarray(filled.reshape(-1, nr, w.shape[1], w[0, 0].size).transpose(0, 3, 2, 1))


def transformed(plain: Array, transform: Array, dtype: DType = FLOAT32) -> Array:
    """[chunks, points, panels, channels, NR], for a transform of [points, taps]."""
    panels, _, channels, nr = plain.shape
    per_chunk = max(n for n in range(1, max(_MAX_CHUNK_N // nr, 1) + 1) if panels % n == 0)
    result = np.empty((panels // per_chunk, len(transform), per_chunk, channels, nr), dtype)
    flat = result.reshape(*result.shape[:3], -1)
    for panel, taps in enumerate(plain.reshape(panels, plain.shape[1], -1)):
        for part in (slice(start, start + _COLUMNS) for start in range(0, channels * nr, _COLUMNS)):
            flat[panel // per_chunk, :, panel % per_chunk, part] = transform @ taps[:, part]
    return result
