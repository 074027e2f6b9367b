"""`python -m jaxgrad run`: runs a script as `python` would, with jaxgrad enabled.

JAX and NumPy read the environment as they are imported, and a script may set that first. So this
file imports neither, and `jaxgrad/__init__.py` holds its own imports back for this command.
"""

import builtins
import contextlib
import importlib.util
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any


def run(
    command: list[str], is_module: bool, keep_memory: bool, budget: float | None, out: Path | None
) -> None:
    """`command` is the script or the module, and its arguments. With a `budget`, it explains."""
    with contextlib.ExitStack() as reports:

        def start() -> None:
            import jaxgrad

            jaxgrad.enable(keep_memory=keep_memory)
            if budget:
                from jaxgrad._explain import script

                reports.enter_context(script.explaining(out, budget))

        hook = _AfterImport(start)
        try:
            _as_python(command, is_module)
        finally:
            if budget and hook in sys.meta_path:
                importlib.import_module("jaxgrad")  # Its report says that nothing was jitted.


class _AfterImport:
    """An import hook. It calls `then` once, when the first import of JAX or of jaxgrad ends."""

    def __init__(self, then: Callable[[], None]) -> None:
        if "jax" in sys.modules:  # As under a `sitecustomize` that imports it.
            then()
            return
        # The package that was imported for this command is hollow. The script may not find it again
        # by its name, since the current folder leaves the path.
        self._then, self._own_file = then, sys.modules["jaxgrad"].__file__
        self._is_importing = False
        for name in [name for name in sys.modules if name.partition(".")[0] == "jaxgrad"]:
            del sys.modules[name]
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = None
        if name == "jaxgrad":
            spec = importlib.util.spec_from_file_location(name, self._own_file)
        elif name == "jax":
            others = (finder for finder in sys.meta_path if finder is not self)
            spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._execute(execute, module)
        return spec

    def _execute(self, execute: Callable[[Any], None], module: types.ModuleType) -> None:
        """Each of the two imports the other, and only the outer import counts."""
        if self._is_importing or self not in sys.meta_path:
            return execute(module)
        self._is_importing = True
        try:
            execute(module)
            self._then()
            sys.meta_path.remove(self)
        finally:
            self._is_importing = False


def _as_python(command: list[str], is_module: bool) -> None:
    sys.argv, target = command, command[0]
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        del sys.path[0]
    if pkgutil.get_importer(target):  # A folder or an archive.
        runpy.run_path(target, run_name="__main__")
        return
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
    # Not `runpy`, which leaves `__file__` relative, and takes the module away before exit handlers
    # and other threads are done with it.
    path = os.path.join(os.getcwd(), target)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))
