"""Every case of the benchmark uses a GPU's memory well, as far as the emulator can count."""

import pytest

from bench.cases import all_cases
from tests.cuda import traffic

PASSES = traffic.passes([case for case in all_cases() if not case.extra])


@pytest.mark.parametrize(
    ("case", "backward"),
    PASSES,
    ids=[f"{case.op} {case.name}{' backward' * backward}" for case, backward in PASSES],
)
def test_traffic(case, backward):
    seen = traffic.measure(case, backward)
    assert seen.sector_use >= 0.80
    assert seen.lanes >= 0.75
    assert seen.touched <= (2 if seen.overlapping else 1.25)
    # A count that missed some accesses would flatter the rest. Windows may leave an edge unread.
    assert seen.distinct >= (0.75 if case.op == "pool" else 1)
