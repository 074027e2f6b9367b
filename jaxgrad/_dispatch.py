"""The "auto" rule: where a kernel is reliably faster than XLA. docs/dispatch.md has it as a table.

A custom call is a fusion barrier: its operands and results must be written to memory. So the rule
for an op inside a program comes from whole training steps, not from the op's own speed.
"""

import jax
import jax.numpy as jnp

from jaxgrad._kernels import KernelCall
from jaxgrad._origin import Origin

Verdict = tuple[bool, str]

# Below this much traffic, a kernel's set-up and the fusion that it prevents outweigh its speed.
_MIN_BYTES = 512 << 10
# XLA is so slow at sums along the last axis that the kernel wins far sooner.
_MIN_BYTES_FOR_SHORT_SUMS = 64 << 10
# With fewer copies of whole rows than this, XLA folds their sum into a matrix product before it.
_MANY_COPIES = 16
# XLA sums copies of rows this long about as fast as the kernel does.
_WIDE_ROW = 16
# And runs of this many copies along the last axis, which are rows to it.
_LONG_RUN = 32
# The XLA version writes a float16 sum over so few channels out, and that is quicker.
_FEW_CHANNELS = 4
# Before 0.12, XLA often folds elementwise ops into a float32 sum, and then beats a kernel.
XLA_FOLDS_INTO_SUMS = jax.__version_info__ < (0, 12)

_FUSES = False, "XLA can fuse it with its neighbours"
_NOT_FLOAT32_ROWS = True, "XLA sums quickly only over float32 rows"
_SLOW_SUM = True, "XLA would build its terms, and then sum them slowly"
_IN_MEMORY = True, "its cotangent is in memory already"


def kernel_wins(call: KernelCall, platform: str, alone: bool, origin: Origin) -> Verdict:
    """Whether to take the kernel, and why.

    An op that is `alone` has no neighbour to fuse with. `origin` is that of its first operand.
    """
    return _on_gpu(call) if platform == "cuda" else _on_cpu(call, alone, origin)


def _on_cpu(call: KernelCall, alone: bool, origin: Origin) -> Verdict:
    kernel = call.name.rsplit("_v", 1)[0]
    global_pooling = kernel in ("pool", "pool_grad") and _pools_globally(call)
    if not global_pooling and kernel not in ("expand", "reduce", "multiply", "multiply_grad"):
        # It can fuse these into an in-place update of the array that they are still reading.
        return True, f"XLA:CPU {'' if kernel == 'reverse' else 'is slower and '}can miscompile it"
    short_sums = kernel == "reduce" and call.results[0].shape[-1] == 1
    if call.nbytes < (_MIN_BYTES_FOR_SHORT_SUMS if short_sums else _MIN_BYTES):
        return False, "it is too small to gain from a kernel"
    if alone:
        return True, "it has no neighbour to fuse with"
    if kernel == "reduce":
        return _for_sum_of_copies(call, origin)
    if kernel == "multiply_grad":
        return _for_multiply_grad(call, origin)
    if kernel == "pool" and call.operands[0].dtype != jnp.float32:
        return _NOT_FLOAT32_ROWS
    return _FUSES


def _for_sum_of_copies(call: KernelCall, origin: Origin) -> Verdict:
    [dout], [dx] = call.operands, call.results
    if origin is Origin.BROADCAST:
        return False, "its cotangent is a broadcast, which XLA never builds"
    if dout.dtype != jnp.float32 or dx.shape[-1] < dout.shape[-1] < _LONG_RUN:
        return _NOT_FLOAT32_ROWS
    if origin is Origin.MEMORY:
        return _IN_MEMORY
    if dout.size < _MANY_COPIES * dx.size:
        return _FUSES
    if origin is Origin.MATRIX_PRODUCT:
        return _IN_MEMORY
    return _FUSES if XLA_FOLDS_INTO_SUMS or dx.shape[-1] >= _WIDE_ROW else _SLOW_SUM


def _for_multiply_grad(call: KernelCall, origin: Origin) -> Verdict:
    dout, *factors = call.operands
    sums = {result.shape for result in call.results} - {dout.shape}
    over_channels = sums == {(*dout.shape[:-1], 1)} and dout.shape[-1] <= _FEW_CHANNELS
    if over_channels and dout.dtype == jnp.float16:
        return False, "XLA adds a few channels in one fused loop"
    if origin is Origin.MEMORY:
        return _IN_MEMORY
    if not sums:
        return _FUSES
    if dout.dtype.itemsize == 2:
        return True, "XLA would build float32 copies for its sums"
    # XLA does without the full array in an outer product, and keeps a complex one in two parts.
    outer = all(array.size < dout.size for array in (*factors, *call.results))
    if outer or jnp.issubdtype(dout.dtype, jnp.complexfloating) or origin is Origin.BROADCAST:
        return _FUSES
    if origin is Origin.MATRIX_PRODUCT:
        return _IN_MEMORY
    return _FUSES if XLA_FOLDS_INTO_SUMS else _SLOW_SUM


def _on_gpu(call: KernelCall) -> Verdict:
    """There are no GPU timings, so this takes a kernel only where XLA's plan is plainly worse."""
    if call.name in ("pool_v1", "pool_grad_v1") and not _pools_globally(call):
        return True, "XLA visits every element of every window"
    if call.name in ("ragged_expand_v1", "segment_sum_v1"):
        return True, "XLA takes many kernels for a repeat by counts"
    if call.name == "multiply_grad_v1":
        dout = call.operands[0]
        sums = {result.shape for result in call.results if result.shape != dout.shape}
        if len(sums) == 2:
            return True, "XLA reads dout once for each sum"
    return False, "XLA's plan is already close to the memory limit"


def _pools_globally(call: KernelCall) -> bool:
    """With one window on every axis, pooling is a plain sum, which XLA does well and can fuse."""
    attributes = dict(call.attributes)
    [first], axes = attributes["axis"], len(attributes["window"])
    means = call.results[0] if call.name == "pool_v1" else call.operands[0]
    return means.shape[first : first + axes] == (1,) * axes
