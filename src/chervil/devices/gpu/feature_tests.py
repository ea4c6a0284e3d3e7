"""Tests a driver's optional features against NumPy when it opens, so that a card that differs takes the plain path.

A test is source text, since a warm start imports no compiler. It reads one buffer of words, and writes the others.
"""

import warnings

import numpy as np

from chervil.devices.gpu.driver import Driver, Shader
from chervil.errors import DeviceError
from chervil.ir.dtypes import FLOAT32, INT32, Array

_COUNT = 4096  # threads, in workgroups of any size
_NVIDIA, _AMD, _INTEL = 0x10DE, 0x1002, 0x8086


def min_subgroup_size(vendor: int) -> int:
    """A driver may give each kernel another size, so no test can find this. WebGPU promises 4."""
    return {_NVIDIA: 32, _AMD: 32, _INTEL: 8}.get(vendor, 4)


def converts_float16(driver: Driver, test: Shader) -> bool:
    """Thread i stores float i as float16, packs floats i and i ^ 1, and widens the low half of word i."""
    rng = np.random.default_rng(0)
    # Every exponent with fractions at and beside a tie, subnormal ties, and the ends of float16's range.
    exponents = np.array([0, *range(100, 145), 254, 255])[:, None] << 23
    fractions = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FE000, 0x7FEFFF, 0x7FF000, 0x7C00, 0x7E00, 0x8000, 0xFC00]
    edges = (exponents | [*fractions, *(n << shift for shift in range(13, 22) for n in (1, 3))]).ravel()
    words = np.concatenate([edges, edges | 1 << 31, rng.integers(0, 2**32, _COUNT)])[:_COUNT].astype(np.uint32)
    if (results := _run(driver, test, words)) is None:
        return False
    with np.errstate(all="ignore"):
        halves = words.view(FLOAT32).astype(np.float16)
        pairs = np.stack([halves, halves[np.arange(_COUNT) ^ 1]], 1).ravel()
        return all(map(_are_equal, results, (halves, pairs, words.astype(np.uint16).view(np.float16).astype(FLOAT32))))


def multiplies_bytes(driver: Driver, test: Shader) -> bool:
    """Thread i adds the dot product of the int8 in words i and i ^ 1 to i."""
    data = np.random.default_rng(0).integers(0, 256, (_COUNT, 4), np.uint8)
    data[:8] = np.array([128, 128, 255, 128, 127, 127, 255, 255])[:, None]
    numbers = np.arange(_COUNT, dtype=INT32)
    signed = data.view(np.int8).astype(INT32)
    sums = (signed * signed[numbers ^ 1]).sum(1, INT32) + numbers
    return _passes(driver, "8-bit dot products", test, data.view(np.uint32), sums)


def distances(size: int) -> list[int]:
    return [1 << n for n in range(size.bit_length() - 1)]


def shuffles(driver: Driver, test: Shader, size: int) -> bool:
    """Thread i makes `(2 * d + 1) * x + shuffled x` of its word, for each distance d below `size`.

    No specification says which threads share a subgroup. The schedules need those with consecutive numbers.
    """
    words = expected = np.random.default_rng(0).integers(0, 2**32, _COUNT, np.uint32)
    for d in distances(size):
        expected = (2 * d + 1) * expected + expected[np.arange(_COUNT) ^ d]
    return _passes(driver, "subgroup shuffles", test, words, expected)


def _passes(driver: Driver, feature: str, test: Shader, words: Array, expected: Array) -> bool:
    if (results := _run(driver, test, words)) is not None and _are_equal(results[0], expected):
        return True
    problem = f"the {feature} of {driver.target.description} failed a known-answer test"
    warnings.warn(f"{problem}, so kernels do without them", RuntimeWarning, stacklevel=2)
    return False


def _run(driver: Driver, test: Shader, words: Array) -> list[Array] | None:
    """None if the driver refuses the test."""
    try:
        with driver:
            blocks = [driver.allocate(4 * _COUNT) for _ in test.writes]
            for block in blocks:  # so that no result is left from an earlier test
                driver.write(block, words.reshape(-1).view(np.uint8))
            driver.launch(driver.programs([test])[test.name], blocks, [_COUNT // test.workgroup_size, 0])
            return driver.read([(block, 4 * _COUNT) for block in blocks[1:]])
    except DeviceError:
        if driver.loss:
            raise
        return None


def _are_equal(data: Array, expected: Array) -> bool:
    """In every bit, except that any NaN will do."""
    got, bits = data[: expected.nbytes].view(expected.dtype), f"u{expected.itemsize}"
    return bool(((got.view(bits) == expected.view(bits)) | (np.isnan(got) & np.isnan(expected))).all())
