"""Sets tables and sentences for a terminal, or for a notebook."""

import html
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

_WIDTH = 100


class Table(NamedTuple):
    title: str
    headings: Sequence[str]
    alignments: str  # "<" or ">" for each column.
    rows: Sequence[tuple[Sequence[str], str | None]]  # The cells, and a remark to go under them.


Block = Table | str


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def duration(seconds: float) -> str:
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{plural * (count != 1)}"


def as_text(blocks: Sequence[Block]) -> str:
    return "\n\n".join(
        _wrapped(block, "") if isinstance(block, str) else _text_table(block) for block in blocks
    )


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=indent, subsequent_indent=indent)


def _text_table(table: Table) -> str:
    rows = [(table.headings, None), *table.rows]
    widths = [max(map(len, column)) for column in zip(*(cells for cells, _ in rows), strict=True)]
    lines = [table.title]
    for cells, remark in rows:
        columns = zip(cells, table.alignments, widths, strict=True)
        lines.append("".join(f"  {cell:{side}{width}}" for cell, side, width in columns).rstrip())
        if remark:
            lines.append(_wrapped(remark, " " * 6))
    return "\n".join(lines)


def as_html(blocks: Sequence[Block]) -> str:
    return "\n".join(
        f"<p>{html.escape(block)}</p>" if isinstance(block, str) else _html_table(block)
        for block in blocks
    )


def _html_table(table: Table) -> str:
    remarks = any(remark for _, remark in table.rows)
    sides = ["left" if side == "<" else "right" for side in table.alignments + "<" * remarks]

    def line(tag: str, cells: Sequence[str], remark: str | None) -> str:
        columns = zip([*cells, *[remark or ""] * remarks], sides, strict=True)
        tags = (f'<{tag} style="text-align:{s}">{html.escape(c)}</{tag}>' for c, s in columns)
        return f"<tr>{''.join(tags)}</tr>"

    body = "\n".join(line("td", *row) for row in table.rows)
    return (
        f"<p><b>{html.escape(table.title)}</b></p>\n<table>\n"
        f"<thead>{line('th', table.headings, 'why')}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"
    )
