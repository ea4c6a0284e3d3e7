"""OpenCL 1.2, through pyopencl."""

import os

# pyopencl's own caches are pickles. It reads this when it is imported; the drivers have caches anyway.
if "PYOPENCL_NO_CACHE" not in os.environ:
    os.environ["PYOPENCL_NO_CACHE"] = "1"
    try:
        import pyopencl  # noqa: F401
    finally:
        del os.environ["PYOPENCL_NO_CACHE"]
