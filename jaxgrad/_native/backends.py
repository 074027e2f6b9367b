"""Loads the compiled modules and registers their kernels with XLA."""

import contextlib
import functools
import importlib
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax


@dataclass(frozen=True)
class Backend:
    """A module with the interface of xla_ffi/binding/module.h, and its targets' prefix."""

    module: ModuleType
    prefix: str = "jaxgrad_"
    has_cuda_kernels: bool = True  # On a GPU or emulated. They need more scratch.
    # Whether XLA would run its calls from one slice of a buffer straight into another.
    fuses_slices: bool = False


# For each platform, its back end or the reason that it has none.
_backends: dict[str, Backend | str] = {}

_REBUILD = (
    "to get them, reinstall on this machine with `JAXGRAD_CUDA=ON pip install --force-reinstall "
    "--no-deps --no-cache-dir` (a driver for CUDA 12 needs a 12.x nvcc on PATH)"
)
_NO_CUDA = f"this build of jaxgrad has no CUDA kernels; {_REBUILD}"


def backend_for(platform: str, devices: Sequence[Any] | None = None) -> Backend | str:
    """The platform's back end, or the reason that it has none for all of these devices.

    With no `devices`, a program may run on any GPU of this process.
    """
    backend = _backends.get(platform, "there are kernels only for CPUs and CUDA GPUs")
    if platform != "cuda" or isinstance(backend, str):
        return backend
    for device in local_devices("cuda") if devices is None else devices:
        if reason := why_unusable(backend.module, device.compute_capability):
            return f"jaxgrad's CUDA kernels cannot run on {device} ({reason}); {_REBUILD}"
    return backend


def local_devices(platform: str) -> list[Any]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:  # JAX has no such back end here, or JAX_PLATFORMS leaves it out.
        return []


def platform_of(device: Any) -> str:
    """The name that lowering knows it by. A GPU's own is "gpu", whoever made it."""
    return "cuda" if "cuda" in device.client.platform_version.lower() else device.platform


def why_unusable(module: Any, capability: str) -> str:
    """Why the build cannot run on a GPU of a compute capability such as "9.0", or else nothing."""
    major, minor = map(int, re.findall(r"\d+", capability)[:2])
    built, toolkit, driver = (
        module.architectures(),
        module.toolkit_version(),
        module.driver_version(),
    )
    driver = driver or toolkit  # With no driver, programs are only compiled.
    versions = f"the driver has CUDA {_dotted(driver)}, and the build CUDA {_dotted(toolkit)}"
    if driver // 1000 < toolkit // 1000:
        return versions
    if any(n // 10 == major and n % 10 <= minor for n in built):
        return ""
    reason = f"they were built for {', '.join(f'sm_{n}' for n in built)}, not sm_{major}{minor}"
    if 10 * major + minor < max(built):
        return reason
    # The driver compiles the newest architecture's PTX, but none that is newer than itself.
    return f"{reason}, and their PTX is too new: {versions}" if driver < toolkit else ""


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def gpus_differ() -> bool:
    """Whether the kernels can run on some of the visible GPUs, and not on others."""
    backend = _backends["cuda"]
    if isinstance(backend, str) or jax.config.jax_platforms == "cpu":  # type: ignore[attr-defined]
        return False
    found = (f"{n // 10}.{n % 10}" for n in backend.module.visible_architectures())
    return len({not why_unusable(backend.module, capability) for capability in found}) > 1


@functools.cache
def warn_if_missing(reason: str) -> None:
    """Tells a GPU user, once, that the kernels were not built, or not for this machine."""
    if reason.endswith(_REBUILD):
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
    """The names of the ops' custom calls. The limit's kernel only measures memory bandwidth."""
    names = importlib.import_module("jaxgrad._cpu").handlers()
    return tuple(Backend.prefix + name for name in names if not name.startswith("limit_"))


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
    return register(Backend(module, has_cuda_kernels=False), "cpu")


def _load_cuda() -> Backend | str:
    try:
        module = importlib.import_module("jaxgrad._cuda")
    except ModuleNotFoundError:
        return _NO_CUDA
    return register(Backend(module, fuses_slices=True), "CUDA")


# At import, so that an exported program finds its targets without ever being lowered here.
_backends.update(cpu=_load_cpu(), cuda=_load_cuda())
