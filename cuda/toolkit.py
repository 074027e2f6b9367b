"""Finds the nvcc and the architectures to build with. It is also the package's build backend.

`python cuda/toolkit.py QUESTION` prints the answer to `requirements`, `jax` or `cmake`.
"""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The oldest of CUDA 13, whose PTX every driver of that series takes. The wheels of CUDA 12 have
# no nvcc.
WHEELS, WHEELS_MAJOR = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*", 13
OLDEST_MAJOR = 12  # Before it, nvcc has no C++20.

# Machine code runs on the later minor versions of its architecture: sm_80's on sm_86 and sm_89.
PORTABLE = (75, 80, 90, 100, 110, 120)
DEVELOPERS = 90

SYSTEM_TOOLKITS = Path("/usr/local")


def _output(*command: str) -> str:
    """What a command prints, or nothing if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def mode() -> str:
    given = os.environ.get("JAXGRAD_CUDA", "").strip().upper() or "AUTO"
    if given not in ("AUTO", "ON", "OFF"):
        raise SystemExit(f"JAXGRAD_CUDA must be AUTO, ON or OFF, got {given}")
    return "ON" if given == "AUTO" and named_architectures() else given


def _architecture_setting() -> str:
    return os.environ.get("JAXGRAD_CUDA_ARCHITECTURES", "").strip().lower()


def named_architectures() -> list[int]:
    given = _architecture_setting()
    names = [] if given in ("native", "all") else re.findall(r"[^,;\s]+", given)
    matches = [re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)", name) for name in names]
    if not all(matches):
        raise SystemExit(
            f"JAXGRAD_CUDA_ARCHITECTURES must be native, all, or like 80,90, got {given}"
        )
    return sorted({int(match[1] + match[2]) for match in matches if match})


def driver_major() -> int | None:
    """The newest series of CUDA that the driver supports, or None if there is no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000 or None


def _candidates() -> Iterator[str]:
    if named := os.environ.get("CUDACXX"):
        yield named
        return
    yield from filter(None, [shutil.which("nvcc")])
    homes = [Path(home) for home in map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")) if home]
    homes += sorted(SYSTEM_TOOLKITS.glob("cuda*"), reverse=True)
    wheels = importlib.util.find_spec("nvidia")
    homes += [Path(p, "cu13") for p in (wheels and wheels.submodule_search_locations) or ()]
    yield from (str(home / "bin" / "nvcc") for home in homes)


def find_nvcc() -> str | None:
    """The first nvcc whose runtime the driver can run."""
    newest = driver_major() or sys.maxsize
    for nvcc in _candidates():
        release = re.search(r"release (\d+)", _output(nvcc, "--version"))
        if release and OLDEST_MAJOR <= int(release[1]) <= newest:
            return nvcc
    return None


def requirements() -> list[str]:
    """NVIDIA's wheels, where the kernels are wanted and only those can build them."""
    driver = driver_major()
    wanted = mode() == "ON" or (mode() == "AUTO" and driver is not None)
    usable = sys.platform == "linux" and (driver or WHEELS_MAJOR) >= WHEELS_MAJOR
    return [WHEELS] if wanted and usable and "CUDACXX" not in os.environ and not find_nvcc() else []


def jax_requirement() -> str:
    """JAX, with the CUDA plugin that suits the driver."""
    driver = driver_major() or 0
    extra = (
        f"[cuda{min(driver, WHEELS_MAJOR)}]" if driver >= OLDEST_MAJOR and mode() != "OFF" else ""
    )
    return f"jax{extra}>=0.10.2"


def architectures(nvcc: str) -> list[int]:
    """Those named, or else the visible GPUs', or else all that other machines may have."""
    if named := named_architectures():
        return named
    known = sorted({int(n) for n in re.findall(r"sm_(\d+)", _output(nvcc, "--list-gpu-code"))})
    listing = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    visible = [int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", listing)]
    # A GPU that is newer than nvcc compiles the PTX of the newest that nvcc knows.
    nearest = {max((n for n in known if PORTABLE[0] <= n <= gpu), default=0) for gpu in visible} - {
        0
    }
    if nearest and _architecture_setting() != "all":
        return sorted(nearest)
    return (
        [DEVELOPERS] if _architecture_setting() == "native" else [n for n in PORTABLE if n in known]
    )


def for_cmake() -> list[str]:
    """The mode, and then either nvcc and its architectures, or why there is none."""
    if mode() == "OFF":
        return ["OFF", "JAXGRAD_CUDA is OFF."]
    if mode() == "AUTO" and _architecture_setting() == "native" and driver_major() is None:
        return ["AUTO", "this machine has no NVIDIA driver. Set JAXGRAD_CUDA=ON to build them."]
    if nvcc := find_nvcc():
        return [mode(), nvcc, *map(str, architectures(nvcc))]
    wanted = (
        f"that the driver can run (CUDA {driver})" if (driver := driver_major()) else "that works"
    )
    return [
        mode(),
        f"there is no nvcc of CUDA 12 or later {wanted}. Put one on PATH, or name it in CUDACXX.",
    ]


# ---- The build backend: scikit-build-core, with one more requirement.


def __getattr__(hook: str) -> Any:
    given = getattr(importlib.import_module("scikit_build_core.build"), hook)
    if hook not in ("get_requires_for_build_wheel", "get_requires_for_build_editable"):
        return given
    return lambda config_settings=None: [*given(config_settings), *requirements()]


if __name__ == "__main__":
    answers = {"requirements": requirements, "jax": lambda: [jax_requirement()], "cmake": for_cmake}
    print(*answers[sys.argv[1]](), sep="\n")
