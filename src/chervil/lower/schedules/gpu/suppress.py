"""Greedy non-maximum suppression, with one launch for each chunk of sorted candidates and no matrix of overlaps.

In a launch, all remaining candidates are tested in parallel against the boxes that the previous chunk kept. Then one
workgroup for each class selects within the next chunk, a box at a time.
"""

from collections.abc import Iterator

from chervil.ir import dims, kernel
from chervil.ir.dims import Dim
from chervil.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from chervil.ir.kernel import Memory
from chervil.ir.plan import ROUND
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Elements
from chervil.lower.schedules.boxes import Box, corners
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.select.suppression import Suppress

_MIN_CHUNK, _MAX_CHUNK = 32, 256
_MAX_SWEEP = 1 << 15  # candidates for one workgroup in a launch, which keeps its loops within any limit
_MIN_WORKGROUPS = 4


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    order, boxes = context.anchor.inputs[:2]
    target, (images, classes, length) = context.target, order.shape
    most = _MAX_CHUNK if target.tuning.threads_per_row > 1 else _MAX_CHUNK // 2
    most = min(most, target.max_workgroup_size, (target.shared_bytes - 64) // (4 * boxes.dtype.itemsize + 4))
    longest = int(min(max(dims.bounds(length)[1], _MIN_CHUNK), _MAX_CHUNK))
    chunk = min(1 << (longest - 1).bit_length(), 1 << (most.bit_length() - 1))
    rounds, lines = dims.ceildiv(length, chunk), images * classes

    def counts(e: Elements) -> Memory:
        """For each class: 0, then how many boxes were kept before each chunk."""
        return e.scratch("counts", INT32, lines * (rounds + 2))

    e, b = context.start(1)
    with grid.thread_index(b, (images, classes)) as (image, category):
        e.write([image, category, 0], b.index(0))
        for number in range(2):
            b.store(counts(e), (image * classes + category) * (rounds + 2) + number, b.index(0))
    yield Scheduled(e, grid.workgroups_for(b, (images, classes)))
    if rounds == 0:
        return
    wanted = dims.ceildiv(max(2 * target.tuning.min_workgroups, _MIN_WORKGROUPS), dims.maximum(lines, 1))
    parts = dims.minimum(rounds, dims.maximum(wanted, dims.ceildiv(length, _MAX_SWEEP)))
    e, b = context.start(1, chunk)
    step = _Round(context, e, b, parts)
    place = step.line * (rounds + 2) + ROUND
    with b.when(step.candidate(ROUND * chunk) >= 0):
        before, count = b.load(counts(e), place), b.load(counts(e), place + 1)
        step.suppress_remaining(before, count)
        with b.when(b.holds((step.part, 0))):
            count = step.select_in_chunk(count)
            with b.when(b.holds((b.thread, 0))):
                b.store(counts(e), place + 2, count)
                e.write([step.image, step.category, 0], count)
    yield Scheduled(e, lines * parts, rounds=rounds)


class _Round:
    """The work of one workgroup, which has a thread for each candidate of a chunk."""

    def __init__(self, context: GpuContext, e: Elements, b: GpuBuilder, parts: Dim) -> None:
        self.e, self.b, self.parts, self.op = e, b, parts, context.anchor_op(Suppress)
        self.order, self.boxes, max_boxes, max_iou = context.anchor.inputs
        images, classes, self.length = self.order.shape
        self.image, self.category, self.part = b.task(images, classes, parts)
        self.line, self.chunk, self.kept = self.image * classes + self.category, b.workgroup_size, context.anchor.output
        self.most = e.at(max_boxes, ()).at_most(b.int64(self.op.limit)).at_least(0).cast(INT32)
        self.threshold = e.at(max_iou, ())
        self.is_alive = e.scratch("alive", INT32, self.order.type.size)
        self.staged = [b.shared(self.boxes.dtype, self.chunk) for _ in range(4)]

    def candidate(self, position: Dim) -> Reg:
        return self.e.at(self.order, [self.image, self.category, self.b.alias(position, self.length)])

    def _own_candidate(self, position: Dim) -> Reg:
        b = self.b
        return self.e.guarded(
            b.holds((position + 1, self.length)), None, b.index(-1), lambda _: self.candidate(position)
        )

    def _box(self, number: Reg) -> Box:
        return corners(self.e, self.boxes, self.image, number, self.op.centred)

    def _stage(self, box: Box) -> None:
        for memory, coordinate in zip(self.staged, box):
            self.b.store(memory, self.b.thread, coordinate)

    def _overlaps(self, box: Box, slot: Reg) -> Reg:
        other = [self.b.load(memory, self.b.bind(slot, self.chunk)) for memory in self.staged]
        return _overlaps(self.b, other, box, self.threshold)

    def suppress_remaining(self, before: Reg, count: Reg) -> None:
        """Tests the remaining candidates against the kept boxes from number `before` to `count`."""
        e, b, fresh = self.e, self.b, count - before
        with b.when((count < self.most) & (b.index(b.thread) < fresh)):
            self._stage(self._box(e.load(self.kept, self.line * (1 + self.op.limit) + 1 + b.bind(before) + b.thread)))
        b.barrier()
        stride = self.parts * self.chunk
        with b.when(count < self.most), b.loop(0, dims.ceildiv(self.length - ROUND * self.chunk, stride)) as step:
            position = (ROUND + self.part) * self.chunk + step * stride + b.thread
            number, flag = self._own_candidate(position), self.line * self.length + position
            with b.when((number >= 0) & b.index(ROUND).equals(0)):
                b.store(self.is_alive, flag, b.index(1))
            with b.when((number >= 0) & (fresh > 0)), b.when(b.load(self.is_alive, flag) > 0):
                box, slot = self._box(number), b.variable(b.index(0))

                def test() -> Reg:
                    is_hit = self._overlaps(box, slot.get())
                    with b.when(is_hit):
                        b.store(self.is_alive, flag, b.index(0))
                    slot.set(following := slot.get() + 1)
                    return ~is_hit & (following < fresh)

                b.repeat(test)

    def select_in_chunk(self, before: Reg) -> Reg:
        """Keeps the first surviving candidate of the chunk and suppresses its neighbours, until none is left."""
        e, b, position = self.e, self.b, ROUND * self.chunk + self.b.thread
        number, thread = self._own_candidate(position), b.index(b.thread)
        living, chosen = b.shared(INT32, self.chunk), b.shared(INT32, 1)
        count, cursor, is_alive = b.variable(before), b.variable(b.index(0)), b.variable(b.index(0))
        box = [b.variable(b.constant(0, self.boxes.dtype)) for _ in range(4)]
        b.barrier()
        with b.when((number >= 0) & (before < self.most)):
            is_alive.set(b.load(self.is_alive, self.line * self.length + position))
            self._stage(own := self._box(number))
            for variable, coordinate in zip(box, own):
                variable.set(coordinate)
        b.store(living, b.thread, is_alive.get())

        def skip() -> Reg:
            slot = cursor.get()
            is_dead = b.load(living, b.bind(slot.at_most(self.chunk - 1))).equals(0) & (slot < self.chunk)
            cursor.set(slot + is_dead.cast(INT32))
            return is_dead

        def keep_one() -> Reg:
            b.barrier()
            with b.when(thread.equals(0)):
                cursor.set((count.get() < self.most).select(cursor.get(), self.chunk))
                b.repeat(skip)
                b.store(chosen, 0, cursor.get())
            b.emit(kernel.UniformLoad((slot := b.fresh(INT32)).register, kernel.Access(chosen, b.index(0).register)))
            with b.when(thread.equals(slot)):
                e.write([self.image, self.category, 1 + b.bind(count.get())], number)
            with b.when((thread > slot) & (is_alive.get() > 0)):
                with b.when(self._overlaps([x.get() for x in box], slot)):
                    is_alive.set(b.index(0))
                    b.store(living, b.thread, b.index(0))
            cursor.set(slot + 1)
            count.set(count.get() + (slot < self.chunk).cast(INT32))
            return slot < self.chunk

        b.repeat(keep_one)
        return count.get()


def _overlaps(b: GpuBuilder, first: Box, second: Box, threshold: Reg) -> Reg:
    """Whether the intersection over union exceeds the threshold, with each step rounded as on the host."""
    sides = [first[2 + i].at_most(second[2 + i]) - first[i].at_least(second[i]) for i in range(2)]
    result, held = b.variable(b.constant(False, BOOL)), list(map(b.variable, sides))
    with b.when((sides[0] > 0) & (sides[1] > 0)):
        # The sides come from variables, or all this would move out of the branch. `abs` prevents a fused multiply-add.
        shared = abs(held[0].get() * held[1].get())
        areas = [abs((box[2] - box[0]) * (box[3] - box[1])) for box in (first, second)]
        union = areas[0] + areas[1] - shared
        ratio = shared / union
        result.set(ratio > threshold)
        if threshold.dtype == FLOAT32:  # a GPU's division may be 2.5 units in the last place off
            terms = [b.variable(x) for x in (shared, union, threshold)]
            is_normal = (shared > 2.0**-120) & (threshold > 2.0**-100)
            with b.when(is_normal & (abs(ratio - threshold) < threshold * 2.0**-20)):
                result.set(_rounds_above(*(x.get() for x in terms)))
    return result.get()


def _rounds_above(numerator: Reg, denominator: Reg, bound: Reg) -> Reg:
    """Whether a quotient that is near `bound` exceeds the midpoint between that and the next float32, exactly."""
    bits = [x.bitcast(INT32) for x in (numerator, denominator, bound)]
    a, z, t = (((x & 0x7FFFFF) | 0x800000).cast(INT64) for x in bits)
    shift = (bits[0] >> 23) - (bits[1] >> 23) - (bits[2] >> 23) + 151
    return (a << shift.cast(INT64)) > z * (t + t + 1)
