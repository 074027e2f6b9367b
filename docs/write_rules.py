"""Writes the tables of dispatch.md from each op's rules: `python -m docs.write_rules`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import jaxgrad  # noqa: F401 (it defines the ops)
from jaxgrad._core.op import OPS
from jaxgrad._core.rules import NEARLY_ALWAYS, Rule

PAGE = Path(__file__).with_name("dispatch.md")
_MARK = "<!-- write_rules.py writes the rest of this page. -->\n"


def _table(field: str) -> Iterator[str]:
    """Ops with the same rules share their rows."""
    names: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for op in sorted(OPS.values(), key=lambda op: op.name):
        rules = getattr(op, field)
        names[_rows(tuple(rules))].append(f"`{op.name}`")
    yield "| Op | Condition | Runs | Because | Id |\n|---|---|---|---|---|"
    for rows, ops in names.items():
        for i, row in enumerate(rows or ["Always | as written | it has no kernel |"]):
            yield f"| {'' if i else ', '.join(ops)} | {row} |"


def _rows(rules: tuple[Rule, ...]) -> tuple[str, ...]:
    """Many lists end in the same rules, which the page describes once."""
    own, last = rules[: -len(NEARLY_ALWAYS)], rules[-len(NEARLY_ALWAYS) :]
    if last != NEARLY_ALWAYS:
        return tuple(_cells(rule, len(rules) == 1) for rule in rules)
    slow = f"{'Otherwise' if own else 'Always'} | as a slow op | {last[-1].reason} |"
    return *(_cells(rule, False) for rule in own), slow


def _cells(rule: Rule, is_alone: bool) -> str:
    condition = "Always" if is_alone else rule.condition
    return f"{condition} | {rule.runs.value} | {rule.reason} | `{rule.id}`"


def text() -> str:
    lines = ["", "## On a CPU", "", *_table("on_cpu"), "", "## On a GPU", "", *_table("on_gpu"), ""]
    return PAGE.read_text().partition(_MARK)[0] + _MARK + "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(text())
