"""What a report says: like ops in one line, the costly first, and last whether jaxgrad helps."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jaxgrad._core.rules import MIN_BYTES
from jaxgrad._explain.layout import Block, Table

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
    return [*parts, _counts(report, len(notable)), _verdict(report)]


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


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _time(seconds: float) -> str:
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _count(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{plural * (count != 1)}"


_HEADINGS, _ALIGNMENTS = ("op", "count", "largest", "moves"), "<><>"


def _cells(group: Sequence["Finding"]) -> list[str]:
    largest = max(group, key=_bytes)
    shape = max(largest.operands + largest.results, key=math.prod)
    array = f"{largest.dtype}[{','.join(map(str, shape))}]"
    return [largest.op, str(len(group)), array, _size(sum(map(_bytes, group)))]


def _source(group: Sequence["Finding"]) -> str:
    return os.path.basename(max(group, key=_bytes).source)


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
        yield f"And {len(rest)} more, which move {_size(sum(map(_bytes, rest)))}."


def _ours(rows: Sequence["Row"]) -> Iterator[Block]:
    groups = _grouped(rows, lambda row: row.implementation == "kernel" or row.reason)
    measured = any(row.seconds for row in rows)

    def line(group: list["Row"]) -> tuple[list[str], str | None]:
        seconds = sum(row.seconds or 0 for row in group)
        limit = sum(row.limit_seconds or 0 for row in group)
        times = [_time(seconds) if seconds else "-", f"{limit / seconds:.0%}" if limit else "-"]
        cells = [*_cells(group), *times * measured, group[0].implementation, _source(group)]
        return cells, group[0].reason if group[0].implementation == "xla" else None

    headings = [*_HEADINGS, *("alone", "limit") * measured, "runs as", "source"]
    alignments = _ALIGNMENTS + ">>" * measured + "<<"
    return _cut(Table("jaxgrad's ops", headings, alignments, list(map(line, groups))), groups)


def _near_misses(misses: Sequence["Finding"]) -> Iterator[Block]:
    groups = _grouped(misses, lambda miss: miss.reason)
    lines = [([*_cells(group), _source(group)], group[0].reason) for group in groups]
    return _cut(Table("Left to XLA", [*_HEADINGS, "source"], _ALIGNMENTS + "<", lines), groups)


def _step(step: "Step") -> Iterator[Block]:
    if step.shares:
        shares = {kind: share for kind, share in step.shares.items() if share >= _NOTABLE_SHARE}
        if len(shares) < len(step.shares):
            shares["the rest"] = 1 - sum(shares.values())
        total = step.seconds["jaxgrad.jit"]
        kinds = [([kind, f"{s:.0%}", _time(s * total)], None) for kind, s in shares.items()]
        yield Table(
            "Where the time goes under jaxgrad.jit", ["kind", "share", "time"], "<>>", kinds
        )

    def line(name: str, seconds: float) -> tuple[list[str], None]:
        held = step.temporary_bytes.get(name, step.temporary_bytes.get("jaxgrad.jit"))
        speed = f"{step.seconds['jax.jit'] / seconds:.2f}x"
        return [name, _time(seconds), speed, "-" if held is None else _size(held)], None

    lines = [line(*item) for item in step.seconds.items()]
    yield Table(f"The step on {step.device}", ["", "time", "speed", "temporaries"], "<>>>", lines)
    gap = step.difference
    yield (
        f"The largest difference in the results is {gap.absolute:.2g}, in {gap.where}, whose "
        f"values reach {gap.scale:.2g}. Together, they differ by {gap.overall:.2g} of their norm."
        if gap.absolute
        else "The results are equal."
    )


def _counts(report: "Report", notable: int) -> str:
    rewritten = [row for row in report.rows if row.rewritten]
    kernels, total = _kernels(rewritten), len(rewritten) + report.restated
    text = f"jaxgrad.jit rewrites {_count(total, 'op')}"
    if total:
        text += f": {kernels} to kernels, and {total - kernels} to other XLA ops"
    if direct := [row for row in report.rows if not row.rewritten]:
        text += f". Kernels run {_kernels(direct)} of {_count(len(direct), 'direct call')}"
        text += ", under jax.jit too"
    if report.near_misses:
        text += f". It leaves {_count(len(report.near_misses), 'near miss', 'es')} to XLA"
        if small := len(report.near_misses) - notable:
            text += f", {small} of them under {MIN_BYTES >> 10} KiB and not listed"
    return text + "."


def _kernels(rows: Iterable["Row"]) -> int:
    return sum(row.implementation == "kernel" for row in rows)


def _verdict(report: "Report") -> str:
    changed = report.restated or any(row.rewritten for row in report.rows)
    step = report.step
    if step is None:
        text = "" if changed else "So jaxgrad.jit is as fast as jax.jit, and no faster. "
        if report.not_run:
            return f"{text}The step was not timed: {report.not_run}."
        if changed:
            return "To learn what that gains, pass measure=True."
        on_cpu = report.platform == "cpu"
        return (
            text + "jaxgrad.enable() may still gain by keeping memory: pass measure=True." * on_cpu
        )

    def outcome(name: str) -> str:
        gain = step.seconds["jax.jit"] / step.seconds[name]
        if name not in step.beyond_noise or (name == "jaxgrad.jit" and not changed):
            return f"{name} makes no difference beyond the noise"
        return f"{name} {'helps' if gain > 1 else 'hurts'}: it is {gain:.2f}x as fast as jax.jit"

    text = ". ".join(map(outcome, list(step.seconds)[1:])) + "."
    return text + " jaxgrad.tune finds the ops that lose." * ("jaxgrad.jit hurts" in text)
