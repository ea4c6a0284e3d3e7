"""Finds a GPU's tuning: in a saved engine, then in the cache, else by a search."""

from dataclasses import asdict

from chervil.devices.device import Device
from chervil.devices.gpu import Gpu
from chervil.formats.chv import Archive
from chervil.ir.target import GpuTarget, Tuning, target_from_json
from chervil.runtime.cache import Cache, compiler_identity
from chervil.runtime.compiler import current_progress


def tuned(device: Device, cache: Cache | None, archive: Archive | None) -> Device:
    """A search may end elsewhere each time, and sum in another order. Its result is kept so that the bits stay."""
    if not isinstance(device, Gpu):
        return device
    if archive and archive.index["compiler"] == compiler_identity():
        saved = target_from_json(archive.index["target"])
        if isinstance(saved, GpuTarget) and device.can_run(saved):
            return Gpu(device.driver, device.allocator.budget, saved.tuning)
    if cache is None:
        return device
    key = f"tuning {device.driver.target}"
    if (record := cache.get(key)) is None:
        from chervil.devices.gpu.search import search

        record = asdict(search(device.driver, lambda done, total: current_progress()("tuning", done, total)))
        cache.put(key, record, {})
    return Gpu(device.driver, device.allocator.budget, Tuning(**record))
