"""Chooses a tensor-core matmul's block sizes, pipeline depth and split-K, from a model of its time."""

from collections.abc import Iterator

from chervil.frozen import frozen
from chervil.ir import dims
from chervil.ir.dims import Dim
from chervil.ir.target.matrix import TensorCores
from chervil.lower.schedules.gpu.tensor_cores.shared_tiles import CHUNK_BYTES, WARP
from chervil.lower.size_estimates import estimate

# Block M and N, and the warps along each. A warp's 64 x 64 sums take half of its registers.
_BLOCKS = (
    (128, 256, 2, 4),
    (128, 128, 2, 2),
    (128, 64, 2, 2),
    (64, 64, 2, 2),
    (128, 32, 4, 1),
    (32, 32, 2, 2),
    (16, 32, 1, 2),
)
_MIDDLE = (64, 64, 2, 2)
_LOAD_COST = 64  # of bringing an element from L2, in multiplications: about 40 bytes against 1,300 in an H100's cycle
_MIN_WIDEST_K_BYTES = 2048  # the widest block has a multiprocessor to itself, so nothing hides its epilogue
_MIN_WIDEST_N = 2048  # for the widest block to serve all large sizes of M
_MAX_SUMS_BESIDE_COPIES = 64 * 32  # of a warp. With more, a thread copies half as many chunks for each stage.
_MAX_SPLIT_OPERAND_SUMS = 32 * 32  # of a warp, whose operands then take three times the registers
_MIN_STAGES, _MAX_STAGES = 3, {8: 4, 4: 6}  # by the chunks of a row
_MIN_SPLIT_BYTES = 1024  # of K. Less takes no longer than the launch that adds the partial sums.
_MAX_SPLITS = 16
_LARGE_SIZE = 1024


@frozen
class Problem:
    batch: Dim
    m: Dim
    n: Dim
    k_bytes: Dim  # of a row of A
    uses_registers: bool  # for a convolution's indices, or on an operand's way to shared memory
    products: int


@frozen
class Tiling:
    block_m: int
    block_n: int
    warps_m: int
    warps_n: int
    chunks: int  # of a row of A in one stage
    stages: int
    shared_bytes: int  # that it may use

    @property
    def threads(self) -> int:
        return self.warps_m * self.warps_n * WARP

    def blocks(self, problem: Problem) -> Dim:
        return problem.batch * dims.ceildiv(problem.m, self.block_m) * dims.ceildiv(problem.n, self.block_n)


@frozen
class Variant:
    tiling: Tiling
    is_chosen: Dim  # 1 or 0, by the sizes of a run
    splits: Dim


def variants(problem: Problem, cores: TensorCores) -> Iterator[Variant]:
    """One for static sizes. Otherwise the best for the smallest and for large sizes, and one between them."""
    tilings = {x: found for x in _BLOCKS if (found := _tiling(x, problem, cores))}
    costs = {x: _cost(tiling, problem, cores) for x, tiling in tilings.items()}
    symbols = dims.symbols_of(*costs.values())
    if symbols and estimate(problem.n) < _MIN_WIDEST_N:
        costs.pop(_BLOCKS[0], None)
    ends = [min(costs, key=lambda x: dims.evaluate(costs[x], _sizes(symbols, size))) for size in (1, _LARGE_SIZE)]
    areas = [m * n for m, n, _, _ in (ends[0], _MIDDLE, ends[1])]
    chosen = list(dict.fromkeys([ends[0], *[_MIDDLE] * (areas[0] < areas[1] < areas[2]), ends[1]]))
    for position, x in enumerate(chosen):
        wins = [dims.less(costs[x], costs[y] + (n > position)) for n, y in enumerate(chosen) if y != x]
        may_split = x[0] * x[1] <= areas[1] or len(chosen) == 1
        splits = _splits(tilings[x], problem, cores, symbols) if may_split else 1
        yield Variant(tilings[x], dims.minimum(1, *wins), splits)


def _sizes(symbols: frozenset[dims.Symbol], size: int) -> dict[dims.Symbol, int]:
    return {x: int(min(max(size, dims.bounds(x)[0]), dims.bounds(x)[1])) for x in symbols}


def _tiling(block: tuple[int, int, int, int], problem: Problem, cores: TensorCores) -> Tiling | None:
    """Rows of 128 bytes are whole cache lines. Where those leave too few stages, rows have 64."""
    is_widest, sums_per_warp = block == _BLOCKS[0], block[0] * block[1] // (block[2] * block[3])
    lacks_registers = problem.uses_registers and sums_per_warp > _MAX_SUMS_BESIDE_COPIES
    if is_widest and (problem.uses_registers or not dims.at_most(_MIN_WIDEST_K_BYTES, problem.k_bytes)):
        return None
    if problem.products > 1 and sums_per_warp > _MAX_SPLIT_OPERAND_SUMS:
        return None
    budget = cores.shared_bytes if is_widest else cores.shared_bytes // 2
    for chunks, deepest in _MAX_STAGES.items():
        fewest, most = (_MIN_STAGES, deepest) if cores.has_async_copies else (2, 2)
        row_bytes = chunks * CHUNK_BYTES
        stages = min(budget // ((block[0] + block[1]) * row_bytes), most)
        is_too_long = dims.at_most(problem.k_bytes, row_bytes // 2) or lacks_registers
        if stages >= fewest and not (chunks == 8 and is_too_long):
            needed = dims.ceildiv(problem.k_bytes, row_bytes) + 1
            return Tiling(*block, chunks, min(stages, needed) if isinstance(needed, int) else stages, budget)
    return None


def _cost(t: Tiling, problem: Problem, cores: TensorCores) -> Dim:
    """Loads and multiplications overlap, though not wholly."""
    shorter, longer = sorted((problem.products * t.block_m * t.block_n, _LOAD_COST * (t.block_m + t.block_n)))
    return dims.ceildiv(t.blocks(problem), cores.multiprocessors) * (longer + shorter // 4)


def _splits(t: Tiling, problem: Problem, cores: TensorCores, symbols: frozenset[dims.Symbol]) -> Dim:
    """Split-K gives work to the multiprocessors that would be idle."""
    most = min(estimate(problem.k_bytes) // _MIN_SPLIT_BYTES, _MAX_SPLITS)
    idle = cores.multiprocessors // dims.maximum(t.blocks(problem), 1)
    splits = dims.maximum(dims.minimum(idle, most), 1)
    return splits if dims.evaluate(splits, _sizes(symbols, 1)) > 1 else 1
