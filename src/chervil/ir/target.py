"""What a device can do, as data. Everything that a schedule may depend on is here, and joins the cache key."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    device: str
    isa: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    cache_bytes: int  # the largest cache that a core has to itself
    converts_float16: bool = True
    byte_dot: str = ""  # the kernel function that multiplies bytes fastest, if one beats "dot_int16"
    channels_last: bool = True
