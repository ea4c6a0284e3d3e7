"""What `import onnxruntime` finds in the child processes of a program that called `chervil.onnxruntime.install`."""

import os
import sys
import warnings
from functools import partial
from importlib import import_module
from importlib.util import find_spec

del sys.modules[__name__]
if find_spec("chervil"):
    import chervil.onnxruntime

    chervil.onnxruntime.install()
else:  # the child belongs to another environment
    warnings.warn(f"{sys.executable} has no Chervil, so it uses its own onnxruntime", RuntimeWarning, stacklevel=2)
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]

# A thread that waited for this import gets this module, and not its replacement.
__getattr__ = partial(getattr, import_module(__name__))
