"""The "auto" rule: where a kernel is reliably faster than XLA. docs/dispatch.md has it as a table.

A custom call is a fusion barrier: its operands and results must be written to memory. So the rule
for an op inside a program comes from whole training steps, not from the op's own speed.
"""

import jax.numpy as jnp

from jaxgrad._kernels import KernelCall
from jaxgrad._origin import Origin

Verdict = tuple[bool, str]

# Below this much traffic, a kernel's set-up and the fusion that it prevents outweigh its speed.
_MIN_BYTES = 512 << 10
# XLA is so slow at pooling, at repeats by counts and at short sums that kernels win far sooner.
_MIN_BYTES_AGAINST_SLOW_XLA = 64 << 10
# With fewer copies of whole rows than this, XLA folds their sum into a matrix product before it.
_MANY_COPIES = 16

_FUSES = False, "XLA can fuse it with its neighbours"
_IN_MEMORY = True, "its cotangent is in memory already"


def kernel_wins(call: KernelCall, platform: str, alone: bool, origin: Origin) -> Verdict:
    """Whether to take the kernel, and why.

    An op that is `alone` has no neighbour to fuse with. `origin` is that of its first operand.
    """
    return _on_gpu(call) if platform == "cuda" else _on_cpu(call, alone, origin)


def _on_cpu(call: KernelCall, alone: bool, origin: Origin) -> Verdict:
    kernel = call.name.rsplit("_v", 1)[0]
    if kernel == "reverse":
        return True, "XLA:CPU can miscompile a flip"
    slow_in_xla = kernel in ("pool", "pool_grad", "ragged_expand", "segment_sum")
    slow_in_xla |= kernel == "reduce" and call.results[0].shape[-1] == 1
    if call.nbytes < (_MIN_BYTES_AGAINST_SLOW_XLA if slow_in_xla else _MIN_BYTES):
        return False, "it is too small to gain from a kernel"
    if alone:
        return True, "it has no neighbour to fuse with"
    if kernel in ("expand", "multiply") or (kernel == "pool_grad" and _pools_globally(call)):
        return _FUSES
    if kernel == "reduce":
        return _for_sum_of_copies(call, origin)
    if kernel == "multiply_grad":
        return _for_multiply_grad(call, origin)
    return True, "XLA takes several passes for it"


def _for_sum_of_copies(call: KernelCall, origin: Origin) -> Verdict:
    [dout], [dx] = call.operands, call.results
    if origin is Origin.BROADCAST:
        return False, "its cotangent is a broadcast, which XLA never builds"
    if dout.dtype != jnp.float32 or dx.shape[-1] != dout.shape[-1]:
        return True, "XLA sums quickly only over float32 rows"
    many = dout.size >= _MANY_COPIES * dx.size
    if origin is Origin.MEMORY or (origin is Origin.MATRIX_PRODUCT and many):
        return _IN_MEMORY
    return _FUSES


def _for_multiply_grad(call: KernelCall, origin: Origin) -> Verdict:
    dout = call.operands[0]
    if origin is Origin.MEMORY:
        return _IN_MEMORY
    if all(result.size == dout.size for result in call.results):
        return _FUSES
    if dout.dtype.itemsize == 2:
        return True, "XLA would build float32 copies for its sums"
    return _IN_MEMORY if origin is Origin.MATRIX_PRODUCT else _FUSES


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
