"""What a report says: like ops in one line, the costly first, and last whether jaxgrad helps."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jaxgrad._core.rules import MIN_BYTES
from jaxgrad._explain import verdicts
from jaxgrad._explain.layout import Block, Table, byte_size, counted, duration

if TYPE_CHECKING:
    from jaxgrad._explain.report import Finding, Report, Row, Step

# A table ends after this many lines. The report's attributes and its JSON have everything.
_MOST_LINES = 12
# A kind of op with less of the time than this goes with the rest.
_NOTABLE_SHARE = 0.01


def blocks(report: "Report") -> list[Block]:
    notable = [miss for miss in report.near_misses if _bytes(miss) >= MIN_BYTES]
    parts: list[Block] = []
    if report.rows:
        parts += _ours(report.rows)
    if notable:
        parts += _near_misses(notable)
    parts += _hints([*report.rows, *notable])
    if report.step:
        parts += _step(report.step)
    return [*parts, _counts(report, len(notable)), verdicts.of_report(report)]


def _bytes(finding: "Finding") -> int:
    return finding.bytes_read + finding.bytes_written


def _grouped(findings: Iterable[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
    """By time where there is one, and otherwise by bytes. A group's costliest comes first too."""

    def cost(*group: Any) -> tuple[float, int]:
        return -sum(getattr(x, "seconds", None) or 0 for x in group), -sum(map(_bytes, group))

    groups = defaultdict(list)
    for finding in sorted(findings, key=cost):
        groups[finding.op, finding.dtype, key(finding)].append(finding)
    return sorted(groups.values(), key=lambda group: cost(*group))


_HEADINGS, _ALIGNMENTS = ("op", "count", "largest", "moves"), "<><>"


def _cells(group: Sequence["Finding"]) -> list[str]:
    largest = max(group, key=_bytes)
    shape = max(largest.as_written, key=math.prod)
    array = f"{largest.dtype}[{','.join(map(str, shape))}]"
    return [largest.op, str(len(group)), array, byte_size(sum(map(_bytes, group)))]


def _source(group: Sequence["Finding"]) -> str:
    return os.path.basename(max(group, key=_bytes).source)


def _remark(group: Sequence["Finding"], reason: str | None) -> str | None:
    """A library's layers all share a line of its source, so the largest is named too."""
    layer = max(group, key=_bytes).layer
    return "; ".join(filter(None, [layer and f"in {layer}", reason])) or None


def _hints(findings: Iterable["Finding"]) -> Iterator[str]:
    """Each once, with the ops that it is for."""
    ops: dict[str, dict[str, None]] = defaultdict(dict)
    for finding in sorted(findings, key=_bytes, reverse=True):
        if finding.hint:
            ops[finding.hint][finding.op] = None
    return (f"Hint for {', '.join(names)}: {hint}." for hint, names in ops.items())


def _cut(table: Table, groups: Sequence[Sequence[Any]]) -> Iterator[Block]:
    yield table._replace(rows=table.rows[:_MOST_LINES])
    if rest := [finding for group in groups[_MOST_LINES:] for finding in group]:
        yield f"And {len(rest)} more, which move {byte_size(sum(map(_bytes, rest)))}."


def _ours(rows: Sequence["Row"]) -> Iterator[Block]:
    groups = _grouped(rows, lambda row: row.implementation == "kernel" or row.reason)
    measured = any(row.seconds for row in rows)

    def line(group: list["Row"]) -> tuple[list[str], str | None]:
        seconds = sum(row.seconds or 0 for row in group)
        limit = sum(row.limit_seconds or 0 for row in group)
        share = f"{limit / seconds:.0%} {group[0].bound}" if limit else "-"
        times = [duration(seconds) if seconds else "-", share]
        cells = [*_cells(group), *times * measured, group[0].implementation, _source(group)]
        return cells, _remark(group, group[0].reason if group[0].implementation == "xla" else None)

    headings = [*_HEADINGS, *("alone", "limit") * measured, "runs as", "source"]
    alignments = _ALIGNMENTS + ">>" * measured + "<<"
    yield from _cut(Table("jaxgrad's ops", headings, alignments, list(map(line, groups))), groups)
    if measured:
        yield (
            "'alone' is the time of the ops by themselves. 'limit' is how near that comes to the "
            "least that they could take here, which is set by moving their bytes (mem) or by "
            "their multiply-adds at the float32 peak (fma)."
        )


def _near_misses(misses: Sequence["Finding"]) -> Iterator[Block]:
    groups = _grouped(misses, lambda miss: miss.reason)
    lines = [
        ([*_cells(group), _source(group)], _remark(group, group[0].reason)) for group in groups
    ]
    return _cut(Table("Left to XLA", [*_HEADINGS, "source"], _ALIGNMENTS + "<", lines), groups)


def _step(step: "Step") -> Iterator[Block]:
    if step.shares:
        shares = {kind: share for kind, share in step.shares.items() if share >= _NOTABLE_SHARE}
        if len(shares) < len(step.shares):
            shares["the rest"] = 1 - sum(shares.values())
        total = step.seconds["jaxgrad.jit"]
        kinds = [([kind, f"{s:.0%}", duration(s * total)], None) for kind, s in shares.items()]
        yield Table(
            "Where the time goes under jaxgrad.jit", ["kind", "share", "time"], "<>>", kinds
        )

    def line(name: str, seconds: float) -> tuple[list[str], None]:
        held = step.temporary_bytes.get(name, step.temporary_bytes.get("jaxgrad.jit"))
        speed = f"{step.seconds['jax.jit'] / seconds:.2f}x"
        return [name, duration(seconds), speed, "-" if held is None else byte_size(held)], None

    lines = [line(*item) for item in step.seconds.items()]
    yield Table(f"The step on {step.device}", ["", "time", "speed", "temporaries"], "<>>>", lines)
    yield verdicts.of_difference(step.difference)


def _counts(report: "Report", notable: int) -> str:
    rewritten = [row for row in report.rows if row.rewritten]
    kernels, total = _kernels(rewritten), len(rewritten) + report.restated
    text = f"jaxgrad.jit rewrites {counted(total, 'op')}"
    if total:
        text += f": {kernels} to kernels, and {total - kernels} to other XLA ops"
    if direct := [row for row in report.rows if not row.rewritten]:
        text += f". Kernels run {_kernels(direct)} of {counted(len(direct), 'direct call')}"
        text += ", under jax.jit too"
    if report.near_misses:
        text += f". It leaves {counted(len(report.near_misses), 'near miss', 'es')} to XLA"
        if small := len(report.near_misses) - notable:
            text += f", {small} of them under {MIN_BYTES >> 10} KiB and not listed"
    return text + "."


def _kernels(rows: Iterable["Row"]) -> int:
    return sum(row.implementation == "kernel" for row in rows)
