"""When the kernels of a product and of its gradients beat XLA."""

import jax.numpy as jnp

from jaxgrad._core import rules
from jaxgrad._core.neighbours import Place
from jaxgrad._core.rules import Rule, Runs, Use

# The XLA version writes a float16 sum over so few channels out, and that is quicker.
_FEW_CHANNELS = 4


def _scales_by_constant(use: Use) -> bool:
    factors = zip(use.call.operands, use.neighbours.operands, strict=True)
    return any(factor.size == 1 and place is Place.CONSTANT for factor, place in factors)


PRODUCT_ON_CPU = (
    Rule(
        "constant",
        Runs.AS_WRITTEN,
        "XLA scales by a constant in place",
        "A factor is a constant scalar",
        _scales_by_constant,
    ),
    *rules.WHERE_FREE,
)


def has_large_gradient(use: Use) -> bool:
    """Whether a factor is broadcast, so that its gradient is a large sum."""
    [product], factors = (
        use.call.results,
        zip(use.call.operands, use.neighbours.operands, strict=True),
    )
    spread = any(x.size < product.size and place is not Place.CONSTANT for x, place in factors)
    large = 2 * product.nbytes >= rules.MIN_BYTES
    return spread and large and jnp.issubdtype(product.dtype, jnp.floating)


def _summed_shapes(use: Use) -> set[tuple[int, ...]]:
    return {result.shape for result in use.call.results} - {use.call.operands[0].shape}


def _full_places(use: Use) -> list[Place]:
    """Those of dout, and of each factor that is as large."""
    buffers, places = use.call.operands, use.neighbours.operands
    return [place for x, place in zip(buffers, places, strict=True) if x.size == buffers[0].size]


def _is_over_few_channels(use: Use) -> bool:
    *rows, channels = (dout := use.call.operands[0]).shape or (1,)
    is_few = _summed_shapes(use) == {(*rows, 1)} and channels <= _FEW_CHANNELS
    return is_few and dout.dtype == jnp.float16


def _needs_no_full_array(use: Use) -> bool:
    """XLA does without it in an outer product, and keeps a complex one in two parts."""
    dout = use.call.operands[0]
    is_outer = len(_full_places(use)) == 1 and all(y.size < dout.size for y in use.call.results)
    return is_outer or jnp.issubdtype(dout.dtype, jnp.complexfloating)


SUMS_ON_CPU = (
    rules.SMALL,
    *rules.among([rules.IN_MEMORY], "With no sum", lambda use: not _summed_shapes(use)),
    Rule(
        "few_channels",
        Runs.AS_WRITTEN,
        "XLA adds a few channels in one fused loop",
        f"Float16, and the only sum is over a last axis of up to {_FEW_CHANNELS}",
        _is_over_few_channels,
    ),
    rules.FUSES.where(
        "There is no sum, or the cotangent or a full factor is a broadcast",
        lambda use: not _summed_shapes(use) or Place.BROADCAST in _full_places(use),
    ),
    rules.COTANGENT_IN_MEMORY.where(
        "The cotangent is in memory, and no matrix product",
        lambda use: use.neighbours.operands[0] in (Place.MEMORY, Place.UNFUSED),
    ),
    Rule(
        "half_precision",
        Runs.KERNEL,
        "XLA would build float32 copies for its sums",
        "Half precision",
        lambda use: use.call.operands[0].dtype.itemsize == 2,
    ),
    Rule(
        "no_full_array",
        Runs.AS_WRITTEN,
        rules.FUSES.reason,
        "Complex, or an outer product",
        _needs_no_full_array,
    ),
    Rule(
        "factor_in_memory",
        Runs.KERNEL,
        "a factor is in memory already",
        "The cotangent or a full factor comes from a matrix product, a convolution or the like",
        lambda use: {Place.MATRIX_PRODUCT, Place.UNFUSED} & set(_full_places(use)),
    ),
    Rule(
        "folds",
        Runs.AS_WRITTEN,
        rules.FUSES.reason,
        "JAX before 0.12",
        lambda use: rules.XLA_FOLDS_INTO_SUMS,
    ),
    rules.SLOW_SUM,
)
SUMS_ON_GPU = (
    Rule(
        "two_sums",
        Runs.KERNEL,
        "XLA reads dout once for each sum",
        "Both factors are broadcast, and the cotangent is in memory",
        lambda use: len(_summed_shapes(use)) == 2 and use.neighbours.operands[0].in_memory,
    ),
    rules.AT_THE_LIMIT,
)
