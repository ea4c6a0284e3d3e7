"""DLPack capsules of host memory, as arrays."""

from typing import Any

import numpy as np

from chervil.ir.dtypes import Array


class _Exported:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, /, **_: Any) -> Any:
        return self._capsule


def array_in(capsule: Any) -> Array:
    """NumPy takes only a producer, and not the capsule that one gave."""
    return np.from_dlpack(_Exported(capsule))
