"""Views, padding and indices that come from data: right answers, and no access outside a buffer."""

import numpy as np
import pytest
from kernel_harness import check, compile_for, every_device, noise, weights

from chervil.errors import InputError
from chervil.ir import build
from chervil.ir.dims import Symbol
from chervil.ir.graph import CheckFailed, Graph, originating

M, N = Symbol("m"), Symbol("n")
SIZES = [{M: m, N: n} for m, n in [(1, 1), (3, 8), (2, 21), (0, 5), (5, 0), (70, 300)]]


@every_device
@pytest.mark.parametrize("pads", [((1, 2), (0, 0)), ((0, 0), (8, 8)), ((0, 1), (19, 3)), ((N, 0), (0, M))])
def test_padding(on, pads):
    check(lambda x: build.pad(build.exp(x), pads, 2.5), (M, N), sizes=SIZES, on=on)


@every_device
def test_padding_around_a_view_that_repeats_elements(on):
    def padded(x):
        return build.pad(build.reshape(build.broadcast(x, (M, 16)), (16 * M,)), [(24, 24)])

    check(padded, (M, 1), sizes=SIZES, on=on)


@every_device
def test_chains_of_views(on):
    def views(x):
        flipped = build.slice_axis(x, 1, N - 1, (N + 1) // 2, -2)
        mixed = build.reshape(build.transpose(x, (1, 0)), (M, N))
        return flipped, mixed, build.concat([mixed, flipped, build.exp(x)], 1), x, x

    check(views, (M, N), sizes=SIZES, on=on)


def lookup(on, axis, scatters=False):
    table, indices = build.parameter("table", np.float32, (M, N)), build.parameter("indices", np.int64, (Symbol("k"),))
    with originating("lookup"):
        found = build.gather(table, [indices], axis)
        if scatters:
            found = build.scatter(table, build.broadcast(weights(), found.shape), [indices], "add")
    return compile_for(Graph((table, indices), (found,)), on)


@every_device
@pytest.mark.parametrize(("axis", "scatters"), [(0, False), (1, False), (0, True)])
def test_indices_from_data(on, axis, scatters):
    compiled, table = lookup(on, axis, scatters), noise((11, 11))
    good = np.array([0, 10, -1, -11, 3, 3, 3, 7, 2, 9, 1, 0, 5, 4, 6, 8, 10, 2, 3])
    compiled.check([table, good])
    for position, bad in [(0, 11), (9, -12), (18, 2**63 - 1), (18, -(2**63))]:
        indices = good.copy()
        indices[position] = bad
        for side in (0, 1):
            with pytest.raises(InputError, match=f"node 'lookup': index {bad} is out of range for an axis of size 11"):
                compiled.run_fenced([table, indices], side, 2)
    compiled.check([table, good])


@every_device
def test_any_index_into_an_empty_axis_is_out_of_range(on):
    with pytest.raises(InputError, match="index 0 is out of range for an axis of size 0"):
        lookup(on, 0).run_fenced([noise((0, 9)), np.zeros(3, np.int64)], 1, 1)


@every_device
def test_sizes_are_checked_before_any_kernel_runs(on):
    compiled = check(build.add, (M,), (N,), sizes=[{M: 9, N: 9}, {M: 1, N: 9}, {M: 9, N: 1}, {M: 0, N: 1}], on=on)
    with pytest.raises(CheckFailed) as failure:
        compiled.run_fenced([noise((9,)), noise((4,))], 1, 1)
    assert {failure.value.left, failure.value.right} == {4, 9}


@every_device
def test_an_executable_refuses_arrays_that_do_not_fit_its_ports(on):
    compiled = check(build.add, (N, 3), (N, 3), sizes=[{N: 2}], on=on)
    for shape in [(3, 3), (2, 4), (2,), ()]:
        with pytest.raises(InputError, match="input 'x1' must be float32"):
            compiled.run([noise((2, 3)), noise(shape)])
