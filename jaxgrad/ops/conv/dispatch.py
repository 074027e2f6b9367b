"""When the kernels of convolution win."""

import math
from dataclasses import replace

from jaxgrad._core import rules
from jaxgrad._core.rules import Rule, Runs, Use
from jaxgrad.ops.conv.spec import Convolution

# Lanes hold outputs, and with fewer than this most of them idle.
_FEW_OUTPUTS = 8
# With channels first, the kernel moves each map by itself. That outweighs so few positions.
_TINY_MAP = 4
# The XLA version has a product for each tap.
_FEW_TAPS = 25
# On fewer bytes than this, a product for each tap takes less time than a kernel's set-up.
_SMALL_STENCIL_BYTES = 64 << 10
# Inside a loop XLA's convolution is so slow that it wins only if the loop is compiled whole.
_TINY_LOOP_BYTES = 2 << 10


def _is_better_as_product(spec: Convolution, for_filter: bool = False) -> bool:
    """Otherwise the kernel is quicker, since it moves no maps and has the lanes filled."""
    if spec.taps == 1 and not for_filter and (spec.inputs * spec.outputs == 1 or _is_tiny(spec)):
        return True  # For each group.
    if not spec.is_matrix_product:
        return False
    idles = spec.outputs < _FEW_OUTPUTS and not spec.cuts_patches
    return spec.has_one_window or _is_tiny(spec) or (idles and not for_filter)


def _positions(spec: Convolution) -> int:
    """In a map of x or of y, whichever has fewer."""
    return min(math.prod(getattr(a, end) for a in spec.axes) for end in ("size", "count"))


def _is_tiny(spec: Convolution) -> bool:
    return not spec.channels_last and _positions(spec) <= _TINY_MAP


def _is_small_stencil(use: Use) -> bool:
    is_stencil = use.spec.inputs == use.spec.outputs == 1 and use.spec.taps <= _FEW_TAPS
    return is_stencil and use.neighbours.in_loop and use.call.nbytes < _SMALL_STENCIL_BYTES


_NEARLY_ALWAYS = (
    rules.SMALL_LOOP.where(
        f"Under {_TINY_LOOP_BYTES >> 10} KiB, inside a loop",
        lambda use: use.neighbours.in_loop and use.call.nbytes < _TINY_LOOP_BYTES,
    ),
    *rules.NEARLY_ALWAYS[1:],
)
_PRODUCT = Rule("product", Runs.XLA_VERSION, "it is a matrix product, which XLA runs well")
_SIDE_BY_SIDE = "with windows side by side, and one window or such tiny maps"
FOR_MAPS = (
    _PRODUCT.where(
        f"One tap, from one channel to one in each group or on maps of up to {_TINY_MAP} positions "
        f"with channels first; ungrouped {_SIDE_BY_SIDE}, or spread out into under "
        f"{_FEW_OUTPUTS} channels",
        lambda use: _is_better_as_product(use.spec),
    ),
    Rule(
        "small_stencil",
        Runs.XLA_VERSION,
        "XLA fuses a term for each tap into the loop",
        f"Up to {_FEW_TAPS} taps from one channel to one in each group, under "
        f"{_SMALL_STENCIL_BYTES >> 10} KiB, inside a loop",
        _is_small_stencil,
    ),
    *_NEARLY_ALWAYS,
)
FOR_FILTER = (
    _PRODUCT.where(
        f"Ungrouped {_SIDE_BY_SIDE}", lambda use: _is_better_as_product(use.spec, for_filter=True)
    ),
    *_NEARLY_ALWAYS,
)

# Where the filter's gradient has no kernel, each of the two is decided by itself.
FOR_FILTER_AND_BIAS = tuple(
    rule if rule.runs is Runs.KERNEL else replace(rule, runs=Runs.AS_WRITTEN) for rule in FOR_FILTER
)


def is_pipelined(spec: Convolution) -> bool:
    return spec.outputs >= _FEW_OUTPUTS
