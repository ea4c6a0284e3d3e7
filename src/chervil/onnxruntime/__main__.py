"""Runs a Python program with Chervil as its `onnxruntime`."""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import NoReturn

from chervil.onnxruntime import install

_USAGE = "usage: python -m chervil.onnxruntime (SCRIPT | -m MODULE | -c CODE) [ARGS...]"


def _main(arguments: list[str]) -> None:
    match arguments:
        case ["-h" | "--help", *_]:
            print(f"{_USAGE}\n\n{__doc__}")
        case ["-m", module, *rest]:
            _prepare([module, *rest], os.getcwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            _prepare(["-c", *rest], "")
            _run(code, "<string>")
        case [script, *_] if not script.startswith("-"):
            _run_script(os.path.abspath(script), arguments)
        case _:
            _refuse(_USAGE)


def _run_script(path: str, arguments: list[str]) -> None:
    if pkgutil.get_importer(path):  # a folder or a zip file
        _prepare(arguments, path)
        runpy.run_path(path, run_name="__main__")
        return
    loader = SourceFileLoader("__main__", path)
    try:
        code = loader.get_data(path)
    except OSError as error:
        _refuse(f"cannot open {arguments[0]!r}: {error.strerror}")
    _prepare(arguments, os.path.dirname(os.path.realpath(path)))
    _run(code, path, __file__=path, __loader__=loader)


def _prepare(arguments: list[str], folder: str) -> None:
    sys.argv[:] = arguments
    if not sys.flags.safe_path:
        sys.path[0] = folder
    install()


def _run(code: str | bytes, filename: str, **names: object) -> None:
    """runpy would take `__main__` back when the code ends, though its threads may go on to start workers."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(names, __builtins__=builtins)
    exec(compile(code, filename, "exec"), vars(main))


def _refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    _main(sys.argv[1:])
