"""Under `enable()`, XLA's large buffers stay mapped between steps, and the peak stays as it was.

Each test has a process of its own, since what the process did before decides what may be kept.
"""

import json
import platform
import textwrap

import pytest

from tests.support import processes

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs glibc")

PRELUDE = """
import json, os, re, resource, sys, time
import jax, jax.numpy as jnp, numpy as np
import jaxgrad
from jaxgrad import _cpu

def run(mebibytes):
    "Makes an array of that size, and frees it."
    x = jnp.full(mebibytes << 18, 3.0)
    assert x[-1] == 3
    x.delete()

def reported(name, file="status"):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/" + file).read())[1]) << 10

def eventually(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)
"""


def printed(code, *args):
    return json.loads(processes.run(PRELUDE + textwrap.dedent(code), *args) or "null")


def test_a_steps_temporaries_stop_faulting():
    code = """
    x, f = jnp.ones((4096, 8)), jax.jit(lambda x: jnp.tanh(x @ x.T) @ x)
    assert f.lower(x).compile().memory_analysis().temp_size_in_bytes >= 64 << 20

    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        f(x).block_until_ready()
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    def fewest(keep_memory):
        with jaxgrad.enable(keep_memory=keep_memory):
            return min(faults() for _ in range(6))

    print([fewest(True), fewest(False)])
    """
    kept, fresh = printed(code)
    assert kept < 32 <= fresh  # Even with huge pages, a fresh buffer takes 32 faults.


@pytest.mark.parametrize(
    "work",
    [
        "for n in (100, 135, 180, 240, 320): run(n)",
        "run(400); arrays = [jnp.ones(n << 18).block_until_ready() for n in (210, 90, 90)]",
        "run(600); np.ones(600 << 17)",
    ],
    ids=["growing", "splitting", "numpy"],
)
def test_the_peak_stays_as_it_was(work):
    code = f"jaxgrad.enable(keep_memory=sys.argv[1] == 'True')\n{work}\nprint(reported('VmHWM'))"
    assert printed(code, True) <= 1.1 * printed(code, False)


def test_numpy_gets_all_of_a_limited_address_space():
    printed("""
    jaxgrad.enable()
    run(1)
    resource.setrlimit(resource.RLIMIT_AS, (reported("VmSize") + (1500 << 20), -1))
    run(900)
    np.empty(900 << 17)
    """)


def test_idle_blocks_are_lent_to_the_kernel_and_then_freed():
    """A cgroup that runs short takes lazily freed pages, as the machine does."""
    printed("""
    jaxgrad.enable()
    run(200)
    eventually(lambda: reported("LazyFree", "smaps_rollup") >= 190 << 20)
    run(200)
    eventually(lambda: _cpu.recycled_bytes() == 0)
    """)


def test_imports_are_patched_only_while_it_is_on_and_an_array_may_outlive_that():
    printed("""
    with jaxgrad.enable():
        jax.config.update("jax_num_cpu_devices", 2)  # An error, had `enable` started JAX.
        run(80)
        x = jnp.full(8 << 18, 5.0)
        run(80)
        eventually(lambda: _cpu.recycled_bytes() >= 80 << 20)
        assert _cpu.redirected_imports() >= 2
    assert _cpu.recycled_bytes() == _cpu.redirected_imports() == 0
    run(8)
    assert _cpu.recycled_bytes() == 0 and x.min() == x.max() == 5
    """)


def test_imports_are_left_alone_beside_a_gpu():
    printed("""
    jax.default_backend = lambda: "gpu"
    jaxgrad.enable()
    run(8)
    assert _cpu.redirected_imports() == 0
    """)


def test_a_child_inherits_no_kept_block():
    printed("""
    jaxgrad.enable()
    run(80)
    eventually(lambda: _cpu.recycled_bytes() >= 80 << 20)
    if os.fork() == 0:
        os._exit(_cpu.recycled_bytes() > 0)
    assert os.wait()[1] == 0
    """)
