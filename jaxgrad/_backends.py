"""Loads the compiled modules and registers their kernels with XLA."""

import contextlib
import functools
import importlib
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

import jax


@dataclass(frozen=True)
class Backend:
    """A module with the interface of xla_ffi/module.h, and the prefix of its targets' names."""

    module: ModuleType
    prefix: str = "jaxgrad_"
    stores_offsets: bool = True  # Whether it keeps the running sum of a repeat's counts in scratch.


# For each platform, its back end or the reason that it has none.
_backends: dict[str, Backend | str] = {}

_REBUILD = (
    "to get them, put an nvcc that is no newer than the driver on PATH, and reinstall on this "
    "machine with `JAXGRAD_CUDA=ON pip install --force-reinstall --no-deps --no-cache-dir`"
)
_NO_CUDA = f"this build of jaxgrad has no CUDA kernels; {_REBUILD}"


def backend_for(platform: str) -> Backend | str:
    """The platform's back end, or the reason that it has none."""
    backend = _backends.get(platform, "there are kernels only for CPUs and CUDA GPUs")
    if platform == "cuda" and isinstance(backend, Backend):
        return _why_unusable(backend.module) or backend
    return backend


@functools.cache
def _why_unusable(module: ModuleType) -> str:
    """Asks the driver, which waits until a GPU is wanted. With none, programs are only compiled."""
    if jax.default_backend() != "gpu":
        return ""
    reason = module.why_unusable()
    return reason and f"jaxgrad's CUDA kernels cannot run here ({reason}); {_REBUILD}"


@functools.cache
def warn_if_missing(platform: str) -> None:
    """Tells a GPU user, once, that the kernels were not built, or not for this machine."""
    reason = backend_for(platform)
    if isinstance(reason, str) and reason.endswith(_REBUILD):
        warnings.warn(f"Using XLA's own ops: {reason}.", RuntimeWarning, stacklevel=1)


@contextlib.contextmanager
def substituted(platform: str, backend: Backend | str) -> Iterator[None]:
    """Lowers to another back end for a while, such as the CUDA emulator of the tests."""
    previous = _backends[platform]
    _backends[platform] = backend
    jax.clear_caches()
    try:
        yield
    finally:
        _backends[platform] = previous
        jax.clear_caches()


@functools.cache
def jaxlib_ffi_version() -> tuple[int, ...]:
    """The version of the FFI in the installed jaxlib, or () if it does not say."""
    try:
        with open(os.path.join(jax.ffi.include_dir(), "xla/ffi/api/c_api.h"), "rb") as header:
            text = header.read()
    except OSError:
        return ()
    return tuple(map(int, re.findall(rb"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", text)))


def register(backend: Backend, xla_platform: str) -> Backend | str:
    """Registers a back end's targets. Gives it back, or the reason that it cannot be used."""
    built, installed = backend.module.FFI_VERSION, jaxlib_ffi_version()
    # A handler from newer headers would stop XLA's whole platform from starting.
    if installed and (built > installed or built[0] != installed[0]):
        reason = (
            f"{backend.module.__name__} was built for version {built} of XLA's FFI, but jaxlib has "
            f"{installed}; upgrade jaxlib or reinstall jaxgrad"
        )
        warnings.warn(f"Using XLA's own ops: {reason}.", RuntimeWarning, stacklevel=2)
        return reason
    for name, stages in backend.module.handlers().items():
        jax.ffi.register_ffi_target(backend.prefix + name, stages, platform=xla_platform)
        _register_partitioner(backend.prefix + name)
    return backend


# XLA keeps one partitioner for a name, whatever the platform.
_register_partitioner = functools.cache(jax.ffi.register_ffi_target_as_batch_partitionable)


def targets() -> tuple[str, ...]:
    """The names of the ops' custom calls. The stream kernel only measures memory bandwidth."""
    names = importlib.import_module("jaxgrad._cpu").handlers()
    return tuple(Backend.prefix + name for name in names if not name.startswith("stream_"))


def _load_cpu() -> Backend | str:
    try:
        module = importlib.import_module("jaxgrad._cpu")
    except ModuleNotFoundError:
        raise ImportError(
            "jaxgrad's kernels have not been built for this Python. In the checkout, run "
            "`pip install .`, or `make demo` to set up a virtual environment as well."
        ) from None
    if name := os.environ.get("JAXGRAD_CPU_ISA"):
        if name not in module.instruction_sets():
            raise ValueError(
                f"JAXGRAD_CPU_ISA must be one of {module.instruction_sets()} on this processor, "
                f"got {name!r}"
            )
        module.use_instruction_set(name)
    return register(Backend(module, stores_offsets=False), "cpu")


def _load_cuda() -> Backend | str:
    try:
        module = importlib.import_module("jaxgrad._cuda")
    except ModuleNotFoundError:
        return _NO_CUDA
    return register(Backend(module), "CUDA")


# At import, so that an exported program finds its targets without ever being lowered here.
_backends.update(cpu=_load_cpu(), cuda=_load_cuda())
