"""Turns measurements into tables."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

Row = dict[str, Any]
Run = dict[str, Any]  # A list of rows for each suite, and a description of the machine.

# Below this, a call's fixed cost hides how fast it moves memory.
LARGE_BYTES = 4_000_000

# What the default may cost a small program, once that is enough to notice.
_MOST_SLOWDOWN, _NOTICED_SECONDS, _NOTICED_BYTES = 1.25, 1e-4, 1e6


def table(header: Sequence[str], lines: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """A Markdown table that also reads well in a terminal."""
    rows = [header, *lines]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * w if i < text_columns else "-" * (w - 1) + ":" for i, w in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        padded = (
            c.ljust(widths[i]) if i < text_columns else c.rjust(widths[i])
            for i, c in enumerate(cells)
        )
        return "| " + " | ".join(padded) + " |"

    return "\n".join(map(line, [header, rule, *rows[1:]]))


def _ms(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.3f}"


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def speedup(row: Row, ours: str, *peers: str) -> float | None:
    """How many times as fast `ours` is as the fastest of the peers that ran."""
    seconds = row["seconds"]
    times = [seconds[peer] for peer in peers if peer in seconds]
    return min(times) / seconds[ours] if times and ours in seconds else None


def mean_speedup(rows: Iterable[Row], ours: str, *peers: str) -> float | None:
    ratios = [ratio for row in rows if (ratio := speedup(row, ours, *peers))]
    return statistics.geometric_mean(ratios) if ratios else None


def _worst_speedup(rows: Iterable[Row], ours: str, *peers: str) -> float | None:
    return min((ratio for row in rows if (ratio := speedup(row, ours, *peers))), default=None)


def _contenders(rows: Sequence[Row], order: Sequence[str]) -> list[str]:
    return [name for name in order if any(name in row["seconds"] for row in rows)]


def ops_table(rows: Sequence[Row]) -> str:
    names = _contenders(
        rows, ("kernel", "auto", "xla", "optimize", "jnp", "torch", "limit", "copy")
    )
    lines = (
        [
            f"{row['op']} {row['case']}",
            row["pass"],
            *(_ms(row["seconds"].get(name)) for name in names),
            _times(speedup(row, "kernel", "jnp", "torch")),
            _percent(speedup(row, "kernel", "limit", "copy")),
        ]
        for row in rows
    )
    return table(
        ["case", "pass", *(f"{name} ms" for name in names), "vs peer", "of limit"], lines, 2
    )


def by_family(rows: Sequence[Row]) -> dict[tuple[str, bool], list[Row]]:
    """The rows of each family, with the main shapes apart from the extra ones."""
    groups: dict[tuple[str, bool], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["family"], row["extra"]), []).append(row)
    return groups


def ops_summary(rows: Sequence[Row]) -> str:
    def line(family: str, extra: bool, group: list[Row]) -> list[str]:
        large = [row for row in group if row["bytes"] > LARGE_BYTES]
        return [
            family,
            "extra" if extra else "main",
            _times(mean_speedup(group, "kernel", "jnp", "torch")),
            _times(_worst_speedup(group, "kernel", "jnp", "torch")),
            _percent(mean_speedup(large, "kernel", "limit", "copy")),
            _times(mean_speedup(group, "kernel", "xla")),
            *(
                _times(f(group, name, "jnp"))
                for name in ("auto", "xla")
                for f in (mean_speedup, _worst_speedup)
            ),
        ]

    header = [
        "family",
        "shapes",
        "kernel vs peer",
        "worst",
        "of limit",
        "vs our xla",
        "auto vs jnp",
        "worst",
        "xla vs jnp",
        "worst",
    ]
    return table(header, (line(*key, group) for key, group in by_family(rows).items()), 2)


def dense_table(rows: Sequence[Row]) -> str:
    """Dense convolutions by default, with the times of both passes added."""
    steps: dict[str, Row] = {}
    for row in rows:
        seconds = steps.setdefault(row["case"], {"seconds": Counter()})["seconds"]
        seconds.update(row["seconds"])

    def cells(ratio: Any, of: Any) -> list[str]:
        peers = (_times(ratio(of, "auto", peer)) for peer in ("jnp", "torch"))
        return [*peers, _percent(ratio(of, "auto", "peak"))]

    summaries = {"geometric mean": mean_speedup, "worst": _worst_speedup}
    lines = [[name, *cells(speedup, step)] for name, step in steps.items()]
    lines += [[name, *cells(ratio, steps.values())] for name, ratio in summaries.items()]
    return table(["forward with backward", "auto vs jnp", "vs PyTorch", "of peak"], lines)


def layers_table(rows: Sequence[Row]) -> str:
    def cells(ratio: Any, of: Any) -> list[str]:
        peers = (_times(ratio(of, "enable", peer)) for peer in ("jnp", "torch"))
        return [*peers, _percent(ratio(of, "enable", "peak", "limit"))]

    lines = [
        [
            row["case"],
            _ms(row["seconds"]["enable"]),
            *cells(speedup, row),
            _times(row["temporaries"]),
        ]
        for row in rows
    ]
    for kind in dict.fromkeys(row["kind"] for row in rows):
        own = [row for row in rows if row["kind"] == kind]
        lines += [
            [f"{kind}, {name}", "", *cells(ratio, own), ""]
            for name, ratio in (("geometric mean", mean_speedup), ("worst", _worst_speedup))
        ]
    header = ["vs jnp", "vs PyTorch", "of peak or limit", "temporaries over operands"]
    return table(["forward with backward", "enable() ms", *header], lines)


def against_jnp(rows: Sequence[Row]) -> str:
    names = _contenders(rows, ("auto", "kernel", "optimize", "enable"))
    timed = "jnp", *names[:1]
    lines = (
        [
            f"{row['case']} {row.get('size', '')}",
            *(_ms(row["seconds"].get(name)) for name in timed),
            *(_times(speedup(row, name, "jnp")) for name in names),
        ]
        for row in rows
    )
    return table(["case", *(f"{n} ms" for n in timed), *(f"{n} vs jnp" for n in names)], lines)


def optimized_table(rows: Sequence[Row]) -> str:
    names = _contenders(rows, ("jnp", "auto", "optimize(grad)", "grad(optimize)", "enable"))
    lines = ([row["case"], *(_ms(row["seconds"].get(name)) for name in names)] for row in rows)
    return table(["case", *(f"{name} ms" for name in names)], lines)


def models_table(rows: Sequence[Row]) -> str:
    """The rows of one pass."""
    ratios = {
        "jaxgrad.jit": ("jaxgrad.jit", "jax.jit"),
        "enable()": ("enable", "jax.jit"),
        "of which paging": ("enable", "jaxgrad.jit"),
        "enable() vs PyTorch": ("enable", "torch"),
    }

    def both(row: Row, figure: str, scale: float, digits: int) -> str:
        return " / ".join(f"{value * scale:.{digits}f}" for value in row[figure].values())

    lines = [
        [
            row["case"],
            f"{row['seconds']['jax.jit'] * 1e3:.0f}",
            *(_times(speedup(row, *pair)) for pair in ratios.values()),
            _percent(speedup(row, "enable", "peak")),
            both(row, "temporary_bytes", 1e-6, 0),
            both(row, "compile_seconds", 1, 1),
            _percent(row["rewrite_seconds"] / row["compile_seconds"]["jax.jit"]),
        ]
        for row in rows
    ]
    means = ["geometric mean", "", *(_times(mean_speedup(rows, *pair)) for pair in ratios.values())]
    header = [
        rows[0]["pass"],
        "jax.jit ms",
        *ratios,
        "of peak",
        "temporary MB",
        "compile s",
        "rewrite",
    ]
    return table(header, [*lines, [*means, "", "", "", ""]])


def kinds_table(rows: Sequence[Row]) -> str:
    """The models of one pass under `enable()`, as a mean and a range for each kind."""

    def cell(group: list[Row], peer: str) -> str:
        ratios = sorted(ratio for row in group if (ratio := speedup(row, "enable", peer)))
        spread = f" ({_times(ratios[0])} to {_times(ratios[-1])})" if len(ratios) > 1 else ""
        return _times(mean_speedup(group, "enable", peer)) + spread

    lines = (
        [kind, *(cell([r for r in rows if r["kind"] == kind], p) for p in ("jax.jit", "torch"))]
        for kind in dict.fromkeys(row["kind"] for row in rows)
    )
    return table([rows[0]["pass"], "vs jax.jit", "vs PyTorch"], lines)


def scaling_table(rows: Sequence[Row]) -> str:
    lines = (
        [
            row["case"],
            _ms(row["seconds"]["kernel"]),
            _times(speedup(row, "kernel", "tenfold")),
            _times(row["memory_growth"]),
        ]
        for row in rows
    )
    return table(["case, forward and backward", "ms", "time at 10x", "memory at 10x"], lines)


def parallel_table(rows: Sequence[Row]) -> str:
    peers = "jax.jit", "one device"
    lines = (
        [row["case"], _ms(row["seconds"]["jaxgrad.jit"])]
        + [_times(speedup(row, "jaxgrad.jit", peer)) for peer in peers]
        for row in rows
    )
    return table(["two devices", "jaxgrad.jit ms", *(f"vs {peer}" for peer in peers)], lines)


def small_table(rows: Sequence[Row]) -> str:
    """The worst of the small programs, by time and by temporaries."""

    def gain(row: Row) -> float:
        return speedup(row, "jaxgrad.jit", "jax.jit") or 1

    def is_slow(row: Row) -> bool:
        return row["seconds"]["jaxgrad.jit"] > _NOTICED_SECONDS and gain(row) < 1 / _MOST_SLOWDOWN

    def is_large(row: Row) -> bool:
        theirs, ours = row["temporary_bytes"].values()
        return ours > max(2 * theirs, _NOTICED_BYTES)

    slow, large = list(filter(is_slow, rows)), list(filter(is_large, rows))
    timed = sorted((r for r in rows if r["seconds"]["jaxgrad.jit"] > _NOTICED_SECONDS), key=gain)
    worst = timed[: max(len(slow), 5)]
    lines = (
        [
            row["case"],
            *(_ms(row["seconds"][name]) for name in ("jax.jit", "jaxgrad.jit")),
            _times(gain(row)),
            " / ".join(f"{n / 1e6:.1f}" for n in row["temporary_bytes"].values()),
        ]
        for row in (*worst, *(row for row in large if row not in worst))
    )
    return (
        table(["program", "jax.jit ms", "jaxgrad.jit ms", "gain", "temporary MB"], lines)
        + f"\n\nOf {len(rows)} programs, {len(slow)} are over {_MOST_SLOWDOWN}x slower and "
        f"{len(large)} need over twice the temporaries. The geometric mean of the gains is "
        f"{_times(mean_speedup(rows, 'jaxgrad.jit', 'jax.jit'))}."
    )


def render(run: Run) -> str:
    parts = [", ".join(f"{key}: {value}" for key, value in run["machine"].items())]
    if run.get("ops"):
        parts += [ops_table(run["ops"]), ops_summary(run["ops"])]
    if dense := [row for row in run.get("ops", ()) if row["op"] == "dense"]:
        parts.append(dense_table(dense))
    if run.get("layers"):
        parts.append(layers_table(run["layers"]))
    parts += [against_jnp(run[s]) for s in ("programs", "steps", "overhead") if run.get(s)]
    for kind in ("training", "inference"):
        if rows := [row for row in run.get("models", ()) if row["pass"] == kind]:
            parts += [models_table(rows), kinds_table(rows)]
    if run.get("optimized"):
        parts.append(optimized_table(run["optimized"]))
    if run.get("scaling"):
        parts.append(scaling_table(run["scaling"]))
    if run.get("parallel"):
        parts.append(parallel_table(run["parallel"]))
    if run.get("small"):
        parts.append(small_table(run["small"]))
    return "\n\n".join(parts)


def compare(before: Run, after: Run) -> str:
    """How many times as fast each contender became, for the cases that both runs have."""

    def keyed(run: Run) -> dict[str, Row]:
        rows = (row for suite, rows in run.items() if suite != "machine" for row in rows)
        return {
            " ".join(row[k] for k in ("op", "case", "pass", "size") if k in row): row
            for row in rows
        }

    old, new = keyed(before), keyed(after)
    gains = {
        key: {
            name: old[key]["seconds"][name] / t
            for name, t in row["seconds"].items()
            if name in old[key]["seconds"]
        }
        for key, row in new.items()
        if key in old
    }
    names = list(dict.fromkeys(name for gain in gains.values() for name in gain))
    lines = [[key, *(_times(gain.get(name)) for name in names)] for key, gain in gains.items()]
    means = (
        statistics.geometric_mean(g[name] for g in gains.values() if name in g) for name in names
    )
    return table(["case", *names], [*lines, ["geometric mean", *map(_times, means)]])
