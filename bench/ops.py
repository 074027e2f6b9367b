"""Times single ops, forward and backward apart."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgrad
from bench import arithmetic, timing
from bench.cases import Case
from bench.inputs import noise
from bench.torch_peer import TorchPeer, sample_positions

CONTENDERS = ("kernel", "auto", "xla", "optimize", "jnp", "torch", "limit")
_MOST_BUFFERS = 4  # The most operands that the limit's kernel takes.

Row = dict[str, Any]


def backward_pass(f: Callable[..., Any], differentiated: int) -> Callable[..., Any]:
    """The gradients alone. jit removes the forward pass, except to find max pooling's indices."""

    def gradients(dout: jax.Array, *operands: jax.Array) -> Any:
        rest = operands[differentiated:]
        return jax.vjp(lambda *inputs: f(*inputs, *rest), *operands[:differentiated])[1](dout)

    return gradients


def limit(results: Sequence[Any]) -> Callable[..., Any]:
    """The memory limit: reads the operands and writes results of these types, and no more."""
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    return jax.ffi.ffi_call("jaxgrad_limit_v1", types)


def sampled(results: Sequence[Any]) -> list[np.ndarray]:
    """The elements that PyTorch's process sends of its own."""
    return [np.asarray(x).ravel()[sample_positions(x.size)] for x in results]


def _measure_pass(
    case: Case,
    backward: bool,
    args: list[jax.Array],
    contenders: Sequence[str],
    torch: TorchPeer | None,
    rounds: int,
) -> Row:
    ours, native = (
        backward_pass(f, len(case.shapes)) if backward else f for f in (case.ours, case.native)
    )
    programs = {
        name: timing.compiled(ours, args, name)
        for name in ("kernel", "auto", "xla")
        if name in contenders
    }
    if "jnp" in contenders:
        programs["jnp"] = timing.compiled(native, args)
    if "optimize" in contenders:
        programs["optimize"] = timing.compiled(jaxgrad.optimize(native), args)

    want = jax.tree.leaves(programs["kernel"](*args))
    # In half precision, the peers' long sums stall. Our XLA version still checks the kernel.
    inexact_peers = (
        want[0].dtype.itemsize == 2
        and (backward or case.op in ("pool", "depthwise", "segment_sum", "messages"))
        and case.op != "flip"
    )
    tolerance = timing.tolerance_for(case.dtype)
    for name, program in programs.items():
        if name != "kernel" and not (inexact_peers and name == "jnp"):
            timing.check(f"{case.name}: {name}", program(*args), want, tolerance)

    # A linear op's gradient depends on no operand but its counts or ids.
    is_linear = len(case.shapes) == 1 and case.op != "max_pool"
    read = [args[0], *args[1 + len(case.shapes) :]] if backward and is_linear else args
    timed: dict[str, timing.Round] = {}
    if "limit" in contenders and case.op == "dense":
        timed["peak"] = partial(arithmetic.peak_round, arithmetic.useful_flops(native, *args))
    elif "limit" in contenders and len(read) <= _MOST_BUFFERS:
        timed["limit"] = timing.jax_round(timing.compiled(limit(want), read), read)
    if torch and (samples := torch.prepare(case, backward)):
        if not inexact_peers:
            timing.check(f"{case.name}: torch", samples, sampled(want), tolerance)
        timed["torch"] = torch.round

    moved = sum(x.nbytes for x in (*read, *want))
    del want
    if "limit" in contenders and jax.default_backend() == "gpu":
        half = [jnp.zeros(moved // 2, np.uint8)]  # Read and written, it is as much traffic.
        timed["copy"] = timing.jax_round(timing.compiled(jnp.copy, half), half)
    return {
        "op": case.op,
        "family": case.family,
        "case": case.name,
        "pass": "backward" if backward else "forward",
        "extra": case.extra,
        "bytes": moved,
        "seconds": timing.best_of_programs(programs, args, timed, rounds),
    }


def measure(
    case: Case, contenders: Sequence[str], torch: TorchPeer | None, rounds: int
) -> Iterator[Row]:
    """A row for the forward pass, and one for the backward pass if the dtype has one."""
    with jax.enable_x64(case.dtype == np.float64):
        operands = list(map(jnp.asarray, case.operands()))
        rows = [_measure_pass(case, False, operands, contenders, torch, rounds)]
        if jnp.issubdtype(case.dtype, jnp.inexact):
            dout = jnp.asarray(
                noise(jax.eval_shape(case.native, *operands).shape, case.dtype, seed=9)
            )
            rows.append(_measure_pass(case, True, [dout, *operands], contenders, torch, rounds))
    yield from rows
