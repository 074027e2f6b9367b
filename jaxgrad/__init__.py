"""Faster drop-in ops for JAX, and one line that finds them in an unedited model."""

import importlib
import pkgutil
import sys
from typing import TYPE_CHECKING, Any

# A checkout has no compiled modules of its own. This lets it use those of an installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

# `python -m jaxgrad run` must not import JAX before its script does, and imports this again then.
# While Python looks for the module of `-m`, that flag stands in the place of its name.
_is_run = sys.argv[:2] == ["-m", "run"] and sys.orig_argv[-len(sys.argv)].endswith("jaxgrad")
if not _is_run or "jax" in sys.modules:
    from jaxgrad import primitives as primitives
    from jaxgrad._base import __version__ as __version__
    from jaxgrad._base.choices import Choices as Choices
    from jaxgrad._base.config import default_implementation as default_implementation
    from jaxgrad.ops.attention import *
    from jaxgrad.ops.conv import *
    from jaxgrad.ops.cross_entropy import *
    from jaxgrad.ops.edges import *
    from jaxgrad.ops.flip import *
    from jaxgrad.ops.hermitian import *
    from jaxgrad.ops.multiply import *
    from jaxgrad.ops.norm import *
    from jaxgrad.ops.pool.average import *
    from jaxgrad.ops.pool.maximum import *
    from jaxgrad.ops.repeat import *
    from jaxgrad.ops.resize import *
    from jaxgrad.ops.tile import *

if TYPE_CHECKING:
    from jaxgrad._explain import explain as explain
    from jaxgrad._optimize.enable import disable as disable
    from jaxgrad._optimize.enable import enable as enable
    from jaxgrad._optimize.jit import jit as jit
    from jaxgrad._optimize.optimize import optimize as optimize
    from jaxgrad._tune.step import tune as tune
else:
    _TOOLS = {
        "disable": "_optimize.enable",
        "enable": "_optimize.enable",
        "explain": "_explain",
        "jit": "_optimize.jit",
        "optimize": "_optimize.optimize",
        "tune": "_tune.step",
    }

    def __getattr__(name: str) -> Any:
        """Loads the tools when they are first used, which keeps the import quick."""
        if name not in _TOOLS:
            raise AttributeError(f"module 'jaxgrad' has no attribute {name!r}")
        return getattr(importlib.import_module(f"jaxgrad.{_TOOLS[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

    _own = (
        n for n, x in list(globals().items()) if getattr(x, "__module__", "").startswith(__name__)
    )
    __all__ = sorted({"primitives", *_own, *_TOOLS} - {"__dir__", "__getattr__"})
