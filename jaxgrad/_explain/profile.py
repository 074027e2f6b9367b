"""Where a compiled step spends its time, by kind of op, from JAX's profiler."""

import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

CALLS = 3

# A fusion counts as the first of these that it holds.
_KINDS = {
    "convolutions": {"convolution"},
    "matrix products": {"dot", "ragged-dot"},
    "scatters": {"scatter", "select-and-scatter"},
    "FFTs": {"fft"},
    "sorts": {"sort", "topk"},
    "collectives": {
        "all-gather",
        "all-reduce",
        "all-to-all",
        "collective-permute",
        "reduce-scatter",
    },
    "sums and windows": {"reduce", "reduce-window"},
    "gathers": {"gather"},
    "library calls": {"custom-call"},
}
_MOVES = frozenset(
    {"bitcast", "broadcast", "concatenate", "constant", "copy", "dynamic-slice", "fusion", "pad"}
    | {"dynamic-update-slice", "parameter", "reshape", "reverse", "slice", "transpose", "tuple"}
    | {"get-tuple-element"}
)
_NO_WORK = frozenset({"call", "conditional", "get-tuple-element", "while"})
_LIBRARIES = {"__cudnn$conv": "convolution", "__cublas": "dot"}

_COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) \(")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = .*? ([a-z][a-z-]*)\(")


def of_calls(call: Callable[[], Any], count: int, host_level: int = 0) -> Any:
    """A profile of some calls, after one that loads the kernels."""
    call()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, host_level
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(count):
                call()
        [path] = Path(folder).rglob("*.xplane.pb")
        return jax.profiler.ProfileData.from_file(str(path))


def shares_by_kind(hlo: str, call: Callable[[], Any]) -> dict[str, float]:
    """The largest first. It is empty if another profile is being taken."""
    try:
        profile = of_calls(call, CALLS, host_level=2)
    except RuntimeError:
        return {}
    kinds = kinds_of_instructions(hlo)
    on_device = [plane for plane in profile.planes if plane.name.startswith("/device:")]
    lines = [line for plane in on_device for line in plane.lines if line.name.startswith("Stream")]
    spent: Counter[str] = Counter()
    if lines:
        for event in (event for line in lines for event in line.events):
            spent[kinds.get(dict(event.stats).get("hlo_op", ""), "other")] += event.duration_ns
    else:
        events = (e for plane in profile.planes for line in plane.lines for e in line.events)
        spent = _on_host(sorted((e.start_ns, e.duration_ns, e.name) for e in events), kinds)
    return {kind: ns / spent.total() for kind, ns in spent.most_common() if ns}


def _on_host(events: list[tuple[Any, Any, str]], kinds: dict[str, str]) -> Counter[str]:
    """An op that hands its work to XLA's threads has only a short event. So the time until anything
    else happens goes to the op that began last."""
    spent: Counter[str] = Counter()
    last, busy_until = None, 0
    for start, duration, name in events:
        if name.startswith("PjitFunction"):  # The next call.
            last = None
        elif name.removeprefix("end: ") in kinds:
            if last:
                spent[last] += max(start - busy_until, 0)
            if name in kinds:
                last = kinds[name]
                spent[last] += duration
            busy_until = max(busy_until, start + duration)
    return spent


def kinds_of_instructions(hlo: str) -> dict[str, str]:
    """For a compiled program's text. Loops and calls have none, since their bodies' ops do."""
    bodies: dict[str, set[str]] = defaultdict(set)
    kinds, body = {}, set()
    for line in hlo.splitlines():
        if header := _COMPUTATION.match(line):
            body = bodies[header[1]]
        elif found := _INSTRUCTION.match(line):
            name, opcode = found.groups()
            called = re.search(r"\bcalls=%([^\s,]+)", line)  # A computation precedes its callers.
            opcodes = bodies[called[1]] if called else {opcode.removesuffix("-start")}
            opcodes = {own for target, own in _LIBRARIES.items() if target in line} or opcodes
            body |= opcodes
            if kernel := re.match(r"jaxgrad_(\w+)_kernel", name):
                kinds[name] = f"jaxgrad {kernel[1]}"
            elif opcode not in _NO_WORK:
                rest = "copies" if opcodes <= _MOVES else "elementwise ops"
                kinds[name] = next((k for k, own in _KINDS.items() if own & opcodes), rest)
    return kinds
