"""Greedy non-maximum suppression, with a task for each class of each image.

The candidates leave a heap from the best down, so only those that are reached are sorted. Each is tested against the
kept boxes, a vector at a time.
"""

from collections.abc import Iterator

from chervil.ir.dtypes import BOOL, INT32, INT64
from chervil.lower.codegen import loops
from chervil.lower.codegen.builder import Reg
from chervil.lower.schedules import boxes as geometry
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks
from chervil.lower.schedules.cpu.heap import Heap
from chervil.lower.select.suppression import NO_CANDIDATE, SuppressByKeys


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    op, (keys, boxes, max_boxes, max_iou) = context.anchor_op(SuppressByKeys), context.anchor.inputs
    e, (images, classes, length) = context.elements(context.target.lanes(INT32)), keys.shape
    b, heap = e.builder, Heap(e, length)
    image, category = b.task(images, classes)
    (lanes,) = tasks.scratch_arrays(e, INT32, (b.lanes,), name="lanes")
    for position, mask in loops.vectors(b, length):
        vector = e.at(keys, [image, category, position], mask)
        vector = vector if mask is None else mask.select(vector, NO_CANDIDATE)
        with b.when((vector < NO_CANDIDATE).any()):
            lanes.store([b.lane], vector)
            with b.loop(0, b.lanes) as lane:
                key, size = lanes.load(lane), heap.size.get()
                heap.items.store([b.bind(size)], (key.cast(INT64) << 32) | (b.index(position).first() + b.index(lane)))
                heap.size.set(size + (key < NO_CANDIDATE).cast(INT64))
    heap.build()

    kept = list(tasks.scratch_arrays(e, boxes.dtype, *[(op.limit + b.lanes,)] * 5, name="kept"))
    count, most = b.variable(b.index(0)), e.at(max_boxes, ()).at_most(b.index(op.limit))

    def goes_on() -> Reg:
        return (heap.size.get() > 0) & (count.get() < most)

    def consider() -> Reg:
        number, before = heap.pop().cast(INT32), count.get()
        box = geometry.corners(e, boxes, image, number.cast(INT64), op.centred)
        area, start = (box[2] - box[0]) * (box[3] - box[1]), b.variable(b.index(0))
        is_hit = b.variable(b.constant(False, BOOL))

        def test() -> Reg:
            slots = b.bind(start.get()) + b.lane
            *other, other_area = (x.load(slots) for x in kept)
            height, width = (
                (other[2 + i].at_most(box[2 + i]) - other[i].at_least(box[i])).at_least(0.0) for i in (0, 1)
            )
            overlaps = height * width / (other_area + area - height * width) > e.at(max_iou, ())
            is_hit.set(hit := (overlaps & (b.index(slots) < before)).any())
            start.set(following := start.get() + b.lanes)
            return ~hit & (following < before)

        b.repeat(test)
        with b.when(~is_hit.get()):
            for array, value in zip(kept, (*box, area)):
                array.store([b.bind(before)], value)
            e.write([image, category, 1 + b.bind(before)], number)
            count.set(before + 1)
        return goes_on()

    with b.when(goes_on()):
        b.repeat(consider)
    e.write([image, category, 0], count.get().cast(INT32))
    yield Scheduled(e, images * classes)
