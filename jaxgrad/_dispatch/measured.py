"""Applies measured choices to the default rule, and notes what there is to measure."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar

from jaxgrad._base.choices import VERSIONS, Choices, Entry, Group
from jaxgrad._core.rules import Rule, Use

# The bytes of each op that was decided, by its group and by whether it got a kernel.
Seen = dict[tuple[Group, bool], list[int]]

_seen: ContextVar[Seen | None] = ContextVar("seen", default=None)


@contextlib.contextmanager
def noting() -> Iterator[Seen]:
    """Notes the decisions in this thread that a measurement could overturn."""
    seen: Seen = defaultdict(list)
    token = _seen.set(seen)
    try:
        yield seen
    finally:
        _seen.reset(token)


def group_of(op: str, use: Use, rule: Rule) -> Group:
    return Group(op, use.call.operands[0].dtype.name, use.is_free, rule.id)


def note(group: Group, nbytes: int, kernel: bool) -> None:
    if (seen := _seen.get()) is not None:
        seen[group, kernel].append(nbytes)


def entry(choices: Choices, device: str, group: Group, nbytes: int) -> Entry | None:
    return choices.find(device, group, nbytes) if _fit(choices, device) else None


@functools.lru_cache(maxsize=256)
def _fit(choices: Choices, device: str) -> bool:
    """Warns, once, of choices that were not measured here."""
    devices = sorted({entry.device for entry in choices.entries})
    if choices.versions != VERSIONS:
        there, here = f"with another version: {choices.versions}", VERSIONS
    elif devices and device not in devices:
        there, here = f"on another machine: {'; '.join(devices)}", device
    else:
        return True
    warnings.warn(
        f"jaxgrad: these choices were measured {there}. This is {here}, so the default rule is "
        "used. Tune again here to replace them.",
        RuntimeWarning,
        stacklevel=1,
    )
    return False
