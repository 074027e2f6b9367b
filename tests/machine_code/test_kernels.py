"""Every strategy is right in nvcc's output. So are the op tests, through their `run` fixture."""

import re

import numpy as np
import pytest

from tests import machine_code
from tests.cuda import calls
from tests.cuda.test_emulator import assert_rounds_as_numpy_does
from tests.cuda.test_strategies import KINDS, UNREACHED
from tests.support import tools

pytestmark = pytest.mark.machine_code


def test_every_strategy_is_right_and_together_they_reach_every_kernel(subtests):
    before = machine_code.load().launches()
    for kind, strategy, dtypes, make in KINDS:
        with subtests.test(kind):
            for dtype in dtypes:
                assert calls.check(make(dtype), device=machine_code) == strategy
    idle = [name for name, count in machine_code.load().launches().items() if count == before[name]]
    names = tools.run("c++filt", input="\n".join(idle)).splitlines()
    assert len(before) > 100
    assert [name for name in names if not re.search(UNREACHED, name)] == []


@pytest.mark.parametrize(
    ("dtypes", "make"), [pytest.param(dtypes, make, id=kind) for kind, _, dtypes, make in KINDS]
)
def test_misaligned_buffers(dtypes, make):
    calls.check(make(dtypes[0]), skew=1, device=machine_code)


@pytest.mark.parametrize("dtype", [calls.F16, calls.BF16], ids=str)
def test_half_types_round_as_numpy_does(dtype):
    assert_rounds_as_numpy_does(dtype, machine_code)


@pytest.mark.parametrize("skew", [0, 3])
def test_the_limit_touches_every_byte(skew):
    sizes = [100_001, 7], [33_333, 250_000]
    operands = [calls.allocate((n,), np.uint8, skew) for n in sizes[0]]
    call = calls.Call("limit_v1", operands, [((n,), np.dtype("u1")) for n in sizes[1]], {}, None)
    _, report = calls.run(call, operands, skew=skew, device=machine_code, sampled_blocks=10**6)
    [counts] = (launch.counts for launch in report["launches"])
    assert counts.used_bytes == sum(map(sum, sizes))
    assert counts.lanes < 1.01 * counts.used_bytes / 16
