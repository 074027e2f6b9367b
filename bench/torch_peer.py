"""PyTorch, in a process of its own: its threads spin after each op, and would slow XLA's."""

import importlib.util
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax.numpy as jnp
import numpy as np

from bench import device_time, timing
from bench.cases import all_cases
from bench.inputs import noise

# OpenMP's threads go to sleep within this time.
_SPIN_SECONDS = 0.02
_SAMPLES = 10007

_call: Callable[[], Any]  # In the worker, the op that is being timed.


def sample_positions(size: int) -> np.ndarray:
    """Where a result is compared, so that it need not be sent whole."""
    return np.random.default_rng(0).integers(0, size, _SAMPLES)


class TorchPeer:
    def __init__(self, device: str) -> None:
        self._device = device
        self._worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    @staticmethod
    def is_installed() -> bool:
        return importlib.util.find_spec("torch") is not None

    def prepare(self, name: str, backward: bool) -> list[np.ndarray] | None:
        """Sets a case up. Gives samples of its results, or None if PyTorch cannot run it."""
        return self._worker.submit(_prepare, name, backward, self._device).result()

    def round(self) -> float:
        seconds = self._worker.submit(_round, self._device).result()
        time.sleep(_SPIN_SECONDS)
        return seconds

    def close(self) -> None:
        self._worker.shutdown()


def _prepare(name: str, backward: bool, device: str) -> list[np.ndarray] | None:
    global _call
    torch = importlib.import_module("torch")
    if device == "cuda" and not torch.cuda.is_available():
        return None

    def tensor(x: np.ndarray) -> Any:
        """A copy, as JAX makes: NumPy's own memory has huge pages, which neither library's has."""
        if x.dtype == jnp.bfloat16:
            return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16).to(device, copy=True)
        return torch.from_numpy(x).to(device, copy=True)

    def waited(results: Any) -> Any:
        if device == "cuda":
            torch.cuda.synchronize()
        return results

    def sample(result: Any) -> np.ndarray:
        values = result.reshape(-1)[torch.from_numpy(sample_positions(result.numel()))].cpu()
        # PyTorch's complex gradients are the conjugates of JAX's, for conjugate cotangents.
        values = values.conj().resolve_conj() if backward else values
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()

    case = next(case for case in all_cases() if case.name == name)
    operands = list(map(tensor, case.operands()))
    inputs = [x.requires_grad_(backward) for x in operands[: len(case.shapes)]]
    try:
        if backward:
            y = case.torch(torch, *operands)
            dout = tensor(noise(tuple(y.shape), case.dtype, seed=9)).conj().resolve_conj()
            _call = lambda: waited(torch.autograd.grad(y, inputs, dout, retain_graph=True))  # noqa: E731
        else:
            _call = lambda: waited([case.torch(torch, *operands)])  # noqa: E731
        return list(map(sample, _call()))
    except NotImplementedError:  # Half-precision pooling on a CPU.
        return None


def _round(device: str) -> float:
    if device == "cuda":
        return device_time.of_torch(importlib.import_module("torch"), _call)
    return timing.one_round(_call)
