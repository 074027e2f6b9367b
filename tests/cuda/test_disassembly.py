"""What the kernels compile to: no spills, no atomics, and 16-byte accesses where they are meant."""

import concurrent.futures
import functools
import importlib.util
import os
import re

import pytest

from tests.support import tools
from tests.support.tools import ROOT

ARCHITECTURES = ["sm_80", "sm_90", "sm_120"]

# Patterns of kernels' names, and the instructions that each must have in their 128-bit form.
FULL_WIDTH = r"<(jaxgrad::B?Float16, 8|float, 4|double, 2)[,>]"
VECTOR_PATHS = {
    r"::(copy_vectors|multiply_vectors|sum_vectors|limit|take_rows<uint4|expand_ragged<uint4)": [
        "LDG",
        "STG",
    ],
    r"::(copy_tiles|multiply_tiles|sum_tiles)": ["LDGSTS", "LDS", "STG"],
    r"::(sum_segments|sum_chunks)" + FULL_WIDTH: ["LDG", "STG"],
    r"::pair_rows<.*Mirror<(unsigned int>, 4|uint2>, 2|uint4>, 1)": ["STG"],
    r"::pair_rows<.*Fold<(float>, 4|double>, 2|jaxgrad::Complex<float> >, 2)": ["LDGSTS"],
    r"::pool_shrink" + FULL_WIDTH: ["LDG", "STS", "LDS"],
    r"::pool_grow" + FULL_WIDTH: ["LDS", "STG"],
}


def disassemble(binaries, *selection):
    """Each kernel's name, with the set of its instructions."""
    kernels = {}
    for binary in binaries:
        listing = tools.run("c++filt", input=tools.run("cuobjdump", "-sass", *selection, binary))
        for function in listing.split("Function : ")[1:]:
            opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([\w.]+)", function)
            kernels[function.partition("\n")[0]] = set(opcodes)
    return kernels


@pytest.fixture(scope="module")
def compile_all(tmp_path_factory):
    @functools.cache
    def binaries():
        # No source depends on the architecture, so one pass of the front end serves all three.
        target = f"-gencode=arch=compute_80,code=[{','.join(ARCHITECTURES)}]"
        flags = ["-std=c++20", "--expt-relaxed-constexpr", f"-I{ROOT}", "-fatbin", target]
        folder = tmp_path_factory.mktemp("fatbin")

        def build(source):
            binary = folder / f"{source.parent.name}-{source.stem}"
            tools.run("nvcc", *flags, "-Werror=all-warnings", source, "-o", binary)
            return binary

        sources = [path for path in ROOT.glob("cuda/**/*.cu") if "__global__" in path.read_text()]
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(build, sources))

    return binaries


@pytest.fixture(
    scope="module",
    params=["installed", *(pytest.param(name, marks=pytest.mark.ci) for name in ARCHITECTURES)],
)
def kernels(request, compile_all):
    if request.param == "installed":
        module = importlib.util.find_spec("jaxgrad._cuda")
        if module is None:
            pytest.skip("jaxgrad was built without nvcc")
        found = disassemble([module.origin])
    else:
        found = disassemble(compile_all(), "-arch", request.param)
    assert len(found) > 100
    return found


def those_with(kernels, pattern):
    return [name for name, code in kernels.items() if any(re.match(pattern, op) for op in code)]


def test_nothing_is_kept_in_local_memory(kernels):
    assert those_with(kernels, r"(LDL|STL)\b") == []


def test_there_are_no_atomics(kernels):
    assert those_with(kernels, r"(ATOM\w*|RED|REDG)\b") == []


@pytest.mark.parametrize("path", VECTOR_PATHS)
def test_vector_paths_move_16_bytes(kernels, path):
    meant = {name: code for name, code in kernels.items() if re.search(path, name)}
    assert meant
    for instruction in VECTOR_PATHS[path]:
        assert those_with(meant, rf"{instruction}\b.*\.128") == list(meant), instruction
