"""The "auto" rule: where a kernel is reliably faster than XLA."""

from jaxgrad._kernels import KernelCall


def kernel_wins(call: KernelCall, platform: str, alone: bool) -> tuple[bool, str]:
    """Whether to take the kernel, and why. An op that is `alone` has no neighbour to fuse with."""
    return _on_gpu(call) if platform == "cuda" else _on_cpu(call, alone)


def _on_cpu(call: KernelCall, alone: bool) -> tuple[bool, str]:
    if call.name == "reverse_v1":
        return True, "XLA:CPU can miscompile a flip"
    if alone or call.name not in ("expand_v1", "multiply_v1"):
        return True, "the kernel is faster"
    return False, "XLA can fuse it with its neighbours"


def _on_gpu(call: KernelCall) -> tuple[bool, str]:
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
