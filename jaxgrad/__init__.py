"""Faster drop-in tile, repeat, multiply, flip, pooling, convolution, segment sum and resize."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# A checkout has no compiled modules of its own. This lets it use those of an installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxgrad import primitives
from jaxgrad._base import __version__ as __version__
from jaxgrad._base.choices import Choices
from jaxgrad._base.config import default_implementation
from jaxgrad.ops.conv import conv_general_dilated
from jaxgrad.ops.edges import segment_sum
from jaxgrad.ops.flip import flip
from jaxgrad.ops.hermitian import hermitian_complete
from jaxgrad.ops.multiply import mul, mul_conj, mul_grad, multiply
from jaxgrad.ops.pool import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from jaxgrad.ops.repeat import repeat
from jaxgrad.ops.resize import interpolate
from jaxgrad.ops.tile import tile

if TYPE_CHECKING:
    from jaxgrad._explain import explain
    from jaxgrad._explain.tuning import tune
    from jaxgrad._optimize.enable import disable, enable
    from jaxgrad._optimize.jit import jit
    from jaxgrad._optimize.optimize import optimize
else:
    _TOOLS = {
        "disable": "_optimize.enable",
        "enable": "_optimize.enable",
        "explain": "_explain",
        "jit": "_optimize.jit",
        "optimize": "_optimize.optimize",
        "tune": "_explain.tuning",
    }

    def __getattr__(name: str) -> Any:
        """Loads the tools when they are first used, which keeps the import quick."""
        if name not in _TOOLS:
            raise AttributeError(f"module 'jaxgrad' has no attribute {name!r}")
        return getattr(importlib.import_module(f"jaxgrad.{_TOOLS[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Choices",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv_general_dilated",
    "default_implementation",
    "disable",
    "enable",
    "explain",
    "flip",
    "hermitian_complete",
    "interpolate",
    "jit",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mul",
    "mul_conj",
    "mul_grad",
    "multiply",
    "optimize",
    "primitives",
    "repeat",
    "segment_sum",
    "tile",
    "tune",
]
