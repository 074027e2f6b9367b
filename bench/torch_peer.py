"""PyTorch, in a process of its own: its threads spin after each op, and would slow XLA's."""

import importlib.util
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import jax.numpy as jnp
import numpy as np

from bench import device_time, timing
from bench.cases import Case, all_cases
from bench.drawn import drawn_cases
from bench.inputs import noise

# OpenMP's threads go to sleep within this time.
_SPIN_SECONDS = 0.02
_SAMPLES = 10007
# So that PyTorch does not pay for fresh pages on every call.
_KEEP_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**33)}

_call: Callable[[], Any]  # In the worker, the op that is being timed.


def sample_positions(size: int) -> np.ndarray:
    """Where a result is compared, so that it need not be sent whole."""
    return np.random.default_rng(0).integers(0, size, _SAMPLES)


class TorchPeer:
    def __init__(self, device: str) -> None:
        self._device = device
        self._worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, _KEEP_PAGES):
            self._worker.submit(int).result()  # The process starts with its first job.

    @staticmethod
    def is_installed() -> bool:
        return importlib.util.find_spec("torch") is not None

    def has_bfloat16(self) -> bool:
        """Without, its products run in a reference loop, and beating that would show nothing."""
        return self._device != "cpu" or self._worker.submit(_has_bfloat16).result()

    def prepare(self, case: Case, backward: bool) -> list[np.ndarray] | None:
        """Sets a case up. Gives samples of its results, or None if PyTorch cannot run it."""
        return self._worker.submit(_prepare, case.name, case.seed, backward, self._device).result()

    def prepare_layer(self, seed: int, index: int) -> list[np.ndarray]:
        return self._worker.submit(_prepare_layer, seed, index, self._device).result()

    def prepare_model(self, name: str, training: bool) -> bool:
        """Sets a model up, unless it comes from a library that is not installed."""
        try:
            self._worker.submit(_prepare_model, name, training, self._device).result()
        except ModuleNotFoundError as error:
            warnings.warn(f"{name} is not timed in PyTorch: {error}", stacklevel=1)
            return False
        return True

    def round(self) -> float:
        seconds = self._worker.submit(_round, self._device).result()
        time.sleep(_SPIN_SECONDS)
        return seconds

    def close(self) -> None:
        self._worker.shutdown()


def _has_bfloat16() -> bool:
    return importlib.import_module("torch").ops.mkldnn._is_mkldnn_bf16_supported()


def _tensor(x: np.ndarray, device: str) -> Any:
    """A copy, as JAX makes: NumPy's own memory has huge pages, which neither library's has."""
    torch = importlib.import_module("torch")
    if x.dtype == jnp.bfloat16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16).to(device, copy=True)
    return torch.from_numpy(x).to(device, copy=True)


def _prepare(name: str, seed: int | None, backward: bool, device: str) -> list[np.ndarray] | None:
    torch = importlib.import_module("torch")
    if device == "cuda" and not torch.cuda.is_available():
        return None

    tensor = partial(_tensor, device=device)

    def waited(results: Any) -> Any:
        if device == "cuda":
            torch.cuda.synchronize()
        return results

    def sample(result: Any) -> np.ndarray:
        values = result.reshape(-1)[torch.from_numpy(sample_positions(result.numel()))].cpu()
        # PyTorch's complex gradients are the conjugates of JAX's, for conjugate cotangents.
        values = values.conj().resolve_conj() if backward else values
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()

    cases = all_cases() if seed is None else drawn_cases(seed)
    case = next(case for case in cases if case.name == name)

    def in_format(lay_out: Callable[[Any], Any]) -> Callable[[], Any]:
        operands = [lay_out(tensor(x)) for x in case.operands()]
        inputs = [x.requires_grad_(backward) for x in operands[: len(case.shapes)]]
        if not backward:
            return lambda: waited([case.torch(torch, *operands)])
        y = case.torch(torch, *operands)
        dout = tensor(noise(tuple(y.shape), case.dtype, seed=9)).conj().resolve_conj()
        dout = torch.empty_like(y).copy_(dout)
        # As in JAX, the indices of max pooling are found again.
        result = (lambda: case.torch(torch, *operands)) if case.op == "max_pool" else lambda: y
        return lambda: waited(torch.autograd.grad(result(), inputs, dout, retain_graph=True))

    def other_layout(x: Any) -> Any:
        there = (-1, 1) if case.channels_last else (1, -1)
        return (
            x.movedim(*there).contiguous().movedim(*there[::-1]) if x.shape == case.shapes[0] else x
        )

    try:
        layouts = [lambda x: x] + [other_layout] * (case.channels_last is not None)
        _choose(list(map(in_format, layouts)), device)
        return list(map(sample, _call()))
    except NotImplementedError:  # Half-precision pooling on a CPU.
        return None


def _prepare_layer(seed: int, index: int, device: str) -> list[np.ndarray]:
    torch = importlib.import_module("torch")
    layer = importlib.import_module("bench.layers").drawn_layers(seed)[index]
    operands = [_tensor(x, device) for x in layer.operands()]
    inputs = [x.requires_grad_() for x in operands[: len(layer.shapes)]]
    eager = partial(layer.torch, torch.nn.functional)
    y = eager(*operands)
    dout = torch.empty_like(y).copy_(_tensor(noise(tuple(y.shape), layer.dtype, 9), device))

    def both(f: Callable[..., Any]) -> list[Any]:
        return [y := f(*operands), *(torch.autograd.grad(y, inputs, dout) if inputs else ())]

    torch.compiler.reset()
    is_one_call = layer.kind in ("attention", "product")
    ways = [eager] if is_one_call else [eager, torch.compile(eager, dynamic=False)]
    _choose([partial(both, f) for f in ways], device)
    return [
        x.detach().reshape(-1)[sample_positions(x.numel())].float().cpu().numpy() for x in _call()
    ]


def _prepare_model(name: str, training: bool, device: str) -> None:
    _choose(importlib.import_module("bench.models.in_torch").calls(name, training, device), device)


def _choose(calls: list[Callable[[], Any]], device: str) -> None:
    """Keeps the fastest of some ways to do one thing."""
    global _call
    best = [float("inf")] * len(calls)
    for _ in range(3 * (len(calls) > 1)):
        for i, _call in enumerate(calls):
            best[i] = min(best[i], _round(device))
    _call = calls[best.index(min(best))]


def _round(device: str) -> float:
    if device == "cuda":
        return device_time.of_torch(importlib.import_module("torch"), _call)
    return timing.one_round(_call)
